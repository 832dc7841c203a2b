"""Where a kernel's output lies, and the map that takes the input there."""

from typing import Literal

import mlx.core as mx

from mlx_lattice.backend import KernelMap
from mlx_lattice.core._checks import validate_coords
from mlx_lattice.core._layout import Layout
from mlx_lattice.core._support import CoordinateMapKey, Support
from mlx_lattice.core._window import require_centered, window_of
from mlx_lattice.core.relations.specs import KernelSpec
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.core.types import INT32_MAX

Family = Literal["forward", "submanifold", "transposed", "generative"]
Target = SparseTensor | CoordinateMapKey | mx.array
"""A whole output support: a tensor, a key, or coordinates in the output's own cells."""


def output_stride(layout: Layout, spec: KernelSpec, family: Family) -> tuple[int, ...]:
    """The result's stride, if the kernel suits the tensor."""
    if spec.ndim != len(layout.stride):
        raise ValueError(
            f"The kernel has {spec.ndim} spatial axes and the tensor has {len(layout.stride)}; "
            f"for other than 3, use the _nd function or the Nd module."
        )
    pairs = list(zip(layout.stride, spec.stride, strict=True))
    if family == "submanifold":
        require_centered(spec)
        return layout.stride
    if family == "forward":
        stride = tuple(cell * step for cell, step in pairs)
        if max(stride) > INT32_MAX:
            raise ValueError(
                f"stride {spec.stride} on a tensor of {layout.stride} overflows int32."
            )
        return stride
    if any(cell % step for cell, step in pairs):
        raise ValueError(
            f"stride {spec.stride} must divide the tensor's stride {layout.stride}; to upsample "
            f"past the finest level, give the input a stride, as in SparseTensor(..., stride=2)."
        )
    return tuple(cell // step for cell, step in pairs)


def target_support(
    layout: Layout, target: Target, stride: tuple[int, ...], name: str = "coordinates"
) -> Support:
    """``target`` as a support of the given stride, under the manager of ``layout``."""
    manager = layout.support.manager
    if isinstance(target, SparseTensor):
        support = target._layout.support
    elif isinstance(target, CoordinateMapKey):
        support = manager._support_of(target, name)
    else:
        validate_coords(target, name=name, ndim=len(stride))
        return manager._insert(target, stride, None)
    if support.stride != stride:
        raise ValueError(
            f"{name} has stride {support.stride}, but the output stride is {stride} for an input "
            f"of stride {layout.stride}; pass a target at the output's stride."
        )
    if support.manager is manager:
        return support
    coords, active_rows = support.arrays()
    return manager._insert(coords, stride, active_rows, support.geometry)


def link(
    layout: Layout,
    spec: KernelSpec,
    family: Family,
    target: Target | None = None,
    *,
    expand: bool = False,
    target_name: str = "coordinates",
) -> tuple[Layout, KernelMap]:
    """The result's layout, and the cached map from the input's rows to its rows."""
    stride, source = output_stride(layout, spec, family), layout.geometry
    goes_up = family in ("transposed", "generative")
    window = window_of(spec, transposed=goes_up)
    ancestor = layout.ancestor
    if target is not None:
        support = target_support(layout, target, stride, target_name)
        other = target._layout if isinstance(target, SparseTensor) else None
        result = layout.moved(support, strided=not goes_up, other=other)
    elif family == "submanifold":
        result = layout
    elif family == "forward":
        geometry = source.expanded(window) if expand else source.coarsened(spec.stride)
        result = layout.derived(geometry, stride, strided=True)
    elif family == "transposed" and not expand and ancestor and ancestor.stride == stride:
        sizes = (ancestor.declared_batch_size, layout.declared_batch_size)
        result = (
            ancestor if sizes[0] == sizes[1] else ancestor.moved(ancestor.support, other=layout)
        )
    else:
        result = layout.derived(source.generated(window), stride)
    if goes_up:
        return result, result.geometry.map_to(source, window).T
    return result, source.map_to(result.geometry, window)
