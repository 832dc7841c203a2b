"""The one function through which every shader launch goes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

Runner = Callable[..., list[mx.array]]
"""Stands in for the GPU: takes the kernel and the keyword arguments of `launch`."""

MAX_BUFFERS = 31
# Registers lower a pipeline's limit below 1,024, by an amount that differs between GPUs.
MAX_THREADS_PER_GROUP = 256
_MAX_GRID = 2**31 - 1

# Starting work costs a command buffer, about 20 µs of a GPU's time. So it waits until there are
# this many multiply-adds, counting absent taps, or else a few products.
_WORK_PER_SUBMISSION = 1 << 32
_PRODUCTS_PER_SUBMISSION = 8

_runner: Runner | None = None
_work_waiting = 0


def set_runner(runner: Runner | None) -> Runner | None:
    """Send launches to `runner`, or to the GPU if it is None, and return the previous runner."""
    global _runner
    previous, _runner = _runner, runner
    return previous


def current_runner() -> Runner | None:
    """What launches go to in place of a GPU, if anything."""
    return _runner


def has_runner() -> bool:
    """Whether launches go to a runner in place of a GPU."""
    return _runner is not None


def metal_available() -> bool:
    """Whether shaders can be launched, on a Mac's GPU or through a runner."""
    return has_runner() or mx.metal.is_available()


def launch(
    kernel: Callable[..., list[mx.array]],
    *,
    inputs: Sequence[mx.array | int | float | bool],
    template: Sequence[tuple[str, mx.Dtype | int | bool]] = (),
    grid: Sequence[int],
    threadgroup: Sequence[int],
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[mx.Dtype],
    init_value: float | None = None,
) -> list[mx.array]:
    """Launch a kernel, after checking the limits that MLX leaves to the device.

    Args:
        kernel: The result of `mx.fast.metal_kernel`.
        inputs: One array or number per input name.
        template: Template arguments, as (name, value) pairs.
        grid: The number of threads, not of threadgroups, along three axes.
        threadgroup: Threads per group along three axes.
        output_shapes: One shape per output name.
        output_dtypes: One dtype per output name.
        init_value: What the outputs are filled with first. Without it they are uninitialised.

    Returns:
        The outputs.
    """
    _check_threads(grid, threadgroup)
    _check_buffers(inputs, output_shapes)
    arguments: dict[str, Any] = {
        "inputs": list(inputs),
        "template": list(template),
        "grid": tuple(grid),
        "threadgroup": tuple(threadgroup),
        "output_shapes": list(map(tuple, output_shapes)),
        "output_dtypes": list(output_dtypes),
        "init_value": init_value,
    }
    if _runner is not None:
        return _runner(kernel, **arguments)
    return kernel(**arguments, stream=mx.gpu)


def submit_when_worthwhile(result: mx.array, work: int) -> None:
    """Let the GPU start on a product's ``result``, which must not be traced, while Python goes on.

    MLX runs nothing until it is asked to, so the GPU would otherwise idle until the graph is whole.
    """
    global _work_waiting
    _work_waiting += max(work, _WORK_PER_SUBMISSION // _PRODUCTS_PER_SUBMISSION)
    if _work_waiting >= _WORK_PER_SUBMISSION:
        _work_waiting = 0
        mx.async_eval(result)


def _check_threads(grid: Sequence[int], threadgroup: Sequence[int]) -> None:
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


def _check_buffers(inputs: Sequence[Any], output_shapes: Sequence[Sequence[int]]) -> None:
    # Reading a size is much quicker than reading a shape.
    shapes = [() if getattr(x, "size", 1) else x.shape for x in inputs] + list(output_shapes)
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
