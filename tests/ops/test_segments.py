"""Segment reductions, grid pooling and stochastic depth."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, nn, ops
from tests.ops.clouds import first_seen, normal, random_rows, tensor_on

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}
INDEX = np.array([4, 0, 4, 1, 0, 4, 6])


def grouped(values, index, size, reduce):
    parts = (values[index == number] for number in range(size))
    return np.stack([REDUCTIONS[reduce](p, axis=0) if len(p) else 0 * values[0] for p in parts])


def check(function, oracle, values):
    expected = oracle(values)
    pull, step = normal(*expected.shape, seed=1), normal(*values.shape, seed=2).astype(float)
    (result,), (gradient,) = mx.vjp(function, [mx.array(values)], [mx.array(pull)])
    np.testing.assert_allclose(result, expected, atol=1e-6, strict=False)
    slope = (oracle(values + 1e-6 * step) - oracle(values - 1e-6 * step)) / 2e-6
    assert np.vdot(gradient, step) == pytest.approx(np.vdot(slope, pull), abs=1e-4)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_reductions_of_rows(route, reduce):
    values, index = normal(7, 2, 3), mx.array(INDEX, mx.int64)
    check(
        lambda v: ops.scatter(v, index, 0, reduce=reduce),
        lambda v: grouped(v, INDEX, 7, reduce),
        values,
    )
    check(
        lambda v: ops.segment_coo(v, index, dim_size=9, reduce=reduce),
        lambda v: grouped(v, INDEX, 9, reduce),
        values,
    )
    runs = np.array([-1, 0, 0, 2, 2, 2, -1])
    check(
        lambda v: ops.segment_csr(v, mx.array([1, 3, 3, 6]), reduce=reduce),
        lambda v: grouped(v, runs, 3, reduce),
        values,
    )


def test_other_axes_and_an_index_for_each_element():
    values = normal(3, 7, 2)
    expected = grouped(values.swapaxes(0, 1), INDEX, 7, "max").swapaxes(0, 1)
    for index in (INDEX, INDEX[None, :, None], np.broadcast_to(INDEX[:, None], (1, 7, 2))):
        np.testing.assert_array_equal(
            ops.scatter(mx.array(values), mx.array(index), -2, reduce="max"), expected
        )
    sums = ops.scatter(mx.array([[1.0, 2, 4], [8, 16, 32]]), mx.array([[0, 0, 1], [1, 0, 1]]))
    assert sums.tolist() == [[3, 4], [16, 40]]


def test_softmax_within_segments(route):
    def oracle(values):
        weights = np.exp(values - grouped(values, INDEX, 7, "max")[INDEX])
        return weights / grouped(weights, INDEX, 7, "sum")[INDEX]

    check(
        lambda v: ops.scatter_softmax(v, mx.array(INDEX), 0), oracle, normal(7, 3) + np.float32(500)
    )


def test_gathers(route):
    check(lambda v: ops.gather_coo(v, mx.array(INDEX)), lambda v: v[INDEX], normal(8, 2, 2))
    check(
        lambda v: ops.gather_csr(v, mx.array([0, 2, 2, 5])), lambda v: v[[0, 0, 2, 2, 2]], normal(3)
    )
    assert ops.gather_csr(mx.array([7, 8]), mx.array([1, 2, 4]), size=5).tolist() == [0, 7, 8, 8, 0]


def test_no_rows():
    none, index = mx.zeros((0, 3)), mx.zeros((0,), mx.int32)
    assert ops.scatter(none, index, 0).shape == ops.gather_coo(none, index).shape == (0, 3)
    assert (
        ops.scatter_softmax(none, index, 0).shape
        == ops.gather_csr(none, mx.array([0])).shape
        == (0, 3)
    )
    assert ops.segment_csr(none, mx.array([0, 0]), reduce="min").tolist() == [[0, 0, 0]]


def test_a_traced_index_needs_the_size(cpu_route):
    values, index = mx.array(normal(7, 2)), mx.array(INDEX)
    traced = mx.compile(lambda v, i: ops.segment_coo(v, i, dim_size=7))(values, index)
    assert mx.array_equal(traced, ops.segment_coo(values, index))
    with pytest.raises(ValueError, match="dim_size is unknown"):
        mx.compile(ops.segment_coo)(values, index)
    with pytest.raises(ValueError, match="size is unknown"):
        mx.compile(ops.gather_csr)(values, mx.arange(8))


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("stride", [1, 2, (3, 1, 5)])
def test_grid_pooling_and_unpooling(route, stride, reduce):
    rows = random_rows(60)
    cells = rows // np.r_[1, np.broadcast_to(stride, 3)]
    listed = first_seen(cells)
    index = np.array([listed.index(cell) for cell in cells.tolist()])

    def run(values):
        x = tensor_on(rows, values, 2)
        coarse = nn.GridPool(stride, reduce=reduce)(x)
        assert coarse.coords.tolist() == listed and coarse.stride == tuple(
            np.broadcast_to(stride, 3)
        )
        fine = nn.GridUnpool()(coarse, x)
        assert fine.same_coords(x)
        return fine.feats[: len(rows)]

    check(run, lambda v: grouped(v, index, len(listed), reduce)[index], normal(len(rows), 3))


def test_unpooling_to_other_voxels():
    coarse = SparseTensor(mx.array([[0, -1], [1, 0]]), mx.array([[1.0], [2.0]]), stride=6)
    target = SparseTensor(mx.array([[0, -3], [0, -4], [1, 2], [0, 2]]), mx.ones((4, 5)), stride=2)
    assert ops.grid_unpool(coarse, target).feats.tolist() == [[1], [0], [2], [0]]


@pytest.mark.parametrize("per_item", [False, True])
def test_drop_path(route, rng, per_item):
    rows = np.argwhere(np.ones((300, 2)))
    x, layer = tensor_on(rows, mx.ones((600, 3)), 1), nn.DropPath(0.25, per_item=per_item)
    (out,), (gradient,) = mx.vjp(lambda v: layer(x.replace(feats=v)).feats, [x.feats], [x.feats])
    assert mx.array_equal(out, gradient) and not out[600].any()
    kept = np.round(np.array(out[:600]) * 0.75, 5).reshape(300, 2, 3)
    assert set(kept.flat) == {0, 1} and kept.mean() == pytest.approx(0.75, abs=0.08)
    assert (kept == kept[..., :1]).all() and (kept == kept[:, :1]).all() == per_item
    assert layer.eval()(x) is x


X, VALUES = tensor_on(random_rows(5), normal(5, 2)), mx.ones((3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.scatter(VALUES, mx.array([0, 1, 1])), "pass dim=0"),
        (lambda: ops.scatter(VALUES, mx.array([0, 1, 1]), 2), "no axis 2"),
        (lambda: ops.scatter(VALUES, mx.array([0, -1, 1]), 0), "index holds -1"),
        (lambda: ops.scatter(VALUES, mx.array([0, 5, 1]), 0, dim_size=5), "index holds 5"),
        (lambda: ops.scatter(VALUES, mx.array([0, 2**40, 1], mx.int64), 0), "too large"),
        (lambda: ops.scatter(VALUES, mx.array([0, 1, mx.nan]), 0), "index must be int"),
        (lambda: ops.scatter(VALUES, mx.array([0, 1, 1]), 0, dim_size=-1), "dim_size is -1"),
        (lambda: ops.scatter(VALUES, mx.array([0, 1, 1]), 0, reduce="mul"), "reduce must be"),
        (lambda: ops.segment_coo(mx.arange(3), mx.arange(3)), "src has dtype"),
        (lambda: ops.segment_csr(VALUES, mx.array([0, 2, 1])), "indptr falls from 2 to 1"),
        (lambda: ops.segment_csr(VALUES, mx.array([0, 4])), "indptr holds 4"),
        (lambda: ops.gather_csr(VALUES, mx.array([0, 4])), "indptr has 2 offsets"),
        (lambda: ops.gather_coo(VALUES, mx.array([3])), "index holds 3"),
        (lambda: ops.grid_pool(X, 0), "stride is 0"),
        (lambda: ops.grid_unpool(X, ops.grid_pool(X)), "must divide the stride of x"),
        (lambda: nn.DropPath(1.0), "p must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
