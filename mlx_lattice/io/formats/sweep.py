"""The .bin sweeps of KITTI, nuScenes and mmdetection3d: rows of floats, with no header."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats._sweep_rows import (
    are_float32,
    has_rings,
    other_width,
    row_width,
    value_type,
)
from mlx_lattice.io.headings import ASK_FOR_COLUMNS, Headings
from mlx_lattice.io.names import AXES, positional_names, standard_names
from mlx_lattice.io.pieces import Pieces, read_records
from mlx_lattice.io.table import Layout, Table, columns_of, is_near_float32, require_numbers

_KITTI = ("x", "y", "z", "intensity")
_NUSCENES = (*_KITTI, "ring")
_NO_FLOATS = "it holds neither float32 nor float64 positions"


def _unnamed_columns(path: Path, kind: str | None) -> list[str]:
    if kind is None:
        raise ValueError(f"{_NO_FLOATS}; {ASK_FOR_COLUMNS}")
    if path.stat().st_size < 4:
        return list(_NUSCENES if path.name.lower().endswith(".pcd.bin") else _KITTI)
    width = row_width(path, kind)
    if width == 5 and has_rings(path, kind):
        return list(_NUSCENES)
    numbered = np.dtype([(str(index), kind) for index in range(width)])
    if width > 5 and path.stat().st_size % numbered.itemsize == 0:
        return positional_names(list(_rows(path, numbered).sample.columns.values()))
    return positional_names([np.empty(0)] * width)


def _named_columns(path: Path, kind: str | None, headings: Headings) -> list[str]:
    names = headings.filled()
    axes = [i for i, name in enumerate(standard_names(names).values()) if name in AXES]
    # Another column may hold bits, as a packed colour does.
    if kind is None and not are_float32(path, len(names), axes):
        raise ValueError(f"{_NO_FLOATS} where --columns has them; convert it, or save .npy")
    if path.stat().st_size >= 4 and (width := other_width(path, kind or "<f4", len(names))):
        raise ValueError(
            f"its values show rows of {width}, and --columns names {len(names)}; name each "
            f"column, with _ for one that needs no name, or save rows of {len(names)} as .npy"
        )
    return names


def _row_type(path: Path, headings: Headings | None) -> np.dtype:
    size = path.stat().st_size
    kind = value_type(path) if size >= 4 else "<f4"
    names = _named_columns(path, kind, headings) if headings else _unnamed_columns(path, kind)
    dtype = np.dtype([(name, kind or "<f4") for name in names])
    if size % dtype.itemsize:
        raise ValueError(
            f"it is truncated or not a sweep: {size} bytes is no whole number of {dtype[0].name} "
            f"rows of {', '.join(names)}; if it has other rows, {ASK_FOR_COLUMNS}"
        )
    return dtype


def _rows(path: Path, dtype: np.dtype) -> Pieces:
    count = path.stat().st_size // dtype.itemsize

    def tables() -> Iterator[Table]:
        return (Table(columns_of(records)) for records in read_records(path, 0, dtype, count))

    return Pieces(tables, Layout(), count)


def read(path: Path, headings: Headings | None = None) -> Pieces:
    dtype = _row_type(path, headings)
    layout = Layout("bin", dtype, units=headings.units() if headings else None)
    return _rows(path, dtype).with_layout(layout)


def _written_type(path: Path, sample: Table) -> np.dtype:
    """The rows of the sweep that the table came from, or else KITTI's or nuScenes's."""
    columns, source = sample.columns, sample.layout
    stored = columns.keys() - {"label", "instance"}
    if source.format == "bin" and source.details and stored <= set(source.details.names):
        dtype = source.details
    else:
        is_nuscenes = "ring" in columns or path.name.lower().endswith(".pcd.bin")
        dtype = np.dtype([(name, "<f4") for name in (_NUSCENES if is_nuscenes else _KITTI)])
    # The classes go into a .label file, which has no instances without them.
    beside = ("label", "instance") if "label" in columns else ()
    if extra := [k for k, v in columns.items() if k not in (*dtype.names, *beside) or v.ndim > 1]:
        raise ValueError(f"a .bin sweep cannot hold {', '.join(extra)}; write .ply, .laz or .npz")
    require_numbers(columns, "a .bin sweep")
    axes = (columns[name] for name, ours in standard_names(columns).items() if ours in AXES)
    if dtype[0] == np.float32 and not all(map(is_near_float32, axes)):
        raise ValueError("a .bin sweep is float32, too coarse for these coordinates; write .ply")
    return dtype


def write(path: Path, pieces: Pieces) -> None:
    dtype = _written_type(path, pieces.sample)
    with path.open("wb") as file:
        for table in pieces:
            records = np.zeros(len(table), dtype)
            for name in table.columns.keys() & set(dtype.names or ()):
                records[name] = table.columns[name]
            file.write(records.tobytes())
