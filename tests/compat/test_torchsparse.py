import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.compat import torchsparse
from mlx_lattice.compat.torchsparse import SparseTensor, nn as spnn
from mlx_lattice.compat.torchsparse.nn import functional as F
from mlx_lattice.compat.torchsparse.utils.collate import sparse_collate_fn
from mlx_lattice.compat.torchsparse.utils.quantize import sparse_quantize
from tests.compat.helpers import assert_close, assert_same_rows, by_coordinate, cloud


def taps(layer):
    """Each tap's cell and matrix: x fastest for an odd volume, z fastest for an even one."""
    kx, ky, kz = layer.kernel_size
    for x, y, z in itertools.product(range(kx), range(ky), range(kz)):
        row = x + kx * (y + ky * z) if kx * ky * kz % 2 else z + kz * (y + ky * x)
        yield np.array([0, x, y, z]), np.asarray(layer.kernel[row])


def convolved(layer, x, outputs, shift):
    rows, step = by_coordinate(x.C, x.F), np.array([1, *layer.stride])
    zero, start = np.zeros(layer.in_channels), np.array([0, *shift])
    return {
        out: sum(rows.get(tuple(out * step - start + cell), zero) @ w for cell, w in taps(layer))
        for out in outputs
    }


def tensor(**options):
    coords, feats = cloud(side=7, share=0.15)
    return SparseTensor(feats, coords, **options)


