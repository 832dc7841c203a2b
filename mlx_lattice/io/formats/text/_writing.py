"""Writing a new table, or a copy of one with some columns changed."""

import codecs
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from mlx_lattice.io.formats.text._cells import BLANK, is_comment
from mlx_lattice.io.formats.text._rows import data_blocks, is_pts, split_rows
from mlx_lattice.io.formats.text._survey import Survey, survey
from mlx_lattice.io.headings import Headings
from mlx_lattice.io.lines import KEEP_BYTES, read_lines
from mlx_lattice.io.names import AXES, positional_names, standard_names
from mlx_lattice.io.pieces import Feed, Pieces
from mlx_lattice.io.table import holds, split_components
from mlx_lattice.io.units import METRES_PER_UNIT, Units

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
# Programs that read the other suffixes expect rows alone, so a header there is a comment.
_WITH_HEADER = (".csv", ".tsv", ".txt")
_FORMULA = tuple("=+-@\t\r")
_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def _open(path: Path, encoding: str = "utf-8") -> TextIO:
    return path.open("w", encoding=encoding, errors=KEEP_BYTES, newline="")


def _harmless(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.startswith(_FORMULA) else text


def _quoted(cells: Iterable[str], separator: str) -> list[str]:
    """With quotes where a cell would not read back without them."""
    special = re.compile(
        r'["#\r\n]|^(?://|%)|' + (r"\s|^$" if separator == " " else re.escape(separator))
    )
    return ['"{}"'.format(c.replace('"', '""')) if special.search(c) else c for c in cells]


def _as_text(values: np.ndarray, separator: str) -> list[str]:
    if values.dtype.kind in "fiu":
        # Through Python's float, whose shortest form reads back as the same number.
        return list(map(repr, values.tolist()))
    return _quoted(map(_harmless, values.astype(str).tolist()), separator)


def _header(headings: Sequence[str], separator: str, *, as_comment: bool) -> str:
    """Names are read without case or brackets, so one that would hide another gets a number."""
    headings, taken = list(headings), set()
    for index, name in enumerate(Headings.of(headings).names):
        headings[index] += f"_{index + 1}" if name and name in taken else ""
        taken.add(name)
    return "# " * as_comment + separator.join(_quoted(map(_harmless, headings), separator)) + "\n"


def _with_units(names: Iterable[str], units: Units | None) -> list[str]:
    """Axes that are not in metres say so."""
    if not units or set(units) == {"metre"} or not set(units) <= METRES_PER_UNIT.keys():
        return list(names)
    notes = dict(zip(AXES, (units[0], *units), strict=True))
    pairs = standard_names(names).items()
    return [f"{name} ({notes[ours]})" if ours in notes else name for name, ours in pairs]


def write(path: Path, pieces: Pieces) -> None:
    suffix, layout = path.suffix.lower(), pieces.layout
    separator = _SEPARATORS.get(suffix, " ")
    if layout.format == "text" and suffix in (".csv", ".txt") and layout.details != " ":
        separator = layout.details
    sample = split_components(pieces.sample.columns)
    headings, values = _with_units(sample, layout.units), list(sample.values())
    numeric = all(column.dtype.kind in "fiu" for column in values)
    implied = numeric and headings == positional_names(values, pts=is_pts(path))
    # A first column of whole numbers could be taken for the points' numbers.
    implied = implied and pieces.count > 0 and (len(values) == 3 or not holds(np.int64, values[0]))
    with _open(path) as file:
        if is_pts(path):
            file.write(f"{pieces.count}\n")
        if suffix in _WITH_HEADER or not implied:
            file.write(_header(headings, separator, as_comment=suffix not in _WITH_HEADER))
        for table in pieces:
            columns = [_as_text(v, separator) for v in split_components(table.columns).values()]
            file.writelines(separator.join(row) + "\n" for row in zip(*columns, strict=True))


def _write_preamble(file: TextIO, source: Path, found: Survey, added: Sequence[str]) -> None:
    """The titles and comments, and the header with the added columns."""
    dialect = found.dialect
    headings = [found.names.get(index, "") for index in range(dialect.width)]
    if dialect.headings and any(dialect.headings.notes):
        headings = [a + b for a, b in zip(headings, dialect.headings.notes, strict=True)]
    elif dialect.units:
        named = iter(_with_units(filter(None, headings), dialect.units))
        headings = [heading and next(named) for heading in headings]
    stop = dialect.first_row[0] if dialect.first_row else float("inf")
    above = dict(itertools.takewhile(lambda line: line[0] < stop, read_lines(source)))
    old = above.get(dialect.header_line)
    as_comment = is_comment(old) if old else source.suffix.lower() not in _WITH_HEADER
    header = _header([*headings, *added], dialect.separator, as_comment=as_comment)
    for number, line in above.items():
        file.write(
            header
            if number == dialect.header_line
            else _harmless(line) * bool(line.strip(BLANK)) + "\n"
        )
    file.write("" if old else header)


def _kept_cells(cells: Iterable[str], separator: str, *, is_text: bool) -> list[str]:
    texts = [cell.strip() for cell in cells]
    if is_text:
        return _quoted(map(_harmless, texts), separator)
    # A number needs quotes only for a decimal comma between commas, or a gap between spaces.
    return [
        cell if cell and separator not in cell else f'"{cell}"' * (separator == " " or bool(cell))
        for cell in texts
    ]


def copy(
    source: Path, path: Path, pieces: Pieces, changed: Collection[str], given: Headings | None
) -> None:
    """Copy a table cell for cell, with its titles and comments, apart from some columns.

    Args:
        source: The table to copy.
        path: Where to.
        pieces: The columns of the copy, for as many of the first rows as they have.
        changed: Those of the source's columns that have new values.
        given: The names that the user gave to the source's columns.
    """
    found = survey(source, given)
    dialect, separator, feed = found.dialect, found.dialect.separator, Feed(pieces)
    places = {name: index for index, name in found.names.items()}
    added = [name for name in feed.take(0).columns if name not in places]
    places.update({name: index for index, name in enumerate(added, dialect.width)})
    with source.open("rb") as start:
        # Excel takes a file for UTF-8 only if it has the mark.
        encoding = "utf-8-sig" if start.read(3).startswith(_MARKS) else "utf-8"
    with _open(path, encoding) as file:
        _write_preamble(file, source, found, added)
        for block in data_blocks(source, dialect):
            rows = split_rows(block, dialect, pts=is_pts(source))
            if len(table := feed.take(len(rows.cells))) < len(rows.cells):
                break
            columns = {
                index: _kept_cells(cells, separator, is_text=found.kinds[index] == "U")
                for index, cells in enumerate(zip(*rows.cells, strict=True))
            }
            for name in dict.fromkeys([*added, *changed]):
                cells = _as_text(table.columns[name], separator)
                if found.has_decimal_commas:
                    cells = _quoted((cell.replace(".", ",") for cell in cells), separator)
                columns[places[name]] = cells
            lines = [separator.join(row) for row in zip(*columns.values(), strict=True)]
            for index, remark in rows.remarks.items():
                lines[index] += remark
            for index in sorted(rows.others, reverse=True):
                lines[index:index] = rows.others[index]
            file.writelines(line + "\n" for line in lines)
        feed.take(1)  # Lets the pieces end, and report labels that are left over.
