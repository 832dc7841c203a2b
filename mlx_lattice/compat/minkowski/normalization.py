"""Batch and instance normalisation."""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice import ops
from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.nn.rows import call_dense, on_rows
from mlx_lattice.engine.checks import require_sizes

__all__ = [
    "MinkowskiBatchNorm",
    "MinkowskiInstanceNorm",
    "MinkowskiStableInstanceNorm",
    "MinkowskiSyncBatchNorm",
]


class MinkowskiBatchNorm(MinkowskiModuleBase):
    """Batch normalisation of each channel, over all the voxels of the batch.

    It holds a `mlx_lattice.compat.nn.BatchNorm1d` as ``bn``.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics. With None they are the average
            over all batches.
        affine: Whether to learn a ``(C,)`` scale and shift.
        track_running_stats: Whether to keep running statistics for evaluation.
    """

    _fuses = True

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        self.bn = nn.BatchNorm1d(num_features, eps, momentum, affine, track_running_stats)

    def forward(self, input: Any) -> Any:
        return call_dense(self.bn, input)


class MinkowskiSyncBatchNorm(MinkowskiBatchNorm):
    """A `MinkowskiBatchNorm` whose training statistics cover the voxels of all ranks.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics. With None they are the average
            over all batches.
        affine: Whether to learn a ``(C,)`` scale and shift.
        track_running_stats: Whether to keep running statistics for evaluation.
        process_group: The ``mx.distributed`` group. The default is all ranks.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.convert_sync_batchnorm(self, process_group)

    @classmethod
    def convert_sync_batchnorm(cls, module: mlx.nn.Module, process_group: Any = None) -> Any:
        """Synchronise each batch norm of ``module`` in place, and return it."""
        for each in module.modules():
            if type(each) is MinkowskiBatchNorm:
                each.__class__ = cls
        return nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)


class MinkowskiInstanceNorm(MinkowskiModuleBase):
    """Normalises each channel over the voxels of each batch item, with an ``eps`` of 1e-8.

    ``weight`` and ``bias`` are ``(1, C)``.

    Args:
        num_features: The number of channels, ``C``.
    """

    eps = 1e-8

    def __init__(self, num_features: int) -> None:
        super().__init__()
        require_sizes(num_features=num_features)
        self.num_features = num_features
        self.weight, self.bias = mx.ones((1, num_features)), mx.zeros((1, num_features))

    def forward(self, input: Any) -> Any:
        weight, bias = self.weight.reshape(-1), self.bias.reshape(-1)
        return on_rows(
            input, lambda x: ops.instance_norm(x, weight=weight, bias=bias, eps=self.eps)
        )


class MinkowskiStableInstanceNorm(MinkowskiInstanceNorm):
    """A `MinkowskiInstanceNorm` with an ``eps`` of 1e-6."""

    eps = 1e-6
