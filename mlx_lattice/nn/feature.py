"""Modules that change features alone.

Those that ``mlx.nn`` also has subclass it, and take a plain ``(N, C)`` array too, as after global
pooling.
"""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice import ops
from mlx_lattice.backend.mlx_internals import PartlyFrozen, dropout_rate, gelu_form, leaky_slope
from mlx_lattice.core.pickling import Versioned
from mlx_lattice.core.quantized import require_affine
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.engine.checks import require_probability, require_sizes
from mlx_lattice.engine.replay import is_second_run, require_replay
from mlx_lattice.nn.module import Module
from mlx_lattice.nn.quantized_feature import QuantizedLinear
from mlx_lattice.ops.feature.activations import activate_either
from mlx_lattice.ops.feature.dense import project
from mlx_lattice.ops.feature.norms import Statistics, layer_norm_either, normalize_batch

__all__ = [
    "GELU",
    "BatchNorm",
    "DropPath",
    "Dropout",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "RMSNorm",
    "ReLU",
    "SiLU",
    "Sigmoid",
    "Softplus",
    "SyncBatchNorm",
    "Tanh",
]


class Linear(Versioned, mlx.nn.Linear):
    """A linear layer that mixes the channels of each voxel: ``feats @ weight.T + bias``.

    ``weight`` is ``(C_out, C_in)``. It takes a sparse tensor or a plain ``(N, C)`` array, and
    returns the same kind.

    Args:
        input_dims: The number of input channels, ``C_in``.
        output_dims: The number of output channels, ``C_out``.
        bias: Whether to add a learned ``(C_out,)`` bias.
    """

    def __init__(self, input_dims: int, output_dims: int, bias: bool = True) -> None:
        require_sizes(input_dims=input_dims, output_dims=output_dims)
        super().__init__(input_dims, output_dims, bias)

    def __call__(self, x: Any) -> Any:
        return project(x, self.weight, self.get("bias"))

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> QuantizedLinear:
        """Make the quantised form of this layer. ``mlx.nn.quantize`` calls this.

        Args:
            group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or
                32 if there are fewer than 64 input channels.
            bits: Bits for each weight, 4 or 8. The default is 4.
            mode: It must be ``"affine"``.
            quantize_input: It must be false, since activations stay float.
        """
        require_affine(mode, quantize_input)
        return QuantizedLinear.from_linear(self, group_size, 4 if bits is None else bits)


class BatchNorm(Versioned, PartlyFrozen, mlx.nn.BatchNorm):
    """Batch normalisation of each channel, over all the voxels of the batch.

    Training uses the batch's mean and biased variance, padding excluded, and moves the running
    statistics towards them. A tensor with no voxels leaves those alone. Evaluation uses the running
    statistics.

    It takes a sparse tensor or a plain ``(N, C)`` array, and returns the same kind.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics.
        affine: Whether to learn a ``(C,)`` scale and shift, named ``weight`` and ``bias``.
        track_running_stats: Whether to keep ``running_mean`` and ``running_var``. Without them,
            evaluation uses the batch's own statistics too.

    Attributes:
        unbiased: Set it to have ``running_var`` follow the unbiased variance, as PyTorch's does.
    """

    unbiased = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        require_sizes(num_features=num_features)
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            return self._of_array(x)
        weight, bias = self.get("weight"), self.get("bias")
        if self.track_running_stats and not self.training:
            mean, var = self["running_mean"], self["running_var"]
            return ops.batch_norm(x, weight=weight, bias=bias, mean=mean, var=var, eps=self.eps)
        if isinstance(x, SparseTensor) and x.channels != self.num_features:
            raise ValueError(
                f"x has {x.channels} channels, and num_features is {self.num_features}."
            )
        result, statistics = normalize_batch(x, weight, bias, self.eps, self._group())
        if self.track_running_stats and not is_second_run():
            self._track(statistics)
        return result

    def _of_array(self, x: mx.array) -> mx.array:
        if self.track_running_stats and not self.training:
            affine: tuple[Any, Any] = (self.get("weight"), self.get("bias"))
            return ops.batch_norm_features(
                x, *affine, self.running_mean, self.running_var, eps=self.eps
            )
        # Only the rows matter to a norm, not where they are.
        return self(SparseTensor(mx.zeros((x.shape[0], 2), mx.int32), x)).feats

    def always_frozen(self) -> tuple[str, ...]:
        """The running statistics, which no optimiser may change."""
        return ("running_mean", "running_var")

    def _group(self) -> Any:
        return None

    def _track(self, statistics: Statistics) -> None:
        mean, variance, count = statistics
        has_rows = count > 0
        if self.unbiased:
            variance = variance * (count / mx.maximum(count - 1, 1))
        for name, value in (("running_mean", mean), ("running_var", variance)):
            # A half-precision buffer is promoted here: a variance need not fit it.
            moved = (1 - self.momentum) * self[name] + self.momentum * value
            if isinstance(has_rows, mx.array):
                self[name] = mx.where(has_rows, moved, self[name])
            elif has_rows:
                self[name] = moved


