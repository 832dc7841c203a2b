"""One hook through which every operation passes, so that a tracer can record a model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

Hook = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the undecorated function and its arguments, calls it and returns its result."""

_hook: ContextVar[Hook | None] = ContextVar("hook", default=None)


@contextmanager
def intercepting(hook: Hook | None) -> Iterator[None]:
    """Send the outermost operations of this block, in this thread, through ``hook``."""
    token = _hook.set(hook)
    try:
        yield
    finally:
        _hook.reset(token)


def is_intercepted() -> bool:
    """Whether a tracer is recording the caller's operations."""
    return _hook.get() is not None


def interceptable(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Mark an operation, so that it passes through the hook while one is set."""

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        hook = _hook.get()
        if hook is None:
            return function(*args, **kwargs)
        with intercepting(None):
            return hook(function, args, kwargs)

    return call
