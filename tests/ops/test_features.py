import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, fused, nn, ops
from tests import oracle
from tests.oracle import assert_close, assert_matches, exact, normal, tensor

pytestmark = pytest.mark.usefixtures("route")


def standardized(values, axis, eps=1e-5):
    return (values - values.mean(axis, keepdims=True)) / mx.sqrt(
        values.var(axis, keepdims=True) + eps
    )


ACTIVATIONS = [
    (ops.relu, {}, lambda v: max(v, 0)),
    (ops.sigmoid, {}, lambda v: 1 / (1 + math.exp(-v))),
    (ops.tanh, {}, math.tanh),
    (ops.silu, {}, lambda v: v / (1 + math.exp(-v))),
    (ops.gelu, {"approximate": "precise"}, lambda v: v / 2 * (1 + math.erf(v / 2**0.5))),
    (ops.gelu, {"approximate": "fast"}, lambda v: v / (1 + math.exp(-1.702 * v))),
    (
        ops.gelu,
        {"approximate": "tanh"},
        lambda v: v / 2 * (1 + math.tanh((2 / math.pi) ** 0.5 * (v + 0.044715 * v**3))),
    ),
    (ops.leaky_relu, {"negative_slope": 0.3}, lambda v: v if v >= 0 else 0.3 * v),
    (
        ops.softplus,
        {"beta": 2.0, "threshold": 3.0},
        lambda v: v if v > 1.5 else math.log1p(math.exp(2 * v)) / 2,
    ),
]


@pytest.mark.parametrize(("function", "options", "scalar"), ACTIVATIONS)
def test_activations(rng, function, options, scalar):
    x, definition = tensor(rng), np.vectorize(scalar, otypes=[float])
    values = oracle.host(x.feats)
    gradient = mx.grad(lambda f: function(x.replace(feats=f), **options).feats.sum())(x.feats)
    assert function(x, **options).same_coords(x)
    assert_close(function(x, **options).feats, definition(values))
    assert_close(gradient, (definition(values + 1e-6) - definition(values - 1e-6)) / 2e-6)


def test_float16_softplus_is_finite():
    assert ops.activation(mx.array([[15]], mx.float16), kind="softplus").item() == 15


def test_dropout_scales_its_survivors(rng):
    x = tensor(rng, 50).replace(feats=mx.ones((60, 50)))
    dropped = np.array(ops.dropout(x, p=0.75).feats)
    assert set(dropped.flat) == {0, 4} and 0.9 < dropped.mean() < 1.1
    assert ops.dropout(x, training=False).feats is x.feats


