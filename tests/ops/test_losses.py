"""Cross-entropy against its definition in float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops

ROWS, CLASSES = 23, 21


@pytest.fixture
def problem():
    rng = np.random.default_rng(0)
    logits, labels = 4 * rng.normal(size=(ROWS, CLASSES)), rng.integers(CLASSES, size=ROWS)
    return logits.astype(np.float32), labels, rng.random(CLASSES).astype(np.float32)


def definition(logits, shares):
    """Each row's loss, and the gradient of their sum."""
    shifted = logits.astype(float) - logits.max(axis=1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -(shares * logs).sum(axis=1), np.exp(logs) * shares.sum(axis=1, keepdims=True) - shares


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["labels", "counts"])
def test_each_reduction_and_the_gradient(route, problem, kind, dtype):
    logits, labels, weight = problem
    scores, options = mx.array(logits + 100).astype(dtype), {"weight": mx.array(weight)}
    if kind == "labels":
        labels[::5] = 255
        targets, shares = mx.array(labels.astype(np.uint8)), labels[:, None] == np.arange(CLASSES)
        options["ignore_index"] = 255
    else:
        shares = np.random.default_rng(1).poisson(0.1, logits.shape)
        targets = mx.array(shares, mx.float32)
    losses, slopes = definition(np.array(scores.astype(mx.float32)), shares * weight)
    mass = (shares * weight).sum()
    reductions = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mass}
    for reduction, expected in reductions.items():
        loss = ops.cross_entropy(scores, targets, reduction=reduction, **options)
        assert (loss.dtype, loss.shape) == (mx.float32, expected.shape)
        np.testing.assert_allclose(loss, expected, rtol=1e-5, atol=1e-6)
    gradient = mx.grad(lambda x: ops.cross_entropy(x, targets, **options))(scores)
    tolerance = 1e-5 if dtype == mx.float32 else 1e-2
    np.testing.assert_allclose(
        gradient.astype(mx.float32), slopes / mass, rtol=tolerance, atol=1e-7
    )


@pytest.mark.parametrize("kind", ["labels", "shares"])
def test_every_transform_agrees_with_the_plain_formula(route, problem, kind):
    logits, labels, weight = map(mx.array, problem)
    shares = mx.eye(CLASSES)[labels] if kind == "labels" else mx.softmax(logits[::-1], axis=1)
    targets = labels if kind == "labels" else shares

    def plain(x, w):
        return (shares * w * (mx.logsumexp(x, 1, keepdims=True) - x)).sum() / (shares * w).sum()

    def derivatives(loss):
        gradient = mx.grad(loss)
        yield mx.grad(loss, argnums=1)(logits, weight)
        yield mx.jvp(loss, [logits, weight], [logits[::-1], weight[::-1]])[1][0]
        yield mx.grad(lambda x: mx.square(gradient(x, weight)).sum())(logits)
        yield mx.vmap(gradient, (0, None))(mx.stack([logits, -logits]), weight)
        yield mx.grad(mx.checkpoint(loss))(logits, weight)

    ours = derivatives(lambda x, w: ops.cross_entropy(x, targets, weight=w))
    for own, expected in zip(ours, map(np.array, derivatives(plain)), strict=True):
        np.testing.assert_allclose(own, expected, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize("kind", ["labels", "shares"])
def test_padding_and_impossible_classes_add_nothing(route, problem, kind):
    logits, labels, _ = problem
    shares = np.eye(CLASSES, dtype=np.float32)[labels]
    logits[0, labels[0] - 1] = -1e30
    losses, slopes = definition(logits[:20], shares[:20])
    logits[0, labels[0] - 1], logits[20:], labels[20:], shares[20:] = -np.inf, np.nan, 99, np.nan
    coords, targets = mx.arange(2 * ROWS).reshape(-1, 2), labels if kind == "labels" else shares
    x = SparseTensor(coords, mx.array(logits), active_rows=mx.array([20]))
    loss, gradient = mx.value_and_grad(
        lambda feats: ops.cross_entropy(x.replace(feats=feats), mx.array(targets))
    )(x.feats)
    np.testing.assert_allclose(loss, losses.mean(), rtol=1e-5)
    np.testing.assert_allclose(gradient, np.pad(slopes / 20, ((0, 3), (0, 0))), atol=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_overflow_reaches_the_loss_and_the_gradient(route, value):
    logits = mx.array([[0, value, 1]], mx.float32)
    loss, gradient = mx.value_and_grad(ops.cross_entropy)(logits, mx.array([0]))
    assert not mx.isfinite(loss) and not mx.isfinite(gradient).all()


@pytest.mark.parametrize("rows", [0, 2])
def test_with_nothing_to_count_the_loss_is_zero(route, rows):
    loss, gradient = mx.value_and_grad(
        lambda x: ops.cross_entropy(x, mx.full(rows, -1), ignore_index=-1)
    )(mx.ones((rows, 3)))
    assert loss.item() == 0 and gradient.shape == (rows, 3) and not gradient.any()


def test_a_traced_label_that_is_no_class_is_refused_too():
    losses = mx.vmap(lambda labels: ops.cross_entropy(mx.zeros((1, 2)), labels))
    np.testing.assert_allclose(losses(mx.array([[1], [0]])), np.log(2))
    with pytest.raises(RuntimeError, match="targets holds a label that is no class"):
        mx.eval(losses(mx.array([[1], [2]])))


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        ([0, 3], {}, "targets holds 3 in row 1, but logits has 3 classes"),
        ([-1, 0], {"ignore_index": 255}, "targets holds -1 in row 0"),
        ([0, 1, 2], {}, r"logits has shape \(2, 3\) and targets"),
        ([0.0, 1.0], {}, r"\(N,\) integer labels"),
        ([[1.0, 0, 0]] * 2, {"ignore_index": 0}, "ignore_index needs integer labels"),
        ([0, 1], {"weight": mx.ones(2)}, r"weight must have shape \(3,\)"),
        ([0, 1], {"reduction": "max"}, "reduction must be one of"),
    ],
)
def test_bad_input_is_named(targets, options, message):
    with pytest.raises(ValueError, match=message):
        ops.cross_entropy(mx.zeros((2, 3)), mx.array(targets), **options)
