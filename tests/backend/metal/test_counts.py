"""The counts that stand in for timings."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import metal_counts
from metal.emulator import emulated
from mlx_lattice.backend import NO_EPILOGUE, KernelMap, TableLinks, segments_from_table
from mlx_lattice.backend.cases import Sample
from mlx_lattice.backend.metal import schedule, shader
from mlx_lattice.backend.metal.route import ROUTE
from mlx_lattice.cli.workloads import Shell
from mlx_lattice.models import MinkUNet18


@pytest.mark.parametrize(("c_in", "c_out"), [(32, 32), (40, 96), (64, 64)])
def test_the_formula_matches_the_emulators_counters(counts, c_in, c_out):
    sample = Sample()
    kernel_map = Shell(7).kernel_map()
    predicted = metal_counts.predicted_work(kernel_map, c_in, c_out, mx.float16)
    feats = sample.floats(kernel_map.n_in, c_in, dtype=mx.float16)
    weight = sample.floats(c_out, 27, c_in, dtype=mx.float16)
    with emulated(checked=False) as counted:
        ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE)
    assert (counted.launches, counted.mmas) == (1, predicted.mmas)
    assert counted.bytes_loaded == pytest.approx(predicted.bytes_loaded, rel=0.05)


def test_little_work_is_wasted_on_the_shell(counts):
    with emulated(checked=False):
        kernel_map = Shell(128).kernel_map()
        work = metal_counts.predicted_work(kernel_map, 256, 256, mx.float16)
    assert (kernel_map.n_out, work.useful_multiply_adds) == (64_160, 831_680 * 256**2)
    assert work.issued_over_useful <= metal_counts.MAX_ISSUED_OVER_USEFUL["shell"]


def test_few_input_channels_share_their_matrix_steps(counts, sample):
    kernel_map, mmas = sample.kernel_map("submanifold", 100), []
    for c_in in (4, 8):
        counts.reset()
        weight = sample.floats(16, 27, c_in)
        ROUTE.gather_gemm([sample.floats(100, c_in)], weight, kernel_map, NO_EPILOGUE)
        mmas.append(counts.mmas)
    assert mmas[0] < 0.5 * mmas[1]


def test_a_mirrored_map_has_one_table_and_one_schedule(counts, sample):
    kernel_map, feats = sample.kernel_map("submanifold", 30), sample.floats(30, 8)
    for side in (kernel_map, kernel_map.T) * 2:
        ROUTE.gather_gemm([feats], sample.floats(8, 27, 8), side, NO_EPILOGUE)
    once = dict.fromkeys(["hash_insert", "search_neighbors", "rank_masks", "mask_slabs"], 1)
    assert counts.by_kernel == once | {"gather_gemm": 4}


def test_a_repeated_launch_makes_no_new_kernel_or_buffer(shaders, sample, monkeypatch):
    launches, launch = [], shader.launch
    monkeypatch.setattr(shader, "launch", lambda k, **a: launches.append((k, a)) or launch(k, **a))
    values = sample.floats(8, 8)
    for _ in range(2):
        ROUTE.channel_affine(values, NO_EPILOGUE)
    first, second = ([id(kernel), *map(id, a["inputs"])] for kernel, a in launches)
    assert first == second


def test_maps_of_one_shape_share_the_order_of_their_taps(sample):
    first, second = (sample.kernel_map("submanifold", n_rows) for n_rows in (5, 6))
    assert schedule._mask_bits(first) is schedule._mask_bits(second)


def test_minkunet18_launches_once_per_layer_and_waits_five_times(counts):
    # Narrow, but with every layer of the published network.
    network = MinkUNet18(4, 20, planes=(8, 12, 16, 20, 20, 16, 12, 12), stem_channels=8)
    launches, waits = metal_counts.count_pass(network, Shell(4).coords * 3, train=False)
    assert launches["gather_gemm"] == 49
    assert not any(name.startswith("channel") for name in launches)
    assert 0 < waits <= metal_counts.MAX_READ_BACKS


@pytest.mark.slow
def test_offsets_past_two_to_the_31_elements(counts):
    """Takes 4.4 GB for the features, and as much again to make them."""
    n_rows, channels = 2**23 + 2, 256
    last = Sample().floats(2, channels, dtype=mx.float16)
    feats = mx.pad(last, ((n_rows - 2, 0), (0, 0)))
    table = mx.array([[n_rows - 2], [n_rows - 1]], mx.int32)
    kernel_map = KernelMap(TableLinks(table), n_rows, 2, 1, False)
    identity = mx.eye(channels, dtype=mx.float16)
    with emulated(checked=False):
        copies = [
            ROUTE.gather_gemm([feats], identity[:, None], kernel_map, NO_EPILOGUE),
            ROUTE.weight_gradient(feats, identity[:2, :2], kernel_map)[:, 0],
            ROUTE.depthwise(feats, mx.ones_like(last[:1]), kernel_map, None),
            ROUTE.segment_reduce(feats, segments_from_table(table, n_rows), "sum"),
        ]
    for copy in copies:
        np.testing.assert_array_equal(copy, last)
