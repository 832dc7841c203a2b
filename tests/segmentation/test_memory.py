"""The estimate of a tile's memory on each route and system, and its correction."""

import contextlib

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.gpu.recording import record
from mlx_lattice import SparseTensor, io, segmentation as seg
from mlx_lattice.segmentation.inference import memory, prediction, tiles
from mlx_lattice.segmentation.networks import voxel_parts

PAGE = 16 << 10


def town_voxels():
    cells = np.unique(np.floor(seg.generate_scene(0, size=50, density=3).xyz / 0.4), axis=0)
    coords = mx.array(np.pad(cells, ((0, 0), (1, 0))), mx.int32)
    return SparseTensor(coords, mx.array(np.ones((len(cells), 6), np.float32)))


def in_pages(arrays):
    return sum(array.nbytes + -array.nbytes % PAGE for array in arrays)


@pytest.mark.parametrize("size", ["tiny", "large"])
def test_on_metal_there_is_room_for_a_pass_that_frees_nothing(device, size):
    if device is None:
        pytest.skip("only the emulator records")
    network, x = seg.build_network(size, 6, 5).eval(), town_voxels()
    mx.eval(network.parameters())
    mx.synchronize()
    before = mx.get_active_memory()
    outputs = (each.outputs[0] for each in record(lambda: voxel_parts(network, x)).launches)
    results = in_pages(each for each in outputs if each.dtype == mx.float32)
    mx.synchronize()
    kernel_maps, needs = mx.get_active_memory() - before, memory.needs_of(network)
    assert 1 <= (needs.fixed + len(x) * needs.per_voxel) / (results + kernel_maps) < 1.6


def test_the_cpu_route_needs_more_beside_a_gpu(cpu_route, monkeypatch):
    network, x, results = seg.build_network("small", 6, 5).eval(), town_voxels(), []
    product = cpu_route.gather_gemm
    monkeypatch.setattr(
        cpu_route, "gather_gemm", lambda *a: results.append(product(*a)) or results[-1]
    )
    voxel_parts(network, x)
    written, estimates = sum(each.nbytes for each in results) / len(x), []
    for has_gpu in (False, True):
        monkeypatch.setattr(mx.metal, "is_available", lambda has_gpu=has_gpu: has_gpu)
        estimates.append(memory.needs_of(network).per_voxel)
    assert estimates[0] < written <= estimates[1] < 1.6 * written


def test_later_tiles_are_cut_again_when_the_first_needs_more(cpu_route, monkeypatch):
    """Untrained weights and many classes, so that any change of context flips some label."""
    mx.random.seed(0)
    network = seg.build_network("tiny", 1, 64)
    network.apply(lambda p: p * 2.5 if p.ndim > 1 else p)
    model = seg.SegmentationModel(network, 0.5, [seg.Feature("ones")], range(64))
    scene = model.scene(io.PointCloud(np.random.default_rng(0).random((90_000, 3)) * [1500, 8, 3]))
    whole = seg.predict_scene(model, scene)[0]

    # An estimate that is far too low, with nothing else to hide that.
    for module in (memory, tiles):
        monkeypatch.setattr(module, "needs_of", lambda _: memory.Needs(0, 100, 0))
    monkeypatch.setattr(tiles, "_POINT_BYTES", 0)
    peaks, watching = [], memory.Gauge.watching

    @contextlib.contextmanager
    def noting_peaks(gauge, n_voxels):
        before = mx.get_active_memory()
        with watching(gauge, n_voxels):
            yield
        peaks.append(mx.get_peak_memory() - before)

    monkeypatch.setattr(memory.Gauge, "watching", noting_peaks)
    tiling = seg.Tiling(memory=16_000_000)
    planned = tiling.plan(model, scene)
    labels, _, _, needed = prediction.label_scene(model, scene, planned, range(64), tiling=tiling)
    np.testing.assert_array_equal(labels, whole)
    limit = tiling.tile_memory(model, scene)
    assert len(needed) > 2 * len(planned) > 2 and max(needed) <= limit
    assert peaks[0] > 2 * limit and max(peaks[3:]) < 1.2 * limit
