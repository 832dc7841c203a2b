"""The limits on a launch that MLX leaves to the device."""

import math
from collections.abc import Sequence

from metal.emulator._runtime import Launch
from metal.emulator.errors import ProgressFault
from mlx_lattice.backend.metal.shader import MAX_THREADS_PER_GROUP

MAX_BUFFERS = 31
_MAX_GRID = 2**31 - 1
# Apple states no time limit. This much takes an M1 about a second at its peak rate.
MAX_WORK = 3 << 39
_ACCESS_COST = 32


def work_of(launch: Launch) -> int:
    """What a launch has done, in multiply-adds: those of its matrices, or 32 for each access."""
    multiplied = 8**3 * launch.mmas + 16 * 32 * 16 * launch.tensor_ops
    return max(multiplied, _ACCESS_COST * launch.accesses)


def check_work(kernel: str, launch: Launch) -> None:
    if (work := work_of(launch)) > MAX_WORK:
        raise ProgressFault(
            kernel,
            f"does the work of {work:,} multiply-adds, and the limit is {MAX_WORK:,}; "
            "macOS ends long commands, so cut it into several launches",
        )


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
