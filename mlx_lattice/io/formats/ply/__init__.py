"""PLY. Its vertices are the points, and its other elements are kept as the bytes that they are."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats.ply._body import Body, binary_runs, find_body, text_runs
from mlx_lattice.io.formats.ply._header import Element, Header, Property
from mlx_lattice.io.lines import with_wide_axes
from mlx_lattice.io.names import AXES
from mlx_lattice.io.pieces import Pieces, Span, remembered, write_bytes
from mlx_lattice.io.table import (
    Columns,
    Layout,
    Table,
    holds,
    require_numbers,
    split_components,
    standard_columns,
)

_BINARY = "binary_little_endian"


@dataclass(frozen=True)
class Details:
    """All of a file but its vertices.

    Attributes:
        header: Its header.
        vertex: The element of the header that holds the points.
        before: The rows of the elements before the vertices.
        after: Those after the vertices.
        digest: Of the positions that faces index, where the points may have changed since.
    """

    header: Header
    vertex: Element
    before: bytes | Span = b""
    after: bytes | Span = b""
    digest: bytes | None = None


def _tables(path: Path, body: Body, vertex: Element) -> Iterator[Table]:
    runs = (text_runs if body.header.is_text else binary_runs)(path, body.vertex_start, vertex)
    first = None
    for rows in runs if vertex.count else [np.empty(0, vertex.row_type({}))]:
        first = first or rows.dtype
        for name, _, length in vertex.properties:
            if length is not None and (rows[f"{name}\n"] != first[name].shape[0]).any():
                raise ValueError(f"its vertex property '{name}' is a list of varying length")
        yield Table({column.name: rows[column.name] for column in vertex.properties})


@remembered
def _read_as(path: Path) -> Element:
    """The vertices, with doubles for positions that have more digits than their type holds."""
    body = find_body(path)

    def element(types: dict[str, np.dtype]) -> Element:
        columns = [column._replace(dtype=types[column.name]) for column in body.vertex.properties]
        return replace(body.vertex, properties=columns)

    declared = {column.name: column.dtype for column in body.vertex.properties}
    return element(with_wide_axes(declared, lambda types: _tables(path, body, element(types))))


def read(path: Path) -> Pieces:
    body = find_body(path)
    vertex = _read_as(path) if body.header.is_text else body.vertex
    details = Details(body.header, body.vertex)
    if len(body.header.elements) > 1:
        before = Span.of(path, body.start, body.vertex_start)
        details = replace(details, before=before, after=Span.of(path, body.vertex_end))
    return Pieces(lambda: _tables(path, body, vertex), Layout("ply", details), vertex.count)


def _digest(tables: Iterable[Table]) -> bytes:
    digest = hashlib.blake2b()
    for table in tables:
        columns = standard_columns(table)
        digest.update(np.stack([columns[axis] for axis in AXES], axis=1, dtype=float).tobytes())
    return digest.digest()


def detached(table: Table) -> Layout:
    """The layout of a whole file's table, with its faces in memory."""
    details = table.layout.details
    if isinstance(details.before, Span):
        before, after = (b"".join(span.blocks()) for span in (details.before, details.after))
        details = replace(details, before=before, after=after, digest=_digest(Pieces.of(table)))
    return replace(table.layout, details=details)


def _flat(columns: Columns, declared: dict[str, Property]) -> Columns:
    """A field of several columns stays a list only if it came as one."""
    flat: Columns = {}
    for name, values in columns.items():
        is_list = values.ndim == 2 and name in declared and declared[name].length is not None
        flat.update({name: values} if is_list else split_components({name: values}))
    return flat


def _property(name: str, values: np.ndarray, declared: Property | None, header: Header) -> Property:
    """Standard PLY has no 64-bit integers and no half precision."""
    if declared is None and (name.split() != [name] or name == "list"):
        raise ValueError(f"PLY cannot hold the field name '{name}'; rename it, or write .npz")
    dtype: np.dtype | None = np.dtype("f4") if values.dtype == np.float16 else values.dtype
    was_wide = declared is not None and declared.dtype.name == values.dtype.name
    if values.dtype.kind != "f" and values.itemsize == 8 and not was_wide:
        is_small = len(values) == 0 or max(int(values.max()), -int(values.min())) <= 2**53
        kinds = [kind for kind in ("i4", "u4") if holds(np.dtype(kind), values)] + ["f8"] * is_small
        dtype = np.dtype(kinds[0]) if kinds else None
    if dtype is None:
        raise ValueError(f"PLY cannot hold the 64-bit integers of '{name}'; write .pcd or .npz")
    length = declared.length if declared and values.ndim == 2 else None
    return Property(name, header.ordered(dtype), None if length is None else header.ordered(length))


def _kept(pieces: Pieces) -> Details:
    """What to write besides the points."""
    vertex = Element("vertex", 0)
    if pieces.layout.format != "ply":
        return Details(Header(_BINARY, [], [vertex]), vertex)
    source = pieces.layout.details
    # Faces index vertices, so they hold only while the vertices are the file's own.
    if len(source.header.elements) > 1 and (not source.digest or source.digest == _digest(pieces)):
        return source
    return Details(Header(_BINARY, source.header.notes, [source.vertex]), source.vertex)


def _as_text(records: np.ndarray) -> bytes:
    columns = split_components({name: records[name] for name in records.dtype.names or ()})
    rows = zip(*(map(repr, values.tolist()) for values in columns.values()), strict=True)
    return "".join(" ".join(row) + "\n" for row in rows).encode()


def write(path: Path, pieces: Pieces) -> None:
    require_numbers(pieces.sample.columns, "PLY")
    kept = _kept(pieces)
    declared = {column.name: column for column in kept.vertex.properties}
    sample = _flat(pieces.sample.columns, declared)
    properties = [_property(k, v, declared.get(k), kept.header) for k, v in sample.items()]
    vertex = Element(kept.vertex.name, pieces.count, properties)
    elements = [vertex if element is kept.vertex else element for element in kept.header.elements]
    lengths = {name: values.shape[1] for name, values in sample.items() if values.ndim == 2}
    with path.open("wb") as file:
        file.write(replace(kept.header, elements=elements).encoded())
        write_bytes(file, kept.before)
        for table in pieces:
            records = np.empty(len(table), vertex.row_type(lengths))
            counts = {f"{name}\n": length for name, length in lengths.items()}
            for name, values in {**_flat(table.columns, declared), **counts}.items():
                records[name] = values
            file.write(_as_text(records) if kept.header.is_text else records.tobytes())
        write_bytes(file, kept.after)
