"""Finding and reading the rows of a PLY file's elements."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from mlx_lattice.io.formats.ply._header import Element, Header, read_header
from mlx_lattice.io.lines import Block, read_blocks, typed_rows
from mlx_lattice.io.pieces import remembered, require_no_more
from mlx_lattice.io.table import require_bytes

_RUN_BYTES = 1 << 17
_LONGEST_LIST = 9999


class Body(NamedTuple):
    """A file's header, its vertices, and where its rows and its vertices start and end."""

    header: Header
    vertex: Element
    start: int
    vertex_start: int
    vertex_end: int


def _truncated(element: Element) -> ValueError:
    return ValueError(
        f"it is truncated: it has fewer than {element.count} rows of '{element.name}'"
    )


def _next_row_type(file: BinaryIO, element: Element, size: int) -> np.dtype:
    """The type of the binary row at the file's position, which is left as it is."""
    start, lengths = file.tell(), {}
    for name, dtype, length in element.properties:
        count = 1
        if length is not None:
            data = file.read(length.itemsize).ljust(length.itemsize, b"\0")
            count = lengths[name] = int(np.frombuffer(data, length)[0])
        if not 0 <= count * dtype.itemsize <= size - file.tell():
            raise _truncated(element)
        file.seek(count * dtype.itemsize, 1)
    file.seek(start)
    return element.row_type(lengths)


def binary_runs(path: Path, start: int, element: Element) -> Iterator[np.ndarray]:
    """An element's rows, in runs whose lists are equally long."""
    size, left, wanted = path.stat().st_size, element.count if element.properties else 0, 8
    with path.open("rb") as file:
        while left:
            file.seek(start)
            dtype = _next_row_type(file, element, size)
            count = min(left, wanted, _RUN_BYTES // dtype.itemsize + 1)
            data = file.read(count * dtype.itemsize)
            if not len(rows := np.frombuffer(data, dtype, len(data) // dtype.itemsize)):
                raise _truncated(element)
            for name in (name for name in dtype.names or () if name.endswith("\n")):
                rows = rows[: (rows[name] != rows[name][0]).argmax() or None]
            yield rows
            start, left, wanted = start + rows.nbytes, left - len(rows), 8 * len(rows)


def _binary_end(path: Path, start: int, element: Element) -> int:
    if all(column.length is None for column in element.properties):
        return start + element.count * element.row_type({}).itemsize
    return start + sum(rows.nbytes for rows in binary_runs(path, start, element))


def _text_end(path: Path, start: int, element: Element) -> int:
    # In Latin-1 a character is a byte, so lengths add up to a place in the file.
    with path.open(encoding="latin-1", newline="") as file:
        file.seek(start)
        left = element.count if element.properties else 0
        while left:
            if not (lines := list(itertools.islice(file, min(left, 1024)))):
                raise _truncated(element)
            start += sum(map(len, lines))
            left -= len(lines) - sum(map(str.isspace, lines))
    return start


def _after_empty_line(path: Path, start: int, spare: int) -> int:
    """Where binary rows start, if the ``spare`` bytes are a line end before them and not after."""
    if spare not in (1, 2):
        return start
    line_end = b"\r\n"[-spare:]
    with path.open("rb") as file:
        file.seek(start)
        before = file.read(spare)
        file.seek(-spare, 2)
        return start + spare if before == line_end != file.read() else start


@remembered
def find_body(path: Path) -> Body:
    """Walk through the elements, and refuse a file that has other rows than its header counts."""
    header, start = read_header(path)
    names = [element.name.lower() for element in header.elements]
    if "vertex" not in names:
        raise ValueError("it has no 'vertex' element")
    index = names.index("vertex")
    vertex, size = header.elements[index], path.stat().st_size
    least = sum(
        element.count
        * (2 * len(element.properties) if header.is_text else element.row_type({}).itemsize)
        for element in header.elements
    )
    require_bytes(size - start + header.is_text, least, vertex.count)
    start = start if header.is_text else _after_empty_line(path, start, size - start - least)
    places = [start]
    for element in header.elements:
        places.append((_text_end if header.is_text else _binary_end)(path, places[-1], element))
    require_bytes(size - start, places[-1] - start, vertex.count)
    if places[-1] == places[index + 1] and not header.is_text:
        require_no_more(path, places[-1], vertex.row_type({}).itemsize, vertex.count)
    elif places[-1] == places[index + 1]:
        blocks = read_blocks(path, places[-1])
        rows = (line.split() for block in blocks for line in block.lines if line.strip())
        if len(next(rows, ())) == len(vertex.properties):
            raise ValueError(
                f"its header counts {vertex.count} points, and more follow; correct the count"
            )
    return Body(header, vertex, start, places[index], places[index + 1])


def _text_row_type(line: str, element: Element) -> np.dtype:
    cells, lengths, place = line.split(), {}, 0
    for name, _, length in element.properties:
        if length is not None and place < len(cells):
            lengths[name] = min(abs(int(float(cells[place]))), _LONGEST_LIST)
        place += 1 + lengths.get(name, 0)
    return element.row_type(lengths)


def text_runs(path: Path, start: int, element: Element) -> Iterator[np.ndarray]:
    """The rows of an element whose lists, if it has any, are equally long."""
    left, dtype = element.count, None
    for block in read_blocks(path, start) if left else ():
        rows = [row for row in zip(*block, strict=True) if row[1].strip()][:left]
        if rows:
            dtype = dtype or _text_row_type(rows[0][1], element)
            yield typed_rows(Block([n for n, _ in rows], [line for _, line in rows]), dtype)
        if not (left := left - len(rows)):
            break
