import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import NO_EPILOGUE, Epilogue, KernelMap, RowIndex, TableLinks
from mlx_lattice.backend.metal import products, schedule, tiles
from mlx_lattice.backend.metal.route import ROUTE
from tests.metal.cases import (
    FLOATS,
    agree,
    cloud,
    cube,
    floats,
    host,
    packed,
    searched,
    submanifold,
)

pytestmark = pytest.mark.usefixtures("shaders")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def full_epilogue(rng, n_rows, channels, dtype=mx.float32, activation="relu"):
    residual = floats(rng, n_rows, channels, dtype=dtype)
    return Epilogue(floats(rng, channels), floats(rng, channels), residual, activation)


def check_products(rng, kernel_map, c_in, c_out, dtype=mx.float32):
    feats = floats(rng, kernel_map.n_in, c_in, dtype=dtype)
    weight = floats(rng, c_out, kernel_map.volume, c_in, dtype=dtype)
    epilogue = full_epilogue(rng, kernel_map.n_out, c_out, dtype)
    agree("gather_gemm", [feats], weight, kernel_map, epilogue)
    agree("weight_gradient", feats, epilogue.residual, kernel_map)


def check_depthwise(rng, kernel_map, channels, dtype=mx.float32):
    feats, weight, cotangent = (
        floats(rng, n, channels, dtype=dtype)
        for n in (kernel_map.n_in, kernel_map.volume, kernel_map.n_out)
    )
    agree("depthwise", feats, weight, kernel_map, floats(rng, channels))
    agree("depthwise_weight_gradient", feats, cotangent, kernel_map)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("n_rows", "c_in", "c_out"),
    [(1, 1, 1), (1, 4, 4), (7, 5, 3), (65, 3, 18), (70, 33, 17), (20, 52, 68)],
)
def test_any_size(rng, dtype, n_rows, c_in, c_out):
    kernel_map = submanifold(cloud(rng, n_rows, 2))
    check_products(rng, kernel_map, c_in, c_out, dtype)
    check_depthwise(rng, kernel_map, c_in, dtype)


@pytest.mark.parametrize("c_in", [2, 6])
def test_more_than_32_taps_and_their_mirror(rng, c_in):
    kernel_map = submanifold(cloud(rng, 40, 2), 7)
    for side in (kernel_map, kernel_map.T):
        check_products(rng, side, c_in, 5)
        check_depthwise(rng, side, c_in)


def test_a_strided_map_and_its_transpose(rng):
    kernel_map = searched(RowIndex(cloud(rng, 90)), RowIndex(cloud(rng, 25)), cube(3), 2)
    check_products(rng, kernel_map, 6, 5)
    check_products(rng, kernel_map.T, 6, 5)


def test_a_long_gradient_is_split(rng):
    feats, cotangent = floats(rng, 1200, 5), floats(rng, 1200, 3)
    agree("weight_gradient", feats, cotangent, None)
    agree("weight_gradient", feats, cotangent, submanifold(cloud(rng, 1200, 1)))
    check_depthwise(rng, submanifold(cloud(rng, 400, 1)), 5)


def test_partial_sums_are_bounded(rng, monkeypatch):
    monkeypatch.setattr(products, "_BUSY_SIMD_GROUPS", 1)
    check_products(rng, submanifold(cloud(rng, 600, 1)), 5, 3)


@pytest.mark.parametrize("widths", [(5, 3), (36, 8, 4), (1, 2, 3, 4, 5, 6)])
def test_parts(rng, widths):
    parts = [floats(rng, 30, width) for width in widths]
    kernel_map, shape = submanifold(cloud(rng, 30, 1)), (9, 3, sum(widths))
    for weight in (floats(rng, *shape), packed(rng, shape, 4)):
        agree("gather_gemm", parts, weight, kernel_map, NO_EPILOGUE)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("volume", "c_in", "c_out", "group_size"), [(1, 70, 9, 64), (3, 37, 10, 32), (3, 3, 2, 32)]
)
def test_packed_weights_and_their_transpose(rng, bits, volume, c_in, c_out, group_size):
    kernel_map = submanifold(cloud(rng, 20, 1)) if volume > 1 else None
    weight = packed(rng, (c_out, volume, c_in), bits, mx.float16, group_size)
    for side in (weight, dataclasses.replace(weight, transposed=True)):
        feats = floats(rng, 20, side.shape[2])
        agree("gather_gemm", [feats], side, kernel_map, NO_EPILOGUE)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_float32_weights_are_rounded_as_a_cast_would(rng, dtype):
    feats, weight = [floats(rng, 20, 9, dtype=dtype)], floats(rng, 5, 3, 9)
    kernel_map = submanifold(cloud(rng, 20, 1))
    mixed, cast = (
        ROUTE.gather_gemm(feats, w, kernel_map, NO_EPILOGUE) for w in (weight, weight.astype(dtype))
    )
    np.testing.assert_array_equal(host(mixed), host(cast))


