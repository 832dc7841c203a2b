"""Fusion saves kernels, changes only rounding, and does not depend on which tensors are alive."""

import pickle

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, fused, ops
from mlx_lattice.backend.mlx_internals import node_of
from mlx_lattice.backend.primitives import recompute
from tests.oracle import assert_close, normal, tensor

OPERATIONS = [
    lambda a, b, p: ops.subm_conv3d(a, p["taps"], p["shift"]),
    lambda a, b, p: ops.linear(ops.cat([a, b]), p["matrix"]),
    lambda a, b, p: ops.batch_norm(a, weight=p["scale"], bias=p["shift"]),
    lambda a, b, p: ops.batch_norm(a, bias=p["shift"], mean=p["scale"], var=p["scale"] ** 2 + 1),
    lambda a, b, p: a + b,
    lambda a, b, p: b + a,
    lambda a, b, p: ops.relu(a),
    lambda a, b, p: ops.silu(a),
    lambda a, b, p: ops.tanh(a),
]


def random_network(seed, dtype=mx.float32):
    rng = np.random.default_rng(seed)
    x = tensor(rng, count=30, extent=3)
    shapes = {"feats": x.shape, "taps": (27, 3, 3), "matrix": (3, 6), "scale": (3,), "shift": (3,)}
    parameters = {name: normal(rng, *shape, dtype=dtype) / 2 for name, shape in shapes.items()}
    # An operation, its second operand, and whether its first stays for later ones to read.
    program = rng.integers(0, (len(OPERATIONS), 100, 3), (14, 3)).tolist()

    def network(p, keep=lambda _: None):
        live = [x.replace(feats=p["feats"])]
        for operation, other, drops in program:
            live.append(OPERATIONS[operation](live[-1], live[other % len(live)], p))
            keep(live[-1])
            if drops:
                del live[-2]
        return live[-1]

    return network, parameters, normal(rng, *x.shape)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph(monkeypatch, kernels, seed):
    network, parameters, noise = random_network(seed)

    def results(function):
        _, gradients = mx.value_and_grad(lambda p: (function(p).feats * noise).sum())(parameters)
        kernels.clear()
        values = function(parameters).feats
        return len(kernels), values, mx.concatenate([g.flatten() for g in gradients.values()])

    apart, *want = results(network)
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    together, *got = results(fused(network))
    assert together < apart
    for ours, expected in zip(got, want, strict=True):
        assert_close(ours, expected, slack=20)


@pytest.mark.parametrize("seed", range(20))
def test_keeping_intermediates_changes_no_bit(seed):
    network, parameters, _ = random_network(seed, mx.float16)
    every, some = [], []
    want = fused(network)(parameters).feats
    assert mx.array_equal(fused(network)(parameters, every.append).feats, want)
    fused(network)(parameters, lambda y: some.append(y if len(some) % 3 == 0 else None))
    for kept, alone in zip(every[::3], some[::3], strict=True):
        assert mx.array_equal(kept.feats, alone.feats)


def block(x, training):
    statistics = {} if training else {"mean": mx.ones(3), "var": mx.ones(3)}
    y = ops.subm_conv3d(ops.cat([x, x]), mx.ones((27, 6, 3)))
    return ops.relu(ops.batch_norm(y, **statistics) + x)


@pytest.mark.parametrize(
    ("training", "expected"),
    [(False, ["gather_gemm"]), (True, ["gather_gemm", "channel_moments", "channel_affine"])],
)
def test_the_kernels_of_a_residual_block(rng, kernels, training, expected):
    fused(block)(tensor(rng), training)
    assert kernels == expected


@pytest.mark.parametrize("last", [ops.silu, lambda y: y])
def test_a_result_with_two_readers_is_computed_once(rng, kernels, last):
    @fused
    def run(x):
        y = ops.linear(x, mx.eye(3))
        return ops.relu(y), last(y)

    assert [type(y) for y in run(tensor(rng))] == [SparseTensor] * 2
    assert kernels.count("gather_gemm") == 1


def test_nothing_is_deferred_once_the_function_has_returned(rng, kernels):
    x, kept = tensor(rng), []

    @fused
    def run(x):
        kept.append(ops.linear(x, -mx.eye(3)))
        return ops.relu(kept[0])

    run(x)
    assert kernels == ["gather_gemm"] * 2
    for y in (mx.compile(lambda y: y)(kept[0]), pickle.loads(pickle.dumps(kept[0])), kept[0]):
        assert_close(y.feats, -x.feats)
    assert kernels == ["gather_gemm"] * 2


def normalized_convolution(x, p):
    y = ops.subm_conv3d(x, p["taps"], p["shift"])
    y = ops.batch_norm(y, weight=p["weight"], bias=p["bias"], mean=p["mean"], var=p["var"], eps=0.1)
    return ops.silu(y + x).feats


def norm_parameters(rng, dtype=mx.float32):
    vectors = ("shift", "weight", "bias", "mean", "var")
    parameters = {name: abs(normal(rng, 3, dtype=dtype)) for name in vectors}
    return parameters | {"taps": normal(rng, 27, 3, 3, dtype=dtype) / 4}


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
def test_a_norms_parameters_reach_the_kernel_as_they_are(cpu_route, monkeypatch, rng, dtype):
    x, parameters, seen = tensor(rng, count=30, extent=3), norm_parameters(rng, dtype), []
    kernel = cpu_route.gather_gemm
    monkeypatch.setattr(cpu_route, "gather_gemm", lambda *a: seen.append(a[3]) or kernel(*a))
    fused(normalized_convolution)(x.replace(feats=x.feats.astype(dtype)), parameters)
    (epilogue,) = seen
    stored = [parameters[name] for name in ("shift", "mean", "var", "weight", "bias")]
    assert list(map(node_of, epilogue.arrays()[1:])) == list(map(node_of, stored))


def test_each_parameter_of_a_fused_norm_has_its_derivatives(route, rng):
    x, parameters = tensor(rng, count=30, extent=3), norm_parameters(rng)
    noise = normal(rng, *x.shape)

    def by_mlx(x, p):
        y = ops.subm_conv3d(x, p["taps"]).feats + p["shift"]
        y = (y - p["mean"]) / mx.sqrt(p["var"] + 0.1) * p["weight"] + p["bias"] + x.feats
        return y * mx.sigmoid(y)

    def derivatives(function):
        def of_values(*values):
            return function(x, dict(zip(parameters, values, strict=True)))

        values = list(parameters.values())
        return mx.vjp(of_values, values, [noise])[1] + mx.jvp(of_values, values, values)[1]

    pairs = zip(derivatives(fused(normalized_convolution)), derivatives(by_mlx), strict=True)
    for ours, expected in pairs:
        assert_close(ours, expected, slack=20)
