"""The feature "height" and its raster filters, against direct computations and known ground."""

import numpy as np
import pytest
from scipy import ndimage, sparse

from mlx_lattice import io, segmentation as seg
from mlx_lattice.segmentation.data import rasters, scene as scene_module, sources
from mlx_lattice.segmentation.data.terrain import CHANNELS

HEIGHT = seg.Feature("height", cell=1.0)


def heights(xyz):
    patch = seg.Scene(io.PointCloud(xyz), 0.5, [HEIGHT]).read()
    return dict(zip(CHANNELS, patch.feats[np.argsort(patch.rows)].T, strict=True))


@pytest.mark.parametrize("radius", [1, 3, 4, 10, 32])
def test_spread_is_the_least_value_in_an_octagon(rng, radius):
    raster = rng.random((90, 80)).astype(np.float32)
    raster[rng.random(raster.shape) < 0.3] = np.nan
    x, y = np.abs(np.indices((2 * radius + 1,) * 2) - radius)
    octagon = x + y <= 2 * (radius - radius * 3 // 10)
    expected = ndimage.minimum_filter(np.nan_to_num(raster, nan=9), footprint=octagon)
    found, inner = np.nan_to_num(rasters.spread(raster, radius, np.fmin), nan=9), slice(32, -32)
    np.testing.assert_array_equal(found[inner, inner], expected[inner, inner])


def test_regions_are_the_connected_components(rng):
    raster, cells = rng.random((40, 30)), np.arange(1200).reshape(40, 30)
    first = np.append(cells[:-1], cells[:, :-1])
    second = np.append(cells[1:], cells[:, 1:])
    joined = np.abs(raster.flat[first] - raster.flat[second]) < 0.3
    graph = sparse.coo_array((np.ones(joined.sum()), (first[joined], second[joined])), (1200, 1200))
    count, expected = sparse.csgraph.connected_components(graph, directed=False)
    found = rasters.regions(raster, 0.3).ravel()
    assert len(set(zip(found, expected, strict=True))) == len(set(found)) == count


@pytest.mark.parametrize("slope", [0, 0.2, 0.5])
def test_height_follows_a_slope_under_a_roof_and_over_stray_points(rng, slope):
    xy = rng.random((30_000, 2)) * 80
    above = 12.0 * (np.abs(xy - 40) < 12).all(axis=1)
    above[:60] = -rng.uniform(3, 40, 60)
    xyz = np.column_stack([xy + 1e6, 250 + xy @ [0.6 * slope, 0.8 * slope] + above])
    assert np.quantile(np.abs(heights(xyz)["ground"] - above), 0.99) < 0.15


def test_heights_depend_on_neither_chunks_nor_order_and_hardly_on_blocks(rng, monkeypatch):
    xyz = np.concatenate(
        [seg.generate_scene(i, density=1).xyz + np.array([60 * i, 0, 0]) for i in range(5)]
    )
    xyz = xyz.round(1)
    whole, order = heights(xyz), rng.permutation(len(xyz))
    monkeypatch.setattr(sources.chunks_of, "__defaults__", (3333,))
    np.testing.assert_equal(heights(xyz[order]), {k: v[order] for k, v in whole.items()})
    sizes, terrain = [], scene_module.Terrain
    monkeypatch.setattr(scene_module, "Terrain", lambda p, c: sizes.append(len(p)) or terrain(p, c))
    monkeypatch.setattr(scene_module, "_BLOCK_CELLS", 96)
    assert np.quantile(np.abs(heights(xyz)["ground"] - whole["ground"]), 0.99) < 0.1
    assert len(sizes) == 4 and min(sizes) < 0.5 * max(sizes)


@pytest.mark.parametrize(
    "xyz",
    [
        [[0, 0, 0]],
        [[3, 3, 1]] * 5,
        [[0, 0, z] for z in range(40)],
        [[x, 0, -x] for x in range(40)],
        [[0, 0, 0], [0.5, 9, 50], [4e6, -4e6, 1e6]],
    ],
)
@pytest.mark.filterwarnings("error")
def test_degenerate_clouds_have_finite_heights(xyz):
    values = seg.Scene(io.PointCloud(np.array(xyz)), 0.5, [HEIGHT]).sample()["height"]
    assert values.shape == (len(xyz), len(CHANNELS)) and np.isfinite(values).all()


def test_ranks_ignore_the_scale_and_the_chunks(rng, monkeypatch):
    xyz, values = rng.random((4000, 3)), rng.geometric(0.02, 4000)

    def ranks(values):
        cloud = io.PointCloud(xyz, {"intensity": values})
        patch = seg.Scene(cloud, 1, [seg.Feature("intensity", ranked=True)]).read()
        return patch.feats[np.argsort(patch.rows), 0]

    expected = ((values[:, None] > values).mean(1) + (values[:, None] >= values).mean(1)) / 2
    np.testing.assert_allclose(ranks(values), expected, atol=3e-3)
    monkeypatch.setattr(sources.chunks_of, "__defaults__", (777,))
    for other in (values + 40_000, values / 255 - 7, np.log(values)):
        np.testing.assert_allclose(ranks(other), expected, atol=3e-3)
