"""A table's rows, as cells or as columns of values."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats import s3dis
from mlx_lattice.io.formats.text._cells import (
    BLANK,
    Numbers,
    filled_cells,
    is_comment,
    is_number,
    split,
)
from mlx_lattice.io.formats.text._dialect import Dialect, is_marked_row, without_remark
from mlx_lattice.io.lines import Block, plain_numbers, read_blocks


@dataclass
class Rows:
    """Some lines of a table.

    Attributes:
        numbers: The number of each row's line.
        cells: Each row's cells.
        others: The lines that are no rows, by the index of the row that they stand above.
        remarks: The comments at the ends of rows, by the row's index.
        claimed: The sum of the counts with which a .pts file starts its further scans.
    """

    numbers: list[int] = field(default_factory=list)
    cells: list[list[str]] = field(default_factory=list)
    others: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[int, str] = field(default_factory=dict)
    claimed: int = 0


def data_blocks(path: Path, dialect: Dialect) -> Iterator[Block]:
    """The lines from the first row of points on."""
    if not dialect.first_row:
        return
    first = dialect.first_row[0]
    for numbers, lines in (s3dis.mended_blocks if s3dis.is_room(path) else read_blocks)(path):
        if numbers[-1] >= first:
            start = numbers.index(max(first, numbers[0]))
            yield Block(numbers[start:], lines[start:])


def _is_row(line: str, dialect: Dialect) -> bool:
    if not line.strip(BLANK):
        return False
    if not is_comment(line):
        return True
    # Among numbered rows, one that starts with a mark has been commented out.
    assert dialect.first_row
    has_names = not is_number(filled_cells(dialect.first_row[1], dialect.separator)[0])
    return has_names and is_marked_row(line, dialect.separator, dialect.headings)


def split_rows(block: Block, dialect: Dialect, *, pts: bool) -> Rows:
    """Cut lines into rows of the table's width."""
    rows, separator, width = Rows(), dialect.separator, dialect.width
    for number, line in zip(*block, strict=True):
        is_count = pts and dialect.claimed is not None and line.strip().isdecimal()
        if is_count or not _is_row(line, dialect):
            rows.claimed += int(line) if is_count else 0
            rows.others[len(rows.cells)].append(line)
            continue
        if "#" in line:
            line, rows.remarks[len(rows.cells)] = without_remark(line, separator, width)
        cells = split(line.rstrip("\x1a"), separator)
        while len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) != width:
            hint = "; with decimal commas, separate by ';'" if separator == "," else ""
            raise ValueError(
                f"line {number} has {len(cells)} values, where the table has {width} "
                f"columns{hint if len(cells) > width else ''}"
            )
        rows.numbers.append(number)
        rows.cells.append(cells)
    return rows


def plain_columns(block: Block, dialect: Dialect, kinds: Sequence[str]) -> list[np.ndarray] | None:
    """The quick way, for lines of plain numbers. A column of kind "i" stays one while it can."""
    separator = None if dialect.separator == " " else dialect.separator
    matrix = None if "U" in kinds else plain_numbers(block.lines, separator)
    if matrix is None or matrix.shape[1] != dialect.width:
        return None
    columns = list(matrix.T)
    for index in (index for index, kind in enumerate(kinds) if kind == "i"):
        values = columns[index]
        if not ((values == np.rint(values)) & (np.abs(values) < 2**53)).all():
            return None
        columns[index] = values.astype(np.int64)
    return columns


def read_columns(path: Path, dialect: Dialect, kinds: Sequence[str]) -> Iterator[list[np.ndarray]]:
    """The columns of a table that has been checked, as integers, floats or text by ``kinds``."""
    types = {"i": np.int64, "f": np.float64, "U": np.str_}
    yield [np.empty(0, types[kind]) for kind in kinds]
    numbers = Numbers(dialect.separator)
    for block in data_blocks(path, dialect):
        if columns := plain_columns(block, dialect, kinds):
            yield columns
        elif (rows := split_rows(block, dialect, pts=is_pts(path))).cells:
            yield [
                np.array(
                    [cell.strip() for cell in cells]
                    if kind == "U"
                    else numbers.convert(cells, rows.numbers, text_ok=False),
                    types[kind],
                )
                for kind, cells in zip(kinds, zip(*rows.cells, strict=True), strict=True)
            ]


def is_pts(path: Path) -> bool:
    """Whether each scan of this table starts with its count."""
    return path.suffix.lower() == ".pts"
