"""Pooling."""

from typing import Any, ClassVar

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat.spconv.core import SparseConvTensor
from mlx_lattice.compat.spconv.modules import SparseModule
from mlx_lattice.compat.spconv.windows import ConvAlgo, WindowLayer
from mlx_lattice.compat.tensor import require_kind
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.ops.pool import PoolMode, pool_window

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
    ) -> None:
        step = kernel_size if stride is None else stride
        super().__init__(kernel_size, step, padding, dilation, indice_key, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        self._require_input(input)
        shape, target = self._destination(layout_of(input.native), input.spatial_shape, "forward")
        pooled = pool_window(input.native, self._mode, self._spec, "forward", target)
        return self._result(input, pooled, shape, "forward")


class _GlobalPool(SparseModule):
    _mode: ClassVar[PoolMode]

    def forward(self, input: SparseConvTensor) -> mx.array:
        require_kind(input, SparseConvTensor)
        return ops.global_pool(input.native, mode=self._mode)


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
