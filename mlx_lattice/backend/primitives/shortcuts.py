"""Compositions of MLX operations, for which a route may have a quicker kernel."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import mlx.core as mx

from mlx_lattice.backend import reference
from mlx_lattice.backend.mlx_internals import terms_of_sum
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
    has its dtype unless stated. Options are constants. The shortcuts are:

    - ``add(left, right, gate)``: of one shape and dtype, and 0 unless any gate is positive.
    - ``concatenate(*parts)``: along the channels.
    - ``cross_entropy(logits, targets)``: ``(N, 1)`` float32, from ``(N, C)`` float32 shares or
      ``(N, 1)`` int32 labels, of which −1 adds nothing.
    - ``curve(values, name, parameter)``: ``sigmoid``, ``gelu``, ``gelu_tanh``, ``leaky_relu`` with
      the parameter as its slope, or ``gated``, which is ``values * sigmoid(parameter * values)``.
    - ``permute(values, order, places)``: see `permute`.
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
                (summed(cotangents[0])[0], *primals),
            )
        )
        return [next(gradients) if is_present else None for is_present in present]

    return differentiable(
        lambda _, o: kernel(None, *o, *options),
        operands,
        vjp=vjp,
        jvp=lambda _, primals, tangents: jvp_of(defined, primals, tangents),
    )[0]


def summed(cotangent: mx.array, gate: mx.array | None = None) -> tuple[mx.array, mx.array | None]:
    """A rule's cotangent, and the ReLU output that must still gate it, if any.

    Where an array had several readers, MLX would add their gradients by its own, slower kernel. A
    route with the shortcut adds them instead, and applies the gate in the same pass.
    """

    def definition(left: mx.array, right: mx.array, gate: mx.array | None) -> mx.array:
        return reference.ROUTE.channel_combine(left + right, gate, *[None] * 5)

    has_kernel = "add" in current_route(cotangent.dtype).shortcuts
    total, later = cotangent, []
    while has_kernel and (terms := terms_of_sum(total)):
        total = terms[0]
        later.append(terms[1])
    if not later:
        return cotangent, gate
    while later:
        total = by_shortcut("add", definition, [total, later.pop(), None if later else gate])
    return total, None


def permute(values: mx.array, order: mx.array, places: mx.array) -> mx.array:
    """``values[order]`` for a permutation of the rows, whose inverse is ``places``."""
    return by_shortcut(
        "permute", lambda rows, picks, _: rows[mx.stop_gradient(picks)], [values, order, places]
    )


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
