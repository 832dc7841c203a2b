"""The points of a tensor field."""

import weakref
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.compat.arrays import as_array, on_host
from mlx_lattice.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.layout import Layout
from mlx_lattice.engine.points import Located, Tether, frozen_points, locate_batched, point_reader

__all__ = ["FieldKey"]


def located(coordinates: Any, ndim: int | None, name: str) -> Located:
    """Positions, the batch index first, as cells and places in them. Integers stay exact."""
    points = coordinates
    if not (isinstance(points, mx.array) and points.dtype in (mx.float32, mx.float64)):
        points = on_host(points)
        if points.dtype.kind not in "iuf":
            raise ValueError(f"{name} has dtype {points.dtype}; pass numbers.")
        points = points if points.dtype == np.float32 else points.astype(np.float64)
    result = locate_batched(points, name=name)
    if ndim not in (None, points.shape[1] - 1):
        raise ValueError(f"{name} must have shape (N, {1 + (ndim or 0)}), got {points.shape}.")
    backend.settle(result)
    return result


class FieldKey(CoordinateMapKey):
    """The key of a `TensorField`'s points, as its ``coordinate_field_map_key`` returns it.

    A field makes its own key, so programs never construct one. The key's layout has the cell of
    each point, repeats included.
    """

    def __init__(
        self, manager: CoordinateManager, points: Located, given: Any, stride: PerAxis = 1
    ) -> None:
        super().__init__(per_axis(stride, manager.D, name="tensor_stride", minimum=1))
        self.points, self._given = points, frozen_points(given)
        self._tether = Tether(points)
        self.maps: dict[Any, CoordinateMapKey] = {}
        self._readers: weakref.WeakKeyDictionary[Layout, dict[bool, backend.Segments]]
        self._readers = weakref.WeakKeyDictionary()
        layout = manager._layout_of(Geometry.of_coords(points.cells), (1,) * manager.D)
        manager._name(self, layout, None, manager._fields)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"points": tuple(self.points), "_readers": None, "_tether": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, points=Located(*state["points"]), _readers=weakref.WeakKeyDictionary()
        )
        self._tether = Tether(self.points)

    @property
    def _positions(self) -> mx.array:
        return mx.array(as_array(self._given, "coordinates"), mx.float32)

    def _reader(self, layout: Layout, *, linear: bool) -> backend.Segments:
        """The rows of ``layout`` that each point reads: its own cell's, or its corners'."""
        if linear:
            self._tether.require_reachable()
        known = self._readers.setdefault(layout, {})
        if linear not in known:
            known[linear] = point_reader(self.points, layout, linear=linear)
        return known[linear]
