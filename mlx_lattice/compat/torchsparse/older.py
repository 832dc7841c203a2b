"""Recognising code for TorchSparse before 2.1, which would run and give other results."""

import numpy as np

from mlx_lattice.compat.output_rows import host_cells
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.layout import Layout

OLDER = (
    "TorchSparse 2.0 and earlier, and mlx-lattice follows 2.1. Port the code as 'Older versions' "
    "in our guide 'From TorchSparse' shows: the batch index comes first, a strided layer divides "
    "the coordinates and takes a padding, and _caches replaces cmaps and kmaps."
)
# A handwritten example may have this many items, all in one plane.
_FEW_ITEMS = 4


def _ascends(column: np.ndarray) -> bool:
    return bool((column[1:] >= column[:-1]).all())


def _has_batch_last(geometry: Geometry) -> bool:
    """Whether the last column numbers batch items more plausibly than the first."""
    first, *_, last = host_cells(geometry).T
    if not len(first) or 0 <= first.min() <= first.max() < _FEW_ITEMS:
        return False
    items = np.unique(last)
    if (items[0], items[-1]) != (0, len(items) - 1):
        return False
    # Items mostly follow one another. Out of order, these could as well be the heights of a slab.
    most = len(items) if _ascends(last) else 8 * len(items)
    return bool(first.min() < 0 or len(np.unique(first)) > max(most, _FEW_ITEMS))


def require_batch_first(layout: Layout, *, may_be_collated: bool = False) -> None:
    """Refuse an input's coordinates if their last column looks like the batch index.

    So does that of many flat items. If these ``may_be_collated``, they pass when they are in order.
    """
    geometry = layout.geometry
    if layout.ancestor is not None or geometry.traced or not geometry.cached(_has_batch_last):
        return
    if not (may_be_collated and _ascends(host_cells(geometry)[:, 0])):
        raise ValueError(
            f"coords seems to have the batch index last, as in {OLDER} If it is first already, "
            f"give the tensor a spatial_range, or batch it with sparse_collate."
        )
