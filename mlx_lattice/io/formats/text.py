"""Text tables: .xyz, .txt, .csv and .pts."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlx_lattice.io.names import AXES, CHANNELS, is_standard, positional_names, standard_names
from mlx_lattice.io.table import Layout, Table, split_components

_Line = tuple[int, str]

_SEPARATORS = (";", "\t", "|", ",", " ")
_COMMENT = ("#", "//", "%")
_BLANK = ' \t\r\n,;|"\x1a\xa0\ufeff'
_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-"}
_UNIT = re.compile(r"\s*(\([^()]{0,40}\)|\[[^\[\]]{0,40}\])")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NUMERIC = {
    *AXES, *CHANNELS, "intensity", "return_number", "number_of_returns", "withheld"
}  # fmt: skip
_PREAMBLE_LINES = 1000
_LINE_LIMIT = 1 << 16
_BATCH = 50_000
_NUMBERED_ROWS = 4


@dataclass
class _Dialect:
    """How a table is written, as far as its first lines tell."""

    separator: str
    width: int
    names: list[str] | None = None
    claimed: int | None = None


def _split(lines: list[str], separator: str) -> list[list[str]]:
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
    if len(rows) != len(lines):  # An open quote swallowed the next line.
        rows = [_split([line], separator)[0] for line in lines]
    return rows


def _cells(line: str, separator: str) -> list[str]:
    cells = [cell.strip() for cell in _split([line], separator)[0]]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _as_header(line: str) -> list[str] | None:
    line = _UNIT.sub("", line.lstrip("#/% "))
    for separator in _SEPARATORS:
        names = [name.lower() for name in _cells(line, separator)]
        if set(AXES) <= set(standard_names(names).values()):
            return names
    return None


def _as_data(line: str, names: list[str] | None) -> str | None:
    """The separator under which ``line`` is a row of points. Named columns may hold anything."""
    for separator in _SEPARATORS:
        cells = _cells(line, separator)
        numbers = [_is_number(cell) for cell in cells if cell]
        if names and any(numbers) and len(cells) == len(names):
            return separator
        if sum(numbers) >= 3 and (names or all(numbers[:3])):
            return separator
    return None


def _check_title(number: int, line: str, dialect: _Dialect) -> None:
    """The line above unnamed rows must not be a broken row, or a header that lacks an axis."""
    cells = _cells(line, dialect.separator)
    numbers = sum(map(_is_number, cells))
    if numbers >= 2 and (numbers == len(cells) or len(cells) == dialect.width):
        raise ValueError(f"line {number} is neither a title nor a full row of numbers: {line!r}")
    is_header = dialect.separator != " " or any(map(is_standard, cells))
    if len(cells) == dialect.width and all(cells) and is_header:
        raise ValueError(f"line {number} names the columns {', '.join(cells)}; name x, y and z")


def _find_data(lines: Iterator[_Line]) -> tuple[_Dialect, list[_Line]]:
    """Read up to the first row of points, and return it with the table's dialect."""
    names = claimed = title = None
    header_number, header_is_comment = 0, False
    for number, line in itertools.islice(lines, _PREAMBLE_LINES):
        is_comment = line.lstrip(' "').startswith(_COMMENT)
        if header := _as_header(line):
            if names is None or header_is_comment or not is_comment:
                names, header_number, header_is_comment = header, number, is_comment
        elif is_comment:
            continue
        elif line.strip(_BLANK).isdecimal():
            claimed = int(line.strip(_BLANK))
        elif separator := _as_data(line, names):
            width = len(_cells(_without_comment(line), separator))
            if names and header_is_comment and len(names) != width:
                names = None  # A remark that happens to mention the axes.
            dialect = _Dialect(separator, len(names) if names else width, names, claimed)
            if names:
                _check_names(header_number, names)
            elif title:
                _check_title(*title, dialect)
            return dialect, [(number, line)]
        elif names and not header_is_comment and re.search(r"\d", line):
            raise ValueError(
                f"line {number} is no row of numbers under the header on line {header_number}: "
                f"{line!r}"
            )
        else:
            title = (number, line)
    if next(lines, None) or (title and not names):
        where = f", and line {title[0]} reads {title[1][:60]!r}" if title else ""
        raise ValueError(f"no row of three numbers is in its first {_PREAMBLE_LINES} lines{where}")
    if names is None and claimed is None:
        raise ValueError("it is empty")
    return _Dialect(",", len(names or AXES), names, claimed), []


