"""Planes through the ground points around each cell of a raster. All lengths are in cells.

A ground surface passes through the points that made it, so it says little about those. Each plane
here leaves its own cell out, which shows how well that cell's point agrees with its neighbours.
Stored models depend on every number in this file.
"""

import numpy as np

from mlx_lattice.segmentation.data.rasters import plane_gradients

# A plane's name, how many neighbours it rests on, and the gradient beyond which they hardly count.
# The last keeps to one side of a cliff.
_KINDS = {"narrow plane": (12, np.inf), "wide plane": (32, np.inf), "own side's plane": (16, 0.2)}
_RADIUS = 8
_FALLBACK_WEIGHT = 1e-3
# This makes a plane level across neighbours that lie on a line.
_LEAST_SPREAD = 0.02
_LEAST_ROUGHNESS = 0.05
_CELLS_AT_ONCE = 1024

CHANNELS = tuple(f"{name}{part}" for name in _KINDS for part in ("", ", in deviations", ", slope"))


def _steps(width: int) -> np.ndarray:
    """From a cell to the others within ``_RADIUS``, nearest first, in a flattened raster."""
    di, dj = np.indices((2 * _RADIUS + 1,) * 2).reshape(2, -1) - _RADIUS
    squares = di * di + dj * dj
    order = np.argsort(squares, kind="stable")[1 : np.count_nonzero(squares <= _RADIUS**2)]
    return (di * width + dj)[order]


def _fit(offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Planes through ``(3, K, N)`` points: z at the origin, two gradients and the deviation."""
    weights = weights / weights.sum(axis=0)
    centre = np.einsum("akn,kn->an", offsets, weights)
    offsets = offsets - centre[:, None]
    (xx, xy, xz), (_, yy, yz), (_, _, zz) = np.einsum("akn,bkn->abn", offsets * weights, offsets)
    a, b = plane_gradients(xx + _LEAST_SPREAD, xy, yy + _LEAST_SPREAD, xz, yz)
    deviation = np.sqrt(np.maximum(zz - a * xz - b * yz, 0))
    return np.stack([centre[2] - a * centre[0] - b * centre[1], a, b, deviation])


class Planes:
    """The planes of some cells.

    Args:
        points: ``(N, 3)``, one in each of those cells, in the raster's own coordinates.
        is_ground: Which of them the planes pass through.
        heights: Their heights above a ground surface, which decides where no ground point is near.
        shape: Of the raster.
    """

    def __init__(
        self, points: np.ndarray, is_ground: np.ndarray, heights: np.ndarray, shape: tuple[int, ...]
    ) -> None:
        self._points = np.ascontiguousarray(points.T, np.float32)
        self._rows = np.zeros(shape, np.int32)
        i, j = points[:, :2].astype(np.intp).T
        self._rows[i, j] = np.arange(len(points))
        ground = np.full(shape, -1, np.int32)
        ground[i, j] = np.where(is_ground, self._rows[i, j], -1)
        ground = np.pad(ground, _RADIUS, constant_values=-1)
        cells = np.ravel_multi_index((i + _RADIUS, j + _RADIUS), ground.shape)
        steps, most = _steps(ground.shape[1]), max(count for count, _ in _KINDS.values())
        self._planes = np.empty((len(_KINDS), 4, len(points)), np.float32)
        for start in range(0, len(points), _CELLS_AT_ONCE):
            some = slice(start, start + _CELLS_AT_ONCE)
            near = ground.take(cells[some, None] + steps)
            nearest = np.argsort(near < 0, axis=1, kind="stable")[:, :most]
            neighbours = np.take_along_axis(near, nearest, axis=1).T
            self._planes[..., some] = self._through(neighbours, some, heights[some])

    def _through(self, neighbours: np.ndarray, some: slice, heights: np.ndarray) -> np.ndarray:
        """Each kind of plane, relative to the cells' points. A neighbour of -1 is none."""
        offsets = self._points.take(neighbours, axis=1) - self._points[:, None, some]
        distances = np.sqrt(offsets[0] ** 2 + offsets[1] ** 2) + 1
        closeness, gradients = (neighbours >= 0) / distances**2, offsets[2] / distances
        offsets = np.insert(offsets, 0, np.outer([0, 0, -1], heights), axis=1)
        planes = []
        for count, steepest in _KINDS.values():
            weights = closeness[:count] / (1 + np.square(np.square(gradients[:count] / steepest)))
            weights = np.insert(weights, 0, _FALLBACK_WEIGHT, axis=0)
            planes.append(_fit(offsets[:, : count + 1], weights))
        return np.array(planes)

    def __call__(self, points: np.ndarray) -> list[np.ndarray]:
        """The values of ``CHANNELS``, for ``(N, 3)`` points in those cells."""
        rows = self._rows[tuple(points[:, :2].astype(np.intp).T)]
        x, y, z = points.T.astype(np.float32) - self._points.take(rows, axis=1)
        values = []
        for level, a, b, deviation in self._planes.take(rows, axis=2):
            height = z - level - a * x - b * y
            in_deviations = height / (deviation + _LEAST_ROUGHNESS)
            values += [height, in_deviations, np.sqrt(a * a + b * b)]
        return values
