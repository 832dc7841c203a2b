"""Reading and writing the lines of a problem file, compressed or not."""

import bz2
import gzip
import math
import zlib
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

from mlx_lattice._util.files import atomic_path

Line = tuple[int, list[str]]
"""A line's number, from 1, and its fields."""

MAX_LINE_LENGTH = 1 << 24
MAX_EMPTY_LINES = 100_000
_OPENERS: dict[str, Any] = {".bz2": bz2.open, ".gz": gzip.open}


class FileError(ValueError):
    """A fault at a known line of a file."""

    def __init__(self, path: Path, line: int, fault: str) -> None:
        super().__init__(f"{path}, line {line}: {fault}")
        self._parts = path, line, fault

    def __reduce__(self) -> Any:
        return type(self), self._parts


def _open(path: Path, mode: str, encoding: str) -> IO[str]:
    return _OPENERS.get(path.suffix.lower(), open)(path, mode, encoding=encoding)


def read_lines(path: Path) -> Generator[Line, None, None]:
    """The lines that hold anything but a ``#`` comment, one at a time."""
    number = latest = 0
    with _open(path, "rt", "utf-8-sig") as stream:
        try:
            while text := stream.readline(MAX_LINE_LENGTH + 1):
                number += 1
                if len(text) > MAX_LINE_LENGTH:
                    raise FileError(path, number, f"longer than {MAX_LINE_LENGTH} characters.")
                if fields := text.partition("#")[0].split():
                    latest = number
                    yield number, fields
                elif number - latest > MAX_EMPTY_LINES:
                    raise FileError(path, number, f"over {MAX_EMPTY_LINES} empty lines in a row.")
        except UnicodeDecodeError:
            raise ValueError(
                f"{path} is not UTF-8 text. Save it as UTF-8 or, if it is compressed, end its name "
                "in .bz2 or .gz."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise ValueError(
                f"{path} is damaged or cut short after line {number}: {error}."
            ) from None


def write_lines(path: Path, lines: Iterable[Sequence[Any]]) -> None:
    """Write each line's fields, with numbers in full precision."""
    with atomic_path(path) as scratch, _open(scratch, "wt", "utf-8") as stream:
        stream.writelines(" ".join(map(str, fields)) + "\n" for fields in lines)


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
