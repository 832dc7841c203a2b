"""The order in which each library numbers a kernel's taps."""

from math import prod

import numpy as np

from mlx_lattice.engine.kernel import KernelSpec, window_of

Sizes = tuple[int, ...]


def box_cells(size: Sizes, *, first_axis_fastest: bool) -> np.ndarray:
    """``(K, D)``: the cells of a box that starts at 0."""
    window_of(KernelSpec(size, ndim=len(size))).check_volume()
    order = "F" if first_axis_fastest else "C"
    return np.stack([axis.ravel(order) for axis in np.indices(size)], axis=1)


def minkowski_offsets(size: Sizes, *, cross: bool = False) -> np.ndarray:
    """A cube runs along the first axis fastest, and only its odd axes are centred.

    A cross has the centre and then, axis by axis, ``+1..+R`` and ``-R..-1``.
    """
    if not cross:
        return box_cells(size, first_axis_fastest=True) - [k // 2 * (k % 2) for k in size]
    window_of(KernelSpec(size, ndim=len(size), region="cross")).check_volume()
    units = np.eye(len(size), dtype=int)
    arms = [
        step * units[axis]
        for axis, k in enumerate(size)
        for step in (*range(1, k // 2 + 1), *range(-(k // 2), 0))
    ]
    return np.array([0 * units[0], *arms])


def torchsparse_cells(size: Sizes) -> np.ndarray:
    """The first axis runs fastest if the volume is odd, and the last if it is even."""
    return box_cells(size, first_axis_fastest=prod(size) % 2 == 1)


def native_order(offsets: np.ndarray) -> list[int]:
    """For each of our taps, which run along the last axis fastest, its row in ``offsets``."""
    return np.lexsort(offsets.T[::-1]).tolist()
