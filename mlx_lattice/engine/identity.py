"""Coordinate identity: keys, the managers that give them out, and how long each lives.

A manager holds its identities weakly, so one is freed with its last tensor or key.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.mlx_internals import can_see_graph, node_of, snapshot
from mlx_lattice.engine.checks import PerAxis, per_axis, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry

_numbers = itertools.count(1)


def _location(values: np.ndarray) -> tuple[object, ...]:
    return values.ctypes.data if values.size else 0, values.shape, values.strides, values.dtype


class Snapshot:
    """The values that some arrays had, by which a later write to them is noticed.

    A write binds an array to a new node and buffer, since we still hold the old ones. So comparing
    addresses finds it without reading the values.
    """

    def __init__(self, *arrays: mx.array) -> None:
        self.arrays = tuple(map(snapshot, arrays))
        self._traced = not backend.settle(self.arrays)

    def is_of(self, *arrays: mx.array) -> bool:
        """Whether these are the arrays that were taken, unwritten."""
        if can_see_graph():
            # Comparing nodes of the graph waits for no device, and works on traced arrays too.
            return list(map(node_of, arrays)) == list(map(node_of, self.arrays))
        if self._traced:
            return True
        for now, then in zip(arrays, self.arrays, strict=True):
            values = backend.read_back(now)
            if values is None or _location(values) != _location(np.asarray(then)):
                return False
        return True


@dataclass(frozen=True)
class CoordinateMapKey:
    """The name of one coordinate set in one `CoordinateManager`.

    Get one from ``x.coord_key`` or `CoordinateManager.insert_coords`. Such a key keeps its set and
    the set's kernel maps alive. Keys are immutable and compare by value.

    Args:
        id: The number of the set.
        stride: The size of the set's cells on each axis.
        manager_id: The number of its manager.
    """

    id: int
    stride: tuple[int, ...]
    manager_id: int


def identity_held_by(key: CoordinateMapKey) -> Identity | None:
    """None for a key that a caller has made."""
    return vars(key).get("_identity")


class Registry:
    """What the engine sees of a coordinate manager."""

    def __init__(self) -> None:
        self._id = next(_numbers)
        self._identities: weakref.WeakValueDictionary[Hashable, Identity]
        self._identities = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class Identity:
    """One geometry under one manager and one key, with its stride and the arrays that callers see.

    Attributes:
        geometry: What operations compute on: a snapshot, as int32.
        ancestor: The `Layout.ancestor` of the result that it was made for. A tensor that a caller
            builds on this identity inherits it. Its stride is finer, so there is no cycle.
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
            manager._identities[name] = self

    @staticmethod
    def find(manager: Registry, key: Any) -> Identity | None:
        """The identity that ``key`` names, if it is one of this manager's."""
        is_ours = isinstance(key, CoordinateMapKey) and key.manager_id == manager._id
        identity = manager._identities.get(key.id) if is_ours else None
        return identity if identity is not None and identity.stride == key.stride else None

    @classmethod
    def of_key(cls, manager: Registry, key: Any, name: str = "key") -> Identity:
        """`find`, which refuses a key of another manager."""
        identity = cls.find(manager, key)
        if identity is None:
            raise ValueError(
                f"{name} is {key!r}, which does not belong to this coordinate manager (id "
                f"{manager._id}); pass a key that it gave out, or the tensor or its coords."
            )
        return identity

    @classmethod
    def of_arrays(
        cls,
        manager: Registry,
        coords: mx.array,
        stride: PerAxis,
        active_rows: mx.array | None,
        geometry: Geometry | None = None,
    ) -> Identity:
        """The identity of a caller's arrays; ``geometry`` is theirs, if it is already known."""
        validate_coords(coords, ndim=None)
        strides = per_axis(stride, coords.shape[1] - 1, name="stride", minimum=1)
        # An identity holds its arrays, so their ids cannot be reused while it is listed.
        identity = manager._identities.get((id(coords), strides, id(active_rows)))
        if identity is None or not identity.is_unchanged():
            geometry = geometry or Geometry.of_coords(coords, active_rows)
            identity = cls(manager, geometry, strides, coords, active_rows)
        return identity

    @classmethod
    def of_geometry(
        cls, manager: Registry, geometry: Geometry, stride: PerAxis, dtype: mx.Dtype = mx.int32
    ) -> Identity:
        """A new identity for rows that an operation made."""
        coords, active_rows = geometry.exported(dtype)
        strides = per_axis(stride, geometry.ndim, name="stride", minimum=1)
        return cls(manager, geometry, strides, coords, active_rows if geometry.is_padded else None)

    @property
    def key(self) -> CoordinateMapKey:
        key = self._key() if self._key else None
        if key is None:
            key = CoordinateMapKey(self.id, self.stride, self.manager._id)
            vars(key)["_identity"] = self
            self._key = weakref.ref(key)
        return key

    @property
    def registered(self) -> tuple[mx.array, ...]:
        """``coords`` and ``active_rows`` as they were at first. Nobody may write to these."""
        return self._snapshot.arrays

    def is_unchanged(self) -> bool:
        """Whether nobody has written to the arrays since they were registered."""
        return self._snapshot.is_of(self.coords, self.active_rows)

    def arrays(self) -> tuple[mx.array, ...]:
        """``coords`` and ``active_rows``; after a write, new objects with the registered values."""
        if self.is_unchanged():
            return self.coords, self.active_rows
        return tuple(map(snapshot, self.registered))

    def derived(self, geometry: Geometry, stride: tuple[int, ...] | None = None) -> Identity:
        """A new key for a result, which is the same one for as long as that result lives."""
        stride = stride or self.stride
        name = ("derived", self.id, geometry, stride)
        identity = self.manager._identities.get(name)
        if identity is None or not identity.is_unchanged():
            identity = Identity.of_geometry(self.manager, geometry, stride, self.coords.dtype)
            self.manager._identities[name] = identity
        return identity
