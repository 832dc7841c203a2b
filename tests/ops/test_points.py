import itertools
import pickle

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, TensorField, ops
from mlx_lattice.core import PointVoxelMap
from tests import oracle
from tests.oracle import as_line, assert_close, assert_matches, exact, normal, rows_of, tensor

pytestmark = pytest.mark.usefixtures("route")


def on_x(*values):
    return mx.array([[value, 0, 0] for value in values], mx.float32)


def tents(queries, x):
    """The multilinear weight of each row of ``x`` at each batched, physical query."""
    distance = np.abs(np.asarray(queries, float)[:, None] - np.array(x.physical_coords))
    return np.maximum(1 - distance / [1, *x.stride], 0).prod(axis=2)


def test_points_floor_and_merge():
    points, feats = on_x(-0.25, 0.25, 0.75), mx.array([[1.0], [2], [4]])
    x = ops.voxelize(points, feats, stride=4)
    assert as_line(x) == {-1: 1, 0: 3} and x.batch_counts == (2,) and x.stride == (4, 4, 4)
    assert as_line(ops.voxelize(points, feats, 0.5, origin=(-1, 0, 0), reduction="sum")) == {
        1: 1,
        2: 2,
        3: 4,
    }
    assert mx.grad(lambda f: ops.voxelize(points, f).feats.sum())(feats).tolist() == [
        [1],
        [0.5],
        [0.5],
    ]


def test_quantization_stays_padded():
    points, count = on_x(3.5, 0.1, 3.9, 3.2, np.nan), mx.array([4])
    found = ops.sparse_quantize(points, batch_indices=mx.array([0, 0, 0, 2, 9]), active_rows=count)
    assert found.coords.tolist() == [[0, 3, 0, 0], [0] * 4, [2, 3, 0, 0], [0] * 4, [0] * 4]
    assert found.inverse_rows.tolist() == [0, 1, 0, 2, -1] and found.counts.tolist() == [
        2,
        1,
        1,
        0,
        0,
    ]

    feats = points[:, :1]
    x = ops.voxelize_with_quantization(found, feats)
    assert x.batch_counts == (2, 0, 1)
    assert_close(x.feats, [[3.7], [0.1], [3.2]])
    assert_close(
        ops.voxelize_with_quantization(found, feats, active_rows=mx.array([2])).feats,
        [[3.5], [0.1], [0]],
    )
    template = SparseTensor(found.coords, feats, active_rows=found.active_rows)
    again = ops.voxelize_with_quantization(found, feats, template=template)
    assert again.same_coords(template) and again.feats[:3].tolist() == x.feats.tolist()


@pytest.mark.parametrize("convert", [np.asarray, exact])
def test_survey_coordinates_are_exact(rng, convert):
    cells = np.array([[51234567, 98765432, 77]]) + np.arange(8)[:, None]
    points = convert((cells + rng.uniform(0.01, 0.99, cells.shape)) * 0.05)
    x = ops.voxelize(points, mx.arange(8.0)[:, None], 0.05)
    assert x.coords[:, 1:].tolist() == cells.tolist()
    assert ops.devoxelize(points, x, 0.05, interpolation="nearest").tolist() == x.feats.tolist()


def test_devoxelize_is_multilinear(rng):
    x, batch = oracle.padded(tensor(rng, count=80)), rng.integers(2, size=40).astype(np.int32)
    points = rng.uniform(-1, 2, (40, 3)).astype(np.float32)
    weights = tents(np.c_[batch, (points - 0.25) / 0.5], x)[:, :80]
    assert_matches(
        lambda f: ops.devoxelize(
            mx.array(points), x.replace(feats=f), 0.5, batch_indices=mx.array(batch), origin=0.25
        ),
        lambda f: exact(weights) @ f[:80],
        x.feats,
    )


def test_map_slots_run_x_fastest():
    coords = mx.array([(0, x, y, z) for z, y, x in itertools.product(range(2), repeat=3)])
    points = mx.array([[0.25, 0.5, 0], [0, 0, 0]])
    found = ops.build_point_voxel_map(
        points, coords, mx.array([7]), point_active_rows=mx.array([1])
    )
    assert found.rows.tolist() == [[0, 1, 2, 3, 4, 5, 6, -1], [-1] * 8]
    assert found.weights.tolist() == [[0.375, 0.125, 0.375, 0.125, 0, 0, 0, 0], [0] * 8]


