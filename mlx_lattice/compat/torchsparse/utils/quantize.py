"""Turning points into voxels."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.compat.arrays import floored, on_host
from mlx_lattice.compat.hosted import distinct_sorted
from mlx_lattice.engine.points import floats_per_axis

__all__ = ["sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """Find the distinct voxels ``floor(coords / voxel_size)`` of some points, in sorted order.

    Args:
        coords: ``(P, 3)`` positions.
        voxel_size: The size of a voxel, as one number or one for each axis.
        return_index: Also return the first point of each voxel.
        return_inverse: Also return the voxel of each point.

    Returns:
        The ``(N, 3)`` voxels, followed by what was asked for. The results are NumPy arrays, unless
        ``coords`` is an MLX one.
    """
    points = on_host(coords)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"coords must have shape (N, 3), got {points.shape}.")
    cells = floored(
        points / np.array(floats_per_axis(voxel_size, 3, "voxel_size", positive=True)), "coords"
    )
    index, inverse = distinct_sorted(cells)
    results: list[Any] = [cells[index], *[index] * return_index, *[inverse] * return_inverse]
    if isinstance(coords, mx.array):
        results = [mx.array(result) for result in results]
    return results[0] if len(results) == 1 else tuple(results)
