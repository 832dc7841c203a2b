"""Pruning, union, interpolation and the sinusoidal layer."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend, ops
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.minkowski.tensors import SparseTensor, as_sparse
from mlx_lattice.compat.nn.rows import on_features
from mlx_lattice.engine.checks import require_sizes
from mlx_lattice.ops.feature.dense import project

__all__ = ["MinkowskiInterpolation", "MinkowskiPruning", "MinkowskiSinusoidal", "MinkowskiUnion"]


class MinkowskiPruning(MinkowskiModuleBase):
    """Keeps the voxels where an ``(N,)`` bool mask is true. Call it as ``layer(x, mask)``."""

    def forward(self, input: SparseTensor, mask: Any) -> SparseTensor:
        x, keep = as_sparse(input), as_array(mask, "mask")
        # Squeezing the scores of a single row leaves a scalar.
        keep = keep.reshape(-1) if keep.size == len(x) else keep
        return x._on_new(ops.prune_mask(x.native, keep), "pruned")


class MinkowskiUnion(MinkowskiModuleBase):
    """Adds tensors of one tensor stride on the union of their voxels: ``layer(a, b, ...)``."""

    def forward(self, *inputs: SparseTensor) -> SparseTensor:
        tensors = [as_sparse(x) for x in inputs]
        total = ops.union([x.native for x in tensors])
        return tensors[0]._on_new(total, "merge")


class MinkowskiInterpolation(MinkowskiModuleBase):
    """Reads a sparse tensor at float positions, by linear interpolation.

    Call it as ``layer(x, positions)``, with a field or a ``(P, 1 + D)`` array. It returns
    ``(P, C)`` features, followed by what the arguments ask for.

    Args:
        return_kernel_map: Also return the tensor's row and the position's row of each pair that was
            used.
        return_weights: Also return the weight of each pair.
    """

    def __init__(self, return_kernel_map: bool = False, return_weights: bool = False) -> None:
        super().__init__()
        self.return_kernel_map, self.return_weights = return_kernel_map, return_weights

    def forward(self, input: SparseTensor, tfield: Any) -> Any:
        x = as_sparse(input)
        corners = x._corners(getattr(tfield, "C", tfield))
        results: list[Any] = [backend.segment_reduce(x.F, corners)]
        if not (self.return_kernel_map or self.return_weights):
            return results[0]
        rows = np.asarray(corners.sources)
        (links,) = np.nonzero(rows >= 0)
        if self.return_kernel_map:
            results.append((mx.array(rows[links]), mx.array(links >> x.D, mx.int32)))
        if self.return_weights:
            results.append(mx.array(np.asarray(corners.weights)[links]))
        return tuple(results)


class MinkowskiSinusoidal(MinkowskiModuleBase):
    """Computes ``sin(F @ kernel + bias) · coef`` of the features, with all three learned.

    Args:
        in_channel: The number of input channels.
        out_channel: The number of output channels.
    """

    def __init__(self, in_channel: int, out_channel: int) -> None:
        super().__init__()
        require_sizes(in_channel=in_channel, out_channel=out_channel)
        self.in_channel, self.out_channel = in_channel, out_channel
        self.kernel = mx.random.uniform(shape=(in_channel, out_channel))
        self.bias = mx.random.uniform(shape=(1, out_channel))
        self.coef = mx.random.uniform(shape=(1, out_channel))

    def forward(self, input: Any) -> Any:
        def function(features: mx.array) -> mx.array:
            phase = project(features, self.kernel.T, self.bias[0])
            return mx.sin(phase) * self.coef.astype(phase.dtype)

        return on_features(input, function)
