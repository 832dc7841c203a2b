"""A table of any length, as pieces that can be read as often as needed."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np

from mlx_lattice.io.table import Layout, Table, split_components

T = TypeVar("T")

# The rows that a format reads at a time.
PIECE = 1 << 14
_COPIED_BYTES = 1 << 20
_CACHED_BYTES = 1 << 20
_WIDEST_WITH_NORMALS = 12


def joined(tables: Sequence[Table]) -> Table:
    """The rows of several tables with the same columns."""
    if len(tables) == 1:
        return tables[0]
    columns = {k: np.concatenate([t.columns[k] for t in tables]) for k in tables[0].columns}
    return replace(tables[0], columns=columns)


def _oddities(values: np.ndarray) -> Iterator[np.ndarray]:
    """Scores whose highest rows show what a column needs of a format."""
    if values.dtype.kind in "US":
        yield np.char.str_len(values)
    elif values.dtype.kind in "iu":
        yield from (values, ~values, values.astype(np.float32) != values)
    elif values.dtype.kind == "f":
        finite = np.isfinite(values)
        if not finite.all():
            yield from (np.isnan(values), np.isinf(values))
            values = np.where(finite, values, values[finite.argmax()] if finite.any() else 0)
        yield from (values, -values, np.abs(values - np.rint(values)))
        yield np.abs(values - values.astype(np.float32))


def telling_rows(table: Table) -> Table:
    """A few rows that stand for all, whether for naming a column or for storing it.

    They hold each column's extremes, a gap, a fraction and the value that float32 serves worst,
    and for any three columns in a row the vector that is least like a normal.
    """
    if not len(table):
        return table
    columns = list(split_components(table.columns).values())
    with np.errstate(all="ignore"):
        rows = {0, *(int(score.argmax()) for values in columns for score in _oddities(values))}
        if len(columns) <= _WIDEST_WITH_NORMALS:
            squares = [np.square(v, dtype="f4") for v in columns[3:] if v.dtype.kind in "fiu"]
            triples = zip(squares, squares[1:], squares[2:], strict=False)
            rows.update(int(np.abs(a + b + c - 1).argmax()) for a, b, c in triples)
    return table.rows(np.array(sorted(rows)))


def summarise(tables: Iterable[Table]) -> tuple[int, Table]:
    """The number of rows in at least one table, and the telling ones."""
    count = 0
    sample: list[Table] = []
    for table in tables:
        count += len(table)
        sample = [telling_rows(joined([*sample, telling_rows(table)]))]
    return count, sample[0]


class Feed:
    """Hands out the rows of at least one table, in order, as many at a time as are asked for."""

    def __init__(self, tables: Iterable[Table]) -> None:
        self._tables = iter(tables)
        self._left = next(self._tables)

    def take(self, count: int) -> Table:
        """The next ``count`` rows, or fewer at the end."""
        parts = [self._left]
        while (count := count - len(parts[-1])) > 0:
            if (table := next(self._tables, None)) is None:
                break
            parts.append(table)
        stop = len(parts[-1]) + min(count, 0)
        parts[-1], self._left = parts[-1].rows(slice(stop)), parts[-1].rows(slice(stop, None))
        return joined(parts)


class Pieces:
    """A table that need not fit in memory. Each iteration reads it anew.

    Args:
        read: Gives at least one table. All have the same columns, of the same types.
        layout: What the file says besides its values.
        count: The number of rows, if it is known without reading them.
    """

    def __init__(
        self, read: Callable[[], Iterable[Table]], layout: Layout, count: int | None = None
    ) -> None:
        self._read, self.layout, self._count = read, layout, count
        self._sample: Table | None = None

    @classmethod
    def of(cls, table: Table) -> "Pieces":
        """The pieces of a table in memory."""
        pieces = cls(lambda: map(table.rows, spans(len(table))), table.layout, len(table))
        pieces._sample = table
        return pieces

    def __iter__(self) -> Iterator[Table]:
        return (replace(table, layout=self.layout) for table in self._read())

    @property
    def sample(self) -> Table:
        """At least the :func:`telling_rows`."""
        if self._sample is None:
            self._count, self._sample = summarise(self)
        return self._sample

    @property
    def count(self) -> int:
        """The number of rows."""
        if self._count is None:
            self._count, self._sample = summarise(self)
        return self._count

    def with_layout(self, layout: Layout) -> "Pieces":
        """The same rows under another layout."""
        pieces = Pieces(self._read, layout, self._count)
        if self._sample is not None:
            pieces._sample = replace(self._sample, layout=layout)
        return pieces

    def read_by(self, read: Callable[[], Iterable[Table]]) -> "Pieces":
        """As many rows as these under the same layout, which ``read`` makes from them."""
        return Pieces(read, self.layout, self._count)

    def sized(self, size: int) -> Iterator[Table]:
        """At least one table, each of ``size`` rows but the last."""
        feed = Feed(self)
        yield feed.take(size)
        yield from itertools.takewhile(len, map(feed.take, itertools.repeat(size)))

    def whole(self) -> Table:
        """All the rows. Memory grows with those that are there, whatever a header claims."""
        return joined(list(self))


def spans(count: int) -> Iterator[slice]:
    """The rows of each piece. A table without rows has one piece."""
    return (slice(i, min(i + PIECE, count)) for i in range(0, max(count, 1), PIECE))


def read_records(path: Path, start: int, dtype: np.dtype, count: int) -> Iterator[np.ndarray]:
    """Binary rows, a piece at a time. The pages of a mapped file would stay in memory."""
    with path.open("rb") as file:
        file.seek(start)
        for rows in spans(count):
            records = np.fromfile(file, dtype, rows.stop - rows.start)
            if len(records) < rows.stop - rows.start:
                raise ValueError("it is truncated")
            yield records


def _state(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def remembered(function: Callable[..., T]) -> Callable[..., T]:
    """Cache what a pass over the file in the first argument finds, until that file changes."""

    @functools.lru_cache(maxsize=64)
    def cached(state: tuple[int, ...], *arguments: Any) -> T:
        return function(*arguments)

    @functools.wraps(function)
    def lookup(path: Path, *arguments: Any) -> T:
        state = _state(path)
        # A small file is quick to read, and may change twice within one tick of the clock.
        if state[0] < _CACHED_BYTES or path.is_dir():
            return function(path, *arguments)
        return cached(state, path, *arguments)

    return lookup


@dataclass(frozen=True)
class Span:
    """Bytes of a file that a copy keeps, but that may be too many to hold in memory."""

    path: Path
    start: int
    size: int
    state: tuple[int, ...]

    @classmethod
    def of(cls, path: Path, start: int = 0, stop: int | None = None) -> "Span":
        """From ``start`` up to ``stop``, or to the end."""
        state = _state(path)
        size = (state[0] if stop is None else stop) - start
        return cls(Path(os.path.abspath(path)), start, size, state[:1] + state[3:4])

    def __len__(self) -> int:
        return self.size

    def blocks(self) -> Iterator[bytes]:
        """The bytes, a few at a time."""
        if not self.path.is_file() or Span.of(self.path).state != self.state:
            raise ValueError(f"it keeps a part of {self.path}, which has changed; read that again")
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, _COPIED_BYTES):
                yield file.read(min(_COPIED_BYTES, self.size - done))


def write_bytes(file: BinaryIO, data: bytes | Span) -> None:
    """Write bytes, from memory or from another file."""
    file.writelines(data.blocks() if isinstance(data, Span) else [data])


def require_no_more(path: Path, end: int, row_bytes: int, points: int) -> None:
    """Refuse a file in which whole rows follow those that its header counts. Zeros are padding."""
    rest = Span.of(path, end)
    is_rows = row_bytes and len(rest) % row_bytes == 0
    if is_rows and any(block.strip(b"\0\r\n\x1a ") for block in rest.blocks()):
        raise ValueError(
            f"its header counts {points} points, and {points + len(rest) // row_bytes} follow; "
            "correct the count"
        )
