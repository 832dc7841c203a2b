"""Filters on 2-D float32 rasters in which NaN marks an empty cell."""

from collections.abc import Sequence

import numpy as np

_AXES, _DIAGONALS = ((0, 1), (1, 0)), ((1, 1), (1, -1))
_ROUNDS_OF_SMOOTHING = 3
# How much a plane's fit listens to the next coarser scale, which decides only where it has no data.
_COARSER_WEIGHT = 0.002


def _along(
    raster: np.ndarray, radius: int, pick: np.ufunc, directions: Sequence[tuple[int, int]]
) -> np.ndarray:
    """``pick`` along a line in each direction in turn. The line doubles with each pass."""
    for dx, dy in directions:
        done = 0
        while done < radius:
            step = min(done + 1, radius - done)
            first, last = slice(None, -step), slice(step, None)
            pairs = {0: (slice(None), slice(None)), 1: (first, last), -1: (last, first)}
            here, there = zip(pairs[dx], pairs[dy], strict=True)
            result = raster.copy()
            pick(result[here], raster[there], out=result[here])
            pick(result[there], raster[here], out=result[there])
            raster, done = result, done + step
    return raster


def spread(raster: np.ndarray, radius: int, pick: np.ufunc) -> np.ndarray:
    """The least (``np.fmin``) or greatest (``np.fmax``) value in an octagon around each cell."""
    cut = radius * 3 // 10
    return _along(_along(raster, radius - 2 * cut, pick, _AXES), cut, pick, _DIAGONALS)


def opening(raster: np.ndarray, radius: int) -> np.ndarray:
    """The raster without whatever rises from it and is narrower than the octagon."""
    lowest = spread(raster, radius, np.fmin)
    lowest[np.isnan(raster)] = np.nan
    return spread(lowest, radius, np.fmax)


def blur(raster: np.ndarray) -> np.ndarray:
    """Smooth the last two axes, which have no empty cells, with the weights 1, 2, 1."""
    rows = raster + raster
    rows[..., 1:, :] += raster[..., :-1, :]
    rows[..., :-1, :] += raster[..., 1:, :]
    rows[..., 0, :] += raster[..., 0, :]
    rows[..., -1, :] += raster[..., -1, :]
    both = rows + rows
    both[..., 1:] += rows[..., :-1]
    both[..., :-1] += rows[..., 1:]
    both[..., 0] += rows[..., 0]
    both[..., -1] += rows[..., -1]
    both /= 16
    return both


def _halve(raster: np.ndarray) -> np.ndarray:
    """The sum of each two by two cells."""
    rows = raster[..., ::2, :].copy()
    rows[..., : raster.shape[-2] // 2, :] += raster[..., 1::2, :]
    both = rows[..., ::2].copy()
    both[..., : raster.shape[-1] // 2] += rows[..., 1::2]
    return both


def _double(raster: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return blur(raster.repeat(2, -1).repeat(2, -2))[..., : shape[-2], : shape[-1]]


def fill(raster: np.ndarray) -> np.ndarray:
    """Interpolate the empty cells smoothly, from coarse to fine. With no data, they become 0."""
    is_empty = np.isnan(raster)
    if is_empty.all() or not is_empty.any():
        return np.nan_to_num(raster)
    with np.errstate(invalid="ignore"):
        coarse = _halve(np.where(is_empty, 0, raster)) / _halve((~is_empty).astype(np.float32))
    filled = np.where(is_empty, _double(fill(coarse), raster.shape), raster)
    for _ in range(_ROUNDS_OF_SMOOTHING):
        filled = np.where(is_empty, blur(filled), raster)
    return filled


def plane_gradients(
    xx: np.ndarray, xy: np.ndarray, yy: np.ndarray, xz: np.ndarray, yz: np.ndarray
) -> np.ndarray:
    """The gradients along x and y of least-squares planes, from their points' covariances."""
    return np.array([xz * yy - yz * xy, yz * xx - xz * xy]) / (xx * yy - xy * xy)


def trend(raster: np.ndarray, levels: int) -> np.ndarray:
    """At each cell, the plane that fits the data within a few times ``2**levels`` cells."""
    has_data = ~np.isnan(raster)
    if not has_data.any():
        return np.zeros_like(raster)
    columns, rows = np.indices(raster.shape, dtype=float)
    x, y, z = columns * has_data, rows * has_data, np.where(has_data, raster, 0.0)
    sums, shapes = np.stack([has_data, x, y, z, x * x, x * y, y * y, x * z, y * z]), []
    for _ in range(levels):
        shapes.append(sums.shape)
        sums = _halve(sums)

    def widen(sums: np.ndarray) -> np.ndarray:
        if sums[0].size == 1:
            return sums
        return blur(blur(sums)) + _COARSER_WEIGHT * _double(widen(_halve(sums)), sums.shape)

    sums = widen(sums)
    x, y, z, xx, xy, yy, xz, yz = sums[1:] / sums[0]
    # Adding 1 makes the plane level across data that lie on a line.
    xx, xy, yy, xz, yz = xx - x * x + 1, xy - x * y, yy - y * y + 1, xz - x * z, yz - y * z
    a, b = plane_gradients(xx, xy, yy, xz, yz)
    planes = np.stack([z - a * x - b * y, a, b])
    for shape in reversed(shapes):
        planes = _double(planes, shape)
    return (planes[0] + planes[1] * columns + planes[2] * rows).astype(np.float32)


def regions(raster: np.ndarray, step: float) -> np.ndarray:
    """Number the regions in which each cell is within ``step`` of a neighbour."""
    cells = np.arange(raster.size).reshape(raster.shape)
    down, across = (np.abs(np.diff(raster, axis=axis)) < step for axis in (0, 1))
    first = np.concatenate([cells[:-1][down], cells[:, :-1][across]])
    second = np.concatenate([cells[1:][down], cells[:, 1:][across]])
    roots = cells.ravel()
    # Union-find on all the edges at once.
    while len(first):
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while ((further := roots[roots]) != roots).any():
            roots = further
        first, second = roots[first], roots[second]
        first, second = first[first != second], second[first != second]
    return roots.reshape(raster.shape)


class Places:
    """Positions at which rasters are read. Cell ``(i, j)`` spans ``[i, i + 1) × [j, j + 1)``."""

    def __init__(self, xy: np.ndarray, shape: tuple[int, ...]) -> None:
        """The positions must lie at least half a cell inside the raster."""
        x, y = xy.T
        self.cells = x.astype(np.intp) * shape[1] + y.astype(np.intp)
        i, j = (x - 0.5).astype(np.intp), (y - 0.5).astype(np.intp)
        u, v = (x - 0.5 - i).astype(np.float32), (y - 0.5 - j).astype(np.float32)
        first = i * shape[1] + j
        self._corners = (first, first + 1, first + shape[1], first + shape[1] + 1)
        self._weights = ((1 - u) * (1 - v), (1 - u) * v, u * (1 - v), u * v)

    def nearest(self, raster: np.ndarray) -> np.ndarray:
        """The value of each position's own cell."""
        return raster.take(self.cells)

    def linear(self, raster: np.ndarray) -> np.ndarray:
        """The values interpolated between the cells' centres."""
        a, b, c, d = (raster.take(i) * w for i, w in zip(self._corners, self._weights, strict=True))
        return a + b + c + d
