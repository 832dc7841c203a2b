"""Dense layers with parameters."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice import ops
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.nn import functional
from mlx_lattice.compat.nn.convolution import Packable, uniform
from mlx_lattice.compat.nn.module import Module
from mlx_lattice.compat.nn.rows import RowLayer, as_matrix, on_rows
from mlx_lattice.core import SparseTensor
from mlx_lattice.engine.checks import checked_rows, require_sizes
from mlx_lattice.engine.replay import is_second_run
from mlx_lattice.ops.feature.norms import Statistics, layer_norm_either, normalize_batch

__all__ = ["BatchNorm1d", "Embedding", "Identity", "LayerNorm", "Linear", "SyncBatchNorm"]


class Identity(RowLayer):
    """Returns its input.

    Args:
        *args: Ignored, as in PyTorch.
        **kwargs: Ignored too.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _apply(self, input: Any) -> Any:
        return input


class Linear(RowLayer, Packable):
    """Computes ``x @ weight.T + bias``, where ``weight`` is ``(C_out, C_in)``.

    Args:
        in_features: The number of input channels, ``C_in``.
        out_features: The number of output channels, ``C_out``.
        bias: Whether to add a learned bias.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        require_sizes(1, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform((out_features, in_features), in_features)
        self.bias = uniform((out_features,), in_features) if bias else None

    def _apply(self, input: Any) -> Any:
        return functional.linear(input, self._weight(), self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class Embedding(Module):
    """Looks up rows of a learned ``weight`` by integer indices.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The width of a row.
    """

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        require_sizes(1, num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.weight = mx.random.normal((num_embeddings, embedding_dim))

    def forward(self, input: Any) -> mx.array:
        rows = as_array(input, "input")
        checked_rows(rows, self.num_embeddings, "input")
        return self.weight[rows]


class LayerNorm(RowLayer):
    """Normalises each row to mean 0 and variance 1 over its channels.

    Args:
        normalized_shape: The number of channels. Only the last axis can be normalised.
        eps: Added to the variance.
        elementwise_affine: Whether to learn a ``(C,)`` scale.
        bias: Whether to learn a ``(C,)`` shift with that scale.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__()
        shape = (
            tuple(normalized_shape)
            if isinstance(normalized_shape, Sequence)
            else (normalized_shape,)
        )
        if len(shape) != 1:
            raise ValueError(f"normalized_shape is {shape}; only the last axis can be normalised.")
        require_sizes(normalized_shape=shape[0])
        self._configure(normalized_shape=shape, eps=eps)
        self.weight = mx.ones(shape) if elementwise_affine else None
        self.bias = mx.zeros(shape) if elementwise_affine and bias else None

    def _normalize(self, x: Any) -> Any:
        return layer_norm_either(x, self.weight, self.bias, self.eps)

    def _apply(self, input: Any) -> Any:
        return on_rows(input, lambda x: as_matrix(x, -1, self._normalize))


class BatchNorm1d(RowLayer):
    """Batch normalisation of each channel over all rows.

    As in PyTorch, the running variance is the unbiased one.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics. With None they are the average
            over all batches.
        affine: Whether to learn a ``(C,)`` scale and shift.
        track_running_stats: Whether to keep running statistics for evaluation.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__()
        require_sizes(1, num_features=num_features)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = mx.ones((num_features,)) if affine else None
        self.bias = mx.zeros((num_features,)) if affine else None
        self.reset_running_stats()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        for name, value in (
            ("running_mean", mx.zeros((self.num_features,))),
            ("running_var", mx.ones((self.num_features,))),
            ("num_batches_tracked", mx.array(0, mx.int64)),
        ):
            self.register_buffer(name, value if self.track_running_stats else None)

    def _group(self) -> Any:
        return None

    def _apply(self, input: Any) -> Any:
        return on_rows(input, lambda x: as_matrix(x, 1, self._normalize))

    def _normalize(self, x: Any) -> Any:
        if x.shape[1] != self.num_features:
            raise ValueError(
                f"The input has {x.shape[1]} channels, and num_features is {self.num_features}."
            )
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        if mean is not None and not self.training:
            if isinstance(x, mx.array):
                return ops.batch_norm_features(x, weight, bias, mean, var, eps=self.eps)  # type: ignore[arg-type]
            return ops.batch_norm(x, weight=weight, bias=bias, mean=mean, var=var, eps=self.eps)
        if isinstance(x, mx.array):
            return self._normalize(SparseTensor(mx.zeros((x.shape[0], 2), mx.int32), x)).feats
        result, statistics = normalize_batch(x, weight, bias, self.eps, self._group())
        if self.training and self.track_running_stats and not is_second_run():
            self._track(statistics)
        return result

    def _track(self, statistics: Statistics) -> None:
        mean, variance, count = statistics
        rows = mx.array(count).astype(mx.float32)
        self["num_batches_tracked"] = self["num_batches_tracked"] + 1
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        # No rows tell nothing of the mean, and one row nothing of the variance.
        for name, value, fewest in (
            ("running_mean", mean, 1),
            ("running_var", variance * rows / mx.maximum(rows - 1, 1), 2),
        ):
            moved = (1 - share) * self[name] + share * value
            self[name] = mx.where(rows >= fewest, moved, self[name])

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class SyncBatchNorm(BatchNorm1d):
    """A `BatchNorm1d` whose training statistics cover the rows of all ranks.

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
        self.process_group = process_group

    def _group(self) -> Any:
        return (self.process_group or mx.distributed.init()) if self.training else None

    @classmethod
    def convert_sync_batchnorm(cls, module: mlx.nn.Module, process_group: Any = None) -> Any:
        """Synchronise each batch norm of ``module`` in place, and return it."""
        for each in module.modules():
            if isinstance(each, BatchNorm1d) and type(each).forward is RowLayer.forward:
                each.__class__ = SyncBatchNorm
                each.process_group = process_group
        return module
