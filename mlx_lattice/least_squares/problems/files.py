"""Telling the formats of problem files apart."""

from contextlib import closing
from itertools import chain
from pathlib import Path

import mlx.core as mx

from mlx_lattice._util.files import PathLike
from mlx_lattice.least_squares.problems.bal import BundleAdjustment
from mlx_lattice.least_squares.problems.g2o import PoseGraph
from mlx_lattice.least_squares.problems.text import FileError, quoted, read_lines


def read_problem(path: PathLike, dtype: mx.Dtype = mx.float64) -> BundleAdjustment | PoseGraph:
    """Read a BAL or g2o file, which may be compressed as ``.bz2`` or ``.gz``.

    Args:
        path: A name with ``.g2o`` is g2o. Otherwise a file that starts with a number is BAL.
        dtype: ``mx.float64``, which runs on the CPU, or ``mx.float32``, which runs on MLX's default
            device.

    Returns:
        The problem, at the values in the file. Its ``solve`` method minimises it in place.

    Raises:
        ValueError: The file is malformed; the message gives the line.
    """
    if not (isinstance(dtype, mx.Dtype) and dtype in (mx.float32, mx.float64)):
        raise ValueError(f"dtype is {dtype!r}; pass mx.float64 or mx.float32.")
    file = Path(path)
    with closing(read_lines(file)) as lines:
        first = next(lines, None)
        if first is None:
            raise ValueError(f"{file} is empty; pass a BAL or g2o file.")
        number, (start, *_) = first
        if ".g2o" in file.name.lower() or start.upper().startswith(("VERTEX", "EDGE", "FIX")):
            return PoseGraph(file, chain([first], lines), dtype)
        if start[0].isalpha():
            raise FileError(
                file,
                number,
                f"unknown record {quoted(start)}. A BAL file starts with three counts and a g2o "
                "file with a record; start a comment with #.",
            )
        return BundleAdjustment(file, chain([first], lines), dtype)