LAYERS = {
    "linear": (
        lambda x, w, b: ops.linear(x, mx.diag(w)[::-1], b),
        lambda f, w, b: (f * w)[:, ::-1] + b,
    ),
    "batch": (
        lambda x, w, b: ops.batch_norm(x, weight=w, bias=b),
        lambda f, w, b: standardized(f, 0) * w + b,
    ),
    "batch, given": (
        lambda x, w, b: ops.batch_norm(x, mean=b, var=w * w, eps=0.5),
        lambda f, w, b: (f - b) / mx.sqrt(w * w + 0.5),
    ),
    "batch, mean given": (
        lambda x, w, b: ops.batch_norm(x, weight=w, mean=b, eps=0.5),
        lambda f, w, b: (f - b) / mx.sqrt(f.var(0) + 0.5) * w,
    ),
    "layer": (
        lambda x, w, b: ops.layer_norm(x, weight=w, bias=b),
        lambda f, w, b: standardized(f, 1) * w + b,
    ),
    "rms": (
        lambda x, w, b: ops.rms_norm(x, weight=w + b, eps=0.5),
        lambda f, w, b: f / mx.sqrt((f * f).mean(1, keepdims=True) + 0.5) * (w + b),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_padded", [False, True])
def test_layers_see_only_active_rows(rng, name, is_padded):
    x, (function, definition) = tensor(rng, 6), LAYERS[name]
    x = oracle.padded(x) if is_padded else x
    assert_matches(
        lambda f, w, b: function(x.replace(feats=f), w, b).feats[:60],
        lambda f, w, b: definition(f[:60], w, b),
        x.feats,
        normal(rng, 6),
        normal(rng, 6),
    )


def test_nan_cotangents_in_the_padding_go_nowhere(rng):
    x = oracle.padded(tensor(rng))

    def run(feats, weight, bias):
        return ops.batch_norm(
            ops.subm_conv3d(x.replace(feats=feats), weight, bias), bias=bias
        ).feats

    _, gradients = mx.vjp(run, [x.feats, normal(rng, 27, 3, 3), normal(rng, 3)], [x.feats])
    assert all(mx.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_works_per_item(rng, groups):
    x = oracle.padded(tensor(rng, 6))
    items = [np.flatnonzero(np.array(x.coords[:60, 0]) == item) for item in range(2)]
    order = mx.array(np.concatenate(items))

    def definition(feats, weight, bias):
        parts = [feats[mx.array(rows)].reshape(len(rows), groups, -1) for rows in items]
        return (
            mx.concatenate([standardized(part, (0, 2)).flatten(1) for part in parts]) * weight
            + bias
        )

    assert_matches(
        lambda f, w, b: ops.group_norm(x.replace(feats=f), groups, weight=w, bias=b).feats[order],
        definition,
        x.feats,
        normal(rng, 6),
        normal(rng, 6),
    )


def test_broadcasts(rng):
    x = tensor(rng, batches=3)
    member = np.array(x.coords[:, :1]) == np.arange(3)
    cases = [
        (ops.broadcast_add, lambda f, rows: f + rows),
        (ops.broadcast_mul, lambda f, rows: f * rows),
        (ops.broadcast_cat, lambda f, rows: mx.concatenate([f, rows], axis=1)),
        (lambda x, v: ops.scale_shift(x, v, 2 * v), lambda f, rows: f * rows + 2 * rows),
    ]
    for function, definition in cases:
        assert_matches(
            lambda f, v, run=function: run(x.replace(feats=f), v).feats,
            lambda f, v, run=definition: run(f, exact(member) @ v),
            x.feats,
            normal(rng, 3, 3),
        )


def test_float16_statistics():
    coords = mx.pad(mx.arange(4096)[:, None], ((0, 0), (1, 0)))
    feats = mx.tile(mx.array([[300, 77], [-300, 77]], mx.float16), (2048, 1))
    norm = nn.BatchNorm(2)
    norm.set_dtype(mx.float16)
    out, gradient = oracle.gradients(lambda f: norm(SparseTensor(coords, f)).feats, feats)
    assert out.dtype == mx.float16 and out[:2].tolist() == [[1, 0], [-1, 0]]
    assert mx.isfinite(gradient).all() and mx.isfinite(norm.running_var).all()


def test_statistics_survive_a_large_mean(rng):
    x = tensor(rng, count=200)
    moved = x.replace(feats=x.feats + 1000)
    assert_close(ops.batch_norm(moved).feats, ops.batch_norm(x).feats, slack=20)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", [ops.relu, ops.silu])
def test_fusion_keeps_values_and_gradients(rng, training, activation):
    x, mean, var = tensor(rng, 4, count=30, extent=3), normal(rng, 4), normal(rng, 4) ** 2 + 1
    given = {} if training else {"mean": mean, "var": var}

    def block(feats, weight, bias, scale):
        a = x.replace(feats=feats)
        kept = ops.subm_conv3d(ops.cat([a, activation(a)]), weight)
        b = activation(
            ops.batch_norm(ops.linear(kept, weight[0, :4], bias), weight=scale, bias=bias, **given)
            + a
        )
        return ops.batch_norm(activation(kept + b + (b + b)), **given)

    arrays = (x.feats, normal(rng, 27, 8, 4) / 8, normal(rng, 4), normal(rng, 4))
    got = oracle.gradients(lambda *a: fused(block)(*a).feats, *arrays)
    want = oracle.gradients(lambda *a: block(*a).feats, *arrays)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)


def test_fusion_sees_the_values_from_before_a_write(rng):
    x, weight = tensor(rng), normal(rng, 27, 3, 3)

    def writing(x):
        before, feats = ops.relu(x), x.feats
        feats *= 2
        convolved = ops.subm_conv3d(x, weight)
        total, feats = ops.batch_norm(convolved) + convolved + before, convolved.feats
        feats += 1
        return total + convolved

    want = writing(x.replace(feats=mx.array(x.feats)))
    assert_close(fused(writing)(x).feats, want.feats)


def test_the_linear_function_promotes_and_the_module_follows_the_features(rng):
    x, layer = tensor(rng, dtype=mx.float16), nn.Linear(3, 4)
    y = ops.linear(x, layer.weight, layer.bias)
    assert y.dtype == mx.float32 and layer(x).dtype == mx.float16
    assert_close(y.feats, oracle.host(x.feats) @ oracle.host(layer.weight).T + layer.bias.tolist())
