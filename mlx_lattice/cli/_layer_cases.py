"""Cases that go through the public operations, for the kernels that only some routes have."""

from collections.abc import Callable
from functools import partial

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.backend.route import Route
from mlx_lattice.cli._kernel_cases import Results, Sample
from mlx_lattice.core import SparseTensor

_CHANNELS = 20


def feature_operations(route: Route, sample: Sample) -> Results:
    """Activations, row and group norms and concatenation, each with its input gradient."""
    coords = sample.index().rows
    x = SparseTensor(coords, sample.reals(coords.shape[0], _CHANNELS))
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
        cotangent = sample.reals(*operation(x).feats.shape)
        yield mx.vjp(partial(apply, operation), [x.feats], [cotangent])