def test_views_at_odd_offsets(rng):
    feats = floats(rng, 1 + 20 * 8)[1:].reshape(20, 8)
    epilogue = Epilogue(floats(rng, 9)[1:], mx.broadcast_to(2.0, (8,)), feats[::-1], "silu")
    agree("gather_gemm", [feats], floats(rng, 8, 1, 8).transpose(2, 1, 0), None, epilogue)


@pytest.mark.parametrize("channels", [2, 6])
def test_nan_in_a_row_with_no_link_goes_nowhere(rng, channels):
    table = mx.array([[-1, -1], [1, 2], [2, -1]], mx.int32)
    kernel_map = KernelMap(TableLinks(table), 3, 3, 2, False)
    feats = floats(rng, 3, channels)
    feats[0] = mx.nan
    out = agree("gather_gemm", [feats], floats(rng, 4, 2, channels), kernel_map, NO_EPILOGUE)
    gradient = agree("weight_gradient", feats, feats, kernel_map)
    assert mx.isfinite(out).all() and mx.isfinite(gradient).all()


@pytest.mark.parametrize("c_in", [3, 5])
def test_huge_work_is_split_into_launches(rng, monkeypatch, c_in):
    monkeypatch.setattr(schedule, "MAX_WORK_PER_LAUNCH", 40 * 9 * c_in * 6)
    assert schedule.launch_ranges(75, 9 * c_in * 6) == [range(32), range(32, 64), range(64, 75)]
    kernel_map = submanifold(cloud(rng, 75, 2))
    check_products(rng, kernel_map, c_in, 6)
    check_products(rng, kernel_map.T, c_in, 6)
    check_depthwise(rng, kernel_map, c_in)


@pytest.mark.parametrize(
    ("name", "tile"),
    [
        pytest.param(name, tile, id=f"{name}-{'x'.join(map(str, tile))}")
        for name, case in tiles.CASES.items()
        for tile in case.candidates
        if case.dtype == mx.float32
    ],
)
def test_every_candidate_tile(rng, name, tile):
    case, n_rows = tiles.CASES[name], tile.rows + 5
    kernel_map = submanifold(cloud(rng, n_rows, 1))
    channels = {16: 13, 32: 30, 96: 90, 256: 102}[case.channels]
    with tiles.override({name: tile}):
        assert tiles.tile_for(case.operation, channels, case.dtype) == tile
        if case.operation == "gather_gemm":
            feats, weight = floats(rng, n_rows, 20), floats(rng, channels, 3, 20)
            agree("gather_gemm", [feats], weight, kernel_map, NO_EPILOGUE)
        else:
            agree(
                "weight_gradient", floats(rng, n_rows, channels), floats(rng, n_rows, 5), kernel_map
            )


def test_the_bits_do_not_depend_on_the_order_of_threads(rng, counts):
    from metal.emulator import emulated

    rows, feats, weight = cloud(rng, 300, 2), floats(rng, 300, 6), floats(rng, 6, 9, 6)
    results = []
    for order in ("forward", "reversed", "shuffled"):
        with emulated(order=order):
            kernel_map = submanifold(rows)
            out = ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE)
            gradient = ROUTE.weight_gradient(feats, out, kernel_map)
            results.append(b"".join(host(x).tobytes() for x in (out, gradient)))
    assert len(set(results)) == 1


def test_a_plain_linear_on_a_gpu_is_a_matmul(rng, counts, monkeypatch):
    monkeypatch.setattr(products, "has_runner", lambda: False)
    feats, weight = [floats(rng, 9, 5, dtype=mx.float16)], floats(rng, 3, 1, 5)
    agree("gather_gemm", feats, weight, None, NO_EPILOGUE)
    agree("gather_gemm", feats, weight, None, Epilogue(shift=floats(rng, 3)))
    assert counts.launches == 0
    agree("gather_gemm", feats, weight, None, Epilogue(activation="relu"))
    assert counts.launches == 1
