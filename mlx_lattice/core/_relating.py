"""The relations between supports. They hold arrays and maps but never a `Support`."""

from mlx_lattice import backend
from mlx_lattice.core._support import Support
from mlx_lattice.core._window import require_centered, window_of
from mlx_lattice.core.relations._tables import masked_view, table_of
from mlx_lattice.core.relations.specs import KernelSpec, Offsets, make_spec
from mlx_lattice.core.relations.views import KernelRelation, RelationImplicitGemmView, RelationKind
from mlx_lattice.core.types import PerAxis


def spec_for(
    source: Support, size: PerAxis, stride: PerAxis = 1, padding: PerAxis = 0, dilation: PerAxis = 1
) -> KernelSpec:
    return make_spec(size, stride, padding, dilation, source.geometry.ndim, "cube")


def tap_offsets(spec: KernelSpec, *, transposed: bool = False) -> Offsets:
    """Each tap's offset, before padding."""
    offsets = window_of(spec, transposed=transposed).offsets + spec.padding
    return tuple(map(tuple, offsets.tolist()))


def relate(
    source: Support, spec: KernelSpec, kind: RelationKind, target: Support | None = None
) -> KernelRelation:
    """The relation over the map that a convolution of this kind uses."""
    goes_up = kind in ("transposed", "generative")
    rows, window = source.geometry, window_of(spec, transposed=goes_up)
    if kind == "submanifold":
        require_centered(spec)
        target = source
    if target is None:
        result = rows.generated(window) if goes_up else rows.coarsened(spec.stride)
        coords, active_rows = result.exported(source.coords.dtype)
        backend.settle(coords)
    else:
        result, coords, active_rows = target.geometry, target.coords, target.active_rows
        rows.require_ndim(result, "coords", "the target")
    return KernelRelation._of_map(
        result.map_to(rows, window).T if goes_up else rows.map_to(result, window),
        result.exported()[1],
        kernel_offsets=tap_offsets(spec, transposed=goes_up),
        out_coords=coords,
        source_coords=source.coords,
        source_active_rows=source.active_rows,
        target_coords=coords,
        target_active_rows=active_rows,
        stride=spec.stride,
        padding=spec.padding,
        kind=kind,
    )


def transposed_view(source: Support, spec: KernelSpec, target: Support) -> RelationImplicitGemmView:
    """The table of a transposed kernel from ``source`` to the rows of ``target``."""
    source.geometry.require_ndim(target.geometry, "source_coords", "the target")
    kernel_map = target.geometry.map_to(source.geometry, window_of(spec, transposed=True))
    return masked_view(table_of(kernel_map.T))
