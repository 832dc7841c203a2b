import mlx.core as mx
import mlx.nn
import mlx_lattice.compat.spconv.pytorch as spconv
import numpy as np
import pytest
from mlx_lattice.compat.spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id

from tests.compat.helpers import assert_close, cloud


def tensor(ndim=3, side=7, **options):
    coords, feats = cloud(ndim=ndim, side=side, **options)
    return spconv.SparseConvTensor(feats, coords, [side] * ndim, 3)


@pytest.mark.parametrize("ndim", [1, 2, 3])
@pytest.mark.parametrize(
    "window", [(3, 2, 1, 1), (2, 2, 0, 1), (3, 1, 0, 2), (4, 3, 2, 1), (1, 2, 0, 1)]
)
def test_convolution_equals_the_dense_one(ndim, window):
    x = tensor(ndim)
    layer = getattr(spconv, f"SparseConv{ndim}d")(3, 4, *window, bias=False)
    wanted = getattr(mx, f"conv{ndim}d")(x.dense(channels_first=False), layer.weight, *window[1:])
    y = layer(x)
    assert_close(y.dense(), mx.moveaxis(wanted, -1, 1))
    assert len(y.indices) == (wanted != 0).any(axis=-1).sum().item()
    packed = layer.to_quantized(bits=8)(x)
    assert_close(packed.features, y.features, atol=0.03)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1)])
def test_transposed_convolution_equals_the_dense_one(window):
    x, layer = tensor(2), spconv.SparseConvTranspose2d(3, 4, *window, bias=False)
    wanted = mx.conv_transpose2d(x.dense(channels_first=False), layer.weight, *window[1:])
    assert_close(layer(x).dense(channels_first=False), wanted)


def test_pooling_keeps_negative_maxima_and_has_an_inverse():
    x = spconv.SparseConvTensor([[-3.0], [-1], [-5]], [[0, 0, 0], [0, 1, 1], [0, 2, 2]], [3, 3], 1)
    pooled = spconv.SparseMaxPool2d(2, indice_key="pool")(x)
    assert (pooled.features.tolist(), pooled.spatial_shape) == ([[-1]], [1, 1])
    assert spconv.SparseAvgPool2d(2)(x).features.tolist() == [[-2]]
    inverse = spconv.SparseInverseConv2d(1, 1, 2, "pool").eval()
    inverse.load_state_dict({"weight": np.arange(1.0, 5).reshape(1, 2, 2, 1), "bias": np.ones(1)})
    rebuilt = spconv.SparseConvTensor(
        pooled.features, np.array(pooled.indices), [1, 1], 1, indice_dict=pooled.indice_dict
    )
    for coarse in (pooled, rebuilt):
        y = inverse(coarse)
        assert (y.features.tolist(), y.indices.tolist()) == ([[0], [-3], [1]], x.indices.tolist())
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[-1]]


def test_sequential_gives_features_to_dense_layers():
    x, conv, linear = tensor(), spconv.SubMConv3d(3, 4, 3), mlx.nn.Linear(4, 2)
    net = spconv.SparseSequential(conv, mlx.nn.ReLU(), mx.tanh, head=linear, out=spconv.ToDense())
    wanted = x.replace_feature(linear(mx.tanh(mx.maximum(conv(x).features, 0))))
    assert_close(net(x), wanted.dense())
    assert set(net.state_dict()) == {"0.weight", "0.bias", "head.weight", "head.bias"}
    assert (len(net), net[-2], net[:2](x).features.shape[1]) == (5, linear, 4)


def test_tables_and_misaligned_sums():
    x, other = tensor(), tensor(seed=1)
    branches = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    joined = spconv.SparseSequential(branches, spconv.JoinTable())(x)
    assert_close(joined.features, mx.concatenate([x.features, mx.maximum(x.features, 0)], axis=1))
    assert_close(spconv.AddTable()([x, x]).features, 2 * x.features)
    assert_close(spconv.functional.sparse_add(x, other, x).dense(), 2 * x.dense() + other.dense())
    assert_close(spconv.SparseConvTensor.from_dense(x.dense(False)).dense(), x.dense())


@pytest.mark.parametrize(
    ("build", "fragment"),
    [
        (lambda: spconv.SparseConvTensor([[1.0]], [[0, 3, 0]], [2, 2], 1), "spatial_shape"),
        (lambda: spconv.SparseConvTensor([[1.0]], [[0, -1, 0]], [2, 2], 1), "outside"),
        (lambda: spconv.SparseConvTensor([[1.0]], [[1, 0, 0]], [2, 2], 1), "batch_size"),
        (lambda: spconv.SparseInverseConv3d(3, 3, 2, "down")(tensor()), "indice_key"),
        (lambda: spconv.SparseConv3d(3, 3, 9)(tensor()), "larger box"),
        (lambda: spconv.SubMConv3d(3, 3, 2), "odd kernel_size"),
        (lambda: spconv.SubMConv2d(3, 3, 3)(tensor()), "spatial axes"),
        (lambda: tensor().replace_feature(mx.ones((1, 3))), "row count"),
    ],
)
def test_bad_input_is_named(build, fragment):
    with pytest.raises(ValueError, match=fragment):
        build()


def test_points_gather_into_voxels_up_to_the_limits():
    points = np.array([[1.5, 0], [9, 9], [0, 0], [1.1, 0.5], [1.2, 0], [0, 1]], np.float32)
    generator = PointToVoxel([1, 1], [0, 0, 2, 3], 2, max_num_voxels=2, max_num_points_per_voxel=2)
    voxels, indices, counts, owners = generator.generate_voxel_with_id(points)
    assert_close(voxels, [points[[0, 3]], [[0, 0], [0, 0]]])
    assert (indices.tolist(), counts.tolist(), generator.grid_size) == (
        [[0, 1], [0, 0]],
        [2, 1],
        [3, 2],
    )
    assert gather_features_by_pc_voxel_id([7, 8], owners, -1).tolist() == [7, -1, 8, 7, 7, -1]


def test_the_grid_rounds_half_a_cell_up():
    generator = PointToVoxel([0.16, 1, 1], [-10, 0, 0, 40, 2.5, 1], 3, 10, 1)
    _, indices, _ = generator(np.array([[39.95, 2.2, 0.5]], np.float32))
    assert (generator.grid_size, indices.tolist()) == ([1, 3, 313], [[0, 2, 312]])
