"""Telling the formats of problem files apart."""

from contextlib import closing
from itertools import chain
from pathlib import Path

import mlx.core as mx

from mlx_lattice._util.files import PathLike
from mlx_lattice.least_squares.errors import FileError
from mlx_lattice.least_squares.problems.bal import BundleAdjustment
from mlx_lattice.least_squares.problems.edge_errors import CONVENTIONS
from mlx_lattice.least_squares.problems.g2o import PoseGraph
from mlx_lattice.least_squares.problems.records import is_tag
from mlx_lattice.least_squares.problems.text import quoted, read_lines


def read_problem(
    path: PathLike, dtype: mx.Dtype = mx.float64, *, convention: str = "g2o"
) -> BundleAdjustment | PoseGraph:
    """Read a BAL, g2o or TORO file, which may be compressed as ``.bz2`` or ``.gz``.

    Args:
        path: A name with ``.g2o`` is a pose graph. Otherwise a file that starts with a number
            is BAL.
        dtype: ``mx.float64``, which runs on the CPU, or ``mx.float32``, which runs on MLX's default
            device.
        convention: Whose errors the edges of a pose graph have. ``"g2o"`` takes the translation and
            the angle, or the quaternion's vector part; ``"gtsam"`` takes the logarithm.

    Returns:
        The problem, at the values in the file. Its ``solve`` method minimises it in place.

    Raises:
        ValueError: The file is malformed; the message gives the line.
    """
    if not (isinstance(dtype, mx.Dtype) and dtype in (mx.float32, mx.float64)):
        raise ValueError(f"dtype is {dtype!r}; pass mx.float64 or mx.float32.")
    if convention not in CONVENTIONS:
        raise ValueError(f"convention is {convention!r}; pass 'g2o' or 'gtsam'.")
    file, head = Path(path), []
    with closing(read_lines(file)) as lines:
        for number, fields, text in lines:
            head.append((number, fields, text))
            if fields:
                break
        else:
            raise ValueError(f"{file} is empty; pass a BAL, g2o or TORO file.")
        start = fields[0]
        if ".g2o" in file.name.lower() or is_tag(start):
            return PoseGraph(file, chain(head, lines), dtype, convention)
        if start[0].isalpha():
            raise FileError(
                file,
                number,
                f"unknown record {quoted(start)}. A BAL file starts with three counts and a pose "
                "graph with a record; start a comment with #.",
            )
        return BundleAdjustment(file, chain(head, lines), dtype)
