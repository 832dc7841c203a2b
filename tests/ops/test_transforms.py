"""Every differentiable kernel under every MLX transform, against finite differences."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, fused, nn, ops
from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX
from tests import oracle
from tests.oracle import assert_close, normal, rows_of, tensor


@fused
def residual(x, w, training=False, activation=ops.silu):
    given = {} if training else {"mean": w[1, 0], "var": w[2, 0] ** 2 + 1}
    return activation(ops.batch_norm(ops.subm_conv3d(x, w, w[3, 0]), weight=w[0, 0], **given) + x)


def down_and_up(x, w):
    return ops.conv_transpose3d(ops.tanh(ops.conv3d(x, w[:8], kernel_size=2, stride=2)), w[8:16])


NETWORKS = {
    "conv": lambda x, w: ops.conv3d(x, w, w[0, 0], stride=2),
    "down and up": down_and_up,
    "depthwise": lambda x, w: ops.subm_conv3d(x, w[:, :1], w[0, 1], groups=2),
    "fused": residual,
    "fused training": lambda x, w: residual(x, w, True),
    "fused relu": lambda x, w: residual(x, w, True, ops.relu),
    "pools": lambda x, w: ops.avg_pool3d(ops.max_pool3d(ops.linear(x, w[:2, 0]), stride=1)),
    "group norm": lambda x, w: ops.group_norm(x, 1, weight=w[0, 0]),
}


@pytest.fixture(params=NETWORKS)
def case(request, rng):
    if IS_OLDER_MLX and request.param in ("fused", "fused training"):
        pytest.skip("before 0.32.5, MLX's float64 exp is too rough for finite differences")
    x = tensor(rng, 2, count=20, extent=3)

    def run(feats, weight):
        return NETWORKS[request.param](SparseTensor(x.coords, feats), weight).feats

    arrays = [x.feats, normal(rng, 27, 2, 2) / 3]
    return run, arrays, [normal(rng, *array.shape) for array in arrays]


def slopes(function, arrays, steps):
    """Central differences of a function's results, in float64."""
    with mx.stream(mx.cpu):
        pairs = [
            (a.astype(mx.float64), s.astype(mx.float64)) for a, s in zip(arrays, steps, strict=True)
        ]
        ahead, behind = (function(*(a + h * s for a, s in pairs)) for h in (2**-20, -(2**-20)))
        return [oracle.host(a - b) * 2**19 for a, b in zip(ahead, behind, strict=True)]


def test_first_derivatives(route, case):
    run, arrays, steps = case
    (want,) = slopes(lambda *a: [run(*a)], arrays, steps)
    assert_close(mx.jvp(run, arrays, steps)[1][0], want, slack=5)
    only_weight = mx.jvp(lambda w: run(arrays[0], w), arrays[1:], steps[1:])[1][0]
    only_feats = mx.jvp(lambda f: run(f, arrays[1]), arrays[:1], steps[:1])[1][0]
    assert_close(only_weight + only_feats, want, slack=5)
    gradients = mx.vjp(run, arrays, [mx.array(want)])[1]
    along = sum((gradient * step).sum() for gradient, step in zip(gradients, steps, strict=True))
    assert_close(along, (want**2).sum(), slack=5)


def test_second_derivatives(route, case):
    run, arrays, steps = case
    gradient = mx.grad(lambda *a: mx.arctan(run(*a)).sum(), argnums=(0, 1))
    want = slopes(gradient, arrays, steps)
    backward, forward = mx.vjp(gradient, arrays, steps)[1], mx.jvp(gradient, arrays, steps)[1]
    for ours, theirs in zip(backward + forward, want * 2, strict=True):
        assert_close(ours, theirs, slack=10)


