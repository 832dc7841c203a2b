"""The counts that stand in for timings."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from mlx.nn import value_and_grad

from benchmarks import metal_counts
from benchmarks.gpu import chips
from benchmarks.gpu.recording import record
from benchmarks.gpu.work import PRODUCTS, work_of
from benchmarks.scans import SCANS
from metal.emulator import emulated
from mlx_lattice import SparseTensor, backend, nn
from mlx_lattice.backend import (
    NO_EPILOGUE,
    Epilogue,
    KernelMap,
    TableLinks,
    segments_from_table,
    structures,
)
from mlx_lattice.backend.cases import Sample, cube_map
from mlx_lattice.backend.metal import launch, schedule, shader, tiles
from mlx_lattice.backend.metal.products.weight_gradient import count_extra_items
from mlx_lattice.backend.metal.route import ROUTE
from mlx_lattice.backend.mlx_internals import node_of
from mlx_lattice.cli.workloads import Shell
from mlx_lattice.models import MinkUNet18
from tests.backend.agreement import agree


def product_of(recording):
    (product,) = (each for each in recording.launches if each.name in PRODUCTS)
    return product


@pytest.mark.parametrize(
    ("gpu", "shader_name", "c_in"),
    [
        ("m1", "packed_gemm", 64),
        ("m5", "packed_gemm", 64),
        ("m1", "slab_gemm", 64),
        ("m1", "few_channel_gemm", 4),
        ("m1", "weight_gradient", 32),
        ("m5", "weight_gradient", 32),
    ],
)
def test_the_formulas_match_the_emulators_counters(counts, monkeypatch, gpu, shader_name, c_in):
    if shader_name == "slab_gemm":
        monkeypatch.setattr(schedule, "MAX_PACKED_ROWS", 0)
    sample, kernel_map = Sample(mx.float16), Shell(12).kernel_map()
    feats, weight = sample.floats(kernel_map.n_in, c_in), sample.floats(32, 27, c_in)

    def compute():
        if shader_name == "weight_gradient":
            return ROUTE.weight_gradient(feats, feats, kernel_map)
        return ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE)

    product = product_of(record(compute, gpu))
    predicted = work_of(product)

    def run_alone(kernel, **arguments):
        with emulated(checked=False) as counted:
            result = launch.launch(kernel, **arguments)
        seen.update(dict.fromkeys(counted.by_kernel, counted))
        return result

    seen = {}
    monkeypatch.setattr(shader, "launch", run_alone)
    compute()
    counted = seen[shader_name]
    assert counted.mmas + counted.tensor_ops == predicted.multiplies
    moved = counted.bytes_loaded + counted.bytes_stored
    assert moved == pytest.approx(predicted.requested, rel=0.15)
    assert predicted.useful == 32 * c_in * Shell(12).pairs
    assert 0 < chips.launch_seconds(product, chips.CHIPS["M5 Max"]) < 1e-3


def test_a_coarse_level_of_a_real_sweep_wastes_little(counts, shared):
    """Its rows have the most varied taps, and slabs would issue 1.64 times the useful work."""
    cells = SCANS["outdoor"].voxels(shared / "data" / "scans") >> 4
    index = backend.RowIndex(mx.array(np.unique(cells, axis=0)))
    kernel_map, feats = cube_map(index, index), mx.ones((len(index), 32), mx.float16)
    weight = mx.ones((32, 27, 32), mx.float16)
    forward = record(lambda: ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE))
    backward = record(lambda: ROUTE.weight_gradient(feats, feats, kernel_map))
    forward, backward = work_of(product_of(forward)), work_of(product_of(backward))
    assert forward.issued_over_useful <= 1.17 and backward.issued_over_useful <= 1.05
    assert 64 * forward.in_steps / forward.multiplies <= 50


@pytest.mark.parametrize(("validation", "most_bytes"), [("0", 24 << 10), ("1", 12 << 10)])
def test_tiles_leave_room_for_shader_validation(
    counts, sample, monkeypatch, validation, most_bytes
):
    """It doubles a kernel's threadgroup memory, which must stay within 32 KB."""
    monkeypatch.setenv("MTL_SHADER_VALIDATION", validation)
    monkeypatch.setattr(tiles, "_fitted", tiles._fitted.__wrapped__)
    agree(
        "gather_gemm",
        [sample.floats(9, 8)],
        sample.floats(128, 3, 8),
        sample.kernel_map(3, 9),
        NO_EPILOGUE,
    )
    assert counts.threadgroup_bytes == most_bytes
    for name, case in tiles.CASES.items():
        for candidate in case.candidates if validation == "1" else ():
            tile = tiles._fitted(name, candidate, 512, case.unit, True)
            assert tile.simds and 4 * tile.rows * tile.columns * tile.simds**tile.packed <= 16 << 10


