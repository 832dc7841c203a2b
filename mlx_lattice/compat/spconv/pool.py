"""Pooling."""

from typing import Any, ClassVar

import mlx.core as mx

from mlx_lattice import backend, ops
from mlx_lattice.compat.output_rows import onto
from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.irregular import MERGE_THEM, distinct, has_repeats, repeated
from mlx_lattice.compat.spconv.modules import SparseModule
from mlx_lattice.compat.spconv.windows import ConvAlgo, WindowLayer
from mlx_lattice.compat.tensor import require_kind
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.ops.pool import PoolMode, pool_window, reduction_of

__all__ = [
    "SparseAvgPool1d",
    "SparseAvgPool2d",
    "SparseAvgPool3d",
    "SparseGlobalAvgPool",
    "SparseGlobalMaxPool",
    "SparseMaxPool1d",
    "SparseMaxPool2d",
    "SparseMaxPool3d",
    "SparseMaxPool4d",
]


class _Pool(WindowLayer):
    _mode: ClassVar[PoolMode]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
        *,
        subm: bool = False,
    ) -> None:
        self.subm = subm
        step = kernel_size if stride is None else stride
        super().__init__(kernel_size, step, padding, dilation, indice_key, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._require_input(input)
        layout = layout_of(input.native)
        if self._mode == "avg" and has_repeats(layout):
            raise ValueError(
                f"indices has duplicate rows, of which spconv averages any one. {MERGE_THEM}."
            )
        x = distinct(input.native, "max")
        if self.subm:
            own = onto(layout_of(x), layout_of(x))
            pooled = repeated(pool_window(x, self._mode, self._spec, "forward", own), layout)
            return self._result(input, pooled, input._context.shape, "submanifold")
        shape, target = self._destination(layout_of(x), input.spatial_shape, "forward")
        pooled = pool_window(x, self._mode, self._spec, "forward", target)
        return self._result(input, pooled, shape, "forward")


class _GlobalPool(SparseModule):
    _mode: ClassVar[PoolMode]

    def forward(self, input: SparseConvTensor) -> mx.array:
        require_kind(input, SparseConvTensor)
        x = input.native
        if not has_repeats(layout_of(x)):
            return ops.global_pool(x, mode=self._mode)
        items = layout_of(x).geometry.batch_segments(input.batch_size)
        return backend.segment_reduce(x.feats, items, reduction_of(self._mode))


class SparseGlobalAvgPool(_GlobalPool):
    """Averages all the voxels of each batch item, giving a ``(B, C)`` array.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    _mode = "avg"


class SparseGlobalMaxPool(_GlobalPool):
    """Takes the maximum over all the voxels of each batch item, giving a ``(B, C)`` array.

    Args:
        name: A label for the layer, which is kept as ``name``.
    """

    _mode = "max"


class SparseMaxPool3d(_Pool):
    """Takes the maximum of the voxels in each window.

    The output has every cell of the new box whose window holds an input.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls. The default is the size.
        padding: The number of cells added on both sides of the box.
        dilation: The spacing of the window's cells.
        indice_key: The name under which an inverse convolution finds this layer.
        algo: Accepted, with no effect on results.
        record_voxel_count: Has no effect.
        name: A label for the layer, which is kept as ``name``.
        subm: Centre the window, and keep the input's voxels.
    """

    ndim = 3
    _mode = "max"


class SparseMaxPool2d(_Pool):
    """`SparseMaxPool3d` in 2 dimensions."""

    ndim = 2
    _mode = "max"


class SparseMaxPool1d(_Pool):
    """`SparseMaxPool3d` in 1 dimension."""

    ndim = 1
    _mode = "max"


class SparseMaxPool4d(_Pool):
    """`SparseMaxPool3d` in 4 dimensions."""

    ndim = 4
    _mode = "max"


class SparseAvgPool3d(_Pool):
    """Averages the voxels that are present in each window.

    The output has every cell of the new box whose window holds an input.

    Args:
        kernel_size: The window's size, as one int or one for each axis.
        stride: The factor by which the resolution falls. The default is the size.
        padding: The number of cells added on both sides of the box.
        dilation: The spacing of the window's cells.
        indice_key: The name under which an inverse convolution finds this layer.
        algo: Accepted, with no effect on results.
        record_voxel_count: Has no effect.
        name: A label for the layer, which is kept as ``name``.
        subm: Centre the window, and keep the input's voxels.
    """

    ndim = 3
    _mode = "avg"


class SparseAvgPool2d(_Pool):
    """`SparseAvgPool3d` in 2 dimensions."""

    ndim = 2
    _mode = "avg"


class SparseAvgPool1d(_Pool):
    """`SparseAvgPool3d` in 1 dimension."""

    ndim = 1
    _mode = "avg"
