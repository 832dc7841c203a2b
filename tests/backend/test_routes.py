"""Every kernel of every route against NumPy."""

import dataclasses
import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import (
    NO_EPILOGUE,
    Epilogue,
    PackedWeight,
    RowIndex,
    Segments,
    current_route,
)
from mlx_lattice.backend.cases import FLOATS
from tests.backend.definitions import (
    assert_close,
    cloud,
    convolved,
    finished,
    gathered,
    host,
    ints,
    make_map,
    normal,
    poisoned,
    transpose,
)

MAP_KINDS = ["submanifold", "padded", "strided", "uneven", "extreme", "parents", "table"]


@pytest.fixture
def kernels(route):
    return current_route()


@pytest.mark.parametrize("width", [1, 4, 7])
def test_unique_rows_come_in_first_seen_order(kernels, rng, width):
    rows = rng.choice([-(2**31), -1, 0, 2**31 - 1], size=(30, width))[rng.integers(30, size=150)]
    for mask in (None, rng.random(150) < 0.6):
        seen, inverse = {}, np.full(150, -1)
        for i in range(150) if mask is None else np.flatnonzero(mask):
            inverse[i] = seen.setdefault(tuple(rows[i]), (len(seen), i))[0]
        result = kernels.unique_rows(ints(rows), None if mask is None else mx.array(mask))
        first_rows = [i for _, i in seen.values()] + [0] * (150 - len(seen))
        assert [part.tolist() for part in result] == [first_rows, inverse.tolist(), [len(seen)]]


@pytest.mark.parametrize("spread", [1, 2**17, 2**29])
@pytest.mark.parametrize("active", [None, 60, 0])
def test_lookup_finds_the_first_active_row(kernels, rng, spread, active):
    rows, queries = (rng.integers(-2, 2, size=(n, 4)) * [1, *[spread] * 3] for n in (130, 90))
    index = RowIndex(ints(rows), None if active is None else ints([active]))
    first = {tuple(row): i for i, row in reversed(list(enumerate(rows[:active])))}
    found = kernels.lookup_rows(index, ints(queries[::-1])[::-1])
    assert found.tolist() == [first.get(tuple(row), -1) for row in queries]
    assert kernels.count_distinct(index).tolist() == [len(first)]


