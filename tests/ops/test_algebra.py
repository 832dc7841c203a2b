import operator

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops
from tests import oracle
from tests.oracle import as_line, assert_close, assert_matches, line, rows_of, tensor

pytestmark = pytest.mark.usefixtures("route")


@pytest.mark.parametrize(
    ("join", "want"),
    [
        ("inner", {5: -9, 3: -27}),
        ("left", {5: -9, 0: -5, 3: -27}),
        ("right", {3: -27, 9: -120, 5: -9}),
        ("outer", {5: -9, 0: -5, 3: -27, 9: -120}),
    ],
)
def test_joins_have_their_row_order_and_fills(join, want):
    a, b = oracle.padded(line({5: 1, 0: 2, 3: 3})), oracle.padded(line({3: 30, 9: 20, 5: 10}))
    y = ops.sparse_binary_op(a, b, "sub", join=join, lhs_fill=-100, rhs_fill=7)
    assert list(as_line(y).items()) == list(want.items()) and y.capacity == len(want)
    assert y.coord_manager is a.coord_manager and not y.same_coords(a)
    alignment = ops.align_sparse(a, b, join=join)
    assert alignment.lhs_rows.tolist() == [{5: 0, 0: 1, 3: 2}.get(cell, -1) for cell in want]
    assert alignment.rhs_rows.tolist() == [{3: 0, 9: 1, 5: 2}.get(cell, -1) for cell in want]


def test_operators():
    a, b = line({0: 2, 1: 6}), line({1: 3, 2: 5})
    assert as_line(a + b) == as_line(ops.union([a, b])) == {0: 2, 1: 9, 2: 5}
    assert as_line(a - b) == {0: 2, 1: 3, 2: -5}
    assert as_line(a * b) == as_line(a & b) == {1: 18}
    assert as_line(a / b) == {1: 2}
    assert as_line(ops.sparse_maximum(a, b)) == {1: 6} and as_line(ops.sparse_minimum(a, b)) == {
        1: 3
    }
    assert as_line(1 - np.float32(3) * -a + 12 / a) == {0: 13, 1: 21}
    assert (a + a).same_coords(a) and sum([a, a]).same_coords(a)
    assert ops.cat([a, b], join="outer").feats.tolist() == [[2, 0], [6, 3], [0, 5]]
    assert ops.cat([a, a, a]).feats.tolist() == [[2] * 3, [6] * 3]
    moved = ops.reindex_sparse(a, b, fill=-1)
    assert moved.same_coords(b) and as_line(moved) == {1: 6, 2: -1}
    assert ops.gather_aligned_features(a, mx.array([1, -1, 1]), fill=9).tolist() == [[6], [9], [6]]


@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv])
def test_gradients_through_joins(rng, op):
    a, b = tensor(rng, count=30, extent=3), tensor(rng, count=30, extent=3)
    rows = np.array(op(a, b).coords)[:, None]
    of_a, of_b = ((rows == np.array(x.coords)).all(axis=2) for x in (a, b))
    assert_matches(
        lambda f, g: op(a.replace(feats=f), b.replace(feats=g)).feats,
        lambda f, g: op(oracle.exact(of_a) @ f, oracle.exact(of_b) @ g),
        a.feats,
        b.feats,
    )


@pytest.mark.parametrize(
    ("reduction", "want", "gradient"),
    [
        ("first", [1, -2], [1, 1, 0]),
        ("mean", [2.5, -2], [0.5, 1, 0.5]),
        ("sum", [5, -2], [1, 1, 1]),
        ("max", [4, -2], [0, 1, 1]),
    ],
)
def test_duplicates_merge(reduction, want, gradient):
    def merge(feats):
        coords = [mx.array([[7], [3], [7]], mx.int64), mx.zeros((0, 1), mx.int64)]
        return ops.sparse_collate(coords, [feats, feats[:0]], duplicate_reduction=reduction)

    feats = mx.array([[1.0], [-2], [4]])
    x = merge(feats)
    assert x.coords.tolist() == [[0, 7], [0, 3]] and x.coords.dtype == mx.int64
    assert x.feats[:, 0].tolist() == want and x.batch_counts == (2, 0)
    assert mx.grad(lambda f: merge(f).feats.sum())(feats)[:, 0].tolist() == gradient


