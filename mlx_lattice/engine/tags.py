"""Letting ``mx.compile`` tell tensors apart, and noticing when it starts a new trace.

``mx.compile`` sees nothing but the arrays in its ``inputs=``, and would use the trace of one tensor
for another with other coordinates. So beside its features, a tensor or a field holds a *tag*: an
array with no elements, whose shape names its coordinates.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.backend import traces
from mlx_lattice.backend.mlx_internals import in_gradient_rule, in_transform
from mlx_lattice.engine.checks import INT32_MAX


class Owner:
    """Lives while the caller holds a tensor that could be passed to a compiled function again."""


def _nobody() -> None:
    return None


def _tag(width: int) -> mx.array:
    return mx.array(np.empty((0, width), np.float32))


class Tags:
    """The tags of one layout, or of one field's points.

    Attributes:
        outside: The tag of tensors that are made outside any transform.
        owner: Gives their `Owner`, or None once they are gone.
    """

    def __init__(self, serial: int, finer: Tags | None = None) -> None:
        self._width = serial % INT32_MAX
        self._finer = finer
        self._traced_width = 0
        self.outside = _tag(self._width)
        self.owner: Callable[[], Owner | None] = _nobody

    def new_owner(self) -> Owner:
        owner = Owner()
        self.owner = weakref.ref(owner)
        return owner

    def inside_transform(self) -> mx.array:
        """A new array each time, since a compiled function may not capture one of its inputs.

        Its width is 0 but for a compiled function's inputs: a checkpoint's second run makes new
        layouts, whose tags must have the shapes of the first run's.
        """
        return _tag(self._traced_width)

    def check(self, tag: mx.array, rows: int, *, is_callers: bool) -> None:
        """Look at a tag that MLX hands back. It is a placeholder if a new trace is starting."""
        if not in_transform():
            if is_callers and tag.shape[-1] not in (self._width, self._traced_width):
                raise ValueError(
                    "A compiled function replaced a sparse tensor in its outputs= by one with "
                    "other coordinates, which MLX cannot carry over. Return the new tensor instead."
                )
        elif not in_gradient_rule() and not backend.settle(tag):
            self._traced_width = self._width
            traces.begin(rows, self._nearest_owner)

    def _nearest_owner(self) -> Owner | None:
        # A coarser tensor comes back for as long as the one that it was computed from does.
        return self.owner() or (self._finer._nearest_owner() if self._finer else None)
