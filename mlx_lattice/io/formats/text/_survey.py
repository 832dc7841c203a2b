"""The first pass over a table, which checks every row and finds each column's type and name."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats.text._cells import Numbers, is_number, split
from mlx_lattice.io.formats.text._dialect import Dialect, find_dialect, numbered_rows_error
from mlx_lattice.io.formats.text._rows import data_blocks, is_pts, plain_columns, split_rows
from mlx_lattice.io.headings import Headings
from mlx_lattice.io.lines import Block
from mlx_lattice.io.names import AXES, CHANNELS, positional_names, standard_names
from mlx_lattice.io.pieces import remembered, summarise
from mlx_lattice.io.table import Table, holds

_NUMERIC = {*AXES, *CHANNELS, "intensity", "return_number", "number_of_returns", "withheld"}
_FIRST_ROWS, _LAST_LINES = 1000, 20
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)
# NumPy gives every cell of a column the room of its longest.
_MOST_PADDING = 1 << 28


@dataclass(frozen=True)
class Survey:
    """What a whole table holds.

    Attributes:
        dialect: How it is written.
        kinds: For each of its columns "i", "f" or "U": integers, floats or text.
        names: The name of each column by its index. Unnamed, empty ones are left out.
        count: The number of rows.
        sample: The telling rows of its columns of numbers.
        has_decimal_commas: Whether its numbers are written with them.
    """

    dialect: Dialect
    kinds: tuple[str, ...]
    names: dict[int, str]
    count: int
    sample: Table
    has_decimal_commas: bool


def _may_be_text(dialect: Dialect) -> list[bool]:
    if dialect.headings:
        names = dialect.headings.filled()
        return [name not in _NUMERIC for name in standard_names(names).values()]
    cells = split(dialect.first_row[1], dialect.separator) if dialect.first_row else []
    return [index > 2 and not is_number(cell) for index, cell in enumerate(cells[: dialect.width])]


class _Pass:
    """Reads every row as numbers, and notes which columns are not."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        self._path, self._dialect = path, dialect
        self.kinds = ["i" if dialect.first_row else "f"] * dialect.width
        self.marks = [Numbers(dialect.separator) for _ in self.kinds]
        self.claimed, self.longest = dialect.claimed or 0, (0, 0)
        self.first: list[np.ndarray] = []
        self.sums, self.last = np.zeros(dialect.width), np.zeros(dialect.width)
        self.last_block: Block | None = None

    def _converted(
        self, index: int, cells: tuple[str, ...], lines: list[int], text_ok: bool
    ) -> np.ndarray:
        values = (
            None if self.kinds[index] == "U" else self.marks[index].convert(cells, lines, text_ok)
        )
        if values is None:
            self.kinds[index] = "U"
            self.longest = max(self.longest, *zip(map(len, cells), lines, strict=True))
            return np.zeros(len(cells))
        self.kinds[index] = "f" if values.dtype.kind == "f" else self.kinds[index]
        return values

    def tables(self) -> Iterator[Table]:
        dialect, text_ok = self._dialect, _may_be_text(self._dialect)
        yield Table({str(index): np.empty(0) for index in range(dialect.width)})
        for block in data_blocks(self._path, dialect):
            # Only the cells tell 7 from 7.0, so the first block is always cut into them.
            if columns := self.first and plain_columns(block, dialect, self.kinds):
                self.marks[0].has_point |= any("." in line for line in block.lines)
            else:
                rows = split_rows(block, dialect, pts=is_pts(self._path))
                self.claimed += rows.claimed
                cells = enumerate(zip(*rows.cells, strict=True))
                columns = [self._converted(i, c, rows.numbers, text_ok[i]) for i, c in cells]
            if columns:
                self.first = self.first or [values[:_FIRST_ROWS].copy() for values in columns]
                with np.errstate(all="ignore"):
                    self.sums += [np.nansum(values, dtype=float) for values in columns]
                self.last, self.last_block = np.array([v[-1] for v in columns], float), block
                yield Table({str(index): values for index, values in enumerate(columns)})


