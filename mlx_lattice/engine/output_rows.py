"""Where a kernel's output lies, and the map that takes the input there."""

import functools

import mlx.core as mx

from mlx_lattice.backend import KernelMap
from mlx_lattice.engine.checks import INT32_MAX, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import CoordinateMapKey, Identity
from mlx_lattice.engine.kernel import Family, KernelSpec, require_centered, window_of
from mlx_lattice.engine.layout import Layout

Rows = Layout | CoordinateMapKey | mx.array
"""All the rows of an output: a tensor's layout, a key, or coordinates in the output's own cells."""


@functools.lru_cache(maxsize=1024)
def output_stride(cell: tuple[int, ...], spec: KernelSpec, family: Family) -> tuple[int, ...]:
    """The stride of the result for an input of stride ``cell``, if the kernel suits it."""
    if spec.ndim != len(cell):
        raise ValueError(
            f"The kernel has {spec.ndim} spatial axes and the tensor has {len(cell)}; "
            f"for other than 3, use the _nd function or the Nd module."
        )
    pairs = list(zip(cell, spec.stride, strict=True))
    if family == "submanifold":
        require_centered(spec)
        return cell
    if family == "forward":
        stride = tuple(size * step for size, step in pairs)
        if max(stride) > INT32_MAX:
            raise ValueError(f"stride {spec.stride} on a tensor of {cell} overflows int32.")
        return stride
    if any(size % step for size, step in pairs):
        raise ValueError(
            f"stride {spec.stride} must divide the tensor's stride {cell}; to upsample "
            f"past the finest level, give the input a stride, as in SparseTensor(..., stride=2)."
        )
    return tuple(size // step for size, step in pairs)


def target_identity(
    layout: Layout, target: Rows, stride: tuple[int, ...], name: str = "coordinates"
) -> Identity:
    """``target`` as an identity of the given stride, under the manager of ``layout``."""
    manager = layout.identity.manager
    if isinstance(target, Layout):
        identity = target.identity
    elif isinstance(target, CoordinateMapKey):
        identity = Identity.of_key(manager, target, name)
    else:
        validate_coords(target, name=name, ndim=len(stride))
        return Identity.of_arrays(manager, target, stride, None)
    if identity.stride != stride:
        raise ValueError(
            f"{name} has stride {identity.stride}, but the output stride is {stride} for an input "
            f"of stride {layout.stride}; pass a target at the output's stride."
        )
    if identity.manager is manager:
        return identity
    coords, active_rows = identity.arrays()
    return Identity.of_arrays(manager, coords, stride, active_rows, identity.geometry)


def _own_map(geometry: Geometry, spec: KernelSpec) -> KernelMap:
    return geometry.map_to(geometry, window_of(spec, transposed=False))


def link(
    layout: Layout,
    spec: KernelSpec,
    family: Family,
    target: Rows | None = None,
    *,
    expand: bool = False,
    target_name: str = "coordinates",
) -> tuple[Layout, KernelMap]:
    """The result's layout, and the cached map from the input's rows to its rows.

    The kernel must suit the input, which `output_stride` checks.
    """
    if family == "submanifold" and target is None:
        return layout, layout.geometry.cached(_own_map, spec)
    stride, source = output_stride(layout.stride, spec, family), layout.geometry
    goes_up = family in ("transposed", "generative")
    window = window_of(spec, transposed=goes_up)
    ancestor = layout.ancestor
    if target is not None:
        identity = target_identity(layout, target, stride, target_name)
        other = target if isinstance(target, Layout) else None
        result = layout.moved(identity, strided=not goes_up, other=other)
    elif family == "forward":
        geometry = source.expanded(window) if expand else source.coarsened(spec.stride)
        result = layout.derived(geometry, stride, strided=True)
    elif family == "transposed" and not expand and ancestor and ancestor.stride == stride:
        sizes = (ancestor.declared_batch_size, layout.declared_batch_size)
        result = (
            ancestor if sizes[0] == sizes[1] else ancestor.moved(ancestor.identity, other=layout)
        )
    else:
        result = layout.derived(source.generated(window), stride)
    if goes_up:
        return result, result.geometry.map_to(source, window).T
    return result, source.map_to(result.geometry, window)
