import contextlib
import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import emulated
from mlx_lattice.backend import NO_EPILOGUE, Epilogue, KernelMap, RowIndex, TableLinks
from mlx_lattice.backend.cases import CASES, FLOATS, Sample, cube_map
from mlx_lattice.backend.metal import schedule, tiles
from mlx_lattice.backend.metal.products import convolution, weight_gradient
from mlx_lattice.backend.metal.route import ROUTE
from tests.backend.agreement import agree, agree_on_case

pytestmark = pytest.mark.usefixtures("on_unit")


@pytest.fixture
def gpu():
    return "m5"


@pytest.fixture
def sample(unit_sample):
    return unit_sample


@pytest.fixture(params=["packs", "slabs"])
def layout(request):
    with tiles.in_slabs() if request.param == "slabs" else contextlib.nullcontext():
        yield


def check_products(sample, kernel_map, c_in, c_out):
    feats = sample.floats(kernel_map.n_in, c_in)
    weight = sample.floats(c_out, kernel_map.volume, c_in)
    epilogue = sample.epilogue(kernel_map.n_out, c_out, "relu")
    agree("gather_gemm", [feats], weight, kernel_map, epilogue)
    agree("weight_gradient", feats, epilogue.residual, kernel_map)


def check_depthwise(sample, kernel_map, channels):
    sizes = (kernel_map.n_in, kernel_map.volume, kernel_map.n_out)
    feats, weight, cotangent = (sample.floats(n, channels) for n in sizes)
    agree("depthwise", feats, weight, kernel_map, sample.vector(channels))
    agree("depthwise_weight_gradient", feats, cotangent, kernel_map)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("n_rows", "c_in", "c_out"),
    [(1, 1, 1), (1, 4, 4), (7, 5, 3), (65, 3, 18), (70, 33, 17), (20, 52, 68)],
)
def test_any_size(unit, dtype, n_rows, c_in, c_out):
    if (unit, dtype) == ("tensor_ops", mx.float32):
        pytest.skip("float32 never takes the tensor operations")
    sample = Sample(dtype)
    kernel_map = sample.kernel_map("submanifold", n_rows, 2)
    check_products(sample, kernel_map, c_in, c_out)
    check_depthwise(sample, kernel_map, c_in)


@pytest.mark.parametrize("c_in", [2, 6])
def test_more_than_32_taps_and_their_mirror(sample, layout, c_in):
    kernel_map = sample.kernel_map("submanifold", 40, 2, 7)
    for side in (kernel_map, kernel_map.T):
        check_products(sample, side, c_in, 5)
        check_depthwise(sample, side, c_in)


def test_a_strided_map_and_its_transpose(sample, layout):
    kernel_map = sample.kernel_map("strided", 90)
    check_products(sample, kernel_map, 6, 5)
    check_products(sample, kernel_map.T, 6, 5)


def test_a_long_gradient_is_split(sample):
    feats, cotangent = sample.floats(1200, 5), sample.floats(1200, 3)
    agree("weight_gradient", feats, cotangent, None)
    agree("weight_gradient", feats, cotangent, sample.kernel_map("submanifold", 1200, 1))
    check_depthwise(sample, sample.kernel_map("submanifold", 400, 1), 5)


@pytest.mark.parametrize("n_extra", [0, 1, 7, 90])
def test_any_number_of_splits(sample, monkeypatch, n_extra):
    monkeypatch.setattr(weight_gradient, "count_extra_items", lambda *_: n_extra)
    for kind in (40, "submanifold"):
        kernel_map = sample.kernel_map(kind, 150, 2)
        agree("weight_gradient", sample.floats(150, 8), sample.floats(150, 4), kernel_map)


def test_operands_of_four_gigabytes_take_wide_offsets(sample, counts, monkeypatch):
    for module in (convolution, weight_gradient):
        monkeypatch.setattr(module, "NARROW_BYTES", 0)
    kernel_map = sample.kernel_map(3, 70)
    check_products(sample, kernel_map, 16, 8)
    assert counts.by_kernel["slab_gemm"] == 1


def test_few_taps_are_sorted_in_windows(sample, layout, monkeypatch):
    monkeypatch.setattr(schedule, "LONGEST_SINGLE_SORT", 32)
    check_products(sample, sample.kernel_map(3, 110), 6, 5)


@pytest.mark.parametrize("kernel", ["gather_gemm", "weight_gradient"])
def test_the_cases_in_half_precision(kernel):
    for sizes in CASES[kernel].sizes:
        agree_on_case(kernel, mx.float16, *sizes)


def test_each_unit_does_all_the_multiplying(unit, counts):
    sample = Sample(mx.float16)
    for c_in in (3, 20):
        check_products(sample, sample.kernel_map(3, 20), c_in, 5)
    assert (counts.mmas > 0, counts.tensor_ops > 0) == (unit == "simdgroup", unit == "tensor_ops")


