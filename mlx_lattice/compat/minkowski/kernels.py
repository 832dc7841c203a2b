"""Kernel shapes, with taps in MinkowskiEngine's order."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.compat.minkowski.enums import RegionType, require_member
from mlx_lattice.convert.taps import box_cells, minkowski_offsets
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.kernel import MAX_TAPS, KernelSpec

__all__ = ["KernelGenerator"]

_MOST_AXES = 64


def require_dimension(dimension: Any, name: str = "dimension") -> int:
    if not (hasattr(dimension, "__index__") and 0 < dimension <= _MOST_AXES):
        raise ValueError(
            f"{name} is {dimension!r}; pass the number of spatial axes, up to {_MOST_AXES}, as in "
            f"{name}=3."
        )
    return int(dimension)


def _mixed_offsets(size: list[int], axis_types: Sequence[RegionType]) -> np.ndarray:
    """A cube over some axes with arms along the others, centre first, as in version 0.4."""
    kinds = list(zip(size, axis_types, strict=True))
    cube = prod(k for k, kind in kinds if kind is RegionType.HYPER_CUBE)
    if cube + sum(k - 1 for k, kind in kinds if kind is not RegionType.HYPER_CUBE) > MAX_TAPS:
        raise ValueError(f"kernel_size {size} is too large: the limit is {MAX_TAPS:,} taps.")
    offsets = [np.zeros(len(size), int)]
    for region in (RegionType.HYPER_CUBE, RegionType.HYPER_CROSS):
        for axis in (axis for axis, kind in enumerate(axis_types) if kind is region):
            cells = np.arange(size[axis]) - (size[axis] - 1) // 2
            steps = np.outer(cells[cells != 0], np.eye(len(size), dtype=int)[axis])
            bases = offsets if region is RegionType.HYPER_CUBE else offsets[:1]
            offsets += [base + step for base in bases for step in steps]
    return np.array(offsets)


class KernelGenerator:
    """The shape, stride and dilation of a kernel, for a layer's ``kernel_generator``.

    Args:
        kernel_size: The kernel's size on each axis. It is not needed with ``region_offsets``.
        stride: The factor by which the tensor stride changes.
        dilation: The spacing of the kernel's taps, in cells.
        is_transpose: Has no effect, since the layer decides.
        region_type: A `RegionType`: a cube, a cross or a custom region.
        region_offsets: For a custom region, the ``(K, D)`` offset of each tap. It is multiplied by
            the dilation and the tensor stride.
        expand_coordinates: Whether the output has every cell that the kernel reaches.
        axis_types: For a custom region without offsets, a cube or a cross for each axis.
        dimension: The number of spatial axes, ``D``.
    """

    def __init__(
        self,
        kernel_size: PerAxis = -1,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        is_transpose: bool = False,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offsets: Any = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int = -1,
    ) -> None:
        self.dimension = ndim = require_dimension(dimension)
        require_member(region_type, RegionType, "region_type")
        has_offsets = region_offsets is not None and len(region_offsets) > 0
        if (region_type is RegionType.CUSTOM) != (has_offsets or axis_types is not None):
            raise ValueError(
                f"region_type is {region_type.name}; RegionType.CUSTOM needs region_offsets or "
                f"axis_types, and the others take neither."
            )
        if axis_types is not None and len(axis_types) != ndim:
            raise ValueError(f"axis_types has {len(axis_types)} entries; pass {ndim}.")
        region: Any = "cross" if region_type is RegionType.HYPER_CROSS else "cube"
        if has_offsets:
            region = region_offsets
        elif axis_types is not None:
            size = list(per_axis(kernel_size, ndim, name="kernel_size", minimum=1))
            region = _mixed_offsets(size, axis_types)
        self._shape = KernelSpec(kernel_size, stride, 0, dilation, ndim=ndim, region=region)
        self.kernel_size = list(self._shape.size)
        self.kernel_stride = list(self._shape.stride)
        self.kernel_dilation = list(self._shape.dilation)
        self.kernel_volume = self._shape.volume
        self.region_type, self.axis_types = region_type, axis_types
        offsets = self._shape.region
        self.region_offsets = mx.array(() if isinstance(offsets, str) else offsets, mx.int32)
        self.expand_coordinates = expand_coordinates

    def _with_offsets(self, offsets: Any) -> KernelSpec:
        shape = self._shape
        return KernelSpec(1, shape.stride, 0, shape.dilation, ndim=shape.ndim, region=offsets)

    @functools.cached_property
    def _spec(self) -> KernelSpec:
        """Explicit offsets, so that the weight is read as it lies, forward or transposed."""
        shape = self._shape
        if shape.volume == 1 and isinstance(shape.region, str):
            return KernelSpec(1, shape.stride, ndim=shape.ndim)
        if not isinstance(shape.region, str):
            return shape
        return self._with_offsets(minkowski_offsets(shape.size, cross=shape.region == "cross"))

    @functools.cached_property
    def _mirrored(self) -> KernelSpec:
        """Expanding reaches ``c + offset``, although the output at ``u`` reads ``u + offset``."""
        region = self._spec.region
        if isinstance(region, str) or set(region) == {tuple(-v for v in row) for row in region}:
            return self._spec
        return self._with_offsets(-np.array(region))

    def _pooling(self, transposed: bool) -> KernelSpec:
        """The window in any order. One as large as the stride is the cell itself."""
        shape = self._shape
        if shape.region != "cube":
            return self._spec
        if shape.size != shape.stride:
            shift = [k // 2 * (k % 2) * d for k, d in zip(shape.size, shape.dilation, strict=True)]
            padding = shift if transposed else 0
            return KernelSpec(shape.size, shape.stride, padding, shape.dilation, ndim=shape.ndim)
        is_centred = not transposed and any(k > 1 and k % 2 for k in shape.size)
        cells = box_cells(shape.size, first_axis_fastest=False) if is_centred else "cube"
        return KernelSpec(shape.size, shape.stride, ndim=shape.ndim, region=cells)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return (
            f"KernelGenerator(kernel_size={self.kernel_size}, stride={self.kernel_stride}, "
            f"dilation={self.kernel_dilation}, region_type={self.region_type.name})"
        )
