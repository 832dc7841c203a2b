"""The feature ``height``: where a point lies relative to several estimates of the ground.

No ground filter suits every landscape, so the network gets strict and lenient ones, the
openings that they are made from, and planes through each cell's neighbours. All lengths here are
in cells. Stored models depend on every number in this file.
"""

import numpy as np

from mlx_lattice.segmentation.data import planes, rasters
from mlx_lattice.segmentation.data.voxels import bounds

_RADII = (1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32)
_SHOWN_RADII = (1, 2, 4, 8, 16, 32)
# A cell is ground if no opening lowers it by more than this much for each cell of its radius.
_STRICT, _USUAL, _LENIENT = 0.1, 0.2, 0.4
_REGION_STEPS, _REGION_PROMINENCE = (0.25, 0.5), 0.15
_BRIDGED_GAP = 6
_TREND_LEVELS = 3
_NEAR_GROUND = 0.3
_STRAY_RADIUS, _STRAY_COMPANY = 6, 3
_LARGEST = 30_000  # Values are kept as float16.

CHANNELS = (
    "ground",
    "smoothed ground",
    "strict ground",
    "lenient ground",
    "ground by regions",
    *(f"opening {radius}" for radius in _SHOWN_RADII),
    "lowest point",
    "slope",
    "prominence",
    "region's ground share",
    "region's area",
    *planes.CHANNELS,
)
REACH = 3 * max(_RADII)
"""Cells further away than this hardly affect a point's values."""


def lowest_points(xyz: np.ndarray, cell: float) -> np.ndarray:
    """The lowest point of each square cell. Of several, the one with the least x, and then y."""
    cells = np.floor(xyz[:, :2] / cell).astype(np.int64)
    low, high = bounds(cells)
    keys = np.ravel_multi_index(tuple((cells - low).T), tuple(high - low + 1))
    floors = np.full(keys.max() + 1, np.inf)
    np.minimum.at(floors, keys, xyz[:, 2])
    rows = np.flatnonzero(xyz[:, 2] == floors[keys])
    rows = rows[np.lexsort((xyz[rows, 1], xyz[rows, 0], keys[rows]))]
    return xyz[rows[np.diff(keys[rows], prepend=-1) > 0]]


def _without_strays(z: np.ndarray) -> np.ndarray:
    """Empty the cells that lie below their surroundings, with hardly any others at their level."""
    is_pit = -rasters.opening(-z, 1) > z + 1
    is_alone = rasters.spread(z, 1, np.fmin) == rasters.spread(z, 1, np.fmax)
    i, j = np.nonzero((is_pit | is_alone | (z == rasters.spread(z, 2, np.fmin))) & ~np.isnan(z))
    di, dj = np.indices((2 * _STRAY_RADIUS + 1,) * 2).reshape(2, -1)
    band = (1 + 0.25 * np.hypot(di - _STRAY_RADIUS, dj - _STRAY_RADIUS)).astype(np.float32)
    padded = np.pad(z, _STRAY_RADIUS, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * _STRAY_RADIUS + 1,) * 2)
    rise = windows[i, j].reshape(len(i), len(band)) - z[i, j, None]
    level, higher, lower = (m.sum(axis=1) for m in (abs(rise) < band, rise > band, rise < -band))
    is_stray = (level <= _STRAY_COMPANY) & (higher > 3 * lower)
    z = z.copy()
    z[i[is_stray], j[is_stray]] = np.nan
    return z


