"""What only the Metal route's lazy nodes can get wrong: they have no rule for any transform."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, TensorField, models, ops
from mlx_lattice.backend.cases import Sample
from mlx_lattice.backend.metal import selfcheck
from tests.oracle import assert_close

N_ROWS = 12


def voxels(points):
    return ops.voxelize(points, points, capacity=N_ROWS)


def weight(volume):
    return Sample().floats(volume, 3, 3)


def down_and_up(x):
    coarse = ops.conv3d(ops.subm_conv3d(x, weight(27)), weight(8), kernel_size=2, stride=2)
    return ops.conv_transpose3d(coarse, weight(8))


def through_a_field(points):
    field = TensorField(mx.pad(points, [(0, 0), (1, 0)]), points)
    return field.interpolate(field.splat(capacity=8 * N_ROWS))


def of_neighbours(relation, x):
    return ops.gather_neighbor_features(x, relation)


OF_POINTS = {
    "voxelize": voxels,
    "devoxelize": lambda p: ops.devoxelize(p, voxels(p)),
    "field": through_a_field,
    "convolutions": lambda p: down_and_up(voxels(p)),
    "batch norm": lambda p: ops.batch_norm(voxels(p)),
    "pools": lambda p: ops.max_pool3d(ops.avg_pool3d(voxels(p), stride=1)),
    "join": lambda p: voxels(p) + voxels(p + 1),
    "knn": lambda p: of_neighbours(ops.knn_relation(voxels(p), k=3), voxels(p)),
    "radius": lambda p: of_neighbours(ops.radius_relation(voxels(p), radius=1), voxels(p)),
}


@pytest.mark.parametrize("name", OF_POINTS)
def test_vmap_over_points(shaders, name):
    def loss(points):
        result = OF_POINTS[name](points)
        return mx.sin(getattr(result, "feats", result)).sum()

    clouds = Sample().floats(2, N_ROWS, 3) * 2
    values, gradients = map(mx.stack, map(list, zip(*map(mx.value_and_grad(loss), clouds))))  # noqa: B905
    assert_close(mx.vmap(loss)(clouds), values, slack=10)
    assert_close(mx.vmap(mx.grad(loss))(clouds), gradients, slack=10)
    assert_close(mx.grad(lambda p: mx.vmap(loss)(p).sum())(clouds), gradients, slack=10)


def test_streams_and_threads_share_a_tensor(shaders):
    sample = Sample()
    model = models.MinkUNet(3, 2, planes=(8, 8), layers=1, stem_channels=8).eval()
    coords, feats = sample.cloud(30), sample.floats(30, 3)
    mx.eval(model.parameters(), coords, feats)
    want, x = np.array(model(SparseTensor(coords, feats)).feats), SparseTensor(coords, feats)

    def on_streams(_):
        results = []
        with selfcheck.disabled():
            for _ in range(2):
                with mx.stream(mx.new_stream(mx.default_device())):
                    results.append(model(x).feats)
        return np.array(mx.stack(results))

    with ThreadPoolExecutor(2) as pool:
        for got in pool.map(on_streams, range(2)):
            np.testing.assert_array_equal(got, [want, want])