def _starts_with_numbering(columns: list[np.ndarray]) -> bool:
    """Survey instruments put a point's number first, and then either axis.

    The numbers may have gaps, start anew or be out of order. A coordinate that is whole where the
    next two are not would come from a grid, and there it or the next one repeats.
    """
    rows = np.stack(columns[:4], axis=1)
    rows = rows[np.isfinite(rows[:, :3]).all(axis=1)]
    if len(rows) < 2 or not holds(np.uint64, rows[:, 0]):
        return False
    # In map coordinates the third column would be an impossible height.
    if np.abs(rows[:, 1:3]).min() > max(1e4, 10 * rows[:, 0].max()):
        return True
    # Two rows tell little, and need a height in the fourth column to bear them out.
    fourth = rows[:, 3]
    if len(rows) == 2 and (holds(np.int32, fourth) or ((fourth >= 0) & (fourth <= 1)).all()):
        return False
    steps = np.diff(rows[:, :2], axis=0)
    if any(holds(np.int64, rows[:, axis]) for axis in (1, 2)):
        counts_up, second_counts_up = (steps > 0).all(axis=0)
        return bool(counts_up and not second_counts_up and len(rows) >= 8)
    changes = (steps != 0).mean(axis=0)
    is_distinct = len(np.unique(rows[:, 0])) >= 0.9 * len(rows)
    return bool(is_distinct or (changes[0] >= 0.9 and changes[1] >= 0.5))


def _check_last_row(path: Path, found: _Pass, dialect: Dialect, names: dict[int, str]) -> None:
    """A spreadsheet's row of totals would be a point far from all the others."""
    if found.last_block is None:
        return
    standard = standard_names(names.values())
    axes = [index for index, name in names.items() if standard[name] in AXES]
    last, others = found.last[axes], found.sums[axes] - found.last[axes]
    is_sum = np.allclose(last, others, rtol=1e-9, atol=0) and (last != np.rint(last)).sum() > 1
    end = Block(found.last_block.numbers[-_LAST_LINES:], found.last_block.lines[-_LAST_LINES:])
    rows = split_rows(end, dialect, pts=is_pts(path))
    named = [any(_TOTAL.fullmatch(cell.strip()) for cell in row) for row in rows.cells]
    # In a column that has such a word throughout, it names no total.
    if named and ((named[-1] and not named[0]) or (is_sum and len(found.first[0]) > 3)):
        raise ValueError(f"line {rows.numbers[-1]} seems to be a row of totals; delete it")


def _names(path: Path, found: _Pass, dialect: Dialect, values: list[np.ndarray]) -> dict[int, str]:
    is_empty = [len(v) > 0 and bool(np.isnan(v).all()) for v in values]
    if dialect.headings:
        names = dict(enumerate(dialect.headings.filled()))
        return {
            i: name for i, name in names.items() if dialect.headings.names[i] or not is_empty[i]
        }
    # A table may start in column B.
    first = next((i for i in range(len(values) - 3) if not is_empty[i]), len(values) - 3)
    has_fourth = len(values) > first + 3 and found.kinds[first + 3] != "U"
    # Semantic3D has the columns of a .pts file, and neither numbers its points.
    is_scan = path.with_suffix(".labels").is_file() or (is_pts(path) and bool(dialect.claimed))
    may_be_numbered = has_fourth and not is_scan
    if dialect.first_row and may_be_numbered and _starts_with_numbering(found.first[first:]):
        raise numbered_rows_error(*dialect.first_row)
    values = values[first : first + 3 if "U" in found.kinds else None]
    named = positional_names(values, pts=is_scan or is_pts(path))
    others = (i for i in range(first + len(named), dialect.width) if not is_empty[i])
    return dict(enumerate(named, first)) | {i: f"column_{i - first + 1}" for i in others}


@remembered
def survey(path: Path, given: Headings | None) -> Survey:
    """Check a whole table. ``given`` replaces the names in the file."""
    dialect = find_dialect(path, given)
    found = _Pass(path, dialect)
    count, sample = summarise(found.tables())
    marks = Numbers(dialect.separator)
    for kind, column_marks in zip(found.kinds, found.marks, strict=True):
        if kind != "U":
            marks.merge(column_marks)
    marks.check()
    if is_pts(path) and dialect.claimed is not None and found.claimed != count:
        raise ValueError(
            f"it is truncated or its count is wrong: {count} points follow a line that claims "
            f"{found.claimed}"
        )
    length, line = found.longest
    if length * count > max(_MOST_PADDING, 20 * path.stat().st_size):
        raise ValueError(f"line {line} has a cell of {length} characters; shorten it")
    values = list(sample.columns.values())
    names = _names(path, found, dialect, values)
    _check_last_row(path, found, dialect, names)
    sample = Table({name: values[i] for i, name in names.items() if found.kinds[i] != "U"})
    return Survey(dialect, tuple(found.kinds), names, count, sample, marks.first_comma is not None)
