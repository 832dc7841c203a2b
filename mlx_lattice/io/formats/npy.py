"""NumPy's .npy: a matrix with a row for each point, or named records."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from mlx_lattice.io.headings import ASK_FOR_COLUMNS, Headings, require_width
from mlx_lattice.io.names import positional_names
from mlx_lattice.io.pieces import Pieces, spans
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


def array_pieces(path: Path, name: Callable[[np.ndarray], Columns]) -> Pieces:
    """The rows of the file's array, under the names that ``name`` gives each piece."""
    count = len(load_array(path))

    def tables() -> Iterator[Table]:
        for rows in spans(count):
            # A map of its own for each piece, since the pages of one would stay in memory.
            yield Table(name(np.array(load_array(path)[rows])))

    return Pieces(tables, Layout("npy"), count)


def check_matrix(array: np.ndarray) -> None:
    """Refuse an array that is no matrix with a row for each point."""
    if array.ndim != 2 or not 3 <= array.shape[1] <= 1024 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"its array has shape {array.shape} and type {array.dtype}; points are numbers of "
            "shape (N, 3) or wider, x, y and z first"
        )


def matrix_names(shape: tuple[int, ...], values: Sequence[np.ndarray]) -> list[str]:
    """Names for the columns of a matrix that comes without any."""
    if 3 <= shape[0] <= _USUAL_COLUMNS < shape[1] and 4 * shape[0] < shape[1]:
        raise ValueError(
            f"its array has shape {shape}; transpose it to a row for each point, or "
            f"{ASK_FOR_COLUMNS}"
        )
    return positional_names(values)


def read(path: Path, headings: Headings | None = None) -> Pieces:
    array = load_array(path)
    layout = Layout("npy", units=headings.units() if headings else None)
    if fields := array.dtype.names:
        names = headings.filled() if headings else list(fields)
        if headings:
            require_width(headings, len(fields))

        def named(rows: np.ndarray) -> Columns:
            return dict(zip(names, columns_of(rows.reshape(-1)).values(), strict=True))

        if array.ndim != 1:
            return Pieces.of(Table(named(np.array(array)), layout))
        return array_pieces(path, named).with_layout(layout)
    check_matrix(array)
    if headings:
        require_width(headings, array.shape[1])
        names = headings.filled()
    else:
        numbered = array_pieces(path, lambda rows: {str(i): v for i, v in enumerate(rows.T)})
        names = matrix_names(array.shape, list(numbered.sample.columns.values()))
    pieces = array_pieces(path, lambda rows: dict(zip(names, rows.T, strict=True)))
    return pieces.with_layout(layout)


def write(path: Path, pieces: Pieces) -> None:
    """A plain matrix if that reads back under the same names, or else named records."""
    sample = pieces.sample
    values = list(sample.columns.values())
    same_type = all(v.ndim == 1 and v.dtype == values[0].dtype for v in values)
    is_plain = same_type and len(values) <= _USUAL_COLUMNS
    is_plain = is_plain and list(sample.columns) == positional_names(values)
    dtype = sample.rows(slice(0)).records().dtype
    if dtype.hasobject:
        raise ValueError("a field holds Python objects, which only a pickle could store")
    # NumPy writes the header, and leaves a hole for the rows.
    shape = (pieces.count, len(values)) if is_plain else (pieces.count,)
    start = np.lib.format.open_memmap(path, "w+", dtype[0] if is_plain else dtype, shape).offset
    with path.open("r+b") as file:
        file.seek(start)
        for table in pieces:
            file.write(table.records().astype(dtype).tobytes())
