"""Fusing layers that ported code calls one at a time, with no scope around them.

Every result is a real array, so MLX's transforms always see it. It also remembers the step that
made it, and the next layer emits that step again with a longer epilogue. MLX is lazy: the first
array is never computed unless something reads it, and then the step runs twice.
"""

import copy
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_lattice.backend import NO_EPILOGUE, Epilogue
from mlx_lattice.backend.mlx_internals import can_see_graph, node_of
from mlx_lattice.core._layout import Layout
from mlx_lattice.core.tensor import SparseTensor, wrap
from mlx_lattice.ops._intercept import _hook
from mlx_lattice.ops._steps import Concatenation, Normalization, Product, Scaling, Step, Sum
from mlx_lattice.ops.fusion import fused, result_of, step_of

Kinds = tuple[type[Step], ...]

# What each kind of layer takes in. No kind takes in its own, so a chain is short and keeps few
# activations alive.
INTO_PRODUCT: Kinds = (Concatenation,)
INTO_NORM: Kinds = (Product,)
INTO_SUM: Kinds = (Product, Scaling, Normalization)
INTO_ACTIVATION: Kinds = (*INTO_SUM, Sum)


class Repeatable(Step):
    """A step that has been emitted, and that its first reader may emit again.

    Attributes:
        feats: The value as the object that the tensor holds, and that its owner may write to.
        is_read: Whether someone has asked for that, and so will compute it.
    """

    def __init__(self, source: Step) -> None:
        super().__init__((), source.shape, source.dtype)
        self.source, self.array = source, source._emit(NO_EPILOGUE, None)
        self.feats, self.is_read = copy.copy(self.array), False

    def stands_for(self, feats: mx.array) -> bool:
        """Whether emitting again would give ``feats``, and would save computing them."""
        if self.is_read or feats is not self.feats:
            return False
        # Only the extension can see a write that was made through the native tensor.
        return can_see_graph() and node_of(feats) == node_of(self.value())

    def parts(self) -> list[mx.array]:
        return self.source.parts() if isinstance(self.source, Concatenation) else [self.value()]

    def folds(self, epilogue: Epilogue, center: mx.array | None = None) -> bool:
        return self.readers == 1 and self.source._accepts(epilogue, center)

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        return self.source._emit(epilogue, center)


Operand = tuple[SparseTensor, Repeatable | None]


def _pending(operand: Operand, kinds: Kinds) -> SparseTensor:
    tensor, step = operand
    if step is None or not step.stands_for(tensor.feats):
        return tensor
    if isinstance(step.source, kinds):
        return result_of(tensor._layout, step)
    step.readers += 1
    return tensor


@fused
def _last_step(
    function: Callable[..., SparseTensor], operands: Sequence[Operand], kinds: Kinds
) -> tuple[Layout, Step]:
    result = function(*(_pending(operand, kinds) for operand in operands))
    return result._layout, step_of(result)


def fold(
    function: Callable[..., SparseTensor], operands: Sequence[Operand], kinds: Kinds
) -> Operand:
    """``function`` of the operands, taking in those of their steps that are of ``kinds``."""
    if _hook.get() is not None:
        # A tracer must see each operation once, on the tensors that it knows.
        return function(*(tensor for tensor, _ in operands)), None
    layout, step = _last_step(function, operands, kinds)
    if not isinstance(step, (*INTO_ACTIVATION, *INTO_PRODUCT)):
        return wrap(layout, step.value()), None
    repeatable = Repeatable(step)
    return wrap(layout, repeatable.feats), repeatable