@pytest.mark.parametrize("stride", [(2, 2, 2), (3, 1, 4)])
def test_coarsen_floors_below_zero(kernels, rng, stride):
    rows = cloud(rng, 100)
    rows[0, 1:] = (-(2**31), 2**31 - 1, -(2**31))
    cells, (parents, taps), count = kernels.coarsen(RowIndex(ints(rows), ints([90])), stride)
    expected = [tuple(row) for row in (rows[:90] // (1, *stride)).tolist()]
    distinct = list(dict.fromkeys(expected))
    assert [tuple(row) for row in cells[: count.item()].tolist()] == distinct
    assert parents.tolist() == [distinct.index(cell) for cell in expected] + [-1] * 10
    assert taps[:90].tolist() == np.ravel_multi_index((rows[:90, 1:] % stride).T, stride).tolist()


def test_group_by_is_stable_and_drops_other_keys(kernels, rng):
    keys = rng.integers(-2, 12, size=300)
    offsets, order = kernels.group_by(ints(keys), 10)
    groups = [np.flatnonzero(keys == group).tolist() for group in range(10)]
    assert offsets.tolist() == [0, *itertools.accumulate(map(len, groups))]
    assert order.tolist() == [*itertools.chain(*groups), *[-1] * (300 - offsets[-1].item())]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", MAP_KINDS)
def test_products_over_each_kind_of_map(kernels, rng, kind, transposed):
    kernel_map, table = transpose(*make_map(kind, rng)) if transposed else make_map(kind, rng)
    np.testing.assert_array_equal(kernels.neighbor_table(kernel_map), table)
    feats = poisoned(normal(rng, kernel_map.n_in, 5), np.isin(np.arange(kernel_map.n_in), table))
    cotangent = normal(rng, kernel_map.n_out, 5)
    dirty = poisoned(cotangent, (table >= 0).any(axis=1))
    weight, shift = normal(rng, 5, kernel_map.volume, 5), normal(rng, 5)
    taps = gathered(feats, table)

    out = kernels.gather_gemm([feats], weight, kernel_map, Epilogue(shift=shift))
    assert_close(out, convolved(feats, weight, table) + host(shift))
    gradient = kernels.weight_gradient(feats, dirty, kernel_map)
    assert_close(gradient, np.tensordot(host(cotangent), taps, (0, 0)))
    out = kernels.depthwise(feats, weight[0], kernel_map, shift)
    assert_close(out, (taps * host(weight[0])).sum(axis=1) + host(shift))
    gradient = kernels.depthwise_weight_gradient(feats, dirty, kernel_map)
    assert_close(gradient, (taps * host(cotangent)[:, None]).sum(axis=0))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("c_in", "c_out"), [(1, 17), (15, 32), (33, 47), (64, 65), (130, 3)])
def test_products_with_channels_around_the_tiles(kernels, rng, c_in, c_out, dtype):
    kernel_map, table = make_map("uneven", rng, 37)
    feats, cotangent = normal(rng, 37, c_in, dtype=dtype), normal(rng, 37, c_out, dtype=dtype)
    weight, taps = normal(rng, c_out, 5, c_in), gathered(feats, table)
    out = kernels.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE)
    assert out.dtype == dtype
    assert_close(out, convolved(feats, weight, table))
    gradient = kernels.weight_gradient(feats, cotangent, kernel_map)
    assert_close(gradient, np.tensordot(host(cotangent), taps, (0, 0)))
    factors = weight[0].astype(dtype)
    assert_close(kernels.depthwise(feats, factors, kernel_map, None), (taps * host(factors)).sum(1))
    gradient = kernels.depthwise_weight_gradient(feats, feats, kernel_map)
    assert_close(gradient, (taps * host(feats)[:, None]).sum(axis=0))


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_concatenated_parts_and_the_epilogue(kernels, rng, activation, dtype):
    kernel_map, table = make_map("padded", rng, 40)
    parts = [normal(rng, 40, width, dtype=dtype) for width in (3, 18)]
    feats, weight = mx.concatenate(parts, axis=1), normal(rng, 20, 27, 21, dtype=dtype)
    residual = normal(rng, 40, 20, dtype=dtype)
    epilogue = Epilogue(normal(rng, 20), normal(rng, 20), residual, activation)
    out = kernels.gather_gemm(parts, weight, kernel_map, epilogue)
    assert_close(out, finished(convolved(feats, weight, table), epilogue))
    out = kernels.gather_gemm(parts, weight[:, 4:5], None, epilogue)
    assert_close(out, finished(host(feats) @ host(weight[:, 4]).T, epilogue))


@pytest.mark.parametrize("dtypes", ["ff", "hh", "hf", "fb"])
def test_any_of_the_epilogues_vectors(kernels, rng, dtypes):
    dtype, stored = ({"f": mx.float32, "h": mx.float16, "b": mx.bfloat16}[key] for key in dtypes)
    feats, weight = normal(rng, 9, 6, dtype=dtype), normal(rng, 6, 1, 6, dtype=dtype)
    names = ("bias", "center", "variance", "scale", "shift")
    for present in itertools.product([False, True], repeat=len(names)):
        vectors = {n: abs(normal(rng, 6, dtype=stored)) for n in itertools.compress(names, present)}
        epilogue = Epilogue(**vectors, eps=0.25 if "variance" in vectors else None)
        assert_close(kernels.channel_affine(feats, epilogue), finished(host(feats), epilogue))
        out = kernels.gather_gemm([feats[:, :2], feats[:, 2:]], weight, None, epilogue)
        assert_close(out, finished(host(feats) @ host(weight[:, 0]).T, epilogue))


