"""Running a convolution with its norm, residual and activation as one kernel."""

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx

from mlx_lattice.core._layout import Handle, Layout
from mlx_lattice.core.tensor import SparseTensor, require_tensor, wrap
from mlx_lattice.ops._steps import Known, Step

__all__ = ["fused"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_fusing: ContextVar[bool] = ContextVar("fusing", default=False)


class _Claim:
    """A tensor's hold on a step. A step can watch this die, which it cannot do with a tuple."""

    __slots__ = ("__weakref__", "step")

    def __init__(self, step: Step) -> None:
        self.step = step
        step.holder = weakref.ref(self)


class _Pending(SparseTensor):
    """A result whose kernel is chosen only when its features are asked for."""

    __slots__ = ()

    def __new__(cls, *_: Any) -> "_Pending":
        # MLX rebuilds what it is given; it would take the pending features for a constant.
        raise ValueError(
            "A result inside a fused function was passed to an MLX transform, such as "
            "mx.checkpoint or mx.compile. Apply the transform around the fused function, or pass "
            "x.replace(feats=x.feats)."
        )

    @property
    def feats(self) -> mx.array:
        return self[1].step.expose()

    @property
    def shape(self) -> tuple[int, ...]:
        return self[1].step.shape

    @property
    def dtype(self) -> mx.Dtype:
        return self[1].step.dtype


def step_of(x: SparseTensor) -> Step:
    """The features of ``x`` as the input of another step, with any padding cleared."""
    if type(x) is _Pending and x[1].step.exposed is None:
        return x[1].step
    return Known(require_tensor(x).geometry.cleared(x.feats))


def result_of(layout: Layout, step: Step) -> SparseTensor:
    """The tensor that holds a step's value; inside `fused`, one that will."""
    if _fusing.get() and not layout.geometry.is_padded:
        return tuple.__new__(_Pending, (Handle(layout), _Claim(step)))
    return wrap(layout, layout.geometry.cleared(step.value()))


def map_feats(x: SparseTensor, function: Callable[[mx.array], mx.array]) -> SparseTensor:
    """Apply a function of the features, from which padding is kept out both ways."""
    layout = require_tensor(x)
    return wrap(layout, layout.geometry.cleared(function(layout.geometry.cleared(x.feats))))


def resolved(result: Any) -> Any:
    """``result`` with each pending tensor in it, or in its lists, tuples and dicts, made real."""
    if isinstance(result, SparseTensor):
        return wrap(result._layout, result.feats) if type(result) is _Pending else result
    if type(result) in (list, tuple):
        return type(result)(map(resolved, result))
    if isinstance(result, tuple) and hasattr(result, "_make"):
        return result._make(map(resolved, result))
    if type(result) is dict:
        return {name: resolved(value) for name, value in result.items()}
    return result


def fused(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a function, method or module run its sparse operations in as few kernels as it can.

    A convolution or `linear` takes in the evaluation-mode batch norm, the ``+`` and the ReLU or
    SiLU that follow it, and reads a `cat` without copying it. In training, the batch norm takes in
    what follows it. Values and gradients are those of the plain function, less some rounding.

    Apply MLX's transforms around the fused function, not inside it.
    """

    @functools.wraps(function, updated=())
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        if _fusing.get():
            return function(*args, **kwargs)
        token = _fusing.set(True)
        try:
            return resolved(function(*args, **kwargs))
        finally:
            _fusing.reset(token)

    return call
