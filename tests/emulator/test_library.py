"""The shim's functions against NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import emulated
from tests.emulator.kernels import launch_body, run

VALUES = np.random.default_rng(0).integers(-50, 50, 64).astype(np.int32)
LANES = VALUES.reshape(2, 32)
LANE = np.arange(32)
REALS = np.linspace(0.25, 4, 64, dtype=np.float32)


def run_expressions(expressions, x, dtype, prefix="", header=""):
    """One kernel for all expressions, since compiling is what takes the time."""
    stores = "\n".join(f"y[{64 * k} + i] = {text};" for k, text in enumerate(expressions))
    y = run(prefix + stores, mx.array(x), size=64 * len(expressions), dtype=dtype, header=header)
    return dict(zip(expressions, y.reshape(-1, 64), strict=True))


def test_collectives():
    def spread(per_group):
        return np.repeat(per_group, 32)

    expected = {
        "simd_sum(x[i])": spread(LANES.sum(1)),
        "simd_sum(float2(x[i], 1)).x": spread(LANES.sum(1)),
        "simd_min(x[i])": spread(LANES.min(1)),
        "simd_max(half(x[i]))": spread(LANES.max(1)),
        "simd_max(uint(x[i]))": spread(LANES.view(np.uint32).max(1).view(np.int32)),
        "simd_or(x[i] & 0x31)": spread(np.bitwise_or.reduce(LANES & 0x31, 1)),
        "simd_xor(x[i])": spread(np.bitwise_xor.reduce(LANES, 1)),
        "simd_prefix_inclusive_sum(x[i])": LANES.cumsum(1),
        "simd_prefix_exclusive_sum(x[i])": LANES.cumsum(1) - LANES,
        "simd_broadcast_first(x[i])": spread(LANES[:, 0]),
        "simd_shuffle(x[i], 31 - i % 32)": LANES[:, ::-1],
        "simd_shuffle_xor(x[i], 5)": LANES[:, LANE ^ 5],
        "simd_shuffle_up(x[i], 3)": LANES[:, np.where(LANE >= 3, LANE - 3, LANE)],
        "simd_shuffle_down(x[i], 3)": LANES[:, np.where(LANE < 29, LANE + 3, LANE)],
        "simd_vote::vote_t(simd_ballot(x[i] > 0))": spread(((LANES > 0) << LANE).sum(1)),
        "simd_any(i == 3)": spread([1, 0]),
        "simd_all(i != 3)": spread([0, 1]),
        "simd_is_first()": np.tile(LANE == 0, 2),
    }
    for text, actual in run_expressions(expected, VALUES, mx.int32).items():
        np.testing.assert_array_equal(actual, np.ravel(expected[text]).astype(np.int32), text)


def test_collectives_of_a_partial_simd_group_cover_its_lanes_only():
    y = run("y[i] = simd_sum(1.0f) + 100 * threads_per_threadgroup.x;", threads=71)
    np.testing.assert_array_equal(y, [6432] * 64 + [707] * 7)


def test_integer_functions():
    words = [int(value) for value in VALUES.view(np.uint32)]
    expected = {
        "popcount(x[i])": [word.bit_count() for word in words],
        "popcount(ulong(long(x[i])))": [w.bit_count() + 32 * (w >> 31) for w in words],
        "clz(uint(x[i]))": [32 - word.bit_length() for word in words],
        "ctz(i)": [32] + [(n & -n).bit_length() - 1 for n in range(1, 64)],
        "clamp(x[i], -3, 9)": VALUES.clip(-3, 9),
        "abs(x[i])": abs(VALUES),
        "select(1, x[i], x[i] > 0)": np.where(VALUES > 0, VALUES, 1),
        "max(int4(x[i]), 2).z": np.maximum(VALUES, 2),
        "all(int2(x[i], 1) > 0)": VALUES > 0,
        "bool2(int2(1, x[i]) < 0).y": VALUES < 0,
        "as_type<int>(float(x[i]))": VALUES.astype(np.float32).view(np.int32),
        "as_type<uint2>(long(x[i])).y": VALUES >> 31,
    }
    for text, actual in run_expressions(expected, VALUES, mx.int32).items():
        np.testing.assert_array_equal(actual, expected[text], text)


def test_real_functions_and_vectors():
    x = REALS
    expected = {
        "precise::exp(v)": np.exp(x),
        "metal::precise::rsqrt(v)": x**-0.5,
        "fma(float4(v), 2.0f, float4(1, 2, 3, 4)).w": 2 * x + 4,
        "max(v, NAN)": x,
        "isnan(sqrt(v - 1))": x < 1,
        "select(float2(0), float2(v), isnan(float2(1, NAN))).y": x,
        "float4(half4(float2(0, v), 1, 2)).y": x.astype(np.float16),
        "static_cast<float4>(vec<half, 4>(v)).z": x.astype(np.float16),
        "float4(Wide(float4(v))).x": np.array(mx.array(x).astype(mx.bfloat16).astype(mx.float32)),
        "float3(*(const device packed_float3*)(x + i % 8)).z": x[np.arange(64) % 8 + 2],
        "(float4(1) + *(const device packed_vec<float, 4>*)(x + 1)).x": np.full(64, 1 + x[1]),
        "TABLE[i % 2] * numeric_limits<half>::max()": np.tile([65504, 0], 32),
    }
    header = "using Wide = vec<bfloat16_t, 4>;\nconstant float TABLE[2] = {1, 0};"
    for text, actual in run_expressions(expected, x, mx.float32, "float v = x[i];", header).items():
        np.testing.assert_allclose(actual, expected[text], rtol=1e-6, err_msg=text)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_matrix_product_through_threadgroup_memory(dtype):
    body = """
        threadgroup T a[8][16], b[8 * 16];
        threadgroup float product[64];
        for (uint k = i; k < 32; k += 32) {
            ((threadgroup vec<T, 4>*)a)[k] = ((const device packed_vec<T, 4>*)x)[k];
            ((threadgroup packed_vec<T, 4>*)b)[k] = ((const device vec<T, 4>*)x)[32 + k];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_matrix<float, 8, 8> sum(1.0f);
        for (uint k = 0; k < 16; k += 8) {
            simdgroup_matrix<T, 8, 8> left, right;
            simdgroup_load(left, &a[0][k], 16);
            simdgroup_load(right, b, 16, ulong2(k, 0), true);
            simdgroup_multiply_accumulate(sum, left, right, sum);
        }
        reinterpret_cast<thread float2&>(sum.thread_elements()) *= 2;
        simdgroup_store(sum, product);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        y[i] = product[i];
        y[32 + i] = product[32 + i];"""
    a, b = x = np.random.default_rng(1).integers(-9, 9, (2, 8, 16))
    with emulated() as counters:
        y = launch_body(
            body, mx.array(x).astype(dtype), threads=32, size=64, template=[("T", dtype)]
        )
    np.testing.assert_array_equal(y.reshape(8, 8), 2 * (a @ b.T + np.eye(8)))
    assert (counters.launches, counters.by_kernel) == (1, {"probe": 1})
    assert (counters.mmas, counters.barriers) == (2, 1)
    assert (counters.bytes_loaded, counters.bytes_stored) == (256 * dtype.size, 256)
    assert counters.threadgroup_bytes == 256 * dtype.size + 256


def test_lanes_hold_the_elements_that_mlx_expects():
    body = """
        simdgroup_float8x8 m;
        simdgroup_load(m, x);
        y[2 * i] = m.thread_elements()[0];
        y[2 * i + 1] = m.thread_elements()[1];"""
    # As BaseMMAFrag::get_coord has it, in MLX's steel/gemm/mma.h.
    quad = LANE // 4
    first = 8 * ((quad & 4) + LANE // 2 % 4) + (quad & 2) * 2 + LANE % 2 * 2
    np.testing.assert_array_equal(run(body, threads=32, size=64), np.c_[first, first + 1].ravel())


def test_atomics_in_both_address_spaces():
    body = """
        threadgroup atomic_int smallest;
        if (i % 32 == 0) atomic_store_explicit(&smallest, INT_MAX, memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        atomic_fetch_min_explicit(&smallest, x[i], memory_order_relaxed);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        int value = atomic_load_explicit(&smallest, memory_order_relaxed);
        atomic_fetch_add_explicit(y, value, memory_order_relaxed);"""
    y = run(body, mx.array(VALUES), group=32, size=1, dtype=mx.int32, atomic=True, init_value=-1)
    assert y == 32 * LANES.min(1).sum() - 1


def test_weak_compare_and_exchange_sometimes_fails_for_no_reason():
    body = """
        int expected = 0;
        atomic_compare_exchange_weak_explicit(
            y + i, &expected, 1, memory_order_relaxed, memory_order_relaxed);"""
    y = run(body, threads=4000, dtype=mx.int32, atomic=True, init_value=0)
    assert 0.7 < y.mean() < 0.8


def test_orders_and_seeds_change_the_schedule():
    def tickets(**schedule):
        body = """
            int ticket = atomic_fetch_add_explicit(y + 64, 1, memory_order_relaxed);
            atomic_store_explicit(y + i, ticket, memory_order_relaxed);"""
        options = {"group": 8, "size": 65, "dtype": mx.int32, "atomic": True, "init_value": 0}
        return run(body, **options, **schedule)[:64].tolist()

    assert tickets(order="forward") == list(range(64))
    assert tickets(order="reversed") == list(range(64))[::-1]
    assert sorted(tickets(seed=1)) == list(range(64))
    assert tickets(seed=1) == tickets(seed=1) != tickets(seed=2)
