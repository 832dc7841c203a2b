"""Pointcept's scenes: a folder with ``coord.npy``, and a .npy array for each field."""

import re
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats.npy import array_pieces, load_array
from mlx_lattice.io.names import CHANNELS, NORMALS
from mlx_lattice.io.pieces import Pieces
from mlx_lattice.io.table import Columns

POSITIONS = "coord.npy"
_ARRAY = re.compile(r"(color|normal|strength|segment\d*|instance|superpoint|mask|pose)\.npy")
_VECTORS = {"color": CHANNELS, "normal": NORMALS}


def is_array(path: Path) -> bool:
    """Whether this is one of a scene's arrays other than its positions."""
    return bool(_ARRAY.fullmatch(path.name)) and path.with_name(POSITIONS).is_file()


def field_files(positions: Path) -> list[Path]:
    """The arrays beside a scene's positions that have a row for each point."""
    arrays = filter(is_array, sorted(positions.parent.iterdir()))
    return [path for path in arrays if path.stem != "pose"]


def is_in_scene(path: Path) -> bool:
    """Whether this is any array beside a scene's positions, even one that we do not know."""
    positions = path.with_name(POSITIONS)
    is_beside = path.suffix == ".npy" and path != positions and positions.is_file()
    return is_beside and any(map(is_array, path.parent.iterdir()))


def read_field(path: Path) -> Pieces:
    """One array, as columns under our names."""
    shape = load_array(path).shape
    if len(shape) not in (1, 2) or (path.stem in _VECTORS and shape[1:] != (3,)):
        raise ValueError(f"its array has shape {shape}, and needs a row for each point")
    # ScanNet has segment20 and segment200, and the first is its usual benchmark.
    segments = (file for file in field_files(path) if file.stem.startswith("segment"))
    name = "label" if path == next(segments, None) else path.stem

    def columns(values: np.ndarray) -> Columns:
        if name in _VECTORS:
            return dict(zip(_VECTORS[name], values.T, strict=True))
        values = values[:, 0] if values.shape[1:] == (1,) else values
        if name == "label" and values.ndim == 2:
            # ScanNet++ gives a point several classes, the main one first.
            return {name: values[:, 0], path.stem: values}
        return {"intensity" if name == "strength" else name: values}

    return array_pieces(path, columns)
