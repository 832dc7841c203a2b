import re

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, TensorField, nn, ops, quantize_weight
from mlx_lattice.core import CoordinateManager, KernelSpec, SparseTensorComponents
from tests.oracle import line, padded

X, OTHER = line({0: 1, 1: 2}), line({0: 1}, 2)
W, POINTS = mx.ones((27, 1, 1)), mx.zeros((2, 3))
TURNED = mx.ones((1, 1, 5, 3, 1))
KEYED = {"coord_key": X.coord_key, "coord_manager": X.coord_manager}
SEVEN = SparseTensor(mx.zeros((1, 8), mx.int32), mx.ones((1, 1)))
REPEATED = SparseTensor(mx.zeros((2, 4), mx.int32), X.feats, batch_counts=[2])
STRAY = SparseTensor(mx.array([[0, 0, 0, 0], [3, 0, 0, 0]]), X.feats, batch_counts=[2])
TOKENS = mx.ones((1, 2, 1))

CASES = [
    ("row 1 repeats row 0", lambda: ops.global_sum_pool(REPEATED)),
    ("row 1 repeats row 0", lambda: ops.reindex_sparse(X, REPEATED)),
    ("row 1 has batch index 3", lambda: ops.instance_norm(STRAY)),
    ("row 1 has batch index 3", lambda: ops.broadcast_mul(STRAY, mx.ones((1, 1)))),
    ("row 1 has batch index 3", lambda: ops.cross_attention(STRAY, TOKENS, TOKENS)),
    ("batch_size is too large", lambda: ops.global_sum_pool(X, batch_size=2**40)),
    ("coord_manager is a int", lambda: SparseTensor(X.coords, X.feats, coord_manager=3)),
    ("other is a int", lambda: X.same_coords(3)),
    ("eps is None", lambda: ops.layer_norm(X, eps=None)),
    ("counts is 1", lambda: ops.topk_rows(STRAY, 1)),
    ("mask is a list", lambda: ops.from_dense(TOKENS, mask=[True])),
    ("pass a PointVoxelMap", lambda: ops.devoxelize(POINTS, X, point_voxel_map=X)),
    ("pass a PointVoxelMap", lambda: ops.interpolate_point_features(X.feats, None)),
    ("pass a SparseQuantization", lambda: ops.voxelize_with_quantization(X, X.feats)),
    ("coords must have shape", lambda: SparseTensor(mx.zeros((2,), mx.int32), X.feats)),
    ("int32 or int64", lambda: SparseTensor(mx.zeros((2, 4)), X.feats)),
    ("coords is a ndarray", lambda: SparseTensor(np.zeros((2, 4), int), X.feats)),
    ("overflows the int32", lambda: SparseTensor(X.coords.astype(mx.int64) << 31, X.feats)),
    ("same row count", lambda: SparseTensor(X.coords, mx.ones((3, 1)))),
    ("feats must have shape", lambda: SparseTensor(X.coords, mx.ones(2))),
    ("stride is 0", lambda: SparseTensor(X.coords, X.feats, 0)),
    ("stride is 1.5", lambda: SparseTensor(X.coords, X.feats, 1.5)),
    ("active_rows is 3", lambda: SparseTensor(X.coords, X.feats, active_rows=mx.array([3]))),
    (
        "active_rows must have shape",
        lambda: SparseTensor(X.coords, X.feats, active_rows=mx.array(1)),
    ),
    ("add up to 1", lambda: SparseTensor(X.coords, X.feats, batch_counts=[1])),
    ("non-negative", lambda: SparseTensor(X.coords, X.feats, batch_counts=[3, -1])),
    ("coord_manager is required", lambda: SparseTensor(X.coords, X.feats, coord_key=X.coord_key)),
    (
        "coord_key",
        lambda: SparseTensor(X.coords, X.feats, **KEYED | {"coord_manager": CoordinateManager()}),
    ),
    ("manager-owned array", lambda: SparseTensor(X.coords + 0, X.feats, **KEYED)),
    ("coord_key has stride", lambda: SparseTensor(X.coords, X.feats, 2, **KEYED)),
    ("same row count", lambda: SparseTensorComponents(X.coords, OTHER.feats, X.active_rows)),
    ("coordinates must match", lambda: X.reuse_coords_from(line({0: 1, 1: 2}))),
    ("batch_index is 1", lambda: X.features_at(1)),
    ("overflows the int32", lambda: line({2**30: 1}, 2).physical_coords),
    ("kernel_size is (3, 3)", lambda: KernelSpec((3, 3))),
    ("padding is -1", lambda: KernelSpec(padding=-1)),
    ("dilation is 0", lambda: KernelSpec(dilation=0)),
    ("region is 'ball'", lambda: KernelSpec(region="ball")),
    ("repeats an offset", lambda: KernelSpec(region=[(0, 0, 1), (0, 0, 1)])),
    ("odd kernel_size", lambda: ops.subm_conv3d(X, W.astype(mx.float16), kernel_size=2)),
    ("odd kernel_size", lambda: nn.SubmConv3d(1, 1, kernel_size=2)),
    ("must divide", lambda: ops.conv_transpose3d(X, W)),
    ("float16 and the features have mlx.core.float32", lambda: ops.conv3d(X, W.astype(mx.float16))),
    ("kernel volume of 27", lambda: ops.conv3d(X, W, kernel_size=5)),
    ("takes 2 input channels", lambda: ops.conv3d(X, mx.ones((27, 2, 1)))),
    ("weight has shape (1, 3, 3, 1)", lambda: ops.conv3d(X, mx.ones((1, 3, 3, 1)))),
    ("bias must have shape (1,)", lambda: ops.conv3d(X, W, mx.ones(2))),
    ("groups is 2", lambda: ops.conv3d(X, W, groups=2)),
    (
        "stride (2, 2, 2), but the output stride is (1, 1, 1)",
        lambda: ops.conv3d(X, W, coordinates=OTHER),
    ),
    ("does not belong", lambda: ops.conv3d(X, W, stride=2, coordinates=OTHER.coord_key)),
    ("3 spatial axes and the tensor has 7", lambda: ops.conv3d(SEVEN, W)),
    ("x is a array", lambda: ops.conv3d(X.feats, W)),
    ("overflows int32", lambda: ops.conv3d(X, W, dilation=2**31 - 1, shift=2)),
    ("centred already", lambda: ops.conv3d(X, W, padding=1)),
    ("shift=", lambda: ops.max_pool3d(X, kernel_size=(2, 3, 2), padding=(0, 1, 0))),
    ("centred already", lambda: ops.pool_nd(X, kernel_size=1, padding=1)),
    ("centred already", lambda: nn.Conv3d(1, 1, padding=1)),
    ("centred already", lambda: nn.QuantizedConv3d(1, 1, padding=1)),
    ("centred already", lambda: nn.AvgPool3d(kernel_size=3, padding=1)),
    ("shift is -1", lambda: ops.conv3d(X, W, shift=-1)),
    (
        "size (1, 5, 3), but kernel_size is (5, 3, 1)",
        lambda: ops.subm_conv3d(X, TURNED, kernel_size=(5, 3, 1)),
    ),
    ("size (1, 5, 3)", lambda: ops.conv3d(X, quantize_weight(TURNED), kernel_size=(5, 3, 1))),
    ("170,859,375 taps", lambda: ops.pool_nd(SEVEN, kernel_size=15)),
    ("170,859,375 taps", lambda: nn.SubmConvNd(8, 8, ndim=7, kernel_size=15)),
    ("too large", lambda: ops.sum_pool3d(line(dict.fromkeys(range(4000), 1)), kernel_size=99)),
    ("too large", lambda: ops.to_dense(X, shape=10**5)),
    ("lies outside", lambda: ops.to_dense(X, min_coord=1, shape=2)),
    ("mode", lambda: ops.pool3d(X, mode="mean")),
    ("float32 and float16", lambda: ops.sum_pool3d(X.astype(mx.int32))),
    ("batch_counts", lambda: ops.global_sum_pool(X)),
    ("empty batches", lambda: ops.global_max_pool(X, batch_size=0)),
    ("weight must have shape", lambda: ops.linear(X, mx.ones((2, 2)))),
    ("approximate", lambda: ops.gelu(X, approximate="exact")),
    ("p must", lambda: ops.dropout(X, p=1)),
    ("eps", lambda: ops.batch_norm(X, eps=0)),
    ("num_features is 2", lambda: nn.BatchNorm(2, affine=False)(X)),
    ("values has shape (1, 2)", lambda: ops.broadcast_add(X, mx.ones((1, 2)))),
    ("stride (1, 1, 1) and rhs has stride (2, 2, 2)", lambda: X + OTHER),
    ("[1, 2] channels", lambda: X + ops.cat([X, X])),
    ("join", lambda: ops.sparse_add(X, padded(X), join="full")),
    (
        "duplicate_reduction",
        lambda: ops.sparse_from_coordinates(X.coords, X.feats, duplicate_reduction="min"),
    ),
    ("same length", lambda: ops.sparse_collate([X.coords], [X.feats, X.feats])),
    ("rows holds 2", lambda: ops.prune(padded(X), mx.array([2]))),
    ("rows holds -1", lambda: ops.prune(X, mx.array([-1]))),
    ("rows holds 2", lambda: ops.gather_aligned_features(X, mx.array([2]))),
    ("inactive", lambda: ops.prune_mask(padded(X), mx.ones(5, mx.bool_))),
    ("must not exceed", lambda: ops.crop(X, min_coord=1, max_coord=0)),
    ("points must have shape", lambda: ops.voxelize(POINTS[:, :2], X.feats)),
    ("points must be float32", lambda: ops.voxelize(POINTS.astype(mx.float16), X.feats)),
    ("must be finite, but row 0", lambda: ops.voxelize(POINTS / 0, X.feats)),
    ("overflows the int32", lambda: ops.voxelize(POINTS + 2.0**31, X.feats)),
    ("voxel_size", lambda: ops.voxelize(POINTS, X.feats, 0)),
    ("matching rows", lambda: ops.voxelize(POINTS, OTHER.feats)),
    ("batch_indices", lambda: ops.voxelize(POINTS, X.feats, batch_indices=mx.zeros(2))),
    ("interpolation", lambda: ops.devoxelize(POINTS, X, interpolation="cubic")),
    ("batch index 0.5", lambda: TensorField(POINTS + 0.5, X.feats)),
    (
        "a 1-D weight is",
        lambda: ops.conv_nd(SparseTensor(X.coords[:, :2], X.feats), quantize_weight(W[:3])),
    ),
    ("bits is 3", lambda: quantize_weight(W, bits=3)),
    ("group_size is 16", lambda: quantize_weight(W, group_size=16)),
    ("mode", lambda: nn.Linear(4, 4).to_quantized(mode="mxfp4")),
    ("quantize_input", lambda: nn.Conv3d(4, 4).to_quantized(quantize_input=True)),
]


@pytest.mark.parametrize(("message", "call"), CASES, ids=[message for message, _ in CASES])
def test_bad_input_names_its_cause(message, call):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_a_tensor_does_not_act_as_a_tuple():
    with pytest.raises(TypeError, match="scalar"):
        X + (1, 2)  # noqa: RUF005
    assert X.replace(feats=X.feats) != X and len({X, X}) == 1


def test_an_unknown_route_is_refused(monkeypatch):
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="MLX_LATTICE_BACKEND is 'cuda'"):
        ops.relu(X)
