"""NumPy's .npy: a matrix with a row for each point, or named records."""

import math
from pathlib import Path
from typing import IO

import numpy as np

from mlx_lattice.io.names import positional_names
from mlx_lattice.io.table import Columns, Layout, Table, columns_of, require_bytes

_USUAL_COLUMNS = 16


def check_header(file: IO[bytes], size: int) -> None:
    """Refuse a pickle, or an array larger than the ``size`` bytes that should hold it."""
    formats = np.lib.format
    version = formats.read_magic(file)
    read = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save plain arrays")
    require_bytes(size - file.tell(), math.prod(shape) * dtype.itemsize, (*shape, 1)[0])


def load_array(path: Path) -> np.ndarray:
    """The file's array, mapped rather than read into memory."""
    with path.open("rb") as file:
        check_header(file, path.stat().st_size)
    return np.load(path, mmap_mode="r")


def point_columns(array: np.ndarray) -> Columns:
    """Name the columns of a matrix of points, or of an array of records."""
    if array.dtype.names:
        return columns_of(array.reshape(-1))
    if array.ndim != 2 or not 3 <= array.shape[1] <= 1024 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"its array has shape {array.shape} and type {array.dtype}; points are numbers of "
            "shape (N, 3) or wider, x, y and z first"
        )
    if len(array) == 3 and array.shape[1] > _USUAL_COLUMNS:
        raise ValueError(f"its array has shape {array.shape}; transpose it to a row for each point")
    values = list(array.T)
    return dict(zip(positional_names(values), values, strict=True))


def read(path: Path) -> Table:
    return Table(point_columns(load_array(path)), Layout("npy"))


def write(path: Path, table: Table) -> None:
    """A plain matrix if that reads back under the same names, or else named records."""
    values = list(table.columns.values())
    same_type = all(v.ndim == 1 and v.dtype == values[0].dtype for v in values)
    is_plain = same_type and list(table.columns) == positional_names(values)
    with path.open("wb") as file:
        np.save(file, np.stack(values, axis=1) if is_plain else table.records())
