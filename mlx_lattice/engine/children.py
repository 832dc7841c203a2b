"""The children of a cell. They are numbered with the first axis fastest, unlike kernel taps."""

from math import prod
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, narrow
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.joins import true_rows


def child_offsets(factor: tuple[int, ...]) -> np.ndarray:
    """``(K, D)``: where each child lies in its parent."""
    return np.indices(factor[::-1]).reshape(len(factor), -1).T[:, ::-1]


def child_rows(parents: mx.array, children: mx.array, factor: tuple[int, ...]) -> mx.array:
    """The int32 coordinates of child ``children[i]`` of ``parents[i]``."""
    if not parents.size:
        return parents
    reach = backend.read_back(mx.stack([parents.min(), parents.max()]))
    largest = max(factor)
    is_safe = (
        reach is not None and INT32_MIN // largest < reach[0] <= reach[1] < INT32_MAX // largest
    )
    dtype = mx.int32 if is_safe else mx.int64
    offsets = mx.array(np.pad(child_offsets(factor), ((0, 0), (1, 0))), dtype)
    rows = parents * mx.array((1, *factor), dtype) + mx.take(offsets, children, axis=0)
    return narrow(rows, "The children's coords")


class Children(NamedTuple):
    """Some children of some rows. In traced padding, ``parents`` is −1.

    Attributes:
        geometry: Their coordinates.
        parents: The row of each one's parent.
        numbers: Which child of it each one is.
    """

    geometry: Geometry
    parents: mx.array
    numbers: mx.array


def chosen_children(geometry: Geometry, mask: mx.array, factor: tuple[int, ...]) -> Children:
    """The children of active rows where the ``(N, K)`` mask is true, parent by parent."""
    slots, count = true_rows(geometry.cleared(mask, False).flatten())
    parents, numbers = slots // prod(factor), slots % prod(factor)
    if count is not None:
        parents = mx.where(slots < 0, -1, parents)
    cells = mx.take(geometry.rows, parents, axis=0) if slots.size else geometry.rows[:0]
    cells = cells if count is None else backend.mask_rows(cells, slots >= 0)
    rows = child_rows(cells, numbers, factor)
    return Children(Geometry.of_distinct(rows, count, may_pad=geometry.may_pad), parents, numbers)
