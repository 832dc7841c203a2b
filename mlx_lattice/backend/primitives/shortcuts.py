"""Compositions of MLX operations, for which a route may have a quicker kernel."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.primitives.autodiff import (
    Operands,
    defined_by,
    differentiable,
    jvp_of,
    vjp_of,
)
from mlx_lattice.backend.route import current_route

_DTYPES = (mx.float32, mx.float16, mx.bfloat16)


def by_shortcut(
    name: str, definition: Callable[..., mx.array], operands: Operands, *options: Any
) -> mx.array:
    """``definition(*operands)``, by the route's shortcut of that name if it has one.

    ``shortcut(None, *operands, *options)`` returns the result in a list. With a cotangent in place
    of None it returns the gradient of each operand. The first operand is ``(N, C)``, and the result
    has its dtype. Options are constants. The shortcuts are:

    - ``concatenate(*parts)``: along the channels.
    - ``curve(values, name, parameter)``: ``sigmoid``, ``gelu``, ``gelu_tanh``, ``leaky_relu`` with
      the parameter as its slope, or ``gated``, which is ``values * sigmoid(parameter * values)``.
    - ``row_norm(values, scale, shift, eps, centered)``: layer norm, or else RMS norm.
    - ``group_norm(values, scale, shift, eps, groups, offsets, sources)``: over segments that hold
      every row once. In both norms the scale and the shift are float32 or None.
    """
    values = operands[0]
    kernel = current_route(values.dtype).shortcuts.get(name)
    is_filled = all(operand is None or operand.size for operand in operands)
    if kernel is None or values.ndim != 2 or values.dtype not in _DTYPES or not is_filled:
        return definition(*operands)

    present = [operand is not None for operand in operands]

    def of_present(gradients: Operands) -> list[mx.array]:
        return list(compress(gradients, present))

    def defined(o: Operands) -> list[mx.array]:
        return [definition(*o)]

    def vjp(_: None, primals: Operands, cotangents: Operands, __: Operands) -> Operands:
        gradients = iter(
            defined_by(
                lambda o: of_present(vjp_of(defined, o[1:], o[:1])),
                lambda o: of_present(kernel(*o, *options)),
                (cotangents[0], *primals),
            )
        )
        return [next(gradients) if is_present else None for is_present in present]

    return differentiable(
        lambda _, o: kernel(None, *o, *options),
        operands,
        vjp=vjp,
        jvp=lambda _, primals, tangents: jvp_of(defined, primals, tangents),
    )[0]


def concatenate(parts: Sequence[mx.array]) -> mx.array:
    """``(N, C)`` arrays side by side."""

    def definition(*sides: mx.array) -> mx.array:
        return mx.concatenate(list(sides), axis=1)

    if len(parts) == 1 or any(part.dtype != parts[0].dtype for part in parts):
        return definition(*parts)
    return by_shortcut("concatenate", definition, parts)


def split(values: mx.array, count: int) -> list[mx.array]:
    """Views of equal runs of the channels, whose gradient is `concatenate`."""
    return differentiable(
        lambda _, o: list(mx.split(o[0], count, axis=1)),
        (values,),
        vjp=lambda _, __, cotangents, ___: [concatenate(cotangents)],
        jvp=lambda _, __, tangents: split(tangents[0], count),
    )