def _check_names(number: int, names: list[str]) -> None:
    for index, name in enumerate(names):
        if name and name in names[:index]:
            raise ValueError(f"line {number} names two columns '{name}'; rename one")


def _without_comment(line: str) -> str:
    return line.partition(" #")[0] if '"' not in line else line


def _rows(batch: list[_Line], dialect: _Dialect) -> list[list[str]]:
    rows = _split([_without_comment(line) for _, line in batch], dialect.separator)
    for (number, _), row in zip(batch, rows, strict=True):
        while len(row) > dialect.width and not row[-1].strip():
            row.pop()
        if len(row) != dialect.width:
            hint = "; with decimal commas, separate by ';'" if dialect.separator == "," else ""
            raise ValueError(
                f"line {number} has {len(row)} values, where the table has {dialect.width} "
                f"columns{hint if len(row) > dialect.width else ''}"
            )
    return rows


class _Numbers:
    """Converts columns of text, and watches that the whole table uses one decimal mark."""

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.first: dict[str, tuple[int, str]] = {}
        self.comma_is_decimal = separator == ";"

    def convert(self, cells: tuple[str, ...], batch: list[_Line], text_ok: bool) -> np.ndarray:
        for dtype in (np.int64, np.float64):
            try:
                values = np.array(cells, dtype=dtype)
            except (ValueError, OverflowError):
                continue
            if dtype is np.float64:
                self._note(".", cells, batch)
            return values
        cleaned = [cell.strip().replace("\u2212", "-") for cell in cells]
        cleaned = ["nan" if cell.lower() in _MISSING else cell for cell in cleaned]
        for (number, _), cell in zip(batch, cleaned, strict=True):
            if not _is_number(cell):
                if text_ok:
                    return np.array([cell.strip() for cell in cells])
                raise ValueError(f"line {number} has {cell!r} where a plain number should be")
        self._note(".", cells, batch)
        self._note(",", cells, batch)
        self.comma_is_decimal |= any("," in c and not _GROUPED.fullmatch(c) for c in cleaned)
        return np.array([cell.replace(",", ".") for cell in cleaned], dtype=np.float64)

    def _note(self, mark: str, cells: tuple[str, ...], batch: list[_Line]) -> None:
        if mark not in self.first:
            pairs = zip(batch, cells, strict=True)
            if found := next(((line[0], cell) for line, cell in pairs if mark in cell), None):
                self.first[mark] = found

    def check(self) -> None:
        if "," in self.first and ("." in self.first or not self.comma_is_decimal):
            number, cell = self.first[","]
            raise ValueError(
                f"line {number} has {cell!r}, whose comma may mark decimals or thousands; "
                "write every number with a decimal point and no grouping"
            )


def _data_lines(lines: Iterator[_Line], dialect: _Dialect, *, pts: bool) -> Iterator[_Line]:
    for number, line in lines:
        if line.lstrip(' "').startswith(_COMMENT):
            continue
        if pts and dialect.claimed is not None and line.strip().isdecimal():
            dialect.claimed += int(line)  # Each scan of a .pts file starts with its count.
        else:
            yield number, line


def _lines(path: Path) -> Iterator[_Line]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(_LINE_LIMIT), ""), 1):
            if len(line) >= _LINE_LIMIT:
                raise ValueError(f"line {number} is longer than {_LINE_LIMIT} characters")
            if line.strip(_BLANK):
                yield number, line.rstrip("\n")


def is_table(path: Path) -> bool:
    """Whether a text file is meant as a table of points, sound or not, rather than as notes."""
    with path.open("rb") as file:
        start = file.read(_LINE_LIMIT)
    lines = start.decode(json.detect_encoding(start[:4]), errors="replace").splitlines()
    for line in lines:
        for separator in _SEPARATORS:
            cells = [cell.strip(_BLANK) for cell in line.split(separator)]
            numbers = sum(map(_is_number, cells))
            # A sentence has spaces too, but more words than numbers.
            if numbers >= 3 and (separator != " " or 2 * numbers >= sum(map(bool, cells))):
                return True
    return any(map(_as_header, lines))