def test_collating_labels():
    coords, feats = (
        [np.array([[1, 2]]), np.array([[3, 4], [5, 6]])],
        [mx.ones((1, 1)), mx.ones((2, 1))],
    )
    x, labels = ops.sparse_collate_with_labels(coords, feats, [np.array([9]), np.array([8, 7])])
    assert rows_of(x) == [(0, 1, 2), (1, 3, 4), (1, 5, 6)] and labels.tolist() == [9, 8, 7]


def test_selection():
    x = oracle.padded(line({5: 1, 0: 2, 3: 3, -1: 4}))
    assert list(as_line(ops.prune(x, mx.array([2, 0]))).items()) == [(3, 3), (5, 1)]
    assert as_line(ops.prune_mask(x, x.feats[:, 0] > 2)) == {3: 3, -1: 4}
    assert as_line(ops.crop(x, min_coord=(0, 0, 0), max_coord=(5, 0, 0))) == {5: 1, 0: 2, 3: 3}
    assert ops.prune(x, mx.zeros((0,), mx.int32)).shape == (0, 1)
    with pytest.raises(ValueError, match="duplicate"):
        ops.sum_pool3d(ops.prune(x, mx.array([1, 1])))

    def kept(feats):
        return ops.sum_pool3d(ops.prune_mask(x.replace(feats=feats), feats[:, 0] > 2)).feats.sum()

    assert mx.grad(kept)(x.feats)[:, 0].tolist() == [0, 0, 1, 1, 0, 0, 0]


def test_topk_follows_the_batch_column(rng):
    x = oracle.padded(tensor(rng, batches=3, count=20))
    scores, batches = np.array(x.feats[:20, 0]), np.array(x.coords[:20, 0])
    ranked = [[row for row in np.argsort(scores) if batches[row] == item] for item in range(3)]
    assert ops.topk_rows(x, [5, 1, 99], rho=0.5).tolist() == ranked[0][-2:] + ranked[2]


def test_dense_round_trip(rng):
    x = tensor(rng, ndim=2, count=20)
    want = np.full((2, 6, 5, 3), 0.5, np.float32)
    want[tuple((np.array(x.coords) + np.array([0, 3, 2])).T)] = x.feats
    dense = ops.to_dense(oracle.padded(x), shape=(6, 5), min_coord=(-3, -2), fill=0.5)
    assert_close(dense, want)

    back = ops.from_dense(ops.to_dense(x, min_coord=-2), min_coord=-2)
    assert rows_of(back) == sorted(rows_of(x)) and back.batch_counts == x.batch_counts
    assert_close(ops.reindex_sparse(back, x).feats, x.feats)
    gradient = mx.grad(lambda d: ops.to_dense(ops.from_dense(d, mask=d[..., 0] != 0.5)).sum())(
        dense
    )
    assert_close(gradient, want != 0.5)
    assert ops.from_dense(mx.zeros((2, 3, 4))).shape == (0, 4)


def test_integer_features_pass_through():
    x = SparseTensor(mx.array([[0, 1], [0, 2]]), mx.array([[2**30 + 1], [5]]))
    assert (ops.prune(x, mx.array([0])) + x).feats.tolist() == [[-(2**31) + 2], [5]]


def test_a_join_has_the_larger_batch_size():
    a = SparseTensor(mx.array([[0, 1]]), mx.ones((1, 1)), batch_counts=(1,))
    b = SparseTensor(mx.array([[1, 1]]), mx.ones((1, 1)), batch_counts=(0, 1, 0))
    for y in (a + b, b + a, ops.union([a, b])):
        assert y.batch_counts == (1, 1, 0)
