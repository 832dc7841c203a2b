"""Random graphs of the operations that fuse give the same values and gradients as they do apart."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import backend, fused, ops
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


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    x = tensor(rng, count=30, extent=3)
    shapes = {"feats": x.shape, "taps": (27, 3, 3), "matrix": (3, 6), "scale": (3,), "shift": (3,)}
    parameters = {name: normal(rng, *shape) / 2 for name, shape in shapes.items()}
    # An operation, its second operand, and whether its first stays for later ones to read.
    program = rng.integers(0, (len(OPERATIONS), 100, 3), (14, 3)).tolist()
    noise = normal(rng, *x.shape)

    def network(p):
        live = [x.replace(feats=p["feats"])]
        for operation, other, drops in program:
            live.append(OPERATIONS[operation](live[-1], live[other % len(live)], p))
            if drops:
                del live[-2]
        return live[-1]

    def results(function):
        _, gradients = mx.value_and_grad(lambda p: (function(p).feats * noise).sum())(parameters)
        return function(parameters).feats, mx.concatenate([g.flatten() for g in gradients.values()])

    want = results(network)
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)
    for got, expected in zip(results(fused(network)), want, strict=True):
        assert_close(got, expected, slack=20)


def test_a_result_with_two_readers_is_computed_once(rng, monkeypatch):
    calls, gather_gemm = [], backend.gather_gemm
    monkeypatch.setattr(backend, "gather_gemm", lambda *a: calls.append(a) or gather_gemm(*a))

    @fused
    def run(x):
        y = ops.linear(x, mx.eye(3))
        return ops.relu(y), ops.silu(y)

    run(tensor(rng))
    assert len(calls) == 1