def test_vmap_in_and_around_grad(route, case):
    run, (feats, weight), (other, _) = case
    stacked, mapped = mx.stack([feats, other]), mx.vmap(run, in_axes=(0, None))
    assert_close(mapped(stacked, weight), mx.stack([run(feats, weight), run(other, weight)]))
    gradient = mx.grad(lambda w, f: mx.sin(run(f, w)).sum())
    each = mx.stack([gradient(weight, feats), gradient(weight, other)])
    assert_close(mx.vmap(gradient, in_axes=(None, 0))(weight, stacked), each)
    assert_close(mx.grad(lambda w: mx.sin(mapped(stacked, w)).sum())(weight), each.sum(axis=0))


def test_compile_with_captured_coordinates(route, case):
    run, arrays, steps = case
    compiled = mx.compile(run)
    for values in (arrays, steps):
        assert_close(compiled(*values), run(*values))


def test_compile_with_traced_coordinates(route, rng):
    weight = normal(rng, 27, 2, 2)

    def run(coords, feats, count):
        x = residual(SparseTensor(coords, feats, 2, active_rows=count), weight, True)
        y = ops.conv3d(ops.avg_pool3d(down_and_up(x, weight)), weight, expand=True)
        y = ops.generative_conv_transpose3d(y, weight[:8])
        y = ops.prune_mask(y, (y.feats[:, 0] > 0) & (mx.arange(y.capacity) < y.active_rows)) + x
        return y.coords, y.feats, y.active_rows

    def loss(function, feats, x, count):
        _, out, active = function(x.coords, feats, count)
        return mx.where(mx.arange(out.shape[0])[:, None] < active, mx.sin(out), 0).sum()

    compiled = mx.compile(run)
    for rows in (6, 4):
        x, count = tensor(rng, 2, count=6, extent=3), mx.array([rows])
        (coords, feats, active), want = (
            compiled(x.coords, x.feats, count),
            run(x.coords, x.feats, count),
        )
        assert coords[: active.item()].tolist() == want[0].tolist()
        assert_close(feats[: active.item()], want[1])
        gradient = mx.grad(loss, argnums=1)
        assert_close(
            gradient(compiled, x.feats, x, count), gradient(run, x.feats, x, count), slack=10
        )


def test_a_tensor_crosses_compile(rng):
    weight, traces = normal(rng, 27, 3, 3), []

    @mx.compile
    def run(x):
        traces.append(None)
        return ops.conv3d(x, weight, stride=2)

    a, b = tensor(rng), tensor(rng)
    for x in (a, b, a * 2):
        y, want = run(x), ops.conv3d(x, weight, stride=2)
        assert rows_of(y) == rows_of(want) and y.batch_counts == want.batch_counts
        assert_close(y.feats, want.feats)
    assert len(traces) == 2


def test_traced_geometry_cannot_escape(rng):
    x = tensor(rng)
    with pytest.raises(ValueError, match="Return coords, feats and active_rows"):
        mx.compile(lambda coords, feats: ops.relu(SparseTensor(coords, feats)))(x.coords, x.feats)


def test_checkpointing_keeps_gradients(route, rng):
    x, first, second = tensor(rng, count=20), nn.SubmConv3d(3, 4), nn.Conv3d(4, 2, stride=2)
    model = mlx.nn.Sequential(first, second)
    gradients = [
        mlx.nn.value_and_grad(model, lambda run=run: mx.sin(run(first(x)).feats).sum())()[1]
        for run in (second, mlx.nn.utils.checkpoint(second))
    ]
    for (_, want), (_, got) in zip(*map(tree_flatten, gradients), strict=True):
        assert np.abs(want).max() > 0
        assert_close(got, want)


def test_a_transform_inside_a_fused_function_is_refused(rng):
    with pytest.raises(ValueError, match="around the fused function"):
        fused(lambda x: mx.checkpoint(ops.relu)(ops.relu(x)))(tensor(rng))


def test_a_long_fused_chain_does_not_recurse_too_deep(rng):
    @fused
    def run(x):
        for _ in range(600):
            x = ops.relu(ops.linear(x, mx.eye(3)))
        return x

    x = tensor(rng)
    assert_close(run(x).feats, mx.maximum(x.feats, 0))
