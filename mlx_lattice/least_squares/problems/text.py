"""Reading and writing the lines of a problem file, compressed or not."""

import bz2
import gzip
import math
import re
import zlib
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from mlx_lattice._util.files import atomic_path
from mlx_lattice.least_squares.errors import FileError

Line = tuple[int, list[str], str]
"""A line's number, from 1, its fields before any ``#`` comment, and its whole text."""

MAX_LINE_LENGTH = 1 << 24
MAX_EMPTY_LINES = 100_000
_OPENERS: dict[str, Any] = {".bz2": bz2.open, ".gz": gzip.open}
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = (
    "this is not UTF-8 text. Save the file as UTF-8 or, if it is compressed, end its name in .bz2 "
    "or .gz."
)


def _open(path: Path, mode: str, encoding: str) -> IO[str]:
    # A comment in another encoding keeps its bytes.
    opener = _OPENERS.get(path.suffix.lower(), open)
    return opener(path, mode, encoding=encoding, errors="surrogateescape")


def read_lines(path: Path) -> Generator[Line, None, None]:
    """Every line, one at a time."""
    number = latest = length = 0
    with _open(path, "rt", "utf-8-sig") as stream:
        try:
            while text := stream.readline(MAX_LINE_LENGTH + 1):
                number, length = number + 1, length + len(text)
                if length > MAX_LINE_LENGTH:
                    fault = f"longer than {MAX_LINE_LENGTH} characters, with any comments above it."
                    raise FileError(path, number, fault)
                content = text.partition("#")[0]
                if "\0" in content or (not content.isascii() and _UNDECODED.search(content)):
                    raise FileError(path, number, _NOT_TEXT)
                if fields := content.split():
                    latest, length = number, 0
                elif number - latest > MAX_EMPTY_LINES:
                    raise FileError(path, number, f"over {MAX_EMPTY_LINES} empty lines in a row.")
                yield number, fields, text.removesuffix("\n")
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(
                f"{path} is damaged or cut short after line {number}: {error}."
            ) from None


def joined(fields: Sequence[Any], replaced: str = "") -> str:
    """A line with numbers in full precision, and the comment of the line that it replaces."""
    _, sign, comment = replaced.partition("#")
    return " ".join(map(str, [*fields, sign + comment] if sign else fields))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    with atomic_path(path) as scratch, _open(scratch, "wt", "utf-8") as stream:
        stream.writelines(f"{line}\n" for line in lines)


def quoted(field: str) -> str:
    return repr(field if len(field) <= 40 else f"{field[:40]}…")


def numbers(path: Path, line: int, fields: Sequence[str], largest: float) -> list[float]:
    """The fields as numbers no larger than the problem's dtype can hold."""
    values = []
    for field in fields:
        try:
            # Python would read 1_0 as 10.
            values.append(float(field.replace("_", "?")))
        except ValueError:
            advice = "Separate numbers by spaces, and write decimals with a point."
            raise FileError(path, line, f"{quoted(field)} is not a number. {advice}") from None
        if not abs(values[-1]) <= largest:
            where = " in float32; use float64" if math.isfinite(values[-1]) else ""
            raise FileError(path, line, f"{quoted(field)} is a non-finite number{where}.")
    return values


def integer(path: Path, line: int, field: str, meaning: str) -> int:
    """The field as an integer of at most 20 digits."""
    digits = field[1:] if field[0] in "+-" else field
    if not (digits.isdecimal() and len(digits) <= 20):
        raise FileError(path, line, f"{meaning} must be an integer, but is {quoted(field)}.")
    return int(field)
