"""Local and global pooling, and broadcasting a pooled tensor back."""

from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from mlx_lattice import backend, ops
from mlx_lattice.compat.minkowski.base import MinkowskiTensor, Mode, context_of
from mlx_lattice.compat.minkowski.enums import PoolingMode, require_member
from mlx_lattice.compat.minkowski.kernels import KernelGenerator
from mlx_lattice.compat.minkowski.manager import batches_of
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.minkowski.tensors import SparseTensor, TensorField, as_sparse
from mlx_lattice.compat.minkowski.windows import WindowLayer
from mlx_lattice.compat.output_rows import onto
from mlx_lattice.compat.tensor import require_kind
from mlx_lattice.engine.checks import PerAxis, require_float
from mlx_lattice.ops.pool import PoolMode, pool_window, reduction_of

__all__ = [
    "MinkowskiAvgPooling",
    "MinkowskiBroadcast",
    "MinkowskiBroadcastAddition",
    "MinkowskiBroadcastConcatenation",
    "MinkowskiBroadcastMultiplication",
    "MinkowskiGlobalAvgPooling",
    "MinkowskiGlobalMaxPooling",
    "MinkowskiGlobalPooling",
    "MinkowskiGlobalSumPooling",
    "MinkowskiMaxPooling",
    "MinkowskiPoolingTranspose",
    "MinkowskiSumPooling",
]


class _LocalPooling(WindowLayer):
    _mode: ClassVar[PoolMode]
    _back = staticmethod(onto)

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, False, dimension)

    def forward(self, input: SparseTensor, coordinates: Any = None) -> SparseTensor:
        """Pool; onto ``coordinates``, if a tensor, a key or an array of them is given."""
        x = as_sparse(input, self.dimension)
        window = self.kernel_generator._pooling(self.is_transpose)
        x, spec, family, key, options = self._plan(x, window, coordinates)
        target = options.get("coordinates")
        return x._on(key, pool_window(x.native, self._mode, spec, family, target))  # type: ignore[arg-type]


class MinkowskiSumPooling(_LocalPooling):
    """Sums the voxels in each window.

    The output has the input's coordinates, rounded down to the new tensor stride.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the tensor stride grows.
        dilation: The spacing of the window's cells.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        dimension: The number of spatial axes, ``D``.
    """

    _mode = "sum"


class MinkowskiAvgPooling(_LocalPooling):
    """Averages the voxels that are present in each window.

    The output has the input's coordinates, rounded down to the new tensor stride.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the tensor stride grows.
        dilation: The spacing of the window's cells.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        dimension: The number of spatial axes, ``D``.
    """

    _mode = "avg"


class MinkowskiMaxPooling(_LocalPooling):
    """Takes the maximum of the voxels in each window.

    The output has the input's coordinates, rounded down to the new tensor stride.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the tensor stride grows.
        dilation: The spacing of the window's cells.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        dimension: The number of spatial axes, ``D``.
    """

    _mode = "max"


class MinkowskiPoolingTranspose(_LocalPooling):
    """Upsamples by summing the inputs whose windows reach each output.

    The output lies on the manager's map of the finer tensor stride, if there is one.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the tensor stride shrinks.
        dilation: The spacing of the window's cells.
        kernel_generator: A `KernelGenerator`, in place of the size, stride and dilation.
        expand_coordinates: Whether the output has every cell that the kernel reaches.
        dimension: The number of spatial axes, ``D``.
    """

    _mode, is_transpose = "sum", True

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis = 1,
        kernel_generator: KernelGenerator | None = None,
        expand_coordinates: bool = False,
        dimension: int | None = None,
    ) -> None:
        super().__init__(kernel_size, stride, dilation, kernel_generator, dimension)
        self.expand_coordinates |= expand_coordinates


def _rows_or_points(input: Any) -> MinkowskiTensor:
    return input if isinstance(input, TensorField) else as_sparse(input)


def _places(x: MinkowskiTensor, batches: np.ndarray) -> mx.array:
    """For each row of ``x``, the position of its batch index in ``batches``."""
    absent = sorted(set(batches_of(x._layout)) - set(batches.tolist()))
    if absent:
        raise ValueError(
            f"input_glob has no row for batch index {absent[0]}; pass one row for each batch item, "
            f"as global pooling gives."
        )
    order = np.argsort(batches)
    return mx.array(
        order[np.searchsorted(batches[order], x._layout.geometry.read_batches())], mx.int32
    )


