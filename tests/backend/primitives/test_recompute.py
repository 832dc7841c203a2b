"""Computing activations again in the backward pass changes memory, and no result."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from mlx_lattice import SparseTensor, backend, nn
from mlx_lattice.backend import NO_EPILOGUE, Epilogue
from mlx_lattice.backend.cases import Sample
from mlx_lattice.backend.cpu.extension import native
from mlx_lattice.backend.primitives import recompute
from mlx_lattice.models import MinkUNet
from tests.backend.definitions import cloud, ints, normal


def training_problem(rows, channels):
    mx.random.seed(0)
    rng = np.random.default_rng(0)
    x = SparseTensor(ints(cloud(rng, rows, round(rows ** (1 / 3)) + 1)), normal(rng, rows, 3))
    net = MinkUNet(3, 2, planes=(channels, channels), stem_channels=channels, stem_kernel_size=1)
    for module in net.modules():
        if isinstance(module, nn.BatchNorm):
            module.track_running_stats = False
    parameters = net.trainable_parameters()
    mx.eval(parameters)

    def loss(values):
        net.update(values)
        return mx.sin(net(x).feats).mean()

    return loss, parameters


def squared_norm(tree):
    return sum(mx.square(array).sum() for _, array in tree_flatten(tree))


TRANSFORMS = {
    "grad": mx.grad,
    "compiled grad": lambda loss: mx.compile(mx.grad(loss)),
    "grad of compiled": lambda loss: mx.grad(mx.compile(loss)),
    "grad of checkpoint": lambda loss: mx.grad(mx.checkpoint(loss)),
    "second derivative": lambda loss: mx.grad(lambda p: squared_norm(mx.grad(loss)(p))),
    "vmap of grad": lambda loss: lambda p: mx.vmap(mx.grad(loss))(tree_map(lambda a: a[None], p)),
    "grad of vmap": lambda loss: mx.grad(
        lambda p: mx.vmap(loss)(tree_map(lambda a: a[None], p))[0]
    ),
}


# MLX runs a C++ compiler for each chain of small operations that it fuses.
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n == "compiled grad")) for n in TRANSFORMS],
)
def test_gradients_do_not_depend_on_it(monkeypatch, name):
    results = []
    for smallest in (0, 1 << 60):
        monkeypatch.setattr(recompute, "SMALLEST_BYTES", smallest)
        loss, parameters = training_problem(60, 4)
        gradients = tree_flatten(TRANSFORMS[name](loss)(parameters))
        results.append(np.concatenate([np.ravel(array) for _, array in gradients]))
    np.testing.assert_allclose(*results, rtol=1e-3, atol=1e-5 * abs(results[1]).max())


def test_a_network_offers_recipes_and_leaves_none_behind(monkeypatch):
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    offers, offer = [], recompute.offer
    monkeypatch.setattr(recompute, "offer", lambda *a: offers.append(a[-1]) or offer(*a))
    loss, parameters = training_problem(60, 4)
    mx.eval(mx.grad(loss)(parameters))
    assert max(offers) == recompute.MOST_PASSES and not recompute._recipes


def activations_in_memory(n_layers, residual):
    """How many a chain of layers holds after its forward pass, and at most in its backward pass."""
    sample = Sample()
    x, weights = sample.floats(1 << 14, 16), [sample.floats(16, 1, 16) for _ in range(n_layers)]

    def loss(weights):
        unit = None
        for weight in weights:
            y = backend.gather_gemm([x if unit is None else unit], weight, None)
            tail = Epilogue(residual=unit if residual else None, activation="relu")
            unit = backend.batch_normalize(y, backend.channel_moments(y), 1e-5, tail)
        return backend.channel_moments(backend.gather_gemm([unit], weights[0], None))[1].sum()

    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    value, gradients = mx.value_and_grad(loss)(weights)
    mx.eval(value)
    mx.synchronize()
    # A buffer that the forward pass has freed may be waiting for the backward pass.
    held = mx.get_active_memory() - native.spare_bytes() - before
    mx.reset_peak_memory()
    mx.eval(gradients)
    return round(held / x.nbytes), round((mx.get_peak_memory() - before) / x.nbytes)


# The 13 products are kept. Of a residual chain, every fourth output is kept too.
@pytest.mark.parametrize(("residual", "expected"), [(False, 13), (True, 16)])
def test_a_step_holds_one_activation_for_each_layer(cpu_route, residual, expected):
    held, peak = activations_in_memory(12, residual)
    assert held == expected
    # Beside a GPU, results are allocated ahead of their turn.
    assert peak <= expected + 4 or mx.is_available(mx.gpu)


def test_only_a_learned_weight_has_its_gradient_hurried(monkeypatch):
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    hurried = []
    monkeypatch.setattr(recompute, "after", lambda array, _: hurried.append(True) or array)
    x, weight = mx.ones((3, 2)), mx.ones((2, 1, 2))

    def loss(x, weight):
        unit = backend.batch_normalize(x, backend.channel_moments(x), 1e-5, NO_EPILOGUE)
        return backend.gather_gemm([unit], weight, None).sum()

    mx.grad(lambda x: loss(x, weight))(x)
    mx.compile(lambda frozen: [mx.grad(lambda x: loss(x, frozen))(x), frozen][1])(weight)
    mx.grad(lambda x, weight: backend.gather_gemm([x], weight, None).sum())(x, weight)
    assert not hurried
    mx.grad(loss, argnums=(0, 1))(x, weight)
    assert hurried