def test_partial_sums_are_few_and_wide_layers_have_none():
    assert count_extra_items(10**7, 27, 32) == 0
    assert (27 + count_extra_items(10**7, 27, 6)) * 96 * 96 * 4 < 4e6


def test_few_input_channels_share_their_matrix_steps_and_are_not_sorted(counts, sample):
    kernel_map = sample.kernel_map("submanifold", 96)
    ROUTE.gather_gemm([sample.floats(96, 4)], sample.floats(16, 27, 4), kernel_map, NO_EPILOGUE)
    assert 0 < counts.mmas <= 96 * 28 * 4 * 16 // 8**3 and "rank_masks" not in counts.by_kernel


def test_a_mirrored_map_has_one_table_and_one_schedule(counts, sample):
    kernel_map, feats = sample.kernel_map("submanifold", 30), sample.floats(30, 8)
    for side in (kernel_map, kernel_map.T) * 2:
        ROUTE.gather_gemm([feats], sample.floats(8, 27, 8), side, NO_EPILOGUE)
    once = dict.fromkeys(["hash_insert", "search_neighbors", "rank_masks", "pack_links"], 1)
    assert counts.by_kernel == once | {"arrange_floats": 4, "packed_gemm": 4}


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


def test_minkunet18(counts):
    # Narrow, but with every layer of the published network.
    network = MinkUNet18(4, 20, planes=(8, 12, 16, 20, 20, 16, 12, 12), stem_channels=8)
    forward, step = metal_counts.record_passes(network, Shell(4).coords * 3)
    launches = Counter(each.name for each in forward.launches)
    assert sum(launches[name] for name in PRODUCTS) == 49
    assert not any(name.startswith("channel") for name in launches)
    assert forward.folding_operations == 0
    assert 0 < forward.read_backs == step.read_backs <= metal_counts.TARGETS["Read-backs"]
    # Nothing reads the gradient of the input, so the first layer's rows stay unsorted.
    assert len(forward.sorts) == len(step.sorts) == 13
    assert len(forward.submitted) >= 6 and not step.submitted


def test_folding_by_hand_is_counted(counts):
    values, variance = mx.array(np.ones((9, 8), np.float32)), mx.array([2.0] * 8)
    by_hand = record(lambda: ROUTE.channel_affine(values, Epilogue(mx.rsqrt(variance) * variance)))
    assert by_hand.folding_operations == 2


def test_few_taps_take_one_dispatch_to_sort(counts, sample):
    def dispatches(volume):
        return record(lambda: ROUTE.prepare(sample.kernel_map(volume, 4500))).sort_dispatches

    assert (dispatches(8), dispatches(9)) == (1, 6)


def test_a_large_product_is_submitted_at_once_unless_it_is_traced(counts):
    x, layer = SparseTensor(Shell(16).coords, mx.ones((848, 512))), nn.SubmConv3d(512, 512)
    results = []
    (submitted,) = record(lambda: results.append(layer(x).feats) or results).submitted
    assert node_of(submitted) == node_of(results[0])

    def convolve(feats):
        return layer(x.replace(feats=feats)).feats.sum()

    assert not record(lambda: mx.grad(convolve)(x.feats)).submitted
    assert not record(lambda: mx.jvp(convolve, [x.feats], [x.feats])).submitted
    assert not record(lambda: mx.grad(mx.checkpoint(convolve))(x.feats)).submitted
    # mx.vmap calls the rule once its trace has ended, and then the arrays are real.
    (mapped,) = record(lambda: mx.vmap(convolve)(x.feats[None])).submitted
    mx.eval(mapped)


def test_the_backward_pass_waits_for_nothing(counts, monkeypatch):
    network = MinkUNet18(4, 5, planes=(8, 8), layers=1, stem_channels=8)
    coords, waits = Shell(4).coords * 3, []

    def loss():
        result = network(SparseTensor(coords, mx.ones((len(coords), 4)))).feats.sum()
        monkeypatch.setattr(structures, "settle", waits.append)
        return result

    record(value_and_grad(network, loss))
    assert not waits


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
