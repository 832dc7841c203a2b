import json

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, models
from tests.oracle import assert_close, normal, padded, tensor

SMALL = {"planes": (4, 8, 8, 4), "layers": 1, "stem_channels": 4, "stem_kernel_size": 3}


def test_minkunet18_has_the_published_size():
    parameters = tree_flatten(models.MinkUNet18(4, 20).trainable_parameters())
    assert sum(value.size for _, value in parameters) == 21_708_244


@pytest.mark.parametrize("name", models.minkunet.__all__)
def test_config_rebuilds_the_architecture(name):
    model = getattr(models, name)(3, 5)
    again = models.MinkUNet(**json.loads(json.dumps(model.config)))
    shapes = [{k: v.shape for k, v in tree_flatten(m.parameters())} for m in (model, again)]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
@pytest.mark.parametrize("training", [False, True])
def test_fusion_and_padding_change_nothing(rng, monkeypatch, block, training):
    x, model = tensor(rng, count=200, extent=9), models.MinkUNet(3, 2, block=block, **SMALL)
    model.train(training)
    step = mlx.nn.value_and_grad(model, lambda x: mx.sin(model(x).feats[:200]).sum())
    assert model(x).same_coords(x)
    results = [step(x), step(padded(x))]
    for block_kind in (models.Unit, models.BasicBlock.__base__):
        monkeypatch.setattr(block_kind, "__call__", block_kind.__call__.__wrapped__)
    want = tree_flatten(step(x))
    for result in results:
        for (_, ours), (_, theirs) in zip(tree_flatten(result), want, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-3, rtol=1e-3)


def test_nothing_reaches_past_the_receptive_radius(rng):
    model = models.MinkUNet(
        1, 1, ndim=1, **SMALL | {"planes": (16,) * 4, "stem_channels": 16}
    ).eval()
    coords, feats = mx.pad(mx.arange(128)[:, None], ((0, 0), (1, 0))), normal(rng, 128, 1)
    reach = 0
    for row in range(64, 64 + model.stride):
        gradient = mx.grad(lambda f, row=row: model(SparseTensor(coords, f)).feats[row, 0])(feats)
        reach = max(reach, np.abs(np.flatnonzero(gradient) - row).max())
    assert model.receptive_radius - model.stride <= reach <= model.receptive_radius
    shifted = coords + mx.array([0, model.stride])
    assert_close(
        model(SparseTensor(shifted, feats)).feats, model(SparseTensor(coords, feats)).feats
    )


def test_an_empty_batch_trains(rng):
    model = models.MinkUNet(3, 2, **SMALL)
    _, gradients = mlx.nn.value_and_grad(model, lambda: model(tensor(rng, count=0)).feats.sum())()
    assert not any(gradient.any() for _, gradient in tree_flatten(gradients))