class SyncBatchNorm(BatchNorm):
    """Batch normalisation over the voxels of all ranks of ``mx.distributed``.

    In training, every rank must call it, and take gradients through it, equally often. A rank may
    have no voxels. In evaluation it is a plain `BatchNorm`.

    Args:
        num_features: The number of channels, ``C``.
        eps: Added to the variance.
        momentum: The share of each batch in the running statistics.
        affine: Whether to learn a ``(C,)`` scale and shift, named ``weight`` and ``bias``.
        track_running_stats: Whether to keep ``running_mean`` and ``running_var``. Without them,
            evaluation uses the batch's own statistics too.

    Attributes:
        group: The ``mx.distributed`` group. None, the default, means all ranks.
    """

    group: Any = None

    def _group(self) -> Any:
        return (self.group or mx.distributed.init()) if self.training else None

    @classmethod
    def convert(cls, model: mlx.nn.Module, group: Any = None) -> mlx.nn.Module:
        """Synchronise each `BatchNorm` of a model in place, keeping its parameters and their names.

        Args:
            model: The model, which is also returned.
            group: The ``mx.distributed`` group. The default is all ranks.
        """
        for module in model.modules():
            if type(module) in (BatchNorm, cls):
                module.__class__ = cls
                module.group = group
        return model


class LayerNorm(Versioned, mlx.nn.LayerNorm):
    """Layer normalisation, which gives each voxel mean 0 and variance 1 over its channels.

    It takes a sparse tensor or a plain ``(N, C)`` array, and returns the same kind.

    Args:
        dims: The number of channels, ``C``.
        eps: Added to the variance.
        affine: Whether to learn a ``(C,)`` scale, named ``weight``.
        bias: Whether to learn a ``(C,)`` shift too, if ``affine``.
    """

    def __init__(
        self, dims: int, eps: float = 1e-5, affine: bool = True, bias: bool = True
    ) -> None:
        require_sizes(dims=dims)
        super().__init__(dims, eps, affine, bias)

    def __call__(self, x: Any) -> Any:
        return layer_norm_either(x, self.get("weight"), self.get("bias"), self.eps)


class RMSNorm(Versioned, mlx.nn.RMSNorm):
    """Divides each voxel's features by their root mean square, and scales them by ``weight``.

    ``weight`` is ``(C,)``. It takes a sparse tensor or a plain ``(N, C)`` array, and returns the
    same kind.

    Args:
        dims: The number of channels, ``C``.
        eps: Added to the mean square.
    """

    def __init__(self, dims: int, eps: float = 1e-5) -> None:
        require_sizes(dims=dims)
        super().__init__(dims, eps)

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            return ops.rms_norm_features(x, self.weight, eps=self.eps)
        return ops.rms_norm(x, weight=self.weight, eps=self.eps)


