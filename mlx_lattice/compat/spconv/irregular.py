"""Rows that repeat, or that lie one cell past the box. spconv checks for neither.

Mixing two scenes makes the first, and taking the largest coordinate for ``spatial_shape`` the
second. We compute what spconv's CPU build does. On a GPU, a race decides which of two equal rows
it finds.
"""

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import PackedWeight
from mlx_lattice.compat.nn.convolution import convolved
from mlx_lattice.compat.output_rows import extent, host_cells, onto
from mlx_lattice.core.quantized import AnyWeight, taps_of
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.joins import Merge, Merged
from mlx_lattice.engine.kernel import KernelSpec, window_of
from mlx_lattice.engine.layout import Layout
from mlx_lattice.ops.feature.dense import project

MERGE_THEM = "Merge them first, as with ops.sparse_from_coordinates or torch.unique"


def _has_repeats(geometry: Geometry) -> bool:
    try:
        geometry.require_distinct()
    except ValueError:
        return True
    return False


def has_repeats(layout: Layout) -> bool:
    return not layout.geometry.is_padded and layout.geometry.cached(_has_repeats)


def overhangs(layout: Layout, shape: tuple[int, ...]) -> bool:
    """Whether some row lies past the box."""
    if layout.geometry.traced:
        return False
    return any(last >= n for last, n in zip(extent(layout.geometry)[1][1:], shape, strict=True))


class _Cells(Merged):
    """Keeps the kernel maps of its cells for as long as it is cached itself."""

    def __init__(self, rows: mx.array, mask: mx.array | None = None) -> None:
        super().__init__(rows, mask)
        self.caches = self.geometry.claim()


def _merged(geometry: Geometry) -> Merged:
    return _Cells(geometry.rows)


def distinct_layout(layout: Layout) -> Layout:
    """``layout``, with each cell once."""
    return (
        layout.derived(layout.geometry.cached(_merged).geometry) if has_repeats(layout) else layout
    )


def distinct(x: SparseTensor, how: Merge) -> SparseTensor:
    """``x``, with the rows of each cell merged."""
    layout = layout_of(x)
    if not has_repeats(layout):
        return x
    return wrap(distinct_layout(layout), layout.geometry.cached(_merged).reduce(x.feats, how))


def repeated(x: SparseTensor, layout: Layout) -> SparseTensor:
    """A result on the `distinct_layout` of ``layout``, with each row given its cell's features."""
    if not has_repeats(layout):
        return x
    return wrap(layout, backend.gather_rows(x.feats, layout.geometry.cached(_merged).inverse))


def _as_hashed(geometry: Geometry, box: tuple[int, ...]) -> Merged:
    """The cells in spconv's table. Its key is a flat index, so a row past an edge wraps round."""
    cells = host_cells(geometry).copy()
    for axis in range(len(box) - 1, 0, -1):
        carried, cells[:, axis] = np.divmod(cells[:, axis], box[axis])
        cells[:, axis - 1] += carried
    return _Cells(mx.array(cells), mx.array(cells[:, 0]) < box[0])


def submanifold(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    box: tuple[int, ...],
) -> SparseTensor:
    """A submanifold convolution of irregular rows, in a ``box`` whose first axis is the batch.

    For each tap before the centre, every row looks up the cell that it feeds, and finds that cell's
    first row. The pair is then used backwards for the opposite tap. The centre is the row itself.
    """
    layout, taps = layout_of(x), taps_of(weight, spec)
    taps = taps.unpack() if isinstance(taps, PackedWeight) else taps
    offsets, centre = window_of(spec).offsets, spec.volume // 2
    hashed = layout.geometry.cached(_merged)
    if overhangs(layout, box[1:]):
        hashed = layout.geometry.cached(_as_hashed, box)
    found = wrap(layout.derived(hashed.geometry), hashed.reduce(x.feats, "first"))

    def through(part: slice, source: SparseTensor, target: Layout) -> SparseTensor:
        kernel = KernelSpec(1, ndim=spec.ndim, region=offsets[part].tolist())
        rows = onto(layout_of(source), target)
        matrices = taps[:, part].transpose(1, 2, 0)
        return convolved(source, matrices, None, kernel, "forward", coordinates=rows)

    fed = through(slice(centre), distinct(x, "sum"), layout_of(found)).feats
    read = repeated(through(slice(centre + 1, None), found, distinct_layout(layout)), layout).feats
    to_firsts = backend.transposed(backend.segments_from_table(hashed.first_rows, x.capacity))
    own = project(x.feats, taps[:, centre], bias)
    return wrap(layout, own + read + backend.segment_reduce(fed, to_firsts))
