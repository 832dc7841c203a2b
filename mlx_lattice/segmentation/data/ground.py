"""The ground of the one-channel feature ``height``, from the lowest point of each voxel column.

Version 1 model folders use it. ``terrain.py`` makes the feature that training now chooses.
"""

import numpy as np

from mlx_lattice.segmentation.data.voxels import unique_rows

# These define the feature "height", so stored models depend on them.
COLUMN = 16  # voxels a side
_WINDOW = 6  # columns a side, around a corner
_QUANTILE = 0.2  # low enough to pass under roofs, high enough to pass over stray echoes

_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
_BATCH = 20_000


def _keys(columns: np.ndarray) -> np.ndarray:
    return (columns[..., 0].astype(np.int64) << 32) + columns[..., 1]


def corner_levels(columns: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """The ground level at the four corners of each ``(N, 2)`` column, which may repeat."""
    distinct, inverse = unique_rows(columns.astype(np.int64))
    floors = np.full(len(distinct), np.inf)
    np.minimum.at(floors, inverse, lowest)
    corners, corner_of = unique_rows((distinct[:, None] + _CORNERS).reshape(-1, 2))
    keys = _keys(distinct)
    window = _keys(np.indices((_WINDOW, _WINDOW)).reshape(2, -1).T - _WINDOW // 2)
    levels = np.empty(len(corners))
    for start in range(0, len(corners), _BATCH):
        wanted = _keys(corners[start : start + _BATCH])[:, None] + window
        found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        present = keys[found] == wanted
        nearby = np.sort(np.where(present, floors[found], np.inf), axis=1)
        rank = (_QUANTILE * present.sum(axis=1)).astype(int)
        levels[start : start + _BATCH] = nearby[np.arange(len(nearby)), rank]
    return levels[corner_of.reshape(-1, 4)][inverse]


def ground_level(xyz: np.ndarray, corners: np.ndarray, voxel_size: float) -> np.ndarray:
    """Interpolate between the ``(N, 4)`` corner levels of each point's column."""
    u, v = (xyz[:, axis] / voxel_size / COLUMN for axis in (0, 1))
    u, v = u - np.floor(u), v - np.floor(v)
    near = corners[:, 0] + u * (corners[:, 1] - corners[:, 0])
    far = corners[:, 2] + u * (corners[:, 3] - corners[:, 2])
    return near + v * (far - near)