@pytest.mark.parametrize("view", ["sliced", "reversed", "transposed", "broadcast"])
def test_operands_may_be_views(kernels, rng, view):
    def viewed(*shape):
        if view == "sliced":
            return normal(rng, *shape[:-1], shape[-1] + 3)[..., 1:-2]
        if view == "reversed":
            return normal(rng, *shape)[::-1]
        if view == "transposed":
            return normal(rng, *shape[::-1]).T
        return mx.broadcast_to(normal(rng, *[1] * (len(shape) - 1), 1), shape)

    kernel_map, table = make_map("uneven", rng, 30)
    feats, weight, other = viewed(30, 18), viewed(18, 5, 18), viewed(30, 18)
    epilogue = Epilogue(viewed(18), viewed(18), other, "relu")
    out = kernels.gather_gemm([feats], weight, kernel_map, epilogue)
    assert_close(out, finished(convolved(feats, weight, table), epilogue))
    assert_close(kernels.weight_gradient(feats, other, None)[:, 0], host(other).T @ host(feats))
    assert_close(kernels.channel_affine(feats, epilogue), finished(host(feats), epilogue))
    assert_close(kernels.channel_moments(feats)[1], host(feats).var(axis=0))


@pytest.mark.parametrize("volume", [1, 5])
@pytest.mark.parametrize(("bits", "dtype"), [(4, mx.float32), (8, mx.float32), (4, mx.float16)])
def test_packed_weights_act_as_their_values(kernels, rng, bits, dtype, volume):
    c_out, c_in, group = 19, 41, 32
    codes = rng.integers(1 << bits, size=(volume, c_out, 2 * group), dtype=np.uint32)
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    words = (codes.reshape(volume, c_out, -1, len(shifts)) << shifts).sum(-1, dtype=np.uint32)
    scales, biases = (normal(rng, volume, c_out, 2, dtype=dtype) / 8 for _ in range(2))
    values = codes * host(scales).repeat(group, -1) + host(biases).repeat(group, -1)
    weight = mx.array(values[..., :c_in].swapaxes(0, 1), mx.float32).astype(dtype)
    stored = [mx.array(words), scales, biases]
    stored = stored if volume == 1 else [mx.contiguous(part.swapaxes(1, 2)) for part in stored]
    packed = PackedWeight(*stored, group, bits, c_in, c_out)
    kernel_map, table = make_map("uneven", rng, 30)
    if volume == 1:
        kernel_map, table = None, np.arange(30)[:, None]

    feats = normal(rng, 30, c_in, dtype=dtype)
    out = kernels.gather_gemm([feats[:, :11], feats[:, 11:]], packed, kernel_map, NO_EPILOGUE)
    assert_close(out, convolved(feats, weight, table))
    feats, swapped = normal(rng, 30, c_out), dataclasses.replace(packed, transposed=True)
    out = kernels.gather_gemm([feats], swapped, kernel_map, NO_EPILOGUE)
    assert_close(out, convolved(feats, weight.T, table))


