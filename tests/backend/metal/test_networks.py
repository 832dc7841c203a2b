import mlx.core as mx
import numpy as np
import pytest
from mlx import nn as mlx_nn
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, backend, nn, ops
from mlx_lattice.backend import reference, route, using_route
from mlx_lattice.backend.cases import CASES, Sample
from mlx_lattice.backend.metal.matrix_unit import at_most
from mlx_lattice.models import BasicBlock, MinkUNet
from tests.backend.agreement import assert_close


def small_unet():
    mx.random.seed(0)
    network = MinkUNet(3, 5, planes=(8, 12, 12, 8), layers=1, stem_channels=8, stem_kernel_size=3)
    mx.eval(network.parameters())
    return network


def forward_and_backward(n_rows, training):
    sample = Sample()
    coords, feats, direction = (
        sample.cloud(n_rows),
        sample.floats(n_rows, 3),
        sample.floats(n_rows, 5),
    )
    network = small_unet().train(training)

    def loss(parameters, feats):
        network.update(parameters)
        scores = network(SparseTensor(coords, feats)).feats
        return (scores * direction).sum(), scores

    step = mx.value_and_grad(loss, argnums=(0, 1))
    (_, scores), (gradients, of_feats) = step(network.trainable_parameters(), feats)
    results = [scores, of_feats, mx.concatenate([g.flatten() for _, g in tree_flatten(gradients)])]
    mx.eval(results)
    return results


@pytest.mark.parametrize(("n_rows", "training"), [(0, True), (1, False), (7, False), (150, True)])
def test_a_unet_agrees_with_the_cpu_route(shaders, n_rows, training):
    actual = forward_and_backward(n_rows, training)
    with using_route("cpu"), mx.stream(mx.cpu):
        assert backend.current_route().name == "cpu"
        assert_close(actual, forward_and_backward(n_rows, training), slack=10)


@pytest.mark.parametrize("gpu", ["m5"])
def test_a_unet_in_half_precision_is_the_same_on_both_units(shaders):
    sample, network = Sample(mx.float16), small_unet()
    x = SparseTensor(sample.cloud(150), sample.floats(150, 3))

    def results(unit):
        with at_most(unit):
            step = mlx_nn.value_and_grad(network.eval(), lambda: network(x).feats.sum())
            gradients = [gradient.flatten() for _, gradient in tree_flatten(step()[1])]
            return [network(x).feats, mx.concatenate(gradients).astype(mx.float16)]

    assert_close(results("tensor_ops"), results("simdgroup"), slack=10)


def quantized(layer):
    model = mlx_nn.Sequential(layer)
    mlx_nn.quantize(model, group_size=32)
    return model


OPERATIONS = {
    "unet": lambda x: small_unet()(x.replace(feats=x.feats[:, :3])),
    "strided": lambda x: nn.Conv3d(8, 4, kernel_size=3, stride=2)(x),
    "generative": lambda x: nn.GenerativeConvTranspose3d(8, 4)(
        nn.Conv3d(8, 8, kernel_size=2, stride=2)(x)
    ),
    "depthwise": lambda x: nn.SubmConv3d(8, 8, kernel_size=3, groups=8)(x),
    "quantized": lambda x: quantized(nn.SubmConv3d(8, 4, kernel_size=3))(x),
    "max_pool": lambda x: ops.max_pool3d(x, kernel_size=2, stride=2),
    "avg_pool": lambda x: ops.avg_pool3d(x, kernel_size=3, stride=1),
    "global_pool": lambda x: ops.global_avg_pool(x) + ops.global_max_pool(x),
    "batch_norm": lambda x: ops.relu(nn.BatchNorm(8)(x)),
    "linear": lambda x: nn.Linear(8, 3)(x),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_no_operation_quietly_uses_another_route(counts, monkeypatch, operation):
    load = route._load
    monkeypatch.setattr(
        route, "_load", lambda name: pytest.fail(name) if name == "cpu" else load(name)
    )
    for name in (*CASES, "prepare"):
        monkeypatch.setattr(reference.ROUTE, name, lambda *_, name=name: pytest.fail(name))
    sample = Sample()
    coords = sample.cloud(20)
    coords = coords[mx.argsort(coords[:, 0])]
    batch_counts = np.bincount(coords[:, 0]).tolist()

    def loss(feats):
        result = OPERATIONS[operation](SparseTensor(coords, feats, batch_counts=batch_counts))
        counts.reset()
        return mx.square(getattr(result, "feats", result)).sum()

    assert mx.isfinite(mx.grad(loss)(sample.floats(20, 8))).all()
    assert counts.launches > 0, "the gradient used no shader"


def test_convolution_norm_residual_and_activation_are_one_launch(counts):
    sample = Sample()
    x = SparseTensor(sample.cloud(20), sample.floats(20, 8))
    block, wider = BasicBlock(8, 8).eval(), BasicBlock(16, 8).eval()
    block(x)
    counts.reset()
    block(x)
    assert counts.by_kernel == {"arrange_floats": 2, "packed_gemm": 2}
    wider(x, x)
    assert counts.by_kernel == {"arrange_floats": 5, "packed_gemm": 4, "slab_gemm": 1}
