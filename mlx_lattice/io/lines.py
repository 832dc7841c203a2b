"""The lines of a text file, a block at a time."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webencodings

from mlx_lattice.io.names import AXES, standard_names
from mlx_lattice.io.table import Table, holds, is_near_float32

LINE_LIMIT = 1 << 16
# Bytes that are not UTF-8 become lone surrogates, which are written back as the same bytes.
KEEP_BYTES = "surrogateescape"
# As C libraries on Windows print a number that is not finite.
WINDOWS_NAN = r"[-+]?1[.,]#[A-Z]+0*|[-+]?nan\(\w*\)"

_BLOCK = 1 << 17
_QUOTED = r'"[^"]*(?:""[^"]*)*"'
# A quote that opens a cell, and one that closes it before the same kind of separator.
_QUOTED_CELL = rf"(?<!\S){_QUOTED}(?![^,;|\s])|(?<=[,;|]){_QUOTED}(?! *[^,;|\s])"
_ROW = re.compile(rf'([ \t]*(?:#\s|//|%)[^\r\n]*|(?:{_QUOTED_CELL}|[^\r\n"]+|")*)(?:\r\n?|\n|\Z)')
_WINDOWS_NAN = re.compile(WINDOWS_NAN)
_LINE_END = re.compile(r"\r\n?|\n")


class Block(NamedTuple):
    """Some lines without their ends, and the number of each in the file."""

    numbers: Sequence[int]
    lines: list[str]


def _plain_lines(text: str, number: int, is_last: bool) -> tuple[Block, int, int]:
    """The whole lines in ``text``, where they end, and the number of the next."""
    end = len(text) if is_last else max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1
    lines = text[:end].replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = lines if lines[-1] else lines[:-1]
    return Block(range(number, number + len(lines)), lines), end, number + len(lines)


def _quoted_lines(text: str, number: int, is_last: bool) -> tuple[Block, int, int]:
    """As :func:`_plain_lines`, where a quoted cell may hold a line break."""
    numbers, lines, end = [], [], 0
    for row in _ROW.finditer(text):
        # A quote near the end may close in the next block.
        if row.start() >= len(text) - (0 if is_last else LINE_LIMIT):
            break
        numbers.append(number)
        lines.append(row[1])
        number, end = number + 1 + len(_LINE_END.findall(row[1])), row.end()
    return Block(numbers, lines), end, number


def read_blocks(path: Path, start: int = 0) -> Iterator[Block]:
    """The lines from the byte ``start`` on, however they end."""
    with path.open("rb") as file:
        skipped = (file.read(min(_BLOCK, start - done)) for done in range(0, start, _BLOCK))
        number, left = 1 + sum(part.count(b"\n") or part.count(b"\r") for part in skipped), ""
        data = iter(functools.partial(file.read, _BLOCK), b"")
        texts, _ = webencodings.iter_decode(data, "utf-8", KEEP_BYTES)
        for more in itertools.chain(texts, [""]):
            text = left + more
            split = _quoted_lines if '"' in text else _plain_lines
            block, end, number = split(text, number, not more)
            left = text[end:]
            if max(map(len, block.lines), default=0) >= LINE_LIMIT or len(left) > LINE_LIMIT + 1:
                long = (n for n, line in zip(*block, strict=True) if len(line) >= LINE_LIMIT)
                raise ValueError(
                    f"line {next(long, number)} is longer than {LINE_LIMIT - 1} characters"
                )
            if block.lines:
                yield block


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    for block in read_blocks(path):
        yield from zip(*block, strict=True)


def plain_numbers(lines: Sequence[str], separator: str | None = None) -> np.ndarray | None:
    """A float64 matrix of the lines that are not blank, if they are equal rows of plain numbers."""
    if not any(map(str.strip, lines)):
        return None
    try:
        return np.loadtxt(lines, delimiter=separator, comments=None, ndmin=2)
    except ValueError:
        return None


def number_rows(block: Block, widths: Sequence[int]) -> np.ndarray:
    """A matrix of rows of numbers between spaces. Zeros fill the shorter of the ``widths``."""
    matrix = plain_numbers(block.lines)
    if matrix is not None and matrix.shape[1] in widths:
        return matrix
    rows = []
    for number, line in zip(*block, strict=True):
        try:
            row = [float(cell) for cell in _WINDOWS_NAN.sub("nan", line).split()]
        except ValueError:
            raise ValueError(f"line {number} is no row of numbers: {line[:80]!r}") from None
        if row and len(row) not in widths:
            wanted = " or ".join(map(str, widths))
            raise ValueError(f"line {number} has {len(row)} values, where a row has {wanted}")
        rows += [row] if row else []
    width = max(map(len, rows), default=min(widths))
    return np.array([row + [0] * (width - len(row)) for row in rows]).reshape(-1, width)


def typed_rows(block: Block, dtype: np.dtype) -> np.ndarray:
    """Rows of numbers between spaces, as the records that a header declares.

    An integer may be written as ``255.000000``, but must fit its type.
    """
    sizes = [math.prod(dtype[name].shape) for name in dtype.names or ()]
    matrix, first = number_rows(block, [sum(sizes)]), 0
    records = np.empty(len(matrix), dtype)
    for name, size in zip(dtype.names or (), sizes, strict=True):
        values, kind = matrix[:, first : first + size], dtype[name].base
        if kind.kind in "iu" and kind.itemsize == 8 and (np.abs(values) >= 2**53).any():
            cells = (line.split()[first : first + size] for line in block.lines if line.strip())
            values = np.array([[int(Decimal(cell)) for cell in row] for row in cells], kind)
        if kind.kind in "iu" and not holds(kind, values):
            row = next(index for index, row in enumerate(values) if not holds(kind, row))
            number = [n for n, line in zip(*block, strict=True) if line.strip()][row]
            raise ValueError(
                f"line {number} has {values[row, 0]:.15g} for a value of type {kind.name}"
            )
        with np.errstate(over="ignore"):
            records[name] = values.reshape(-1, *dtype[name].shape)
        first += size
    return records


def with_wide_axes(
    types: dict[str, np.dtype], read: Callable[[dict[str, np.dtype]], Iterable[Table]]
) -> dict[str, np.dtype]:
    """The declared types of a text file's columns, or float64 for axes that float32 would move.

    Writers declare ``float`` and then print every digit of a surveyed position.
    """
    axes = [k for k, v in standard_names(types).items() if v in AXES and types[k] == np.float32]
    wide = types | dict.fromkeys(axes, np.dtype(np.float64))
    for table in read(wide) if axes else ():
        if not all(is_near_float32(table.columns[axis]) for axis in axes):
            return wide
    return types
