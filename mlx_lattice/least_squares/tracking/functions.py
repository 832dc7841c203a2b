"""`psjac` and `cat`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from mlx_lattice.least_squares.arrays import alias, call_in, cast, stream_for, to_floats, widest
from mlx_lattice.least_squares.errors import TracingError
from mlx_lattice.least_squares.tracking import graph
from mlx_lattice.least_squares.tracking.tracked import (
    Operand,
    Tracked,
    constant_like,
    is_tracked,
    untyped,
)


def psjac(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a batched MLX function take tracked arguments.

    The function sees ordinary arrays and Lie groups with one row per factor, and may use any
    differentiable MLX operation on the trailing dimensions. Row ``i`` of its result may depend
    only on row ``i`` of each tracked argument; `jacobian` checks that. NumPy arguments arrive as
    MLX arrays, in the precision of the parameters.

    Args:
        function: Returns an array, a Lie group or a tuple of them. It runs again for its
            derivative, so it must have no side effects, and take what may change as an argument.

    Returns:
        A function whose result is tracked if any argument is.
    """
    name = f"The @psjac function {getattr(function, '__name__', function)!r}"

    @functools.wraps(function)
    def tracking(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        _map_leaves(leaves.append, (args, kwargs))
        nodes = [leaf.tensor()._node for leaf in leaves if is_tracked(leaf)]
        if nodes:
            return _record(function, name, _given((args, kwargs), graph.dtype_among(nodes)), nodes)
        dtype = widest(*(untyped(leaf).dtype for leaf in leaves if _is_array(leaf)))

        def untracked() -> Any:
            positional, named = _given((args, kwargs), dtype)
            return function(*positional, **named)

        return call_in(dtype, untracked)

    return tracking


def _given(arguments: Any, dtype: mx.Dtype) -> Any:
    return _map_leaves(lambda leaf: _as_constant(leaf, dtype), arguments)


def _map_leaves(function: Callable[[Any], Any], arguments: Any) -> Any:
    # An mlx.nn.Module is a dict too, and must arrive as itself.
    def is_leaf(value: Any) -> bool:
        return type(value) not in (list, tuple, dict) and not hasattr(type(value), "_fields")

    return tree_map(function, arguments, is_leaf=is_leaf)


def _record(
    function: Callable[..., Any], name: str, arguments: Any, nodes: list[graph.Node]
) -> Any:
    latest: Any = None

    def output(position: int, *arrays: mx.array) -> mx.array:
        nonlocal latest
        given = iter(arrays)

        # New objects each time, since the function may assign to its arguments.
        def argument(leaf: Any) -> Any:
            if is_tracked(leaf):
                return _typed_like(leaf, alias(next(given)))
            return _typed_like(leaf, alias(leaf)) if isinstance(leaf, mx.array) else leaf

        args, kwargs = _map_leaves(argument, arguments)
        result = function(*args, **kwargs)
        if latest is None:
            latest = result
        return _checked_result(result[position] if isinstance(result, tuple) else result, name)

    def recorded(position: int) -> Tracked:
        chosen = functools.partial(output, position)
        return Tracked(graph.apply(chosen, nodes, name, elementwise=False))

    first = recorded(0)
    if not isinstance(latest, tuple):
        return _typed_like(latest, first)
    return tuple(_typed_like(x, recorded(i) if i else first) for i, x in enumerate(latest))


def _checked_result(result: Any, name: str) -> mx.array:
    if is_tracked(result):
        raise TracingError(f"{name} uses a tracked value that is not an argument. Pass it in.")
    stored = result.tensor() if isinstance(result, Operand) else result
    if not isinstance(stored, mx.array):
        raise TracingError(
            f"{name} returned {type(result).__name__}, which has no derivative. Compute the "
            "result with MLX operations."
        )
    return stored


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return isinstance(value, Operand | mx.array)


def _as_constant(value: Any, dtype: mx.Dtype) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not _is_array(value) or is_tracked(value):
        return value
    if isinstance(value, Operand) and value.dtype == dtype:
        return value
    array: Any = untyped(value)
    return _typed_like(value, constant_like(array, dtype))


def _lie_type(value: Any) -> Any:
    """The class, such as SE3 or se3, that gives plain numbers the type of ``value``; or None."""
    return value._lie_type() if hasattr(type(value), "_lie_type") else None


def _typed_like(model: Any, stored: Any) -> Any:
    kind = _lie_type(model)
    return stored if kind is None else kind(stored)


def cat(parts: Sequence[Any], axis: int = 0, *, dim: int | None = None) -> Any:
    """Join groups of factors, or tables of states, along the first axis.

    Joining a constant first pose to tracked ones holds that pose fixed.

    Args:
        parts: Tracked values and constants. The result has their Lie type, if any has one.
        axis: Must be the first axis if any part is tracked.
        dim: PyTorch's name for ``axis``.

    Returns:
        The rows of all parts in order, tracked if any part is.
    """
    axis = axis if dim is None else dim
    if not parts:
        raise ValueError("cat needs at least one part.")
    kinds = {_lie_type(part) for part in parts} - {None}
    if len(kinds) > 1 and any(issubclass(kind, Operand) for kind in kinds):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise ValueError(f"cat cannot join {names}; keep them in separate tables.")
    stored = [untyped(part) for part in parts]
    tracked = [part for part in stored if isinstance(part, Tracked)]
    deciding: list[Any] = tracked or [x if isinstance(x, Operand) else to_floats(x) for x in parts]
    dtype = widest(*(part.dtype for part in deciding))
    nodes = tuple(
        part._node if isinstance(part, Tracked) else graph.Node(cast(part, dtype), ())
        for part in stored
    )
    ndim = stored[0].ndim
    if tracked and axis not in (0, -ndim):
        raise TracingError(
            f"cat along axis {axis} (dim={axis}) is not supported on a tracked value outside "
            "@psjac, only along axis 0. Concatenate inside a @psjac function."
        )
    if tracked and len({part.shape[1:] for part in stored}) > 1:
        shapes = " and ".join(str(part.shape) for part in stored)
        raise ValueError(
            f"cat needs rows of one shape, but got {shapes}. A model can return residuals of "
            "different widths as a tuple."
        )
    value = mx.concatenate([node.value for node in nodes], axis=axis, stream=stream_for(dtype))
    joined = Tracked(graph.Cat(value, nodes)) if tracked else value
    return kinds.pop()(joined) if len(kinds) == 1 and axis not in (-1, ndim - 1) else joined
