import functools

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import checkpoint, fused, nn, ops
from mlx_lattice.backend import mlx_internals
from mlx_lattice.compat import nn as ported
from tests.oracle import assert_close, tensor


class Block(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.SubmConv3d(3, 3), nn.BatchNorm(3), nn.Dropout(0.5)
        self.dense = mlx.nn.Sequential(mlx.nn.BatchNorm(3), mlx.nn.Dropout(0.3))

    def __call__(self, x, scale=1.0):
        y = self.drop(ops.relu(self.norm(self.conv(x))))
        return y.replace(feats=self.dense(y.feats) * scale)

    def twice(self, x):
        return self(self(x))


def step(x, wrapped):
    """The loss, every gradient, every parameter afterwards, and the next random number."""
    mx.random.seed(1)
    block = Block()

    def loss(parameters, feats):
        block.update(parameters)
        return mx.sin(wrapped(block)(x.replace(feats=feats)).feats).sum()

    results = mx.value_and_grad(loss, argnums=(0, 1))(block.trainable_parameters(), x.feats)
    return tree_flatten([results, block.parameters(), mx.random.uniform()])


FORMS = {
    "module": lambda wrap, block: wrap(block),
    "method": lambda wrap, block: wrap(block.twice),
    "closure": lambda wrap, block: wrap(lambda x: block(x, scale=2.0)),
    "partial": lambda wrap, block: wrap(functools.partial(block, scale=2.0)),
    "argument": lambda wrap, block: lambda x: wrap(lambda m, y: m(y))(block, y=x),
    "one after another": lambda wrap, block: lambda x: wrap(block)(wrap(block)(x)),
    "nested": lambda wrap, block: wrap(lambda x: block(wrap(block)(x))),
    "inside fused": lambda wrap, block: fused(lambda x: wrap(block)(ops.relu(x)) + x),
}


@pytest.mark.parametrize("form", FORMS)
def test_it_changes_nothing(rng, form):
    x = tensor(rng)
    plain = step(x, functools.partial(FORMS[form], lambda function: function))
    saved = step(x, functools.partial(FORMS[form], checkpoint))
    for (_, got), (_, want) in zip(saved, plain, strict=True):
        assert_close(got, want, slack=20)


def test_several_steps_of_training(rng):
    x, block, optimizer = tensor(rng), Block(), mlx.optimizers.SGD(0.1)
    step = mlx.nn.value_and_grad(block, lambda: mx.square(checkpoint(block)(x).feats - 1).mean())
    losses = []
    for _ in range(20):
        loss, gradients = step()
        optimizer.update(block, gradients)
        mx.eval(block.parameters())
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_the_block_runs_again_for_the_gradient(rng):
    x, runs = tensor(rng), []
    block = checkpoint(lambda y: runs.append(y) or ops.tanh(y))
    mx.grad(lambda feats: block(x.replace(feats=feats)).feats.sum())(x.feats)
    assert len(runs) == 2


def test_the_mask_is_replayed_when_compiled_and_in_forward_mode():
    drop, ones = checkpoint(nn.Dropout(0.5)), mx.ones((50, 4))
    (value,), (tangent,) = mx.jvp(drop, [ones], [ones])
    assert mx.array_equal(value, tangent)
    both = mx.compile(lambda x: mx.vjp(drop, [x], [x]), mx.random.state, mx.random.state)
    results = [both(ones) for _ in range(2)]
    assert all(mx.array_equal(value[0], gradient[0]) for value, gradient in results)
    assert not mx.array_equal(results[0][0][0], results[1][0][0])


@pytest.mark.parametrize("weight", [mx.ones(2), mx.array([1.0, 2.0])], ids=["lazy", "evaluated"])
def test_a_gradient_that_would_be_lost_is_refused(weight):
    with pytest.raises(ValueError, match="Pass the array as an argument"):
        mx.grad(lambda w: checkpoint(lambda x: (x * w).sum())(mx.ones(2)))(weight)


@pytest.mark.parametrize("derive", [lambda x: x, ops.relu], ids=["argument", "derived from it"])
def test_a_skip_connection_that_is_not_passed_in_is_refused(rng, derive):
    x = tensor(rng)

    def loss(feats):
        y = x.replace(feats=feats)
        skip = derive(y)
        return checkpoint(lambda z: ops.tanh(z) + skip)(y).feats.sum()

    with pytest.raises(ValueError, match="Pass the array as an argument"):
        mx.grad(loss)(x.feats)


def test_a_checkpointed_module_stays_part_of_its_parent(rng):
    x, block = tensor(rng), Block()
    model = mlx.nn.Sequential(checkpoint(block)).eval()
    assert not block.training
    found = mlx.nn.value_and_grad(model, lambda: model(x).feats.sum())()[1]
    want = mlx.nn.value_and_grad(block, lambda: block(x).feats.sum())()[1]
    assert_close(found["layers"][0]["module"]["conv"]["weight"], want["conv"]["weight"])


def test_without_the_extension_no_gradient_is_lost(monkeypatch):
    monkeypatch.setattr(mlx_internals, "_graph_probe", lambda: None)
    gradient = mx.grad(lambda w: checkpoint(lambda x: (x * w).sum())(mx.array([3.0, 4])))
    assert gradient(mx.ones(2)).tolist() == [3, 4]


@pytest.mark.parametrize("has_extension", [True, False])
@pytest.mark.parametrize(
    "layer", [nn.Dropout(), ported.Dropout(), ported.AlphaDropout(), ported.RReLU()], ids=repr
)
@pytest.mark.parametrize("is_sparse", [True, False])
def test_random_layers_refuse_mlxs_checkpoint(rng, monkeypatch, layer, is_sparse, has_extension):
    x = tensor(rng)
    if not has_extension:
        monkeypatch.setattr(mlx_internals, "_graph_probe", lambda: None)

    def loss(feats):
        return (layer(x.replace(feats=feats)).feats if is_sparse else layer(feats)).sum()

    assert mx.grad(loss)(x.feats).shape == x.shape
    for wrapped in (loss, checkpoint(loss)):
        with pytest.raises(ValueError, match=r"Use mlx_lattice\.checkpoint"):
            mx.grad(mx.checkpoint(wrapped))(x.feats)


@pytest.mark.parametrize("kind", [nn.BatchNorm, ported.BatchNorm1d])
def test_batch_norm_tracks_once_under_mlxs_checkpoint(kind):
    norm = kind(1)
    mx.grad(lambda x: mlx.nn.utils.checkpoint(norm)(x).sum())(mx.array([[9.0], [11.0]]))
    assert norm.running_mean.item() == pytest.approx(1.0)