@pytest.mark.parametrize(
    ("channels", "dtype"), [(3, mx.float32), (37, mx.float16), (16, mx.bfloat16)], ids=str
)
@pytest.mark.parametrize("weighted", [False, True])
def test_segments_short_long_and_empty(kernels, rng, channels, dtype, weighted):
    offsets = np.cumsum([0, 3, 0, 1, 2100, 2, 9])
    sources = np.append(rng.integers(-1, 40, size=offsets[-1]), [-1, -1])
    sources[offsets[4] : offsets[5]] = -1
    weights = np.where(sources < 0, np.nan, rng.random(len(sources)) + 0.5).astype(np.float32)
    segments = Segments(ints(offsets), ints(sources), mx.array(weights) if weighted else None, 40)
    values = mx.round(normal(rng, 40, channels, dtype=dtype) * 4) / 4 - 1
    payload = normal(rng, 40, channels)
    expected = {name: np.zeros((6, channels)) for name in ("sum", "mean", "max", "ties", "match")}
    for segment, (first, last) in enumerate(itertools.pairwise(offsets)):
        entries = first + np.flatnonzero(sources[first:last] >= 0)
        if entries.size:
            rows = host(values)[sources[entries]]
            shares = weights[entries].astype(float) if weighted else np.ones(len(entries))
            ties = rows == rows.max(axis=0)
            expected["sum"][segment] = shares @ rows
            expected["mean"][segment] = shares @ rows / shares.sum()
            expected["max"][segment] = rows.max(axis=0)
            expected["ties"][segment] = ties.sum(axis=0)
            expected["match"][segment] = (ties * host(payload)[sources[entries]]).sum(axis=0)

    for mode in ("sum", "mean", "max"):
        assert_close(kernels.segment_reduce(values, segments, mode), expected[mode])
    largest = mx.array(expected["max"]).astype(dtype)
    assert_close(kernels.segment_match(values, segments, largest, None), expected["ties"])
    assert_close(kernels.segment_match(values, segments, largest, payload), expected["match"])


def test_max_and_relu_keep_nan(kernels):
    values = mx.array([[mx.nan, -mx.inf], [1, -mx.inf]])
    for repeats in (1, 1500):
        sources = ints([1] * repeats + [0] + [1] * repeats)
        segments = Segments(ints([0, sources.size]), sources, None, 2)
        largest = kernels.segment_reduce(values, segments, "max")
        np.testing.assert_array_equal(largest, [[np.nan, -np.inf]])
    rectified = kernels.channel_affine(values, Epilogue(activation="relu"))
    np.testing.assert_array_equal(rectified, [[np.nan, 0], [1, 0]])


def test_silu_over_the_whole_range(kernels):
    values = np.append(np.linspace(-30, 30, 241), [-1e4, -100, -88, 88, 100, 1e30])[:, None]
    out = kernels.channel_affine(mx.array(values, mx.float32), Epilogue(activation="silu"))
    expected = values * np.exp(-np.logaddexp(0, -values))
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "dtype"), [(3, mx.float32), (37, mx.float16), (16, mx.bfloat16)], ids=str
)
def test_channel_passes(kernels, rng, channels, dtype):
    cotangent, gate, values = (normal(rng, 300, channels, dtype=dtype) for _ in range(3))
    center, scale, slope, shift = (normal(rng, channels) for _ in range(4))
    gated, centered = np.where(host(gate) > 0, host(cotangent), 0), host(values) - host(center)

    epilogue = Epilogue(scale, shift, gate, "relu", center)
    assert_close(kernels.channel_affine(values, epilogue), finished(host(values), epilogue))
    total, weighted = kernels.channel_sums(cotangent, gate, values, center)
    assert_close(total, gated.sum(axis=0))
    assert_close(weighted, (gated * centered).sum(axis=0))
    total, weighted = kernels.channel_sums(cotangent, None, None, None)
    assert_close(total, host(cotangent).sum(axis=0))
    assert_close(weighted, np.zeros(channels))
    combined = kernels.channel_combine(cotangent, gate, scale, values, center, slope, shift)
    assert_close(combined, gated * host(scale) + centered * host(slope) + host(shift))
    assert_close(kernels.channel_combine(cotangent, gate, None, None, None, None, None), gated)


@pytest.mark.parametrize("rows", [1, 1000])
def test_moments_are_accurate_far_from_zero(kernels, rng, rows):
    values = normal(rng, rows, 3) * mx.array([1, 0.01, 0]) + mx.array([0, 1e4, 0.1])
    mean, variance = kernels.channel_moments(values)
    np.testing.assert_allclose(mean, host(values).mean(axis=0), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(variance, host(values).var(axis=0), rtol=1e-4, atol=1e-30)