def read(path: Path) -> Table:
    pts = path.suffix.lower() == ".pts"
    lines = _lines(path)
    dialect, first = _find_data(lines)
    data = _data_lines(itertools.chain(first, lines), dialect, pts=pts)
    standard = list(standard_names(dialect.names or ()).values())
    if dialect.names:
        renamed = dict(zip(dict.fromkeys(dialect.names), standard, strict=True))
        text_ok = [renamed[name] not in _NUMERIC for name in dialect.names]
    else:
        cells = _cells(first[0][1], dialect.separator) if first else ["0"] * dialect.width
        text_ok = [i > 2 and not _is_number(cell) for i, cell in enumerate(cells[: dialect.width])]
    numbers = _Numbers(dialect.separator)
    parts: list[list[np.ndarray]] = [[] for _ in range(dialect.width)]
    while batch := list(itertools.islice(data, _BATCH)):
        for index, column in enumerate(zip(*_rows(batch, dialect), strict=True)):
            parts[index].append(numbers.convert(column, batch, text_ok[index]))
    numbers.check()
    values = [np.concatenate(part) if part else np.empty(0) for part in parts]
    if pts and dialect.claimed not in (None, len(values[0])):
        raise ValueError(
            f"it is truncated or its count is wrong: {len(values[0])} points follow a line "
            f"that claims {dialect.claimed}"
        )
    if first and not dialect.names:
        _check_numbering(values, *first[0])
    return Table(_named(values, dialect.names, pts=pts), Layout("text", dialect.separator))


def _check_numbering(values: list[np.ndarray], number: int, line: str) -> None:
    """Survey instruments put a point's number first, and then either axis."""
    kinds, first = "".join(column.dtype.kind for column in values[:4]), values[0]
    if kinds == "ifff" and len(first) >= _NUMBERED_ROWS and (np.diff(first) == 1).all():
        raise ValueError(
            f"line {number} ({line[:60]!r}) seems to start with a point number; add a header that "
            "names the columns, such as id,x,y,z or id,northing,easting,elevation"
        )


def _named(values: list[np.ndarray], names: list[str] | None, *, pts: bool) -> dict:
    def is_empty(column: np.ndarray) -> bool:
        return column.dtype.kind == "f" and len(column) > 0 and bool(np.isnan(column).all())

    if names is None:
        while len(values) > 3 and is_empty(values[0]):  # A table that starts in column B.
            values = values[1:]
        numeric = all(column.dtype.kind != "U" for column in values)
        names = positional_names(values if numeric else values[:3], pts=pts)
    pairs = enumerate(itertools.zip_longest(names, values), 1)
    return {name or f"column_{i}": v for i, (name, v) in pairs if name or not is_empty(v)}


def _as_text(values: np.ndarray) -> list[str]:
    if values.dtype.kind in "fiu":
        # Through Python's float, whose shortest form reads back as the same number.
        return list(map(repr, values.tolist()))
    # A spreadsheet would run a cell that starts like a formula.
    return [f"'{cell}" if cell[:1] in tuple("=+-@\t\r") else cell for cell in values.astype(str)]


def write(path: Path, table: Table) -> None:
    suffix = path.suffix.lower()
    separator = "," if suffix == ".csv" else " "
    if table.layout.format == "text" and suffix in (".csv", ".txt"):
        separator = table.layout.details if table.layout.details != " " else separator
    columns = split_components(table.columns)
    values = list(columns.values())
    numeric = all(column.dtype.kind in "fiu" for column in values)
    implied = numeric and list(columns) == positional_names(values, pts=suffix == ".pts")
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator="\n")
        if suffix == ".pts":
            file.write(f"{len(table)}\n")
        if suffix in (".csv", ".txt") or not implied or not len(table):
            file.write("" if suffix in (".csv", ".txt") else "# ")
            writer.writerow(_as_text(np.array(list(columns))))
        for start in range(0, len(table), _BATCH):
            writer.writerows(
                zip(*(_as_text(v[start : start + _BATCH]) for v in values), strict=True)
            )