@pytest.mark.parametrize("size", [(3, 3, 3), (1, 3, 5), (2, 3, 4)])
def test_stride_one_keeps_the_rows(size):
    x, layer = tensor(), spnn.Conv3d(3, 2, size)
    y, shift = layer(x), [(k - 1) // 2 for k in size]
    assert y.C is x.C
    assert_same_rows(by_coordinate(y.C, y.F), convolved(layer, x, by_coordinate(x.C, x.F), shift))


@pytest.mark.parametrize(
    ("size", "padding", "config", "limits", "last", "shift"),
    [
        (2, 0, None, None, 3, 0),
        (2, 0, None, (2, 7, 7, 7), 2, 0),
        (3, 1, None, None, 3, 1),
        (3, 0, None, None, 2, 0),
        (3, 0, {"kmap_mode": "hashmap"}, None, 2, 1),
    ],
)
def test_strided_layer_and_its_transpose(size, padding, config, limits, last, shift):
    x, down = tensor(spatial_range=limits), spnn.Conv3d(3, 3, size, 2, padding, config=config)
    box = list(itertools.product(range(2), *[range(last + 1)] * 3))
    reached = [row for row, value in convolved(down, x, box, [padding] * 3).items() if value.any()]
    y = down(x)
    assert y.stride == (2, 2, 2)
    assert_same_rows(by_coordinate(y.C, y.F), convolved(down, x, reached, [shift] * 3))

    up = spnn.Conv3d(3, 3, size, 2, transposed=True)
    up.kernel = down.kernel.transpose(0, 2, 1)
    rebuilt = SparseTensor(y.F, y.C, y.s)
    rebuilt._caches = y._caches
    back = up(rebuilt)
    assert (back.C is x.C, back.stride, back.spatial_range) == (True, (1, 1, 1), limits)
    assert_close((back.F * x.F).sum(), (y.F * y.F).sum(), atol=1e-3)


def strided_support():
    x = SparseTensor([[1.0], [1]], [[0, 1, 1, 1], [0, 4, 4, 4]])
    return spnn.Conv3d(1, 1, 3, 2, 1)(x).C.tolist()


@pytest.mark.parametrize("is_made_global", [True, False])
def test_a_config_chooses_the_rounded_support(is_made_global):
    config = F.conv_config.get_default_conv_config()
    config.kmap_mode, config.downsample_mode = "hashmap", "minkowski"
    F.conv_config.set_global_conv_config(config if is_made_global else None)
    try:
        assert strided_support() == [[0, 0, 0, 0], [0, 2, 2, 2]]
    finally:
        F.conv_config.clear_global_conv_config()


def test_the_mode_setters_change_no_result():
    before = strided_support()
    F.set_kmap_mode("hashmap")
    F.set_downsample_mode("minkowski")
    assert (strided_support(), len(before)) == (before, 9)
    with pytest.raises(ValueError, match="kmap_mode"):
        F.set_kmap_mode("grid")


def test_generative_layer_reads_the_scaled_inputs_at_its_offsets():
    layer = spnn.Conv3d(1, 1, (2, 1, 1), (2, 1, 1), transposed=True, generative=True)
    layer.kernel = mx.array([1.0, 10]).reshape(2, 1, 1)
    y = layer(SparseTensor([[1.0], [2]], [[0, 0, 0, 0], [0, 1, 0, 0]], stride=(2, 1, 1)))
    assert (y.C[:, 1].tolist(), y.F[:, 0].tolist()) == ([0, 1, 2, 3], [1, 20, 2, 0])


def test_dilation_is_ignored_aloud_and_a_lone_transpose_is_refused():
    x, layer = tensor(), spnn.Conv3d(3, 2, 3, dilation=2)
    with pytest.warns(UserWarning, match="dilation has no effect"):
        assert_close(layer(x).F, F.conv3d(x, layer.kernel, 3).F)
    with pytest.raises(ValueError, match="generative=True"):
        spnn.Conv3d(3, 2, 2, 2, transposed=True)(tensor(stride=2))


def test_a_data_loader_from_points_to_scores():
    rng, samples = np.random.default_rng(0), []
    for _ in range(2):
        points = rng.uniform(-2, 2, (80, 3))
        coords, index, inverse = sparse_quantize(
            points, 0.9, return_index=True, return_inverse=True
        )
        wanted = np.unique(np.floor(points / 0.9), axis=0, return_index=True, return_inverse=True)
        for found, each in zip((coords, index, inverse), wanted, strict=True):
            np.testing.assert_array_equal(found.ravel(), each.ravel())
        parts = {"input": SparseTensor(points[index], coords), "label": SparseTensor(index, coords)}
        samples.append(parts | {"pose": np.eye(2), "name": "scan"})
    batch = sparse_collate_fn(samples)
    x = batch["input"].to("cuda")
    assert (batch["pose"].shape, batch["name"], batch["label"].F.ndim) == (
        (2, 2, 2),
        ["scan"] * 2,
        1,
    )
    assert x.C[-1].tolist() == [1, *coords[-1]]
    net = spnn.Sequential(spnn.Conv3d(3, 4, 1, bias=True), spnn.BatchNorm(4), spnn.ReLU(True))
    y = spnn.GroupNorm(1, 7)(torchsparse.cat([net(x), x]))
    assert_close(spnn.GlobalAvgPool()(y).mean(axis=1), [0, 0])
    assert list(net.state_dict())[:4] == ["0.bias", "0.kernel", "1.weight", "1.bias"]
    with pytest.raises(ValueError, match="sparse_collate"):
        net(samples[0]["input"])


def test_parts_can_be_assigned_and_written_to():
    x, layer = tensor(spatial_range=(2, 20, 7, 7)), spnn.Conv3d(3, 2)
    wanted = layer(x).F[:5]
    x.C[5:, 1] += 10
    moved = layer(x).F[:5]
    x.F, x.C = x.F[:5], x.C[:5]
    assert_close(layer(x).F, moved)
    assert not np.allclose(wanted, moved)
    assert_close(x.dense()[tuple(x.C[0].tolist())], x.F[0])
    assert_close(torchsparse.generative_add(x, x).F, (x + x).F)


def test_coordinates_with_the_batch_index_last_are_refused_and_flat_items_are_not():
    coords, feats = cloud()
    coords = coords[np.argsort(coords[:, 0], kind="stable")]
    with pytest.raises(ValueError, match="batch index last"):
        SparseTensor(feats, np.roll(coords, -1, axis=1))
    flat = {"x": SparseTensor(feats[:2], np.array([[0, 0, 0], [0, 1, 0]]))}
    assert len(spnn.Conv3d(3, 1)(sparse_collate_fn([flat] * 9)["x"]).F) == 18
