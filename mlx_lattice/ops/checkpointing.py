"""Saving memory in training by running a block again for its gradient."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ParamSpec, TypeVar

import mlx.core as mx
import mlx.nn
from mlx.utils import tree_map

from mlx_lattice.backend import mlx_internals
from mlx_lattice.core.pickling import Versioned
from mlx_lattice.engine.fusion import open_slots
from mlx_lattice.engine.replay import is_second_run, modules_of, replaying
from mlx_lattice.ops.fusion import fused, resolved

__all__ = ["checkpoint"]

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _update(modules: list[mlx.nn.Module], parameters: list[Any]) -> None:
    for module, values in zip(modules, parameters, strict=True):
        module.update(values)


def _apart(leaf: Any) -> Any:
    """Another node of the graph for a traced float array."""
    if not (mlx_internals.follows_argument(leaf) and mx.issubdtype(leaf.dtype, mx.inexact)):
        return leaf
    stream = mx.cpu if leaf.dtype == mx.float64 else None
    return mx.contiguous(leaf, allow_col_major=True, stream=stream) if leaf.size else leaf


class _Block:
    """One call of a checkpointed function, which MLX runs once, and again for each derivative."""

    def __init__(self, function: Callable[..., Any], modules: list[mlx.nn.Module]) -> None:
        self.function, self.modules = function, modules
        self.key = mlx_internals.random_key()
        self.state = [module.parameters() for module in modules]
        self.has_run = False

    def __call__(self, learned: list[Any], values: dict[Any, Any]) -> Any:
        with ExitStack() as stack:
            stack.callback(open_slots.reset, open_slots.set(None))
            if self.has_run:
                stack.enter_context(replaying(self.key))
                stack.callback(_update, self.modules, [m.parameters() for m in self.modules])
                _update(self.modules, self.state)
            else:
                stack.callback(_update, self.modules, learned)
                # What was computed from the inputs earlier must not pass for the block's own work.
                learned, values = tree_map(_apart, (learned, values))
            _update(self.modules, learned)
            result = self.function(values)
        if not (self.has_run or is_second_run()):
            self._require_no_capture(result, (learned, values))
        self.has_run = True
        return result

    def _require_no_capture(self, result: Any, inputs: Any) -> None:
        if mlx_internals.has_captured_argument(result, inputs):
            raise ValueError(
                "The checkpointed function uses an array that is being differentiated, but that is "
                "neither one of its arguments nor a trainable parameter of a module that it names, "
                "so its gradient would be lost. Pass the array as an argument, or checkpoint the "
                "module."
            )


class Checkpointed(Versioned, mlx.nn.Module):
    """A checkpointed module. It is one too, so that a parent trains and saves its parameters."""

    def __init__(self, module: mlx.nn.Module) -> None:
        super().__init__()
        self.module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _checkpointed(self.module)(*args, **kwargs)


def checkpoint(
    module_or_function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Keep only a block's inputs for the backward pass, and compute the rest again there.

    Results and gradients are those of the plain block. Unlike under ``mx.checkpoint``, the second
    run draws the same random numbers as the first, and running statistics are updated once. Kernel
    maps are not built again.

    Args:
        module_or_function: A module, a method of one, or a function. Gradients reach the arguments,
            and the trainable parameters of that module or of the modules that the function names.

    Returns:
        A function with the same arguments and results. For a module it is a module, whose child
        ``module`` is the one given, so it can take that one's place in a network.
    """
    if not callable(module_or_function):
        raise ValueError(
            f"module_or_function is a {type(module_or_function).__name__}; pass a module or a "
            f"function."
        )
    if isinstance(module_or_function, mlx.nn.Module):
        return Checkpointed(module_or_function)
    return _checkpointed(module_or_function)


def _checkpointed(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    @functools.wraps(function, updated=())
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        # Without the extension, a gradient that the checkpoint loses would go unnoticed.
        if not (mlx_internals.in_transform() and mlx_internals.can_see_graph()):
            return function(*args, **kwargs)
        # MLX would hand a module that is an argument on as a plain dict, so those are bound here.
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        bound = {key: value for key, value in given.items() if isinstance(value, mlx.nn.Module)}

        count = len(args)

        def run(passed: dict[Any, Any]) -> Any:
            values: Any = passed | bound
            ordered = [values.pop(position) for position in range(count)]
            return function(*ordered, **values)

        modules = [*modules_of(function).values(), *bound.values()]
        block = _Block(run if open_slots.get() is None else fused(run), modules)
        learned = [module.trainable_parameters() for module in modules]
        values = resolved({key: value for key, value in given.items() if key not in bound})
        return mx.checkpoint(block)(learned, values)

    return call
