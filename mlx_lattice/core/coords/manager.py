"""The coordinate manager: keys for coordinate sets, and the relations between them."""

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core._support import CoordinateMapKey, Registry
from mlx_lattice.core.types import PerAxis

__all__ = ["CoordinateManager", "CoordinateMapKey"]


class CoordinateManager(Registry):
    """Gives coordinate sets their keys. Tensors made from one another share a manager.

    It keeps nothing alive: a set and its relations are freed with its last tensor or key.
    """

    def insert_coords(
        self, coords: mx.array, stride: PerAxis = 1, active_rows: mx.array | None = None
    ) -> CoordinateMapKey:
        """The key of these arrays: the same for the same objects, unless written to since."""
        return self._insert(coords, stride, active_rows).key

    def owns(self, key: CoordinateMapKey) -> bool:
        """Whether ``key`` names one of this manager's sets."""
        return self._find(key) is not None

    def coords(self, key: CoordinateMapKey) -> mx.array:
        """The coordinate array registered under ``key``."""
        return self._support_of(key).coords

    def active_rows(self, key: CoordinateMapKey) -> mx.array:
        """The ``(1,)`` active count registered under ``key``."""
        return self._support_of(key).active_rows

    def inverse_map(self, source: CoordinateMapKey, target: CoordinateMapKey) -> mx.array:
        """For each row of ``target``, the equal active row of ``source``, or −1."""
        rows = self._support_of(source, "source").geometry
        queries = self._support_of(target, "target").geometry
        rows.require_ndim(queries, "source", "target")
        return queries.cleared(backend.lookup_rows(rows.index, queries.rows), -1)
