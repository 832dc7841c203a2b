"""Gradients by the positions of points, against finite differences."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from mlx_lattice import SparseTensor, TensorField, ops
from tests.oracle import assert_close, normal, tensor


def along_z(values):
    coords = mx.array([[0, 0, 0, z] for z in values])
    return SparseTensor(coords, mx.array(list(values.values()), mx.float32)[:, None])


def test_the_slope_between_two_voxels(route):
    voxels = along_z({-3: 2, -2: 14})
    slope = mx.grad(lambda p: ops.devoxelize(p, voxels, 0.5).sum())(mx.array([[0, 0, -1.3]]))
    assert slope[0, 2].item() == pytest.approx(24)


def test_weights_normalised_over_the_corners_that_exist(route):
    voxels, points = along_z({0: 10, 1: 20}), mx.array([[0.5, 0.5, 0.25], [9, 9, 9]])
    assert ops.devoxelize(points, voxels).tolist() == [[3.125], [0]]
    known = ops.build_point_voxel_map(points, voxels.coords, None)
    for found in (
        ops.devoxelize(points, voxels, normalize=True),
        ops.devoxelize(points, voxels, point_voxel_map=known, normalize=True),
        ops.interpolate_point_features(voxels.feats, known, normalize=True),
        ops.interpolate(voxels, batched(points), normalize=True),
        TensorField(batched(points), points).interpolate(voxels, normalize=True).feats,
    ):
        assert found.tolist() == [[12.5], [0]]


def batched(points):
    return mx.pad(points, [(0, 0), (1, 0)])


def with_a_map(points, x):
    known = ops.build_point_voxel_map(mx.array(np.array(points)), x.coords, None)
    return ops.devoxelize(points, x, point_voxel_map=known)


def carried(points):
    return mx.cos(mx.arange(2.0 * len(points))).reshape(-1, 2)


READERS = {
    "devoxelize": lambda p, x: ops.devoxelize(p / 2 + 1, x, 0.5, origin=1.0),
    "normalised": lambda p, x: ops.devoxelize(p, x, normalize=True),
    "with a map": with_a_map,
    "through a map": lambda p, x: ops.interpolate_point_features(
        x.feats, ops.build_point_voxel_map(p, x.coords, None)
    ),
    "strided": lambda p, x: ops.interpolate(x.replace(stride=2), batched(2 * p)),
    "float64": lambda p, x: ops.interpolate(x, batched(p).astype(mx.float64, stream=mx.cpu)),
    "field": lambda p, x: TensorField(batched(p), p).interpolate(x).feats,
    "splat": lambda p, x: TensorField(batched(p), carried(p)).splat().feats,
    "ported": lambda p, x: ME.SparseTensor.from_native(x).features_at_coordinates(batched(p)),
    "ported splat": lambda p, x: ME.TensorField(carried(p), batched(p)).splat().F,
}


@pytest.fixture
def scene(rng):
    x = tensor(rng, count=80, extent=2, batches=1)
    cells = np.asarray(x.coords)[:6, 1:]
    return x, mx.array(cells + rng.uniform(0.2, 0.8, cells.shape), mx.float32), normal(rng, 6, 3)


@pytest.mark.parametrize("name", READERS)
def test_gradient_and_tangent(route, scene, name):
    x, points, direction = scene

    def loss(p):
        return mx.sin(READERS[name](p, x) + 1).sum()

    want = (loss(points + 0.003 * direction) - loss(points - 0.003 * direction)).item() / 0.006
    assert abs(want) > 0.05
    assert (mx.grad(loss)(points) * direction).sum().item() == pytest.approx(want, 0.02, 0.005)
    assert mx.jvp(loss, [points], [direction])[1][0].item() == pytest.approx(want, 0.02, 0.005)


@pytest.mark.parametrize("name", ["devoxelize", "normalised", "splat"])
def test_second_derivatives(scene, name):
    x, points, direction = scene

    def slopes(p):
        def loss(p, feats):
            return mx.sin(READERS[name](p, x.replace(feats=feats))).sum()

        return sum(mx.sin(part).sum() for part in mx.grad(loss, argnums=(0, 1))(p, x.feats))

    want = (slopes(points + 0.002 * direction) - slopes(points - 0.002 * direction)).item() / 0.004
    assert (mx.grad(slopes)(points) * direction).sum().item() == pytest.approx(want, 0.03, 0.01)


def test_compiled_and_mapped_and_with_padding(route, scene):
    x, points, _ = scene
    points[5] = mx.nan

    def loss(p):
        return mx.sin(ops.devoxelize(p, x, point_active_rows=mx.array([5]))).sum()

    want = mx.grad(loss)(points)
    assert want[5].tolist() == [0, 0, 0] and want[:5].any()
    assert_close(mx.compile(mx.grad(loss))(points), want)
    assert_close(mx.grad(lambda p: mx.vmap(loss)(p).sum())(mx.stack([points] * 2))[1], want)


def test_a_field_cannot_carry_its_points_gradient_into_a_checkpoint(scene):
    x, points, _ = scene
    read = mx.checkpoint(lambda field: field.interpolate(x).feats.sum())
    splat = mx.checkpoint(lambda field: field.splat().F.sum())
    for loss in (
        lambda p: read(TensorField(batched(p), p)),
        lambda p: read(TensorField(batched(p), p).replace(feats=points)),
        lambda p: splat(ME.TensorField(points, batched(p))),
        lambda p: splat(ME.TensorField(p, batched(p)).replace_feature(points)),
    ):
        with pytest.raises(ValueError, match="make it inside"):
            mx.grad(loss)(points)


def test_derivatives_of_a_forward_derivative(scene):
    x, points, direction = scene

    def loss(p):
        return mx.sin(ops.devoxelize(p, x)).sum()

    def slope(p):
        return mx.jvp(loss, [p], [direction])[1][0]

    want = mx.grad(lambda p: (mx.grad(loss)(p) * direction).sum())(points)
    assert_close(mx.grad(slope)(points), want, slack=20)
    assert_close(mx.jvp(slope, [points], [direction])[1][0], (want * direction).sum(), slack=20)


def test_an_inner_gradient_does_not_hide_the_points():
    voxels = along_z({-3: 2, -2: 14})

    def loss(p):
        mx.grad(lambda f: ops.devoxelize(p, voxels.replace(feats=f), 0.5).sum())(voxels.feats)
        return ops.devoxelize(p, voxels, 0.5).sum()

    slope = mx.grad(lambda p: loss(2 * p))(mx.array([[0, 0, -0.65]]))
    assert slope[0, 2].item() == pytest.approx(48)
