"""What Point Transformer V3 derives from coordinates: its frame, its strides and its patches."""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import Groups, RowIndex
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.attention import Drawn, patch_groups
from mlx_lattice.engine.checks import narrow
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.replay import require_replay


def _corner(geometry: Geometry) -> mx.array | None:
    if not geometry.capacity:
        return None
    lowest = mx.minimum(geometry.cleared(geometry.rows).min(axis=0), 0) * mx.array([0, 1, 1, 1])
    known = backend.read_back(lowest)
    return lowest.astype(mx.int64) if known is None or known.any() else None


def corner_of(x: SparseTensor) -> mx.array | None:
    """The least coordinate of each axis that has negative ones; None if surely none has."""
    return layout_of(x).geometry.cached(_corner)


def moved(x: SparseTensor, offset: mx.array, name: str) -> SparseTensor:
    """``x`` with ``offset`` added to its coordinates, which are cached under ``name``."""
    layout = layout_of(x)
    geometry = layout.geometry

    def build() -> Geometry:
        rows = narrow(
            geometry.cleared(geometry.rows + offset),
            "coords, from its least corner,",
            geometry.size,
        )
        index = RowIndex(rows, geometry.count)
        return Geometry(index, geometry.size, distinct=True, may_pad=geometry.may_pad)

    return wrap(layout.derived(geometry.derive((moved, name), build)), x.feats)


def _largest(geometry: Geometry) -> int:
    largest = (
        backend.read_back(geometry.cleared(geometry.rows)[:, 1:].max()) if geometry.capacity else 0
    )
    if largest is None:
        raise ValueError(
            "A stride above 2 needs the cloud's extent, which is unknown while mx.compile traces "
            "the coordinates; pass the SparseTensor itself to the compiled function."
        )
    return int(largest)


def pooling_stride(x: SparseTensor, stride: int) -> int:
    """``stride``, or 1 if a cell would be larger than the cube that the curves fill."""
    # A cloud too small for a stride of 2 is one cell for each item, whether it is pooled or not.
    fits = stride <= 2 or stride <= 1 << layout_of(x).geometry.cached(_largest).bit_length()
    return stride if fits else 1


def _fewest_rows(geometry: Geometry) -> int | None:
    counts = np.unique(geometry.read_batches(), return_counts=True)[1]
    return int(counts.min()) if counts.size else None


class Level:
    """One resolution in one pass. Its encoder and decoder stages share orders and patches."""

    def __init__(
        self, x: SparseTensor, orders: Sequence[str], *, shuffled: bool, flash: bool
    ) -> None:
        self.layout, self.flash = layout_of(x), flash
        self.orders: Sequence[str | Drawn] = orders
        if shuffled and len(set(orders)) > 1:
            require_replay("The shuffling of PointTransformerV3's orders")
            self.orders = [Drawn(orders, number) for number in mx.random.permutation(len(orders))]
        self._first_size: int | None = None
        self._patches: dict[tuple[int, int], Groups] = {}

    def patches(self, block: int, size: int) -> Groups:
        """The patches of a stage's block of that number."""
        if not self.flash:
            size = min(size, self.layout.geometry.cached(_fewest_rows) or size)
        # The published code fills up the items once for each level, for the first size that it
        # meets. With flash attention it keeps that size's boundaries too.
        self._first_size = self._first_size or size
        size = min(size, self._first_size) if self.flash else size
        key = block % len(self.orders), size
        if key not in self._patches:
            self._patches[key] = patch_groups(
                self.layout, self.orders[key[0]], size, self._first_size
            )
        return self._patches[key]
