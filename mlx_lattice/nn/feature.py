"""Modules that change features alone.

Those that ``mlx.nn`` also has subclass it, and take a plain ``(N, C)`` array too, as after global
pooling.
"""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice import ops
from mlx_lattice.backend.mlx_internals import dropout_rate, gelu_form, leaky_slope
from mlx_lattice.core.pickling import Versioned
from mlx_lattice.core.quantized import require_affine
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.nn.module import Module
from mlx_lattice.nn.quantized_feature import QuantizedLinear
from mlx_lattice.ops.feature.activations import activate_either
from mlx_lattice.ops.feature.dense import project
from mlx_lattice.ops.feature.norms import Statistics, layer_norm_either, normalize_batch

__all__ = [
    "GELU",
    "BatchNorm",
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
    """`linear` as a module."""

    def __call__(self, x: Any) -> Any:
        return project(x, self.weight, self.get("bias"))

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> QuantizedLinear:
        """The quantised layer, of 4 bits by default; ``mlx.nn.quantize`` calls this."""
        require_affine(mode, quantize_input)
        return QuantizedLinear.from_linear(self, group_size, 4 if bits is None else bits)


class BatchNorm(Versioned, mlx.nn.BatchNorm):
    """`batch_norm` as a module.

    Training uses the statistics of the active rows, and moves the running ones towards them, with
    the biased variance. A tensor with no rows leaves them alone.
    """

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            return self._of_array(x)
        weight, bias = self.get("weight"), self.get("bias")
        if self.track_running_stats and not self.training:
            mean, var = self.running_mean, self.running_var
            return ops.batch_norm(x, weight=weight, bias=bias, mean=mean, var=var, eps=self.eps)
        if isinstance(x, SparseTensor) and x.channels != self.num_features:
            raise ValueError(
                f"x has {x.channels} channels, and num_features is {self.num_features}."
            )
        result, statistics = normalize_batch(x, weight, bias, self.eps, self._group())
        if self.track_running_stats:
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

    def _group(self) -> Any:
        return None

    def _track(self, statistics: Statistics) -> None:
        has_rows = statistics.count > 0
        for name, value in (
            ("running_mean", statistics.mean),
            ("running_var", statistics.variance),
        ):
            # A half-precision buffer is promoted here: a variance need not fit it.
            moved = (1 - self.momentum) * self[name] + self.momentum * value
            if isinstance(has_rows, mx.array):
                self[name] = mx.where(has_rows, moved, self[name])
            elif has_rows:
                self[name] = moved


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` over the rows of all ranks of ``mx.distributed``, some of which may have none.

    In training, every rank must call it, and take gradients through it, equally often.

    Attributes:
        group: The ranks; by default all of them.
    """

    group: Any = None

    def _group(self) -> Any:
        return (self.group or mx.distributed.init()) if self.training else None

    @classmethod
    def convert(cls, model: mlx.nn.Module, group: Any = None) -> mlx.nn.Module:
        """Synchronise each `BatchNorm` of ``model`` in place, keeping its parameters and keys."""
        for module in model.modules():
            if type(module) in (BatchNorm, cls):
                module.__class__ = cls
                module.group = group
        return model


class LayerNorm(Versioned, mlx.nn.LayerNorm):
    """`layer_norm` as a module."""

    def __call__(self, x: Any) -> Any:
        return layer_norm_either(x, self.get("weight"), self.get("bias"), self.eps)


class RMSNorm(Versioned, mlx.nn.RMSNorm):
    """`rms_norm` as a module."""

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            return ops.rms_norm_features(x, self.weight, eps=self.eps)
        return ops.rms_norm(x, weight=self.weight, eps=self.eps)


class GroupNorm(Module):
    """`group_norm` as a module. Groups are runs of consecutive channels, as in PyTorch."""

    def __init__(self, num_groups: int, dims: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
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
    """`instance_norm` as a module. As in ``mlx.nn``, it has no parameters unless ``affine``."""

    def __init__(self, dims: int, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(dims, dims, eps, affine)


class ReLU(Versioned, mlx.nn.ReLU):
    """`relu` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "relu")


class Sigmoid(Versioned, mlx.nn.Sigmoid):
    """`sigmoid` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "sigmoid")


class SiLU(Versioned, mlx.nn.SiLU):
    """`silu` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "silu")


class Tanh(Versioned, mlx.nn.Tanh):
    """`tanh` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "tanh")


class Softplus(Versioned, mlx.nn.Softplus):
    """`softplus` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "softplus")


class GELU(Versioned, mlx.nn.GELU):
    """`gelu` as a module. Unlike in ``mlx.nn``, ``approx="precise"`` is the exact form."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "gelu", approximate=gelu_form(self))


class LeakyReLU(Versioned, mlx.nn.LeakyReLU):
    """`leaky_relu` as a module."""

    def __call__(self, x: Any) -> Any:
        return activate_either(x, "leaky_relu", alpha=leaky_slope(self))


class Dropout(Versioned, mlx.nn.Dropout):
    """`dropout` as a module, active only in training."""

    def __call__(self, x: Any) -> Any:
        if isinstance(x, mx.array):
            return super().__call__(x)
        return ops.dropout(x, p=dropout_rate(self), training=self.training)
