"""Cutting a table's lines into cells, and telling what a cell holds."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from mlx_lattice.io.lines import WINDOWS_NAN

SEPARATORS = (";", "\t", "|", ",", " ")
BLANK = ' \t\r\n,;|"\x1a\xa0\ufeff'
COMMENT_MARKS = ("#", "//", "%")

_MISSING = {"", "na", "n/a", "null", "none", "-"}
# What spreadsheets, in any language, and C libraries write for a number that they do not have.
_ERROR = re.compile(
    r"#[¡¿\udca1\udcbf]?[^\s\d,;|\"#!?][^\s,;|\"!?]{1,20}[!?]|#(?:N/?[AVDB]|Н/Д|N\.A\.|GETTING_DATA)|"
    r"#DIV/0|#{3,}|Err:\d{3}|" + WINDOWS_NAN,
    re.IGNORECASE,
)
_SPACES = re.compile(r'(?<!\S)("[^"]*(?:""[^"]*)*")(?!\S)|\s+')
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def split(line: str, separator: str) -> list[str]:
    """A line's cells, without their quotes."""
    if '"' not in line:
        return line.split(None if separator == " " else separator)
    if separator == " ":
        line = _SPACES.sub(lambda found: found[1] or " ", line.strip())
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # A line break that only another separator would have in quotes.
        return [line]


def filled_cells(line: str, separator: str) -> list[str]:
    """A line's cells up to the last that is not empty, without spaces around them."""
    cells = [cell.strip() for cell in split(line, separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_error(cell: str) -> bool:
    """Whether a cell is one such as ``#DIV/0!``."""
    return bool(_ERROR.fullmatch(cell.strip()))


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    try:
        float(cell.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return False
    return "_" not in cell


def is_value(cell: str) -> bool:
    """Whether a cell is a number, or says in so many words that it has none."""
    return is_number(cell) or is_error(cell) or cell.lower() in ("na", "n/a", "null")


def _is_failed_row(cells: list[str]) -> bool:
    if len(cells) < 2 or not is_error(cells[0]):
        return False
    values = [is_value(cell.strip()) for cell in cells if cell.strip().lower() not in _MISSING]
    return sum(values) >= 3 or (all(values) and bool("".join(cells).strip("# ")))


def is_comment(line: str) -> bool:
    """Whether a line starts as a comment does, and not as a row with a failed formula."""
    if not line.lstrip(' \t"').startswith(COMMENT_MARKS):
        return False
    # Nothing but hashes is a banner, unless they fill the cells of a row.
    separators = SEPARATORS if line.strip("# ") else ()
    return not any(_is_failed_row(split(line, separator)) for separator in separators)


class Numbers:
    """Converts columns of cells, and watches that the whole table uses one decimal mark."""

    def __init__(self, separator: str) -> None:
        self.has_point = False
        self.first_comma: tuple[int, str] | None = None
        self._comma_is_decimal = separator == ";"

    def convert(
        self, cells: Sequence[str], lines: Sequence[int], text_ok: bool
    ) -> np.ndarray | None:
        """The numbers in ``cells``, which are on these lines; ``None`` if there is text."""
        together = "".join(cells)
        for dtype in (np.int64, np.float64) if "_" not in together else ():
            try:
                values = np.array(cells, dtype=dtype)
            except (ValueError, OverflowError):
                continue
            self.has_point |= "." in together
            return values
        cleaned = [cell.strip().replace("\u2212", "-") for cell in cells]
        for index, cell in enumerate(cleaned):
            if is_number(cell):
                self._note_mark(lines[index], cell)
            elif cell.lower() in _MISSING or is_error(cell):
                cleaned[index] = "nan"
            elif text_ok:
                return None
            else:
                raise ValueError(f"line {lines[index]} has {cell!r} where a plain number should be")
        return np.array([cell.replace(",", ".") for cell in cleaned], dtype=np.float64)

    def _note_mark(self, line: int, cell: str) -> None:
        self.has_point |= "." in cell
        if "," in cell:
            self.first_comma = self.first_comma or (line, cell)
            self._comma_is_decimal = self._comma_is_decimal or not _GROUPED.fullmatch(cell)

    def merge(self, other: "Numbers") -> None:
        """Take in what was seen in one column."""
        self.has_point |= other.has_point
        self._comma_is_decimal |= other._comma_is_decimal
        self.first_comma = min(filter(None, (self.first_comma, other.first_comma)), default=None)

    def check(self) -> None:
        """Refuse commas that may group thousands."""
        if self.first_comma and (self.has_point or not self._comma_is_decimal):
            number, cell = self.first_comma
            raise ValueError(
                f"line {number} has {cell!r}, whose comma may mark decimals or thousands; "
                "write every number with a decimal point and no grouping"
            )
