"""A coordinate identity: one geometry, under one manager, with one key."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_lattice.core._checks import validate_coords
from mlx_lattice.core._geometry import Geometry
from mlx_lattice.core._snapshot import Snapshot
from mlx_lattice.core.types import PerAxis, per_axis

_numbers = itertools.count(1)


@dataclass(frozen=True)
class CoordinateMapKey:
    """Names one coordinate set of one manager. The set lives as long as a key or tensor of it."""

    id: int
    stride: tuple[int, ...]
    manager_id: int

    def __reduce__(self) -> tuple[Any, ...]:
        if "_support" in vars(self):
            return getattr, (vars(self)["_support"], "key")
        return CoordinateMapKey, (self.id, self.stride, self.manager_id)


class Registry:
    """What a manager knows: its supports, held weakly, so that it keeps none of them alive."""

    def __init__(self) -> None:
        self._id = next(_numbers)
        self._supports: weakref.WeakValueDictionary[Hashable, Support]
        self._supports = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def _find(self, key: Any) -> Support | None:
        is_ours = isinstance(key, CoordinateMapKey) and key.manager_id == self._id
        support = self._supports.get(key.id) if is_ours else None
        return support if support is not None and support.stride == key.stride else None

    def _support_of(self, key: Any, name: str = "key") -> Support:
        support = self._find(key)
        if support is None:
            raise ValueError(
                f"{name} is {key!r}, which does not belong to this coordinate manager (id "
                f"{self._id}); pass a key that it gave out, or the tensor or its coords."
            )
        return support

    def _insert(
        self,
        coords: mx.array,
        stride: PerAxis,
        active_rows: mx.array | None,
        geometry: Geometry | None = None,
    ) -> Support:
        """The support of a caller's arrays; ``geometry`` is theirs, if it is already known."""
        validate_coords(coords, ndim=None)
        strides = per_axis(stride, coords.shape[1] - 1, name="stride", minimum=1)
        # A support holds its arrays, so their ids cannot be reused while it is listed.
        support = self._supports.get((id(coords), strides, id(active_rows)))
        if support is None or not support.is_unchanged():
            geometry = geometry or Geometry.of_coords(coords, active_rows)
            support = Support(self, geometry, strides, coords, active_rows)
        return support

    def _adopt(self, geometry: Geometry, stride: PerAxis, dtype: mx.Dtype = mx.int32) -> Support:
        """A new support for rows that an operation made."""
        coords, active_rows = geometry.exported(dtype)
        strides = per_axis(stride, geometry.ndim, name="stride", minimum=1)
        return Support(self, geometry, strides, coords, active_rows if geometry.is_padded else None)


class Support:
    """A geometry with its stride, and the very array objects that callers see.

    Attributes:
        geometry: What operations compute on: a snapshot, as int32.
        ancestor: The `Layout.ancestor` of the result that it was made for. A tensor that a caller
            builds on this support inherits it. Its stride is finer, so there is no cycle.
    """

    ancestor: Any = None

    def __init__(
        self,
        manager: Any,
        geometry: Geometry,
        stride: tuple[int, ...],
        coords: mx.array,
        active_rows: mx.array | None,
    ) -> None:
        self.manager = manager
        self.geometry = geometry
        self.stride = stride
        self.coords = coords
        self.active_rows = mx.array([geometry.capacity]) if active_rows is None else active_rows
        self.id = next(_numbers)
        self.layouts: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._snapshot = Snapshot(self.coords, self.active_rows)
        self._key: weakref.ref[CoordinateMapKey] | None = None
        for name in (
            self.id,
            *((id(coords), stride, id(a)) for a in (active_rows, self.active_rows)),
        ):
            manager._supports[name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        coords, active_rows = self._snapshot.arrays
        count = active_rows if self.geometry.is_padded else None
        arguments = (self.manager, coords, self.stride, count)
        return Registry._insert, arguments, {"ancestor": self.ancestor}

    @property
    def key(self) -> CoordinateMapKey:
        key = self._key() if self._key else None
        if key is None:
            key = CoordinateMapKey(self.id, self.stride, self.manager._id)
            vars(key)["_support"] = self
            self._key = weakref.ref(key)
        return key

    def is_unchanged(self) -> bool:
        """Whether nobody has written to the arrays since they were registered."""
        return self._snapshot.is_of(self.coords, self.active_rows)

    def arrays(self) -> tuple[mx.array, ...]:
        """``coords`` and ``active_rows``; after a write, new objects with the registered values."""
        if self.is_unchanged():
            return self.coords, self.active_rows
        return tuple(map(copy.copy, self._snapshot.arrays))

    def derived(self, geometry: Geometry, stride: tuple[int, ...] | None = None) -> Support:
        """A new key for a result, which is the same one for as long as that result lives."""
        stride = stride or self.stride
        name = ("derived", self.id, geometry, stride)
        support = self.manager._supports.get(name)
        if support is None or not support.is_unchanged():
            support = self.manager._adopt(geometry, stride, self.coords.dtype)
            self.manager._supports[name] = support
        return support
