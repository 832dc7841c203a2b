"""Noticing that a caller has written to an array."""

import copy

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend.mlx_internals import can_see_graph, node_of


def _location(values: np.ndarray) -> tuple[object, ...]:
    return values.ctypes.data if values.size else 0, values.shape, values.strides, values.dtype


class Snapshot:
    """The values that some arrays had. It shares their memory, so it costs nothing.

    Writing to an ``mx.array`` binds that Python object to a new node and buffer, since we still
    hold the old ones. So comparing addresses finds a write without reading the values.
    """

    def __init__(self, *arrays: mx.array) -> None:
        self.arrays = tuple(map(copy.copy, arrays))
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
