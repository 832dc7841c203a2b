"""Giving a kernel its derivatives, with the traps of ``mx.custom_function`` handled once."""

from collections.abc import Callable, Sequence
from itertools import compress, zip_longest
from typing import Any

import mlx.core as mx

from mlx_lattice.backend import traces
from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX, in_transform, unstacked
from mlx_lattice.backend.structures import Groups, KernelMap, Segments

Operands = Sequence[Any]
"""Arrays, with None for those that are absent."""


def _present(operands: Operands) -> list[mx.array]:
    return [operand for operand in operands if operand is not None]


def _spread(values: Sequence[Any], like: Operands) -> list[Any]:
    """Undo `_present`; values beyond those of ``like`` are ignored."""
    remaining = iter(values)
    return [None if operand is None else next(remaining) for operand in like]


def differentiable(
    forward: Callable[[Any, Operands], Sequence[mx.array]],
    operands: Operands,
    over: KernelMap | Segments | Groups | None = None,
    *,
    vjp: Callable[[Any, Operands, Sequence[mx.array], Sequence[mx.array]], Operands],
    jvp: Callable[[Any, Operands, Operands], Sequence[mx.array]],
) -> list[mx.array]:
    """``forward(over, operands)``, usable under every MLX transform.

    The rules must not close over operands: they get their own, and a closure would keep
    activations alive.

    Args:
        forward: The kernel.
        operands: Its arrays.
        over: Its index structure, if any.
        vjp: ``(over, operands, cotangents, outputs)`` to a gradient, or None, for each operand.
        jvp: ``(over, operands, tangents)`` to a tangent for each output. A tangent may be None.
    """
    if not in_transform():
        # Nothing built now can be differentiated later: a transform traces its function afresh.
        return list(forward(over, operands))
    rules = _Rules(forward, vjp, jvp, over, len(operands))
    if over is not None and over.traced:
        # mx.compile swaps a traced array for its value only where it is an input of the graph.
        operands = (*operands, *over.arrays())
    rules.slots = slots = tuple([None if operand is None else True for operand in operands])
    call: Any = mx.custom_function(rules.results)
    call.vjp(rules.gradients)
    call.jvp(rules.tangents)
    call.vmap(rules.mapped)
    return call(list(compress(operands, slots)))


class _Rules:
    """The arguments of `differentiable`, as functions of the arrays that are present.

    A training step makes hundreds of these, and one object costs less than a set of closures.
    """

    __slots__ = ("count", "forward", "jvp", "over", "slots", "trace", "vjp")
    slots: Operands

    def __init__(self, forward: Any, vjp: Any, jvp: Any, over: Any, count: int) -> None:
        self.forward, self.vjp, self.jvp, self.over, self.count = forward, vjp, jvp, over, count
        self.trace = traces.witness()

    def _split(self, primals: Operands) -> tuple[Any, Operands]:
        """The index structure and the operands."""
        spread = _spread(primals, self.slots)
        if len(spread) == self.count:
            return self.over, spread
        return self.over.rebuilt(spread[self.count :]), spread[: self.count]

    def results(self, primals: list[mx.array]) -> list[mx.array]:
        if IS_OLDER_MLX:
            primals = list(map(mx.stop_gradient, primals))
        return list(self.forward(self.over, _spread(primals, self.slots[: self.count])))

    def gradients(self, primals: list[mx.array], cotangents: Any, outputs: Any) -> list[mx.array]:
        gradients = compress(self.vjp(*self._split(primals), cotangents, outputs), self.slots)
        # MLX drops a None and shifts the other gradients into its place.
        return [
            mx.zeros_like(primal) if gradient is None else gradient.astype(primal.dtype)
            for primal, gradient in zip_longest(primals, gradients)
        ]

    def tangents(self, primals: list[mx.array], tangents: Operands) -> list[mx.array]:
        moving = _spread(tangents, self.slots[: self.count])
        if not any(mx.issubdtype(each.dtype, mx.inexact) for each in _present(moving)):
            # MLX also asks when only a mask or an index was computed from what moves.
            moving = _spread([mx.zeros_like(each) for each in primals], self.slots[: self.count])
        return list(self.jvp(*self._split(primals), moving))

    def mapped(self, primals: list[mx.array], axes: list[int | None]) -> Any:
        results = []
        for one in unstacked(primals, axes):
            over, operands = self._split(one)
            results.append(differentiable(self.forward, operands, over, vjp=self.vjp, jvp=self.jvp))
        stacked = [mx.stack(list(outputs)) for outputs in zip(*results, strict=True)]
        return stacked, [0] * len(stacked)


def jvp_of(
    definition: Callable[[Operands], Sequence[mx.array]], operands: Operands, tangents: Operands
) -> list[mx.array]:
    """The tangents of a differentiable function of operands that may be absent or constant."""

    def of_moving(*moving: mx.array) -> list[mx.array]:
        moved = _spread(moving, tangents)
        return list(
            definition([a if b is None else b for a, b in zip(operands, moved, strict=True)])
        )

    moving = [a for a, tangent in zip(operands, tangents, strict=True) if tangent is not None]
    return mx.jvp(of_moving, moving, _present(tangents))[1]


def vjp_of(
    definition: Callable[[Operands], Sequence[mx.array]], operands: Operands, cotangents: Operands
) -> Operands:
    """The gradients of a differentiable function of operands that may be absent."""

    def of_present(*present: mx.array) -> list[mx.array]:
        return list(definition(_spread(present, operands)))

    return _spread(mx.vjp(of_present, _present(operands), list(cotangents))[1], operands)


def defined_by(
    definition: Callable[[Operands], Sequence[mx.array]],
    kernel: Callable[[Operands], Sequence[mx.array]],
    operands: Operands,
) -> list[mx.array]:
    """``kernel(operands)``, with the derivatives of its slower, differentiable ``definition``."""
    return differentiable(
        lambda _, primals: kernel(primals),
        operands,
        vjp=lambda _, primals, cotangents, __: vjp_of(definition, primals, cotangents),
        jvp=lambda _, primals, tangents: jvp_of(definition, primals, tangents),
    )


def mappable(
    kernel: Callable[[Operands], Sequence[mx.array]], operands: Operands
) -> list[mx.array]:
    """``kernel(operands)`` with a rule for ``mx.vmap``. No derivative may reach the operands."""
    never: Any = None
    return differentiable(lambda _, primals: kernel(primals), operands, vjp=never, jvp=never)


def bilinear_jvp(
    product: Callable[[Any, mx.array, mx.array], mx.array],
) -> Callable[[Any, Operands, Operands], Sequence[mx.array]]:
    """The ``jvp`` rule of ``product(over, left, right)``, which is linear in each side."""

    def jvp(over: Any, primals: Operands, tangents: Operands) -> Sequence[mx.array]:
        sides = ((tangents[0], primals[1]), (primals[0], tangents[1]))
        terms = [product(over, a, b) for a, b in sides if a is not None and b is not None]
        return [sum(terms[1:], terms[0])]

    return jvp
