"""Pooling and upsampling modules."""

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.core.tensor import SparseTensor, Target
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.kernel import KernelSpec, Region, forward_spec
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
    """Reduces the voxels in each window to one, in any dimension.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An average divides by the number of voxels present, and tied
    maxima share the gradient. An empty window gives 0.

    Args:
        ndim: The number of spatial axes, ``D``.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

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
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift, ndim, region)
        self._configure(mode, spec, expand)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return pool_window(x, self.mode, self.spec, "forward", None, self.expand)


class Pool3d(PoolNd):
    """Reduces the voxels in each window of a 3-D sparse tensor to one.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An average divides by the number of voxels present, and tied
    maxima share the gradient. An empty window gives 0.

    Args:
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

    def __init__(
        self,
        *,
        mode: PoolMode = "sum",
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure(mode, spec, expand)


class SumPool3d(Pool3d):
    """Sums the voxels in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure("sum", spec, expand)


class MaxPool3d(Pool3d):
    """Takes the maximum of the voxels in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. Tied maxima share the gradient, and an empty window gives 0.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure("max", spec, expand)


class AvgPool3d(Pool3d):
    """Averages the voxels that are present in each window of a 3-D sparse tensor.

    Windows lie where a convolution's do: an odd size is centred, and an even one starts at
    ``o·stride`` for output cell ``o``. An empty window gives 0.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls.
        padding: Moves an even-sized window towards negative coordinates. It must be 0 for an odd
            size, which is centred already.
        dilation: The spacing of the window's cells.
        expand: Give an output to every cell whose window holds an input, as spconv does, and not
            only to the cells ``floor(coords / stride)``.
        shift: Moves a window of any size towards negative coordinates, by this many cells.
    """

    def __init__(
        self,
        *,
        kernel_size: PerAxis = 2,
        stride: PerAxis = 2,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        expand: bool = False,
        shift: PerAxis = 0,
    ) -> None:
        spec = forward_spec(kernel_size, stride, padding, dilation, shift)
        self._configure("avg", spec, expand)


class PoolTransposeNd(_Window):
    """Upsamples in any dimension, by reducing the inputs whose windows reach each output.

    Through tap ``t``, input cell ``i`` reaches output cell ``i·stride + t·dilation − padding``. An
    output that no input reaches is 0.

    The result has every cell that is reached. Call it as ``layer(x, target)`` to choose the output
    voxels yourself.

    Args:
        ndim: The number of spatial axes, ``D``.
        mode: ``"sum"``, ``"max"`` or ``"avg"``.
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the window's cells.
        region: Which taps the kernel has: ``"cube"``, ``"cross"`` or a ``(K, D)`` table of offsets.
    """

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
        """Upsample.

        Args:
            x: A sparse tensor with float features.
            target: The output voxels: a tensor, a key or a coordinate array, at the output's
                stride.
        """
        return pool_window(x, self.mode, self.spec, "transposed", target)


class PoolTranspose3d(PoolTransposeNd):
    """Upsamples a 3-D sparse tensor, by averaging the inputs whose windows reach each output.

    Through tap ``t``, input cell ``i`` reaches output cell ``i·stride + t·dilation − padding``. An
    output that no input reaches is 0.

    The result has every cell that is reached. Call it as ``layer(x, target)`` to choose the output
    voxels yourself.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution rises. It must divide the input's stride.
        padding: Moves the outputs towards negative coordinates.
        dilation: The spacing of the window's cells.
    """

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
    """Upsamples a 3-D sparse tensor by trilinear interpolation.

    Input cell ``i`` sits at output cell ``i·stride``. Each output is divided by the total weight of
    the inputs that are present, and is 0 if there are none.

    The result has every cell that is closer than ``stride`` to an input on each axis. Call it as
    ``layer(x, target)`` to choose the output voxels yourself.

    Args:
        stride: The factor by which the resolution rises. It must divide the input's stride.
    """

    def __init__(self, *, stride: PerAxis = 2) -> None:
        super().__init__()
        self.stride = per_axis(stride, 3, name="stride", minimum=1)

    def __call__(self, x: SparseTensor, target: Target | None = None) -> SparseTensor:
        """Upsample.

        Args:
            x: A sparse tensor with float features.
            target: The output voxels: a tensor, a key or a coordinate array, at the output's
                stride.
        """
        return ops.trilinear_upsample3d(x, target, stride=self.stride)


class GlobalSumPool(Module):
    """Sums all the voxels of each batch item, giving a ``(B, C)`` array.

    The tensor needs ``batch_counts``, which `voxelize` and `sparse_collate` set. An empty item
    gives zeros.
    """

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_sum_pool(x)


class GlobalAvgPool(Module):
    """Averages all the voxels of each batch item, giving a ``(B, C)`` array.

    The tensor needs ``batch_counts``, which `voxelize` and `sparse_collate` set. An empty item
    gives zeros.
    """

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_avg_pool(x)


class GlobalMaxPool(Module):
    """Takes the maximum over all the voxels of each batch item, giving a ``(B, C)`` array.

    The tensor needs ``batch_counts``, which `voxelize` and `sparse_collate` set. An empty item is
    an error.
    """

    def __call__(self, x: SparseTensor) -> mx.array:
        return ops.global_max_pool(x)
