"""Assignments and in-place writes, which layers that fold into one another must respect."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from mlx_lattice.compat import nn, spconv, torchsparse
from tests.compat.helpers import assert_close, cloud

COORDS, FEATS = cloud()


@pytest.mark.parametrize("handle", [lambda y: y.native.feats, lambda y: y.to("cpu").F])
def test_the_next_layer_sees_a_write_through_any_handle(handle):
    y = ME.MinkowskiConvolution(3, 3, 3, dimension=3)(ME.SparseTensor(FEATS, COORDS))
    handle(y)[:] = 7
    assert_close(ME.MinkowskiReLU()(y).F, np.full_like(FEATS, 7))


def test_a_result_ignores_later_writes_to_its_operands():
    x, conv = ME.SparseTensor(FEATS, COORDS), ME.MinkowskiConvolution(3, 3, 3, dimension=3)
    wanted = np.maximum(2 * np.asarray(conv(x).F), 0)
    a, b = conv(x), conv(x)
    total = a + b
    a.F[:], b.F[:], x.F[:] = 9, 9, 9
    assert_close(ME.MinkowskiReLU()(total).F, wanted)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_result_ignores_later_writes_to_parameters(layers, training):
    x = spconv.SparseConvTensor(FEATS, COORDS, [8] * 3, 2)
    model = spconv.SparseSequential(spconv.SubMConv3d(3, 3, 3), nn.BatchNorm1d(3))[:layers]
    wanted = np.maximum(np.asarray(model.train(training)(x).features), 0)
    y = model(x)
    for _, value in (*model.named_parameters(), *model.named_buffers()):
        value += 3
    assert_close(nn.ReLU()(y).features, wanted)


def test_a_parameter_takes_a_numpy_array():
    conv = ME.MinkowskiConvolution(3, 2, 1, dimension=3)
    conv.kernel, conv.bias = np.ones((3, 2)), np.full((1, 2), 5.0)
    assert conv.trainable_parameters().keys() == {"kernel", "bias"}
    assert_close(conv(ME.SparseTensor(FEATS, COORDS)).F, FEATS @ np.ones((3, 2)) + 5)
    x = torchsparse.SparseTensor(FEATS, COORDS)
    found = torchsparse.nn.functional.conv3d(x, np.ones((3, 2)), 1, np.full(2, 5.0))
    assert_close(found.F, FEATS @ np.ones((3, 2)) + 5)
    assert x.to(np.float16).F.dtype == x.to(np.dtype("f2")).F.dtype == mx.float16


def test_an_unsaved_buffer_stays_one_when_assigned_to():
    module = nn.Module()
    module.register_buffer("seen", mx.zeros(2), persistent=False)
    module.seen = module.seen + 1
    assert (module.seen.tolist(), module.state_dict(), module.parameters()) == ([1, 1], {}, {})


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_a_dense_convolution_takes_pytorchs_weights(name):
    torch = pytest.importorskip("torch")
    # With as many channels as taps, the two layouts have one shape.
    theirs = torch.nn.Sequential(getattr(torch.nn, name)(3, 3, 3))
    ours, image = nn.Sequential(getattr(mlx.nn, name)(3, 3, 3)), torch.rand(1, 3, 5, 5)
    ours.load_state_dict(theirs.state_dict())
    found = ours(mx.array(image.movedim(1, -1).contiguous().numpy()))
    assert_close(found, theirs(image).movedim(1, -1).detach())
    assert_close(ours.state_dict()["0.weight"], theirs.state_dict()["0.weight"])


def test_no_rows_leave_running_statistics_alone():
    norm, x = mlx.nn.BatchNorm(3), spconv.SparseConvTensor(FEATS[:0], COORDS[:0], [8] * 3, 1)
    assert spconv.SparseSequential(norm)(x).features.shape == (0, 3)
    assert norm.running_mean.tolist() == [0, 0, 0]
