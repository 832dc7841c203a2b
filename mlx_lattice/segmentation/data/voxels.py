"""Voxels of float64 points, in NumPy, so that a loading thread can make them."""

import math

import numpy as np

# Far enough inside int64 for sums, and inside int32 once divided into columns.
_LIMIT = 2**34


def voxel_indices(xyz: np.ndarray, voxel_size: float) -> np.ndarray:
    """``floor(xyz / voxel_size)`` as int64."""
    if not (voxel_size > 0 and math.isfinite(voxel_size)):
        raise ValueError(f"The voxel size is {voxel_size}; it must be a positive number.")
    cells = np.floor(xyz / voxel_size)
    if cells.size and max(-cells.min(), cells.max()) >= _LIMIT:
        raise ValueError(
            f"A coordinate of {np.abs(xyz).max():g} is too far out for voxels of {voxel_size:g}; "
            "remove stray points, or use larger voxels."
        )
    return cells.astype(np.int64)


def bounds(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest value; NumPy reduces a narrow axis 0 far more slowly."""
    return np.array([c.min() for c in rows.T]), np.array([c.max() for c in rows.T])


def unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct integer rows in sorted order, and each row's place among them."""
    if not len(rows):
        return rows, np.empty(0, np.int64)
    low, high = bounds(rows)
    shape = (high - low + 1).tolist()
    if math.prod(shape) >= 2**63:
        distinct, inverse = np.unique(rows, axis=0, return_inverse=True)
        return distinct, inverse.reshape(-1)
    keys, inverse = np.unique(
        np.ravel_multi_index(tuple((rows - low).T), shape), return_inverse=True
    )
    return np.stack(np.unravel_index(keys, shape), axis=1) + low, inverse


def network_coords(voxels: np.ndarray, stride: int = 1) -> np.ndarray:
    """int32 coordinates of one batch item, moved near zero by a whole number of strides."""
    coords = np.zeros((len(voxels), 4), np.int32)
    if len(voxels):
        low, high = bounds(voxels)
        if (high - low).max() >= 2**30:
            raise ValueError(
                f"The cloud spans {(high - low).max()} voxels; remove stray points, or use "
                "larger voxels."
            )
        coords[:, 1:] = voxels - low // stride * stride
    return coords


def voxel_means(values: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """The float32 mean of the ``(N, C)`` values in each voxel."""
    counts = np.bincount(inverse)
    means = np.empty((len(counts), values.shape[1]), np.float32)
    for channel, column in enumerate(values.T):
        means[:, channel] = np.bincount(inverse, column) / counts
    return means