def _open_progressively(z: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each cell's prominence, as in the simple morphological filter of Pingel et al. (2013).

    That is the most by which an opening lies below the one before it, divided by its radius. Some
    of the openings are returned too.
    """
    surface = last = z
    prominence, shown = np.zeros_like(z), []
    for radius in _RADII:
        opened = np.minimum(last, rasters.opening(surface, radius))
        prominence, last = np.fmax(prominence, (last - opened) / radius), opened
        if radius in _SHOWN_RADII:
            shown.append(opened)
    return prominence, shown


class Terrain:
    """Estimates of the ground under some points.

    Args:
        xyz: The points, or just the lowest of each cell. Memory grows with their bounding box.
        cell: The side of a raster cell.
    """

    def __init__(self, xyz: np.ndarray, cell: float) -> None:
        lowest = lowest_points(xyz, cell) / cell
        low, high = bounds(np.floor(lowest[:, :2]))
        self._cell, self._origin = cell, np.append(low - 1, np.median(lowest[:, 2]))
        self._shape = tuple((high - low + 3).astype(int))
        self._lowest_places, self._lowest_z = self._locate(lowest)
        self._floor = self._residuals(np.zeros(self._shape, np.float32))
        is_near = rasters.spread(~np.isnan(self._floor), _BRIDGED_GAP, np.maximum)

        def bridged(z: np.ndarray) -> np.ndarray:
            return np.where(is_near, rasters.fill(z), np.nan)

        # Openings cut into a hillside. Without the trend they do not, but they cut into a cliff's
        # edge instead. So whatever stands out must do so both ways.
        z = _without_strays(self._floor)
        prominence, self._openings = _open_progressively(bridged(z))
        self._trend = rasters.trend(np.where(prominence < _USUAL, z, np.nan), _TREND_LEVELS)
        self._level = _without_strays(self._residuals(self._trend))
        level = bridged(self._level)
        level_prominence, self._level_openings = _open_progressively(level)
        prominence = np.minimum(prominence, level_prominence)

        # The cells of a smooth region vote, which keeps the rim of a terrace with its middle.
        level[~rasters.spread(~np.isnan(self._floor), 1, np.maximum)] = np.nan
        shares = []
        for step in _REGION_STEPS:
            region = rasters.regions(level, step)
            area = np.bincount(region.ravel())[region]
            votes = np.bincount(region.ravel(), (prominence < _REGION_PROMINENCE).ravel())
            shares.append(votes[region] / area)
        ground = self._ground(prominence < _USUAL)
        smooth = rasters.blur(ground)
        others = (prominence < _STRICT, prominence < _LENIENT, shares[0] > 0.5)
        self._grounds = [ground, smooth, *map(self._ground, others)]
        self._facts = [np.hypot(*np.gradient(smooth)), prominence, shares[1], area]
        heights = self._lowest_z - self._lowest_places.linear(ground)
        is_sound = ~np.isnan(self._lowest_places.nearest(self._level))
        is_ground = is_sound & (abs(heights) < _NEAR_GROUND)
        self._planes = planes.Planes(lowest - self._origin, is_ground, heights, self._shape)

    def _locate(self, points: np.ndarray) -> tuple[rasters.Places, np.ndarray]:
        local = points - self._origin
        return rasters.Places(local[:, :2], self._shape), local[:, 2].astype(np.float32)

    def _residuals(self, surface: np.ndarray) -> np.ndarray:
        """How far each cell's lowest point is above a surface, at that point's own position."""
        raster = np.full(self._shape, np.nan, np.float32)
        raster.put(self._lowest_places.cells, self._lowest_z - self._lowest_places.linear(surface))
        return raster

    def _ground(self, is_ground: np.ndarray) -> np.ndarray:
        """A surface through these cells, and through others that turn out to lie close to it."""
        is_sound = ~np.isnan(self._level)
        surface = self._trend + rasters.fill(np.where(is_ground, self._level, np.nan))
        for _ in range(2):
            is_ground = is_sound & (is_ground | (abs(self._residuals(surface)) < _NEAR_GROUND))
            surface = rasters.blur(surface)
            surface += rasters.fill(np.where(is_ground, self._residuals(surface), np.nan))
        return surface

    def __call__(self, xyz: np.ndarray) -> np.ndarray:
        """The float16 values of ``CHANNELS``, for points in the cells that this was made from."""
        places, z = self._locate(xyz / self._cell)
        level = z - places.linear(self._trend)
        openings = zip(self._openings, self._level_openings, strict=True)
        values = [
            *(z - places.linear(ground) for ground in self._grounds),
            *(np.minimum(z - places.nearest(a), level - places.nearest(b)) for a, b in openings),
            z - places.nearest(self._floor),
            *map(places.nearest, self._facts),
            *self._planes(xyz / self._cell - self._origin),
        ]
        return np.stack(values, dtype=np.float32).clip(-_LARGEST, _LARGEST).astype(np.float16).T
