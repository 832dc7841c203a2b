"""Running a caller's function a second time with the effects of the first time."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice.backend.mlx_internals import in_gradient_rule, random_key, set_random_key

_replaying: ContextVar[bool] = ContextVar("replaying", default=False)


def modules_of(function: Any) -> dict[str, mlx.nn.Module]:
    """The module that a callable is or belongs to, under ``""``, or else those that it names."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        ordered = {f"args{position}": value for position, value in enumerate(function.args)}
        named = modules_of(function.func) | ordered | function.keywords
    elif inspect.isfunction(function):
        variables = inspect.getclosurevars(function)
        named = {**variables.globals, **variables.nonlocals}
    else:
        named = {"": getattr(function, "__self__", function)}
    return {name: value for name, value in named.items() if isinstance(value, mlx.nn.Module)}


@contextmanager
def replaying(key: mx.array) -> Iterator[None]:
    """Draw the random numbers that followed ``key`` again, and then go on as before."""
    present, token = random_key(), _replaying.set(True)
    set_random_key(key)
    try:
        yield
    finally:
        set_random_key(present)
        _replaying.reset(token)


def is_second_run() -> bool:
    """Whether a checkpoint is running the caller again. Statistics must then not be tracked."""
    return _replaying.get() or in_gradient_rule()


def require_replay(what: str) -> None:
    """Every random layer calls this before it draws."""
    if in_gradient_rule() and not _replaying.get():
        raise ValueError(
            f"{what} is being run again by mx.checkpoint, and would draw other random numbers for "
            f"the gradient than for the result. Use mlx_lattice.checkpoint, which draws the same."
        )
