"""NumPy's .npz: an array of positions, and an array for each field."""

import zipfile
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats.npy import check_header, check_matrix, matrix_names
from mlx_lattice.io.names import AXES, CHANNELS, is_standard
from mlx_lattice.io.pieces import Pieces
from mlx_lattice.io.table import Columns, Layout, Table, columns_of, standard_columns

_POINT_KEYS = ("xyz", "points", "coords", "coord", "pos", "positions", "vertices", "arr_0")
_COLOUR_KEYS = ("color", "colors", "colour", "colours")
_DEFLATE_MAX_RATIO = 1032


def _point_columns(array: np.ndarray) -> Columns:
    if array.dtype.names:
        return columns_of(array.reshape(-1))
    check_matrix(array)
    return dict(zip(matrix_names(array.shape, list(array.T)), array.T, strict=True))


def read(path: Path) -> Pieces:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            stored = min(member.compress_size, path.stat().st_size)
            ratio = _DEFLATE_MAX_RATIO if member.compress_type else 1
            with archive.open(member) as file:
                check_header(file, min(member.file_size, stored * ratio))
    with np.load(path) as archive:
        arrays = dict(archive)
    key = next((key for known in _POINT_KEYS for key in arrays if key.lower() == known), None)
    points = _point_columns(arrays.pop(key)) if key else {}
    count = len(standard_columns(Table({**points, **arrays}))["x"])
    others = {}
    for name, values in arrays.items():
        if values.ndim in (1, 2) and len(values) == count:
            is_colour = name.lower() in _COLOUR_KEYS and values.shape[1:] == (3,)
            points["rgb" if is_colour else name] = (
                values[:, 0] if values.shape[1:] == (1,) else values
            )
        elif is_standard(name) or name.lower() == "labels":
            raise ValueError(f"its array '{name}' has shape {values.shape}, for {count} points")
        else:
            others[name] = values
    return Pieces.of(Table(points, Layout("npz", (key, others))))


def write(path: Path, pieces: Pieces) -> None:
    table = pieces.whole()
    key, others = table.layout.details if table.layout.format == "npz" else ("xyz", {})
    arrays = {**others, **table.columns}
    for name, parts in ((key, AXES), ("rgb", CHANNELS)):
        if name and name not in arrays and set(parts) <= arrays.keys():
            arrays[name] = np.stack([arrays.pop(part) for part in parts], axis=1)
    if odd := [name for name in arrays if not name.isprintable()]:
        raise ValueError(f".npz cannot hold the field name {odd[0]!r}; rename it, or write .npy")
    # np.savez would take a field named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, values, allow_pickle=False)
