"""The CPU's kernels for norms and activations against the MLX compositions that they replace."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops
from mlx_lattice.backend import using_route
from mlx_lattice.backend.cpu.route import ROUTE
from tests.backend.definitions import cloud, host, ints, normal

CHANNELS = 18
OPERATIONS = {
    "layer_norm": lambda x, w: ops.layer_norm(x, weight=w, bias=2 * w),
    "plain_layer_norm": lambda x, w: ops.layer_norm(x),
    "rms_norm": lambda x, w: ops.rms_norm(x, weight=w),
    "group_norm": lambda x, w: ops.group_norm(x, 3, weight=w, bias=2 * w),
    "instance_norm": lambda x, w: ops.instance_norm(x, bias=w),
    "sigmoid": lambda x, w: ops.sigmoid(x),
    "silu": lambda x, w: ops.silu(x),
    "leaky_relu": lambda x, w: ops.leaky_relu(x, negative_slope=0.3),
    "gelu": lambda x, w: ops.gelu(x),
    "gelu_tanh": lambda x, w: ops.gelu(x, approximate="tanh"),
    "gelu_fast": lambda x, w: ops.gelu(x, approximate="fast"),
    "cat": lambda x, w: ops.cat([x, x.replace(feats=x.feats[:, 3:8] * w[0])]),
}


def on_both_routes(compute):
    results = []
    for name in ("cpu", "reference"):
        with using_route(name), mx.stream(mx.cpu):
            results.append([host(array) for array in compute()])
    return zip(*results, strict=True)


@pytest.fixture
def calls(monkeypatch):
    """For each shortcut that has run, whether it gave a result or gradients."""
    kinds = []

    def spy(kernel, cotangent, *operands):
        kinds.append("result" if cotangent is None else "gradients")
        return kernel(cotangent, *operands)

    for name, kernel in ROUTE.shortcuts.items():
        monkeypatch.setitem(ROUTE.shortcuts, name, partial(spy, kernel))
    return kinds


@pytest.mark.parametrize("name", OPERATIONS)
def test_values_and_every_derivative(calls, name):
    rng = np.random.default_rng(0)
    x = SparseTensor(ints(cloud(rng, 40)), 2 * normal(rng, 40, CHANNELS) + 1)
    weight, direction = normal(rng, CHANNELS), normal(rng, 40, CHANNELS)

    def forward(feats, w):
        return OPERATIONS[name](x.replace(feats=feats), w).feats

    gradients = mx.grad(lambda feats, w: mx.sin(forward(feats, w)).sum(), argnums=(0, 1))

    def compute():
        yield forward(x.feats, weight)
        yield from gradients(x.feats, weight)
        yield from mx.jvp(forward, [x.feats, weight], [direction, weight])[1]
        yield mx.grad(lambda feats: (gradients(feats, weight)[0] * direction).sum())(x.feats)
        yield mx.vmap(lambda feats: gradients(feats, weight)[0])(mx.stack([x.feats, direction]))

    for ours, composed in on_both_routes(compute):
        np.testing.assert_allclose(ours, composed, rtol=1e-4, atol=2e-5 * (1 + abs(composed).max()))
    assert "gradients" in calls and ("result" in calls or name == "silu")


@pytest.mark.parametrize("name", ["sigmoid", "leaky_relu", "gelu", "gelu_tanh", "gelu_fast"])
def test_activations_far_from_zero_and_of_nan(name):
    values = mx.array([[*np.linspace(-12, 12, 97), -1e4, -90, 90, 1e4, 1e10, np.nan]], mx.float32)
    x = SparseTensor(mx.zeros((1, 4), mx.int32), values)
    for ours, composed in on_both_routes(lambda: [OPERATIONS[name](x, None).feats]):
        np.testing.assert_allclose(ours, composed, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_norms_of_large_and_constant_values(cpu_route, dtype):
    values = np.random.default_rng(0).normal(size=(30, 20)) * 8 + 3000
    values[0] = 0.1
    x = SparseTensor(ints(cloud(np.random.default_rng(0), 30)), mx.array(values).astype(dtype))
    values = host(x.feats)
    expected = (values - values.mean(1, keepdims=True)) / np.sqrt(values.var(1) + 1e-5)[:, None]
    np.testing.assert_allclose(host(ops.layer_norm(x).feats), expected, atol=2e-3)


@pytest.mark.parametrize("targets", [mx.array([0, 2]), mx.ones((2, 3))], ids=["labels", "shares"])
def test_cross_entropy_takes_its_kernel(cpu_route, calls, targets):
    mx.grad(ops.cross_entropy)(mx.ones((2, 3)), targets)
    assert calls == ["result", "gradients"]
