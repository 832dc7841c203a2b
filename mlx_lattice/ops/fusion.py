"""Running a convolution with its norm, residual and activation as one kernel."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

from mlx_lattice.core.tensor import Pending, SparseTensor, layout_of, step_of, wrap
from mlx_lattice.engine.fusion import open_slots

__all__ = ["fused"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _pending_in(result: Any) -> Iterator[Pending]:
    if isinstance(result, SparseTensor):
        yield from [result] if type(result) is Pending else []
    elif isinstance(result, list | tuple) or type(result) is dict:
        for item in result.values() if isinstance(result, dict) else result:
            yield from _pending_in(item)


def resolved(result: Any) -> Any:
    """``result`` with each pending tensor in it, or in its lists, tuples and dicts, made plain."""
    if isinstance(result, SparseTensor):
        return wrap(layout_of(result), result.feats) if type(result) is Pending else result
    if type(result) is list:
        result[:] = map(resolved, result)
    elif type(result) is dict:
        result.update({name: resolved(value) for name, value in result.items()})
    elif isinstance(result, tuple):
        items = tuple(map(resolved, result))
        if type(result) is tuple or hasattr(result, "_make"):
            return getattr(result, "_make", tuple)(items)
    return result


def fused(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function, a method or a module run its sparse operations in as few kernels as it can.

    A convolution or a linear layer runs as one kernel with the evaluation-mode batch norm, the
    ``+`` and the ReLU or SiLU that follow it, and reads a `cat` without copying it. In training,
    the batch norm runs as one kernel with what follows it. Values and gradients are those of the
    plain function, apart from rounding. This works on the layers of `mlx_lattice.compat` too.

    Args:
        function: What to fuse. Apply MLX's transforms, such as ``mx.compile`` and
            ``mx.checkpoint``, around the result and not inside it.

    Returns:
        A function with the same arguments and results. For a module it is a plain function too, so
        keep the module for its parameters.
    """

    @functools.wraps(function, updated=())
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if open_slots.get() is not None:
            return function(*args, **kwargs)
        slots: list[Any] = []
        token = open_slots.set(slots)
        try:
            result = function(*args, **kwargs)
        finally:
            open_slots.reset(token)
        for tensor in _pending_in(result):
            step_of(tensor).readers += 1
        result = resolved(result)
        # Tensors that the function stored elsewhere come last, and readers before what they read,
        # so that keeping one changes no other.
        for slot in filter(None, map(operator.call, reversed(slots))):
            slot.filled()
        return result

    return call