def test_a_map_refuses_other_geometry():
    points = on_x(0.1, 1.2, 2.3)
    x = ops.voxelize(points, points, 0.5)
    found = ops.build_point_voxel_map(
        points, x.coords, x.active_rows, 0.5, origin=0.1, interpolation="nearest"
    )
    want = ops.devoxelize(points, x, 0.5, origin=0.1, interpolation="nearest").tolist()
    for usable in (found, pickle.loads(pickle.dumps(found))):
        assert ops.devoxelize(points + 0, x, point_voxel_map=usable).tolist() == want
    others = {
        "points": points + 1,
        "voxels": ops.voxelize(points + 1, points, 0.5),
        "voxel_size": 1.0,
        "origin": 0.0,
        "interpolation": "linear",
        "batch_indices": mx.array([0, 0, 1]),
        "point_active_rows": mx.array([2]),
    }
    for name, value in others.items():
        with pytest.raises(ValueError, match=f"{name} differs"):
            ops.devoxelize(**{"points": points, "voxels": x, "point_voxel_map": found, name: value})
    points[0, 0] = 9
    with pytest.raises(ValueError, match="points differs"):
        ops.devoxelize(points, x, point_voxel_map=found)


def test_a_hand_built_map_is_checked_at_each_write():
    rows, feats = mx.zeros((1, 8), mx.int32), mx.array([[1.0], [2]])
    found = PointVoxelMap(rows, mx.ones((1, 8)))
    assert ops.interpolate_point_features(feats, found).item() == 8
    rows[0, 0] = 1
    assert ops.interpolate_point_features(feats, found).item() == 9
    rows[0, 0] = 2
    with pytest.raises(ValueError, match="holds 2, which is out of range"):
        ops.interpolate_point_features(feats, found)


def test_labels_that_disagree_are_ignored():
    points = np.array([[0.1], [0.2], [1.5], [2.5], [1.6], [2.6]])
    found = ops.quantize_with_labels(points, np.array([3, 3, 4, 5, 6, 5]), ignore_label=-7)
    assert found.coords.tolist() == [[0, 0], [0, 1], [0, 2]] and found.labels.tolist() == [3, -7, 5]
    assert found.index.tolist() == [0, 2, 3] and found.inverse.tolist() == [0, 0, 1, 2, 1, 2]


@pytest.mark.parametrize(("ndim", "stride"), [(1, 1), (2, 3), (4, 2)])
def test_field(rng, ndim, stride):
    coords = np.c_[rng.integers(2, size=30), rng.uniform(-3, 3, (30, ndim))].astype(np.float32)
    field = TensorField(mx.array(coords), normal(rng, 30, 2))
    cells = np.floor(coords / [1, *[stride] * ndim]).astype(int)

    x = field.sparse(stride)
    assert rows_of(x) == list(dict.fromkeys(map(tuple, cells))) and x.same_coords(
        field.sparse(stride)
    )
    member = (cells[:, None] == np.array(x.coords)).all(axis=2)
    assert field.inverse_mapping(x).tolist() == member.argmax(axis=1).tolist()
    assert_matches(
        lambda f: field.slice(field.replace(feats=f).sparse(stride)).feats,
        lambda f: exact(member @ (member / member.sum(axis=0)).T) @ f,
        field.feats,
    )

    coarse = ops.pool_nd(x)
    member = (cells[:, None] // [1, *[2] * ndim] == np.array(coarse.coords)).all(axis=2)
    assert_close(field.slice(coarse).feats, member @ np.array(coarse.feats))

    weights = tents(coords, field.splat(stride))
    assert_close(weights.sum(axis=1), np.ones(30))
    assert_matches(
        lambda f: field.replace(feats=f).splat(stride).feats,
        lambda f: exact(weights.T) @ f,
        field.feats,
    )
    assert_close(field.interpolate(x).feats, tents(coords, x) @ np.array(x.feats))
    assert_close(ops.interpolate(x, coords), field.interpolate(x).feats)
    assert_close(pickle.loads(pickle.dumps(field)).sparse(stride).feats, x.feats)


def test_no_points():
    points = mx.zeros((0, 3))
    x = ops.voxelize(points, points)
    assert x.shape == ops.devoxelize(points, x).shape == (0, 3) and x.batch_counts == (0,)
    assert ops.devoxelize(on_x(1), x).tolist() == [[0, 0, 0]]
    assert ops.sparse_quantize(points).capacity == 0
    assert TensorField(mx.zeros((0, 3)), points).splat().shape == (0, 3)
