"""A PLY file's header.

plyfile takes only ASCII names and 32-bit integers, and cannot read a file a piece at a time.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mlx_lattice.io.lines import KEEP_BYTES
from mlx_lattice.io.table import require_distinct

_USUAL_SIZE, _LIMIT = 1 << 14, 1 << 20
_ORDERS: dict[str, Literal["=", "<", ">"]] = {
    "ascii": "=",
    "binary_little_endian": "<",
    "binary_big_endian": ">",
}
_TYPES = {
    "char": "int8", "uchar": "uint8", "short": "int16", "ushort": "uint16", "int": "int32",
    "uint": "uint32", "float": "float32", "double": "float64", "int64": "int64", "uint64": "uint64",
}  # fmt: skip
_TYPE_NAMES = {numpy: ply for ply, numpy in _TYPES.items()}


class Property(NamedTuple):
    """A column. A list has the type of its ``length`` too."""

    name: str
    dtype: np.dtype
    length: np.dtype | None = None

    def line(self) -> str:
        """As a header declares it."""
        prefix = "" if self.length is None else f"list {_TYPE_NAMES[self.length.name]} "
        return f"property {prefix}{_TYPE_NAMES[self.dtype.name]} {self.name}"


@dataclass
class Element:
    """A table, such as the vertices or the faces."""

    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    def row_type(self, lengths: dict[str, int]) -> np.dtype:
        """A row in which the lists are this long. The length of ``name`` is ``name\\n``."""
        fields: list[tuple] = []
        for name, dtype, length in self.properties:
            if length is not None:
                fields.append((f"{name}\n", length))
            fields.append((name, dtype, () if length is None else (lengths.get(name, 0),)))
        return np.dtype(fields)


@dataclass
class Header:
    """Its encoding, its lines of ``comment`` and ``obj_info``, and its elements."""

    encoding: str
    notes: list[str]
    elements: list[Element]

    @property
    def is_text(self) -> bool:
        """Whether the rows are lines of text."""
        return self.encoding == "ascii"

    def ordered(self, dtype: np.dtype) -> np.dtype:
        """A type in the file's byte order."""
        return dtype.newbyteorder(_ORDERS[self.encoding])

    def encoded(self) -> bytes:
        """From ``ply`` to ``end_header``."""
        lines = ["ply", f"format {self.encoding} 1.0", *self.notes]
        for element in self.elements:
            lines.append(f"element {element.name} {element.count}")
            lines += map(Property.line, element.properties)
        return "\n".join([*lines, "end_header\n"]).encode(errors=KEEP_BYTES)


def _dtype(word: str, header: Header) -> np.dtype:
    name = _TYPES.get(word.lower(), word.lower())
    if name not in _TYPE_NAMES:
        raise ValueError(f"its header has the unknown type '{word}'")
    return header.ordered(np.dtype(name))


def _take_line(header: Header, line: str) -> bool:
    """Add a line to a header, if it is one that a header may have."""
    keyword, *rest = re.findall(r"[^ \t]+", line) or [""]
    match [keyword.lower(), *rest]:
        case ["comment" | "obj_info", *_]:
            header.notes.append(line.lstrip())
        case ["format", encoding, *_] if encoding.lower() in _ORDERS:
            header.encoding = encoding.lower()
        case ["element", name, count] if header.encoding and count.isdecimal():
            header.elements.append(Element(name, int(count)))
        case ["property", "list", length, kind, *name] if header.elements and name:
            types = _dtype(kind, header), _dtype(length, header)
            header.elements[-1].properties.append(Property(" ".join(name), *types))
        case ["property", kind, *name] if header.elements and name:
            header.elements[-1].properties.append(Property(" ".join(name), _dtype(kind, header)))
        case _:
            return not keyword
    return True


def read_header(path: Path) -> tuple[Header, int]:
    """The header, and where the rows start."""
    with path.open("rb") as file:
        data = file.read(_USUAL_SIZE)
        if not re.search(rb"[\r\n]end_header\r?\n", data):
            data += file.read(_LIMIT - _USUAL_SIZE)
    start = re.match(rb"(?:\xef\xbb\xbf)?\s*ply[ \t]*(\r\n?|\n)", data, re.IGNORECASE)
    # Where lines end in a bare CR, a line feed after the last is the first byte of the rows.
    line_end = rb"\r" if start and start[1] == b"\r" else rb"\r?\n"
    end = re.search(rb"[\r\n][ \t]*end_header[ \t]*(?:%b|\Z)" % line_end, data, re.IGNORECASE)
    if not start or not end:
        raise ValueError("it has no header from 'ply' to 'end_header' in its first megabyte")
    header = Header("", [], [])
    for number, line in enumerate(data[start.end() : end.start()].splitlines(), 2):
        if not _take_line(header, text := line.decode(errors=KEEP_BYTES)):
            raise ValueError(f"line {number} has no place in a PLY header: {text[:80]!r}")
    for element in header.elements:
        require_distinct([column.name for column in element.properties])
    return header, end.end()
