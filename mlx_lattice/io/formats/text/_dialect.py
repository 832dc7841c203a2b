"""How a table is written, as far as the lines up to its first row of points tell."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mlx_lattice.io.formats.text._cells import (
    BLANK,
    SEPARATORS,
    filled_cells,
    is_comment,
    is_error,
    is_number,
    is_value,
)
from mlx_lattice.io.headings import ASK_FOR_COLUMNS, BRACKETS, Headings, require_width
from mlx_lattice.io.lines import read_lines
from mlx_lattice.io.names import AXES, has_axes, is_axis, is_standard, standard_names
from mlx_lattice.io.units import ANY_UNIT, Units, both_units, unit_named

_Line = tuple[int, str]

_PREAMBLE_LINES = 1000
_RASTER = re.compile(r"\s*(ncols|nrows|north:)\s+[-\d.]+\s*", re.IGNORECASE)
_UNIT_REMARK = re.compile(
    rf"(?:^\W*|\b(?:length|linear|coordinate)\s+)units?\W+({ANY_UNIT})\W*$|"
    rf"\b(?:coordinates|x\W+y\W+z)\s+(?:are\s+)?in\s+({ANY_UNIT})\W*$",
    re.IGNORECASE,
)
_REMARK = re.compile(r'\s+#(?=[^"]*$)')


@dataclass(frozen=True)
class Dialect:
    """What is known of a table at its first row of points.

    Attributes:
        separator: A space stands for any run of white space.
        width: The number of columns.
        headings: Their names, if the file or the user gives them.
        header_line: The number of the line that names them in the file, or 0.
        first_row: The first row of points and its number. A table without any has none.
        claimed: The count of points that stands on a line of its own.
        units: Those that the file or the user states.
    """

    separator: str
    width: int
    headings: Headings | None = None
    header_line: int = 0
    first_row: _Line | None = None
    claimed: int | None = None
    units: Units | None = None


def header_cells(line: str, separator: str) -> list[str]:
    """A header's cells. A unit in brackets stays with its name, whatever it holds."""
    notes = (found[0] for found in BRACKETS.finditer(line))
    cells = filled_cells(BRACKETS.sub("\0", line.replace("\0", "").lstrip("#/% ")), separator)
    return [re.sub("\0", lambda _: next(notes, ""), cell) for cell in cells]


def as_header(line: str) -> Headings | None:
    """The headings on a line, if they include the three axes."""
    options = (Headings.of(header_cells(line, separator)) for separator in SEPARATORS)
    return next((headings for headings in options if has_axes(headings.names)), None)


def without_remark(line: str, separator: str, width: int | None) -> tuple[str, str]:
    """A row, and the comment after it. A ``#`` may also start an error, or be part of a text."""
    for found in _REMARK.finditer(line):
        row, remark = line[: found.start()], line[found.start() :]
        cells, rest = filled_cells(row, separator), filled_cells(remark, separator)
        if (is_error(rest[0]) and len(cells) != width) or len(cells) < (width or 3):
            continue
        if is_value(cells[-1]) or len(filled_cells(line, separator)) > len(cells):
            return row, remark
    return line, ""


def has_position(cells: list[str], headings: Headings) -> bool:
    """Whether these cells are a full row, with numbers under the axes."""
    standard = standard_names(headings.names)
    pairs = zip(headings.names, cells, strict=False)
    axes = [cell for name, cell in pairs if standard[name] in AXES]
    return len(cells) <= len(headings) and len(axes) == 3 and all(map(is_value, axes))


def is_marked_row(line: str, separator: str, headings: Headings | None) -> bool:
    """Whether a line is a row whose first cell is a name such as ``#12``, and not a comment."""
    if not headings or standard_names(headings.names)[headings.names[0]] in AXES:
        return False
    is_name = re.match(r'\s*"?#[^\s#]', line) is not None
    return is_name and has_position(filled_cells(line, separator), headings)


def _as_row(line: str, headings: Headings | None, *, is_given: bool) -> str | None:
    """The separator under which ``line`` is a row of points. Named columns may hold anything."""
    for separator in SEPARATORS:
        cells = filled_cells(line, separator)
        values = [is_value(cell) for cell in cells if cell]
        is_named = headings is not None and not is_given
        if headings and len(cells) == len(headings) and any(values) and is_named:
            return separator
        if headings and has_position(cells, headings):
            return separator
        if sum(values) >= 3 and (is_named or all(values[:3])):
            return separator
    return None


def _check_title(number: int, line: str, separator: str, width: int, *, is_named: bool) -> None:
    """The line above the rows must not be a broken row, or a header that lacks an axis."""
    cells = filled_cells(line, separator)
    numbers = sum(map(is_number, cells))
    if numbers >= 2 and (numbers == len(cells) or len(cells) == width):
        raise ValueError(f"line {number} is neither a title nor a full row of numbers: {line!r}")
    names = Headings.of(header_cells(line, separator)).names
    is_header = separator != " " or any(is_standard(name) or is_axis(name) for name in names)
    if len(names) == width and all(names) and is_header and not is_named:
        raise ValueError(
            f"line {number} names the columns {', '.join(header_cells(line, separator))}; call "
            f"three of them x, y and z, or {ASK_FOR_COLUMNS}"
        )


