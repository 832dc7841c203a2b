"""Making a labelled site look as if another sensor had seen it, in another landscape or season.

None of these changes looks at the classes. All lengths are in cells of the terrain.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlx_lattice.segmentation.data import rasters
from mlx_lattice.segmentation.data.features import Feature, channels_of, has_normals
from mlx_lattice.segmentation.data.labels import UNLABELLED
from mlx_lattice.segmentation.data.scene import Patch
from mlx_lattice.segmentation.data.terrain import CHANNELS, Terrain, lowest_points
from mlx_lattice.segmentation.data.voxels import bounds
from mlx_lattice.segmentation.training.augmentation import Augmentation

# Points for each cell. No survey is much sparser.
_LEAST_DENSITY = 0.15
# Cars, hedges and people have the same height everywhere.
_LOW_THINGS = 2.5


def disturb(
    site: Patch, features: Sequence[Feature], amounts: Augmentation, rng: np.random.Generator
) -> Patch:
    """A changed copy of ``site``, whose heights are measured afresh."""
    heights = [(f, c) for f, c in zip(features, channels_of(features), strict=True) if f.cell]
    height, channels = heights[0]
    assert height.cell
    site = replace(site, xyz=(site.xyz - site.xyz[0]) / height.cell + rng.random(3))
    # Normals would no longer be true.
    may_bend = not has_normals(features)

    def above(surface: str) -> np.ndarray:
        return height.raw(site.feats[:, channels])[:, CHANNELS.index(surface)]

    if may_bend and rng.random() < amounts.foliage:
        site = _in_leaf(site, above("ground"), above("lowest point"), features, rng)
    if rng.random() < 0.5:
        site = _thinned(site, amounts.sparsest, rng)
    if may_bend:
        if rng.random() < amounts.reshape:
            site.xyz[:, 2] += _reshaping(site.xyz, above("ground"), rng)
        if rng.random() < amounts.terraces:
            site.xyz[:, 2] += _terraces(site.xyz, rng)
        site.xyz[:, 2] += _relief(site.xyz, amounts.slope, rng)
    if rng.random() < 0.3:
        site = _with_strays(site, int(rng.uniform(0, amounts.strays) * len(site.xyz)), rng)
    xyz, feats = site.xyz * height.cell, site.feats.copy()
    for height, channels in heights:
        assert height.cell
        feats[:, channels] = height(Terrain(xyz, height.cell)(xyz).astype(np.float32))
    return replace(site, xyz=xyz, feats=feats)


def _some(site: Patch, chances: np.ndarray | float, rng: np.random.Generator) -> Patch:
    """Keep each point with a chance, and at least one."""
    is_kept = rng.random(len(site.xyz)) < chances
    is_kept[0] = True
    return site.select(is_kept)


def _thinned(site: Patch, sparsest: float, rng: np.random.Generator) -> Patch:
    cells = len(lowest_points(site.xyz, 4)) * 16
    least = min(max(sparsest, _LEAST_DENSITY * cells / len(site.xyz)), 1)
    return _some(site, least ** rng.random(), rng)


def _in_leaf(
    site: Patch,
    above_ground: np.ndarray,
    above_lowest: np.ndarray,
    features: Sequence[Feature],
    rng: np.random.Generator,
) -> Patch:
    """Move the points inside crowns up towards their surface, and hide most of those below."""
    low, high = bounds(np.floor(site.xyz[:, :2]))
    shape = tuple((high - low + 3).astype(int))
    places, z = rasters.Places(site.xyz[:, :2] - low + 1, shape), site.xyz[:, 2]
    is_crown = (above_ground > _LOW_THINGS) & (above_lowest > 1.5)
    # Walls also have points above others, but only along a line.
    cover = np.zeros(shape, np.float32)
    cover.put(places.cells[is_crown], 1)
    is_crown &= places.nearest(rasters.spread(rasters.opening(cover, 2), 1, np.fmax)) > 0
    if not is_crown.any():
        return site
    tops = np.full(shape, np.nan, np.float32)
    np.fmax.at(tops.reshape(-1), places.cells[is_crown], z[is_crown].astype(np.float32))
    depth = places.linear(rasters.blur(rasters.fill(tops))) - z
    xyz, feats, openness = site.xyz.copy(), site.feats.copy(), rng.uniform(0.05, 0.5)
    xyz[is_crown, 2] += (1 - openness) * depth[is_crown]
    # More pulses end at their first return.
    is_single = rng.random(len(z)) < rng.random()
    for feature, channels in zip(features, channels_of(features), strict=True):
        if "return" in feature.name:
            feats[is_single, channels] = feats[:, channels].min(axis=0)
    is_hidden = ~is_crown & ~np.isnan(places.nearest(tops)) & (depth > 1.5)
    return _some(replace(site, xyz=xyz, feats=feats), np.where(is_hidden, openness, 1), rng)


def _along(xyz: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each point's distance in a random horizontal direction."""
    angle = rng.uniform(0, 2 * np.pi)
    return (xyz[:, 0] * np.cos(angle) + xyz[:, 1] * np.sin(angle)).astype(np.float32)


def _waves(xyz: np.ndarray, lengths: Sequence[float], rng: np.random.Generator) -> np.ndarray:
    """Rolling ground, each of whose waves has a gradient of up to 1."""
    phases = (_along(xyz, rng) / length + rng.uniform(0, 2 * np.pi) for length in lengths)
    waves = [rng.random() * n * np.sin(phase) for n, phase in zip(lengths, phases, strict=True)]
    return np.sum(waves, axis=0)


def _relief(xyz: np.ndarray, slope: float, rng: np.random.Generator) -> np.ndarray:
    """What a tilt and some hills add to each z."""
    tilt, hills = rng.uniform(0, slope, 2) * (rng.random(2) < 0.5)
    return tilt * _along(xyz, rng) + hills / 2 * _waves(xyz, (3, 6, 12, 24), rng)


def _terraces(xyz: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What a few steps and banks along winding lines add to each z."""
    rise = np.zeros(len(xyz))
    for _ in range(rng.integers(1, 5)):
        across = _along(xyz, rng) + rng.random() * _waves(xyz, (4, 10, 25), rng)
        across -= across[rng.integers(len(xyz))]
        size, gradient = np.exp(rng.uniform(np.log([0.7, 0.5]), np.log([10, 8])))
        if rng.random() < 0.3:
            across, gradient = rng.uniform(2, 12) - np.abs(across), min(gradient, 1)
        rise += rng.choice([-1, 1]) * np.clip(across * gradient, -size, 0)
    return rise


def _reshaping(xyz: np.ndarray, above: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What to add to each z, so that tall things get another height, and ridges on top."""
    tall = np.maximum(above - _LOW_THINGS, 0)
    stretched = tall * np.exp(rng.uniform(np.log(0.2), np.log(1.4)))
    span = rng.uniform(3, 8)
    ridges = np.abs(_along(xyz, rng) % (2 * span) - span) * rng.uniform(0, 0.9)
    return stretched - tall + ridges * np.minimum(tall / 6, 1) * (rng.random() < 0.6)


def _with_strays(site: Patch, count: int, rng: np.random.Generator) -> Patch:
    size = len(site.xyz)
    site = site.select(np.append(np.arange(size), rng.integers(size, size=count)))
    site.xyz[size:] += rng.uniform([-1, -1, -45], [1, 1, 5], (count, 3))
    site.labels[size:] = UNLABELLED
    return site
