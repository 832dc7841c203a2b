"""The one function through which every shader launch goes."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import follows_argument, in_transform
from mlx_lattice.backend.primitives.autodiff import mappable

Runner = Callable[..., list[mx.array]]
"""Stands in for the GPU: takes the kernel and the keyword arguments of `launch`."""

# Starting work costs a command buffer, about 20 µs of a GPU's time. So it waits until there are
# this many multiply-adds, counting absent taps, or else a few products.
_WORK_PER_SUBMISSION = 1 << 32
_PRODUCTS_PER_SUBMISSION = 8

_INDEX_DTYPES = {mx.int32, mx.uint32}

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


def launch(kernel: Callable[..., list[mx.array]], **arguments: Any) -> list[mx.array]:
    """Call the result of ``mx.fast.metal_kernel`` with these of its arguments, on the GPU.

    A kernel has no rule for ``mx.vmap``. One that makes features gets it from its primitive, and
    one that makes indices gets it here.
    """
    if in_transform() and _makes_traced_indices(arguments):
        inputs, run = arguments.pop("inputs"), _runner or _on_gpu
        return mappable(lambda each: run(kernel, inputs=each, **arguments), inputs)
    if _runner is None:
        return kernel(**arguments, stream=mx.gpu)
    return _runner(kernel, **arguments)


def _on_gpu(kernel: Callable[..., list[mx.array]], **arguments: Any) -> list[mx.array]:
    return kernel(**arguments, stream=mx.gpu)


def _makes_traced_indices(arguments: dict[str, Any]) -> bool:
    makes_indices = arguments["output_dtypes"][0] in _INDEX_DTYPES
    return makes_indices and any(map(follows_argument, arguments["inputs"]))


def submit_when_worthwhile(result: mx.array, work: int) -> None:
    """Let the GPU start on a product's ``result``, which must not be traced, while Python goes on.

    MLX runs nothing until it is asked to, so the GPU would otherwise idle until the graph is whole.
    """
    global _work_waiting
    _work_waiting += work + _WORK_PER_SUBMISSION // _PRODUCTS_PER_SUBMISSION
    if _work_waiting >= _WORK_PER_SUBMISSION:
        _work_waiting = 0
        mx.async_eval(result)
