"""Running a whole network on its rows in the order that suits the route."""

import functools
from collections.abc import Callable
from typing import TypeVar

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import is_intercepted

_Network = TypeVar("_Network")


def in_preferred_order(
    method: Callable[[_Network, SparseTensor], SparseTensor],
) -> Callable[[_Network, SparseTensor], SparseTensor]:
    """Sort scattered rows before a method whose result lies on its input, and unsort the result.

    Neighbours are then near in memory in every layer. The method must not depend on the order of
    the rows, beyond the rounding of its sums.
    """

    @functools.wraps(method)
    def call(self: _Network, x: SparseTensor) -> SparseTensor:
        layout = layout_of(x)
        found = None if is_intercepted() else backend.preferred_order(layout.geometry.index)
        if found is None:
            return method(self, x)
        rows, order, places = found
        build = functools.partial(Geometry.of_distinct, rows, may_pad=layout.geometry.may_pad)
        geometry = layout.geometry.derive("reordered", build)
        inner = wrap(layout.derived(geometry), backend.permute(x.feats, order, places))
        return wrap(layout, backend.permute(method(self, inner).feats, places, order))

    return call