class GroupNorm(Module):
    """Group normalisation, over all the voxels of each batch item.

    A group is a run of consecutive channels, as in PyTorch.

    Args:
        num_groups: The number of groups. It must divide ``dims``.
        dims: The number of channels, ``C``.
        eps: Added to the variance.
        affine: Whether to learn a ``(C,)`` scale and shift, named ``weight`` and ``bias``.
    """

    def __init__(self, num_groups: int, dims: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        require_sizes(dims=dims)
        if num_groups < 1 or dims % num_groups:
            raise ValueError(f"num_groups is {num_groups}; it must divide dims, {dims}.")
        self.num_groups, self.dims, self.eps = num_groups, dims, eps
        if affine:
            self.weight, self.bias = mx.ones((dims,)), mx.zeros((dims,))

    def __call__(self, x: SparseTensor) -> SparseTensor:
        if isinstance(x, SparseTensor) and x.channels != self.dims:
            raise ValueError(f"x has {x.channels} channels, and this norm has dims={self.dims}.")
        weight, bias = self.get("weight"), self.get("bias")
        return ops.group_norm(x, self.num_groups, weight=weight, bias=bias, eps=self.eps)


class InstanceNorm(GroupNorm):
    """Instance normalisation of each channel, over the voxels of each batch item.

    Args:
        dims: The number of channels, ``C``.
        eps: Added to the variance.
        affine: Whether to learn a ``(C,)`` scale and shift, named ``weight`` and ``bias``.
    """

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(dims, dims, eps, affine)


class ReLU(Versioned, mlx.nn.ReLU):
    """Applies ``max(v, 0)`` to each feature ``v``.

    It takes a sparse tensor or a plain array, and returns the same kind.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "relu")


class Sigmoid(Versioned, mlx.nn.Sigmoid):
    """Applies ``1 / (1 + exp(−v))`` to each feature ``v``.

    It takes a sparse tensor or a plain array, and returns the same kind.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "sigmoid")


class SiLU(Versioned, mlx.nn.SiLU):
    """Applies ``v · sigmoid(v)`` to each feature ``v``.

    It takes a sparse tensor or a plain array, and returns the same kind.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "silu")


class Tanh(Versioned, mlx.nn.Tanh):
    """Applies ``tanh(v)`` to each feature ``v``.

    It takes a sparse tensor or a plain array, and returns the same kind.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "tanh")


class Softplus(Versioned, mlx.nn.Softplus):
    """Applies ``log(1 + exp(v))`` to each feature ``v``.

    It takes a sparse tensor or a plain array, and returns the same kind.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "softplus")


class GELU(Versioned, mlx.nn.GELU):
    """Applies ``v · Φ(v)`` to each feature ``v``, where ``Φ`` is the standard normal CDF.

    It takes a sparse tensor or a plain array, and returns the same kind.

    Args:
        approx: ``"none"`` and ``"precise"`` are exact. ``"tanh"`` is the tanh form, and ``"fast"``
            is ``v · sigmoid(1.702·v)``. In ``mlx.nn``, ``"precise"`` means the tanh form instead.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "gelu", approximate=gelu_form(self))


class LeakyReLU(Versioned, mlx.nn.LeakyReLU):
    """Multiplies the negative features by a slope, and keeps the others.

    It takes a sparse tensor or a plain array, and returns the same kind.

    Args:
        negative_slope: The slope below 0.
    """

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "leaky_relu", alpha=leaky_slope(self))


class Dropout(Versioned, mlx.nn.Dropout):
    """In training, zeroes features at random and scales the rest by ``1 / (1 − p)``.

    It takes a sparse tensor or a plain array, and returns the same kind.

    Args:
        p: The probability of zeroing each element, at least 0 and below 1.
    """

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            if self.training and dropout_rate(self):
                require_replay("Dropout")
            return super().__call__(x)
        return ops.dropout(x, p=dropout_rate(self), training=self.training)


class DropPath(Module):
    """Stochastic depth: in training, zeroes whole voxels and scales the rest by ``1 / (1 − p)``.

    Apply it to a residual branch, as in ``x + drop_path(branch(x))``.

    Args:
        p: The probability of zeroing, at least 0 and below 1.
        per_item: Draw once for each batch item. The default draws for each voxel, as timm's
            ``DropPath`` does on the features of Point Transformer V3.
    """

    def __init__(self, p: float = 0.0, *, per_item: bool = False) -> None:
        super().__init__()
        require_probability(p, "p")
        self.p, self.per_item = p, per_item

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.drop_path(x, p=self.p, training=self.training, per_item=self.per_item)

    def extra_repr(self) -> str:
        return f"p={self.p:g}" + ", per_item=True" * self.per_item
