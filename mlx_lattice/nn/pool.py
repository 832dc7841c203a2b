"""Pooling and upsampling modules."""

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.core.tensor import SparseTensor, Target
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.kernel import KernelSpec, Region
from mlx_lattice.nn.module import Module
from mlx_lattice.ops.pool import PoolMode, pool_window, reduction_of

__all__ = [
    "AvgPool3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GlobalSumPool",
    "MaxPool3d",
    "Pool3d",
    "PoolNd",
    "PoolTranspose3d",
    "PoolTransposeNd",
    "SumPool3d",
    "TrilinearUpsample3d",
]


class _Window(Module):
    def _configure(self, mode: PoolMode, spec: KernelSpec, expand: bool = False) -> None:
        Module.__init__(self)
        reduction_of(mode)
        self.mode, self.spec, self.expand = mode, spec, expand

    def extra_repr(self) -> str:
        return f"mode={self.mode!r}, kernel_size={self.spec.size}, stride={self.spec.stride}"


class PoolNd(_Window):
    """`pool_nd` as a module, for ``ndim`` spatial axes."""

    def __init__(
        self,
        *,
        ndim: int,
        mode: PoolMode = "sum",
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, ndim=ndim, region=region)
        self._configure(mode, spec, expand)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return pool_window(x, self.mode, self.spec, "forward", None, self.expand)


class Pool3d(PoolNd):
    """`pool3d` as a module."""

    def __init__(
        self,
        *,
        mode: PoolMode = "sum",
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure(mode, spec, expand)


class SumPool3d(Pool3d):
    """`sum_pool3d` as a module."""

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure("sum", spec, expand)


class MaxPool3d(Pool3d):
    """`max_pool3d` as a module."""

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure("max", spec, expand)


class AvgPool3d(Pool3d):
    """`avg_pool3d` as a module."""

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure("avg", spec, expand)


class PoolTransposeNd(_Window):
    """`pool_transpose_nd` as a module, for ``ndim`` spatial axes."""

    def __init__(
        self,
        *,
        ndim: int,
        mode: PoolMode = "avg",
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        region: Region = "cube",
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation, ndim=ndim, region=region)
        self._configure(mode, spec)

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        return pool_window(x, self.mode, self.spec, "transposed", target)


class PoolTranspose3d(PoolTransposeNd):
    """`pool_transpose3d` as a module."""

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
    ) -> None:
        spec = KernelSpec(kernel_size, stride, padding, dilation)
        self._configure("avg", spec)


class TrilinearUpsample3d(Module):
    """`trilinear_upsample3d` as a module."""

    def __init__(self, *, stride: PerAxis = 2) -> None:
        super().__init__()
        self.stride = per_axis(stride, 3, name="stride", minimum=1)

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        return ops.trilinear_upsample3d(x, target, stride=self.stride)


class GlobalSumPool(Module):
    """`global_sum_pool` as a module, giving a ``(B, C)`` array."""

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_sum_pool(x)


class GlobalAvgPool(Module):
    """`global_avg_pool` as a module, giving a ``(B, C)`` array."""

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_avg_pool(x)


class GlobalMaxPool(Module):
    """`global_max_pool` as a module, giving a ``(B, C)`` array."""

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_max_pool(x)
