"""Everything about a sparse tensor but its features."""

from __future__ import annotations

import itertools
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.mlx_internals import Constant, in_transform
from mlx_lattice.engine.checks import narrow, require_batch_fits
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.tags import Owner, Tags

_serials = itertools.count(1)


class Layout:
    """An identity, with its batch size and where it came from. Get one from `layout_for`.

    Attributes:
        declared_batch_size: ``len(batch_counts)``, or None if nobody has stated it.
        ancestor: The input of the strided operation that led to this stride.
        serial: Never reused, so ``mx.compile`` can tell layouts apart by it.
    """

    def __init__(
        self, identity: Identity, batches: int | tuple[int, ...] | None, ancestor: Layout | None
    ) -> None:
        self.identity = identity
        self.geometry = identity.geometry
        self.stride = identity.stride
        self.ancestor = ancestor
        self.serial = next(_serials)
        self.tags: Tags = Tags(self.serial, ancestor.tags if ancestor else None)
        self.declared_batch_size = len(batches) if isinstance(batches, tuple) else batches
        self._batch_counts = batches if isinstance(batches, tuple) else None

    @property
    def ndim(self) -> int:
        return len(self.stride)

    @property
    def batches(self) -> int | tuple[int, ...] | None:
        """What is known of the batch without counting, as `layout_for` takes it."""
        return self._batch_counts or self.declared_batch_size

    @property
    def batch_size(self) -> int:
        """The declared batch size, or else the largest active batch index plus one."""
        if self.declared_batch_size is not None:
            return self.declared_batch_size
        return self.geometry.batch_span

    @property
    def batch_counts(self) -> tuple[int, ...] | None:
        # Counting waits for the device, so it is put off until someone asks.
        size = self.declared_batch_size
        if self._batch_counts is None and size is not None:
            require_batch_fits(size)
            batches = self.geometry.read_batches()
            counts = np.bincount(batches[(batches >= 0) & (batches < size)], minlength=size)
            self._batch_counts = tuple(counts.tolist())
        return self._batch_counts

    def moved(
        self, identity: Identity, *, strided: bool = False, other: Layout | None = None
    ) -> Layout:
        """The layout of a result on ``identity``.

        Args:
            identity: Where the result lies.
            strided: Whether a forward kernel made it, so that a transposed one may come back.
            other: A second operand, whose batch size counts too.
        """
        sizes = [a.declared_batch_size for a in (self, other) if a is not None]
        batch_size = max((size for size in sizes if size is not None), default=None)
        if identity is self.identity and batch_size == self.declared_batch_size:
            return self
        if strided and identity.stride != self.stride:
            return layout_for(identity, batch_size, self)
        level: Layout | None = self
        while level is not None and level.stride != identity.stride:
            level = level.ancestor
        return layout_for(identity, batch_size, level and level.ancestor)

    def derived(
        self, geometry: Geometry, stride: tuple[int, ...] | None = None, **options: Any
    ) -> Layout:
        """`moved` to a new key for ``geometry``."""
        layout = self.moved(self.identity.derived(geometry, stride), **options)
        layout.identity.ancestor = layout.identity.ancestor or layout.ancestor
        return layout


def layout_for(
    identity: Identity, batches: int | tuple[int, ...] | None = None, ancestor: Layout | None = None
) -> Layout:
    """Equal arguments give one object, so that a compiled function is not traced again.

    ``batches`` is the batch counts, or the batch size alone to have them counted.
    """
    name = (batches, ancestor and ancestor.serial)
    layout = identity.layouts.get(name)
    if layout is None:
        layout = identity.layouts[name] = Layout(identity, batches, ancestor)
    return layout


class Handle(Constant):
    """What a tensor holds of its layout. MLX's transforms carry it along.

    Attributes:
        caches: Those of the geometry, which live as long as a tensor on it does.
        owner: Shared by the tensors of this layout that were made outside any transform.
        shown: The objects that the tensor has given out as its coordinates and active count.
        tag: The array that the tensor starts with beside its features; see `Tags`.
    """

    layout: Layout
    caches: Any
    tag: mx.array
    owner: Owner | None = None
    shown: tuple[mx.array, ...] | None = None

    def __new__(cls, layout: Layout) -> Handle:
        handle = super().__new__(cls, layout.serial)
        handle.layout, handle.caches, tags = layout, layout.geometry.claim(), layout.tags
        if in_transform():
            handle.tag = tags.inside_transform()
        else:
            handle.tag, handle.owner = tags.outside, tags.owner() or tags.new_owner()
        return handle

    def arrays(self) -> tuple[mx.array, ...]:
        """The coordinates and the active count, which are the same objects at each call.

        They are the identity's own, unless those had been written to before the first call.
        """
        self.shown = self.shown or self.layout.identity.arrays()
        return self.shown

    def rebuilt(self, tag: Any) -> tuple[Handle, Any]:
        """The handle and the tag of a tensor that MLX has taken apart and puts together again."""
        layout, geometry = self.layout, self.layout.geometry
        if geometry.traced:
            backend.settle(geometry.rows, geometry.count)
        elif isinstance(tag, mx.array) and tag is not self.tag:
            layout.tags.check(tag, geometry.capacity, is_callers=self.owner is not None)
            if not in_transform():
                handle = self if self.owner else Handle(layout)
                return handle, handle.tag
        return self, self.tag if tag is None else tag


def physical(layout: Layout) -> mx.array:
    """The coordinates times the stride, in the dtype of ``coords``."""
    geometry, dtype = layout.geometry, layout.identity.coords.dtype
    scaled = geometry.rows * mx.array((1, *layout.stride), mx.int64)
    return scaled if dtype == mx.int64 else narrow(scaled, "physical_coords", geometry.size or 0)
