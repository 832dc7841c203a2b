"""PLY, through plyfile."""

from pathlib import Path

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.names import AXES
from mlx_lattice.io.table import (
    Layout,
    Table,
    columns_of,
    require_bytes,
    require_numbers,
    split_components,
    standard_columns,
)

_HEADER_LIMIT = 1 << 20
_TYPE_BYTES = {
    **dict.fromkeys([b"short", b"ushort", b"int16", b"uint16"], 2),
    **dict.fromkeys([b"int", b"uint", b"float", b"int32", b"uint32", b"float32"], 4),
    **dict.fromkeys([b"double", b"float64"], 8),
}


def _check_size(path: Path) -> None:
    """plyfile allocates every element at the size that the header gives."""
    with path.open("rb") as file:
        header, end, _ = file.read(_HEADER_LIMIT).partition(b"end_header")
    if not header.startswith(b"ply") or not end:
        raise ValueError("it has no header from 'ply' to 'end_header' in its first megabyte")
    is_text, count, points, needed = False, 0, 0, 0
    for line in header.splitlines():
        match line.split():
            case [b"format", encoding, *_]:
                is_text = encoding == b"ascii"
            case [b"element", name, number]:
                count = abs(int(number))
                points = int(number) if name == b"vertex" else points
            case [b"property", b"list", kind, *_] | [b"property", kind, _]:
                needed += count * (2 if is_text else _TYPE_BYTES.get(kind, 1))
    require_bytes(path.stat().st_size - len(header + end), needed, points)


def read(path: Path) -> Table:
    _check_size(path)
    ply = require("plyfile", extra="io").PlyData.read(str(path), mmap="r")
    if "vertex" not in ply:
        raise ValueError("it has no 'vertex' element")
    columns = columns_of(ply["vertex"].data)
    for name, values in columns.items():
        if values.dtype == object:
            if len({len(row) for row in values}) > 1:
                raise ValueError(f"its vertex property '{name}' is a list of varying length")
            columns[name] = np.array(values.tolist())
    return Table(columns, Layout("ply", ply))


def _storable(name: str, values: np.ndarray) -> np.ndarray:
    """PLY has no 64-bit integers and no half precision."""
    if values.dtype == np.float16:
        return values.astype(np.float32)
    if values.dtype.kind == "f" or values.dtype.itemsize < 8:
        return values
    for dtype in (np.int32, np.uint32, np.float64):
        if np.array_equal(values.astype(dtype).astype(values.dtype), values):
            return values.astype(dtype)
    raise ValueError(f"PLY cannot hold the 64-bit integers of '{name}'; write .pcd or .npz")


def write(path: Path, table: Table) -> None:
    plyfile = require("plyfile", extra="io")
    require_numbers(table.columns, "PLY")
    columns = {k: _storable(k, v) for k, v in split_components(table.columns).items()}
    elements = [plyfile.PlyElement.describe(Table(columns).records(), "vertex")]
    notes = {}
    if table.layout.format == "ply":
        source = table.layout.details
        notes = {"comments": source.comments, "obj_info": source.obj_info}
        # Faces index vertices, so they hold only while the vertices are the file's own.
        if _same_points(table, Table(columns_of(source["vertex"].data))):
            elements += [element for element in source.elements if element.name != "vertex"]
    plyfile.PlyData(elements, byte_order="<", **notes).write(str(path))


def _same_points(table: Table, source: Table) -> bool:
    ours, theirs = standard_columns(table), standard_columns(source)
    return all(np.array_equal(ours[axis], theirs[axis], equal_nan=True) for axis in AXES)