def _stated_units(headings: Headings | None, lines: list[_Line], separator: str) -> Units | None:
    """From the names, from a row of units or other names above the points, or from a remark."""
    units = headings.units() if headings else None
    for _, line in reversed(lines):
        cells = header_cells(line, separator)
        if headings and 3 <= len(cells) <= len(headings):
            only_unit = re.compile(rf"\W*(?:{ANY_UNIT})\W*", re.IGNORECASE)
            pairs = zip(cells, Headings.of(cells).notes, strict=True)
            units = units or headings.units([c if only_unit.fullmatch(c) else n for c, n in pairs])
        if remark := _UNIT_REMARK.search(line.strip(BLANK)):
            units = units or both_units(unit_named(remark[1] or remark[2]), None)
    return units


class _Preamble:
    """The lines above a table's first row of points."""

    def __init__(self, given: Headings | None) -> None:
        self.given = given
        self.lines: list[_Line] = []
        self.headings: Headings | None = None
        self.header_line, self.header_is_comment = 0, False
        self.title: _Line | None = None
        self.claimed: int | None = None

    def separator_of(self, line: str) -> str | None:
        """That of the first row of points, if this line is it."""
        headings = self.given or self.headings
        if is_comment(line):
            marked = (s for s in SEPARATORS if is_marked_row(line, s, headings))
            return next(marked, None)
        # A header among the comments may be a remark that happens to mention the axes.
        is_given = bool(self.given) or self.header_is_comment
        return None if as_header(line) else _as_row(line, headings, is_given=is_given)

    def add(self, number: int, line: str) -> None:
        """Take in a line that is no row of points."""
        self.lines.append((number, line))
        commented = is_comment(line)
        if _RASTER.fullmatch(line):
            raise ValueError(
                "it is a raster of heights, not a table of points; convert it with "
                "'gdal_translate -of XYZ'"
            )
        if header := as_header(line):
            if self.headings is None or self.header_is_comment or not commented:
                self.headings, self.header_line, self.header_is_comment = header, number, commented
        elif commented:
            return
        elif line.strip(BLANK).isdecimal():
            self.claimed = int(line.strip(BLANK))
        elif self.headings and not self.header_is_comment and re.search(r"\d", line):
            raise ValueError(
                f"line {number} is no row of numbers under the header on line "
                f"{self.header_line}: {line!r}"
            )
        else:
            self.title = (number, line)

    def dialect(self, first_row: _Line | None, separator: str) -> Dialect:
        """What these lines and the first row tell."""
        headings, header_line = self.headings, self.header_line
        named = self.given or headings
        width = len(named or AXES)
        if first_row:
            row, _ = without_remark(first_row[1], separator, len(named) if named else None)
            found = len(filled_cells(row, separator))
            if headings and self.header_is_comment and len(headings) != found:
                headings, header_line = None, 0
            if self.given and (found > width or row.count(separator) < width - 1 > found - 1):
                require_width(self.given, found)
            width = len(self.given or headings or range(found))
            if self.title and not headings:
                _check_title(*self.title, separator, width, is_named=bool(self.given))
                is_header = len(header_cells(self.title[1], separator)) == width
                header_line = self.title[0] if self.given and is_header else 0
        headings = self.given or headings
        if headings and (name := headings.repeated()):
            raise ValueError(f"line {header_line} names two columns '{name}'; rename one")
        units = _stated_units(headings, self.lines, separator)
        units = units or (self.headings.units() if self.headings else None)
        return Dialect(separator, width, headings, header_line, first_row, self.claimed, units)


def numbered_rows_error(number: int, line: str) -> ValueError:
    """For a table without a header whose rows start with a point's number or name."""
    return ValueError(
        f"line {number} ({line[:60]!r}) seems to start with a point number; name the columns in a "
        "header or with --columns, such as id,x,y,z or id,northing,easting,elevation"
    )


def filled_lines(path: Path) -> Iterator[_Line]:
    """The lines that hold more than separators."""
    return ((number, line) for number, line in read_lines(path) if line.strip(BLANK))


def find_dialect(path: Path, given: Headings | None) -> Dialect:
    """Read up to the first row of points. ``given`` replaces the names in the file."""
    lines, preamble = filled_lines(path), _Preamble(given)
    for number, line in itertools.islice(lines, _PREAMBLE_LINES):
        if "\0" in line.rstrip("\0"):
            raise ValueError("it is not text in UTF-8, nor in UTF-16 with a byte-order mark")
        if separator := preamble.separator_of(line):
            return preamble.dialect((number, line), separator)
        preamble.add(number, line)
    title = preamble.title
    cells = (filled_cells(title[1], separator) for separator in SEPARATORS) if title else ()
    if title and not preamble.headings and any(sum(map(is_number, c[1:4])) == 3 for c in cells):
        raise numbered_rows_error(*title)
    if next(lines, None) or (title and not preamble.headings):
        where = f", and line {title[0]} reads {title[1][:60]!r}" if title else ""
        raise ValueError(f"no row of three numbers is in its first {_PREAMBLE_LINES} lines{where}")
    if preamble.headings is None and preamble.claimed is None:
        raise ValueError("it is empty")
    return preamble.dialect(None, ",")


def is_table(path: Path) -> bool:
    """Whether a text file is meant as a table of points, sound or not, rather than as notes."""
    try:
        lines = [line for _, line in itertools.islice(filled_lines(path), _PREAMBLE_LINES)]
    except ValueError:
        return False
    if any(map(_RASTER.fullmatch, lines[:2])):
        return False
    for line, separator in itertools.product(lines, SEPARATORS):
        cells = [cell.strip(BLANK) for cell in line.split(separator)]
        numbers = sum(map(is_number, cells))
        # A sentence has spaces too, but more words than numbers.
        if numbers >= 3 and (separator != " " or 2 * numbers >= sum(map(bool, cells))):
            return True
    return any(map(as_header, lines))
