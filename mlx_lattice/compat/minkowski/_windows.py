"""The base of the layers that slide a kernel, and the choice of their output's map."""

from typing import Any

from mlx_lattice.compat._supports import back_onto, onto
from mlx_lattice.compat.minkowski._kernels import KernelGenerator, require_dimension
from mlx_lattice.compat.minkowski._manager import CoordinateMapKey
from mlx_lattice.compat.minkowski._network import MinkowskiModuleBase
from mlx_lattice.compat.minkowski._tensors import SparseTensor
from mlx_lattice.core._linking import output_stride
from mlx_lattice.core._window import window_of
from mlx_lattice.core.relations.specs import KernelSpec
from mlx_lattice.core.types import PerAxis


def _given(x: SparseTensor, coordinates: Any, stride: tuple[int, ...]) -> CoordinateMapKey:
    manager = x._manager
    key: CoordinateMapKey
    if isinstance(coordinates, SparseTensor):
        key = coordinates._key
    elif isinstance(coordinates, CoordinateMapKey):
        key = manager._own(coordinates, "coordinates")
    else:
        return manager._insert(coordinates, stride, manager._fresh_id("onto"))[0]
    if key._stride != stride:
        raise ValueError(
            f"coordinates has tensor stride {list(key._stride)}, but this layer turns "
            f"{x.tensor_stride} into {list(stride)}; pass a target of that stride."
        )
    if manager._find(key._stride, key._id) is not key:
        layout = x._layout.derived(key._layout.geometry, stride)
        return manager._add(layout, manager._fresh_id("onto"))
    return key


class WindowLayer(MinkowskiModuleBase):
    is_transpose = False

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        dilation: PerAxis,
        kernel_generator: KernelGenerator | None,
        expand_coordinates: bool,
        dimension: int | None,
    ) -> None:
        super().__init__()
        if kernel_generator is None:
            ndim = require_dimension(dimension)
            kernel_generator = KernelGenerator(kernel_size, stride, dilation, dimension=ndim)
        elif dimension not in (None, -1, kernel_generator.dimension):
            raise ValueError(
                f"dimension is {dimension}, and kernel_generator has {kernel_generator.dimension}."
            )
        self._configure(
            kernel_generator=kernel_generator,
            dimension=kernel_generator.dimension,
            kernel_size=kernel_generator.kernel_size,
            stride=kernel_generator.kernel_stride,
            dilation=kernel_generator.kernel_dilation,
            expand_coordinates=expand_coordinates or kernel_generator.expand_coordinates,
        )

    def _destination(
        self, x: SparseTensor, spec: KernelSpec, coordinates: Any
    ) -> tuple[CoordinateMapKey, dict[str, Any]]:
        """The output's key, and the ``coordinates`` and ``expand`` that take a native op there."""
        if not any(x.tensor_stride):
            raise ValueError(
                "The input is globally pooled, so only a kernel of size 1 applies; to upsample it, "
                "build a SparseTensor of its F and C with a tensor_stride."
            )
        layout = x._layout
        stride = output_stride(layout, spec, "transposed" if self.is_transpose else "forward")
        if coordinates is not None:
            key = _given(x, coordinates, stride)
            return key, {"coordinates": onto(layout, key._layout)}
        return (self._finer if self.is_transpose else self._coarser)(x, spec, stride)

    def _coarser(self, x: SparseTensor, spec: KernelSpec, stride: tuple[int, ...]) -> Any:
        layout, manager = x._layout, x._manager
        if self.expand_coordinates:
            geometry = layout.geometry.expanded(window_of(self.kernel_generator._mirrored))
            key = manager._add(layout.derived(geometry, stride, strided=True), "", x._key._root)
            return key, {"coordinates": onto(layout, key._layout)}
        key = manager._strided(x._key, spec.stride)
        if key is x._key:
            return key, {"coordinates": onto(layout, layout)}
        natural = layout.support.derived(layout.geometry.coarsened(spec.stride), stride)
        is_natural = key._layout.support is natural
        return key, {"coordinates": None if is_natural else onto(layout, key._layout)}

    def _finer(self, x: SparseTensor, spec: KernelSpec, stride: tuple[int, ...]) -> Any:
        layout, manager = x._layout, x._manager
        if not self.expand_coordinates:
            key = manager._find(stride, x._key._root) or manager._find(stride, "")
            if key is not None:
                return key, {"coordinates": self._back(layout, key._layout)}
        geometry = layout.geometry.generated(window_of(spec, transposed=True))
        return manager._add(layout.derived(geometry, stride), "", x._key._root), {"expand": True}

    _back = staticmethod(back_onto)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