class MinkowskiGlobalPooling(MinkowskiModuleBase):
    """Reduces each batch item of a tensor or a field to one row, at ``(b, 0, …)``.

    The rows come in batch order, and an empty item has none.

    Args:
        mode: A `PoolingMode`. The default is the average, or the reduction that a subclass names.
    """

    _default = PoolingMode.GLOBAL_AVG_POOLING_PYTORCH_INDEX

    def __init__(self, mode: PoolingMode | None = None) -> None:
        super().__init__()
        self.pooling_mode = self._default if mode is None else mode
        require_member(self.pooling_mode, PoolingMode, "mode")

    def forward(self, input: SparseTensor | TensorField, coordinates: Any = None) -> SparseTensor:
        x, mode = _rows_or_points(input), self.pooling_mode.name.split("_")[1].lower()
        batches, declared = batches_of(x._layout), x._layout.declared_batch_size
        # A field's points may share a cell, which a tensor's rows may not.
        if isinstance(input, SparseTensor) and batches and batches == tuple(range(len(batches))):
            size = None if declared == len(batches) else len(batches)
            pooled = ops.global_pool(x.native, mode=mode, batch_size=size)  # type: ignore[arg-type]
        else:
            require_float(x, "features")
            items = backend.segments_from_keys(_places(x, np.array(batches)), len(batches))
            pooled = backend.segment_reduce(x.F, items, reduction_of(mode))  # type: ignore[arg-type]
        key = x._manager._origin(batches)
        return SparseTensor._of(context_of(x._manager, key, Mode.RANDOM_SUBSAMPLE), pooled)


class MinkowskiGlobalAvgPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that averages each batch item."""


class MinkowskiGlobalSumPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that sums each batch item."""

    _default = PoolingMode.GLOBAL_SUM_POOLING_PYTORCH_INDEX


class MinkowskiGlobalMaxPooling(MinkowskiGlobalPooling):
    """A `MinkowskiGlobalPooling` that takes the maximum of each batch item."""

    _default = PoolingMode.GLOBAL_MAX_POOLING_PYTORCH_INDEX


class _Broadcast(MinkowskiModuleBase):
    _combine: ClassVar[Any]
    _needs_same_width = False

    def forward(self, input: SparseTensor | TensorField, input_glob: SparseTensor) -> Any:
        """Combine each row of ``input`` with the row of ``input_glob`` that has its batch index."""
        x = _rows_or_points(input)
        require_kind(input_glob, SparseTensor, "input_glob")
        if len(batches_of(input_glob._layout)) != len(input_glob):
            raise ValueError("input_glob has several rows for one batch item; pool it globally.")
        if self._needs_same_width and input_glob.shape[1] != x.shape[1]:
            raise ValueError(
                f"input has {x.shape[1]} channels and input_glob has {input_glob.shape[1]}; they "
                f"must match."
            )
        spread = backend.gather_rows(
            input_glob.F, _places(x, input_glob._layout.geometry.read_batches())
        )
        return x._with_features(type(self)._combine(x.F, spread))


class MinkowskiBroadcastAddition(_Broadcast):
    """Adds each item's globally pooled row to its voxels: ``layer(x, pooled)``."""

    _combine, _needs_same_width = mx.add, True


class MinkowskiBroadcastMultiplication(_Broadcast):
    """Multiplies each item's voxels by its globally pooled row: ``layer(x, pooled)``."""

    _combine, _needs_same_width = mx.multiply, True


class MinkowskiBroadcast(_Broadcast):
    """Replaces each item's features by its globally pooled row: ``layer(x, pooled)``."""

    _combine = staticmethod(lambda _, spread: spread)


class MinkowskiBroadcastConcatenation(_Broadcast):
    """Appends each item's globally pooled row to its voxels' channels: ``layer(x, pooled)``."""

    _combine = staticmethod(lambda own, spread: mx.concatenate([own, spread], axis=1))
