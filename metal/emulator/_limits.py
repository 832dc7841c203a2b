"""The limits on a launch that MLX leaves to the device."""

import math
from collections.abc import Sequence

from mlx_lattice.backend.metal.shader import MAX_THREADS_PER_GROUP

MAX_BUFFERS = 31
_MAX_GRID = 2**31 - 1


def check_threads(grid: Sequence[int], threadgroup: Sequence[int]) -> None:
    if len(grid) != 3 or min(grid) < 1 or max(grid) > _MAX_GRID:
        raise ValueError(
            f"[launch] grid is {tuple(grid)}; pass three thread counts from 1 to {_MAX_GRID}, "
            "and return before launching when there is no work."
        )
    if (
        len(threadgroup) != 3
        or min(threadgroup) < 1
        or math.prod(threadgroup) > MAX_THREADS_PER_GROUP
    ):
        raise ValueError(
            f"[launch] threadgroup is {tuple(threadgroup)}; pass three positive sizes "
            f"with at most {MAX_THREADS_PER_GROUP} threads in all."
        )


def check_buffers(shapes: Sequence[Sequence[int]]) -> None:
    """``shapes`` are those of the inputs, and then of the outputs."""
    if len(shapes) > MAX_BUFFERS:
        raise ValueError(
            f"[launch] there are {len(shapes)} inputs and outputs; Metal binds at most "
            f"{MAX_BUFFERS} buffers, so pack scalars into one array."
        )
    for index, shape in enumerate(shapes):
        if 0 in shape:
            raise ValueError(
                f"[launch] buffer {index} is empty, with shape {shape}; Metal would bind a null "
                "pointer, so return before launching."
            )