@pytest.mark.parametrize("widths", [(5, 3), (36, 8, 4), (1, 2, 3, 4, 5, 6)])
def test_parts(sample, layout, widths):
    parts = [sample.floats(30, width) for width in widths]
    kernel_map, shape = sample.kernel_map("submanifold", 30, 1), (9, 3, sum(widths))
    for weight in (sample.floats(*shape), sample.packed(shape, 4)):
        agree("gather_gemm", parts, weight, kernel_map, NO_EPILOGUE)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("volume", "c_in", "c_out", "group_size"), [(1, 70, 9, 64), (3, 37, 10, 32), (3, 3, 2, 32)]
)
def test_packed_weights_and_their_transpose(sample, bits, volume, c_in, c_out, group_size):
    kernel_map = sample.kernel_map("submanifold", 20, 1) if volume > 1 else None
    weight = sample.packed((c_out, volume, c_in), bits, mx.float16, group_size)
    for side in (weight, dataclasses.replace(weight, transposed=True)):
        feats = sample.floats(20, side.shape[2])
        agree("gather_gemm", [feats], side, kernel_map, NO_EPILOGUE)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_float32_weights_are_rounded_as_a_cast_would(sample, dtype):
    feats, weight = [sample.floats(20, 9, dtype=dtype)], sample.floats(5, 3, 9, dtype=mx.float32)
    kernel_map = sample.kernel_map("submanifold", 20, 1)
    mixed, cast = (
        ROUTE.gather_gemm(feats, w, kernel_map, NO_EPILOGUE) for w in (weight, weight.astype(dtype))
    )
    np.testing.assert_array_equal(mixed.view(mx.uint16), cast.view(mx.uint16))


def test_views_at_odd_offsets(sample):
    feats = sample.floats(1 + 20 * 8)[1:].reshape(20, 8)
    epilogue = Epilogue(sample.floats(9)[1:], mx.broadcast_to(2.0, (8,)), feats[::-1], "silu")
    agree("gather_gemm", [feats], sample.floats(8, 1, 8).transpose(2, 1, 0), None, epilogue)


@pytest.mark.parametrize("channels", [2, 6])
def test_nan_in_a_row_with_no_link_goes_nowhere(sample, layout, channels):
    table = mx.array([[-1, -1], [1, 2], [2, -1]], mx.int32)
    kernel_map = KernelMap(TableLinks(table), 3, 3, 2, False)
    feats = sample.floats(3, channels)
    feats[0] = mx.nan
    out = agree("gather_gemm", [feats], sample.floats(4, 2, channels), kernel_map, NO_EPILOGUE)
    gradient = agree("weight_gradient", feats, feats, kernel_map)
    assert mx.isfinite(out).all() and mx.isfinite(gradient).all()


@pytest.mark.parametrize("c_in", [3, 5])
def test_huge_work_is_split_into_launches(sample, layout, monkeypatch, c_in):
    monkeypatch.setattr(schedule, "MAX_WORK_PER_LAUNCH", 40 * 9 * c_in * 6)
    assert schedule.launch_ranges(75, 9 * c_in * 6) == [range(32), range(32, 64), range(64, 75)]
    kernel_map = sample.kernel_map("submanifold", 75, 2)
    check_products(sample, kernel_map, c_in, 6)
    check_products(sample, kernel_map.T, c_in, 6)
    check_depthwise(sample, kernel_map, c_in)


@pytest.mark.parametrize(
    ("unit", "name", "tile"),
    [
        pytest.param(
            case.unit,
            name,
            tile,
            id=f"{name}-{tile}",
            # These differ from those of float32 only in their depth.
            marks=[pytest.mark.slow] * name.endswith("float16"),
        )
        for name, case in tiles.CASES.items()
        for tile in case.candidates
    ],
)
def test_every_candidate_tile(sample, unit, name, tile):
    case, n_rows = tiles.CASES[name], 2 * tile.rows + 5
    sample.dtype, kernel_map = case.dtype, sample.kernel_map(8, n_rows)
    channels = {16: 13, 32: 30, 96: 90, 256: 102}[case.channels]
    with tiles.override({name: tile}):
        assert tiles.tile_for(case.operation, channels, case.dtype, unit) == tile
        if case.operation == "gather_gemm":
            feats, weight = sample.floats(n_rows, 36), sample.floats(channels, 8, 36)
            agree("gather_gemm", [feats], weight, kernel_map, NO_EPILOGUE)
        else:
            feats, cotangent = sample.floats(n_rows, channels), sample.floats(n_rows, 4)
            agree("weight_gradient", feats, cotangent, kernel_map)


def test_the_bits_do_not_depend_on_the_order_of_threads(sample, counts):
    rows, feats, weight = sample.cloud(300, 2), sample.floats(300, 6), sample.floats(6, 9, 6)
    results = []
    for order in ("forward", "reversed", "shuffled"):
        with emulated(order=order, at_once=True):
            index = RowIndex(rows)
            kernel_map = cube_map(index, index)
            out = ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE)
            gradient = ROUTE.weight_gradient(feats, out, kernel_map)
            results.append(b"".join(bytes(x) for x in (out, gradient)))
    assert len(set(results)) == 1


def test_a_plain_linear_on_a_gpu_is_a_matmul(sample, counts, monkeypatch):
    monkeypatch.setattr(convolution, "has_runner", lambda: False)
    feats, weight = [sample.floats(9, 5, dtype=mx.float16)], sample.floats(3, 1, 5)
    agree("gather_gemm", feats, weight, None, NO_EPILOGUE)
    agree("gather_gemm", feats, weight, None, Epilogue(bias=sample.floats(3)))
    assert counts.launches == 0
    agree("gather_gemm", feats, weight, None, Epilogue(activation="relu"))
    assert counts.by_kernel["slab_gemm"] == 1
