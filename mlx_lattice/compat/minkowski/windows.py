"""The base of the layers that slide a kernel, and the choice of their output's map."""

from math import gcd
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.compat.arrays import as_cells, floored
from mlx_lattice.compat.minkowski.kernels import KernelGenerator, require_dimension
from mlx_lattice.compat.minkowski.manager import CoordinateMapKey
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.minkowski.tensors import SparseTensor
from mlx_lattice.compat.output_rows import back_onto, host_cells, onto
from mlx_lattice.core.tensor import wrap
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.kernel import Family, KernelSpec, window_of
from mlx_lattice.engine.output_rows import output_stride


class Plan(NamedTuple):
    """A layer as a native operation. ``options`` are its ``coordinates`` and ``expand``."""

    x: SparseTensor
    spec: KernelSpec
    family: Family
    key: CoordinateMapKey
    options: dict[str, Any]


def _given(x: SparseTensor, coordinates: Any, stride: tuple[int, ...]) -> CoordinateMapKey:
    manager = x._manager
    key: CoordinateMapKey
    if isinstance(coordinates, SparseTensor):
        key = coordinates._key
    elif isinstance(coordinates, CoordinateMapKey):
        key = manager._own(coordinates, "coordinates")
    else:
        rows = as_cells(coordinates, "coordinates")
        if set(stride) != {1} and rows.shape[1] == 1 + x.D:
            stride = tuple(map(gcd, stride, np.gcd.reduce(np.asarray(rows)[:, 1:]).tolist()))
        return manager._insert(rows, stride, manager._fresh_id("onto"))[0]
    if len(key._stride) != x.D or not all(key._stride):
        raise ValueError(
            f"coordinates has tensor stride {list(key._stride)}; pass a target of {x.D} spatial "
            f"axes that is not globally pooled."
        )
    if manager._find(key._stride, key._id) is not key:
        layout = x._layout.derived(key._layout.geometry, key._stride)
        return manager._add(layout, manager._fresh_id("onto"))
    return key


def _across_strides(x: SparseTensor, offsets: np.ndarray, key: CoordinateMapKey) -> Plan:
    """Reading ``x`` at physical ``offsets`` from a map of any stride, in the cells of both."""
    manager, stride = x._manager, x._layout.stride
    unit = tuple(map(gcd, stride, key._stride, np.gcd.reduce(offsets).tolist()))
    if unit != stride:
        scale = (1, *(a // b for a, b in zip(stride, unit, strict=True)))
        cells = floored(host_cells(x._layout.geometry) * np.array(scale), "The input's coordinates")
        layout = x._layout.derived(Geometry.of_distinct(mx.array(cells)), unit)
        x = x._on(manager._add(layout, manager._fresh_id("onto")), wrap(layout, x.F))
    steps = [a // b for a, b in zip(key._stride, unit, strict=True)]
    spec = KernelSpec(1, steps, ndim=x.D, region=offsets // unit)
    return Plan(x, spec, "forward", key, {"coordinates": onto(x._layout, key._layout)})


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

    def _plan(self, x: SparseTensor, spec: KernelSpec, coordinates: Any) -> Plan:
        if not any(x.tensor_stride):
            raise ValueError(
                "The input is globally pooled, so only a kernel of size 1 applies; to upsample it, "
                "build a SparseTensor of its F and C with a tensor_stride."
            )
        layout = x._layout
        family: Family = "transposed" if self.is_transpose else "forward"
        stride = output_stride(layout.stride, spec, family)
        if coordinates is None:
            find = self._finer if self.is_transpose else self._coarser
            return Plan(x, spec, family, *find(x, spec, stride))
        key = _given(x, coordinates, stride)
        if key._stride == stride:
            return Plan(x, spec, family, key, {"coordinates": onto(layout, key._layout)})
        taps = window_of(spec, transposed=self.is_transpose).offsets
        return _across_strides(
            x, -taps * stride if self.is_transpose else taps * layout.stride, key
        )

    def _coarser(self, x: SparseTensor, spec: KernelSpec, stride: tuple[int, ...]) -> Any:
        layout, manager = x._layout, x._manager
        if self.expand_coordinates:
            geometry = layout.geometry.expanded(window_of(self.kernel_generator._mirrored))
            key = manager._add(layout.derived(geometry, stride, strided=True), "", x._key._root)
            return key, {"coordinates": onto(layout, key._layout)}
        key = manager._strided(x._key, spec.stride)
        if key is x._key:
            return key, {"coordinates": onto(layout, layout)}
        natural = layout.identity.derived(layout.geometry.coarsened(spec.stride), stride)
        is_natural = key._layout.identity is natural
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
