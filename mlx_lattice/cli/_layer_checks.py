"""What `doctor` runs beside the kernels' cases: the shortcuts, and a whole network."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlx_lattice import ops
from mlx_lattice.backend.cases import Sample
from mlx_lattice.core import SparseTensor
from mlx_lattice.models import MinkUNet

_ROWS, _CHANNELS = 150, 20


def feature_operations(sample: Sample) -> Iterator[Any]:
    """Activations, row and group norms and concatenation, each with its input gradient."""
    x = SparseTensor(sample.cloud(_ROWS), sample.floats(_ROWS, _CHANNELS))
    weight, bias = sample.vector(_CHANNELS), sample.vector(_CHANNELS)
    operations: list[Callable[[SparseTensor], SparseTensor]] = [
        ops.sigmoid,
        ops.silu,
        ops.gelu,
        partial(ops.gelu, approximate="tanh"),
        ops.leaky_relu,
        partial(ops.layer_norm, weight=weight, bias=bias),
        partial(ops.rms_norm, weight=weight),
        partial(ops.group_norm, num_groups=4, weight=weight, bias=bias),
        lambda x: ops.cat([x, x]),
    ]

    def apply(operation: Callable[[SparseTensor], SparseTensor], feats: mx.array) -> mx.array:
        return operation(x.replace(feats=feats)).feats

    for operation in operations:
        cotangent = sample.floats(*operation(x).feats.shape)
        yield mx.vjp(partial(apply, operation), [x.feats], [cotangent])


def small_unet(sample: Sample) -> Iterator[Any]:
    """The gradients in training mode, and the scores in evaluation mode."""
    model = MinkUNet(3, 5, planes=(16, 16), layers=1, stem_channels=8, stem_kernel_size=3)
    model.update(tree_map(lambda p: sample.floats(*p.shape), model.trainable_parameters()))
    x = SparseTensor(sample.cloud(_ROWS), sample.floats(_ROWS, 3))
    direction = sample.floats(_ROWS, 5)
    _, gradients = nn.value_and_grad(model, lambda: (model(x).feats * direction).sum())()
    named: Any = tree_flatten(gradients)
    yield mx.concatenate([gradient.flatten() for _, gradient in named])
    yield model.eval()(x).feats
