"""The counts that stand in for timings."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks import metal_counts
from metal.emulator import emulated
from mlx_lattice.backend import NO_EPILOGUE, KernelMap, TableLinks, segments_from_table
from mlx_lattice.backend.cases import Sample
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
