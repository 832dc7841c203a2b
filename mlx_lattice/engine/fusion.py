"""Fusion: steps that can share one kernel.

A convolution followed by batch norm, ``+`` and ReLU runs as one kernel, in which the later steps
are the convolution's *epilogue*. A step whose value something else reads as well runs on its own.
Only the readers count, and never which Python variables still refer to a step.
"""

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import NO_EPILOGUE, Epilogue, KernelMap
from mlx_lattice.backend.mlx_internals import snapshot
from mlx_lattice.backend.structures import Activation, Weight
from mlx_lattice.engine.checks import require_feats_fit

# Emitting recurses through the pending steps, so a longer chain is cut.
_DEEPEST = 48
_ACTIVATIONS = {name: Epilogue(activation=name) for name in get_args(Activation)}
_SURELY_FITS = 1 << 24


class Step:
    """An ``(N, C)`` array whose kernel has not been chosen yet.

    It holds snapshots of its arrays, so a later write to one of them does not reach it.

    Attributes:
        readers: How many steps and callers want its value.
        array: That value, once it has been emitted.
    """

    readers = 0
    depth = 0
    array: mx.array | None = None

    def __init__(self, inputs: Sequence["Step"], shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        for step in inputs:
            step.readers += 1
            if step.depth > _DEEPEST:
                step.value()
            if step.depth >= self.depth:
                self.depth = step.depth + 1
        self.inputs, self.shape, self.dtype = inputs, shape, dtype

    def value(self) -> mx.array:
        if self.array is None:
            self.array = self._emit(NO_EPILOGUE)
            self.inputs, self.depth = (), 0
        return self.array

    def parts(self) -> list[mx.array]:
        """Arrays whose concatenation is the value."""
        return [self.value()]

    def folds(self, epilogue: Epilogue) -> bool:
        """Whether this step's kernel can take on that epilogue."""
        return self.array is None and self.readers == 1 and self._accepts(epilogue)

    def finished(self, epilogue: Epilogue) -> mx.array:
        """``epilogue(value)``."""
        if self.folds(epilogue):
            return self._emit(epilogue)
        return backend.channel_affine(self.value(), epilogue)

    def _accepts(self, epilogue: Epilogue) -> bool:
        return False

    def _emit(self, epilogue: Epilogue) -> mx.array:
        raise NotImplementedError


class Known(Step):
    """An array that already exists."""

    def __init__(self, array: mx.array) -> None:
        self.array, self.shape, self.dtype = snapshot(array), array.shape, array.dtype


class Concatenation(Step):
    """Channels side by side. A product reads the parts where they lie."""

    def __init__(self, inputs: Sequence[Step]) -> None:
        channels = sum(step.shape[1] for step in inputs)
        super().__init__(inputs, (inputs[0].shape[0], channels), inputs[0].dtype)

    def parts(self) -> list[mx.array]:
        return [part for step in self.inputs for part in step.parts()] or [self.value()]

    def _emit(self, epilogue: Epilogue) -> mx.array:
        return backend.concatenate(self.parts())


class Product(Step):
    """A convolution or a linear map."""

    def __init__(
        self, source: Step, weight: Weight, kernel_map: KernelMap | None, bias: mx.array | None
    ) -> None:
        rows = source.shape[0] if kernel_map is None else kernel_map.n_out
        if rows * weight.shape[0] > _SURELY_FITS:
            require_feats_fit(rows, weight.shape[0], source.dtype.size)
        super().__init__((source,), (rows, weight.shape[0]), source.dtype)
        self.weight, self.kernel_map, self.bias = weight, kernel_map, snapshot(bias)

    def _accepts(self, epilogue: Epilogue) -> bool:
        return True

    def _emit(self, epilogue: Epilogue) -> mx.array:
        if self.bias is not None:
            scale, shift, residual, activation, center, variance, _, eps = epilogue
            epilogue = Epilogue(
                scale, shift, residual, activation, center, variance, self.bias, eps
            )
        return backend.gather_gemm(self.inputs[0].parts(), self.weight, self.kernel_map, epilogue)


class Scaling(Step):
    """Batch normalisation by given statistics. ``vectors`` are its scale, shift, mean, variance."""

    def __init__(self, source: Step, vectors: Sequence[mx.array | None], eps: float) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.vectors, self.eps = list(map(snapshot, vectors)), eps

    def _accepts(self, epilogue: Epilogue) -> bool:
        return not epilogue.has_vectors

    def _emit(self, epilogue: Epilogue) -> mx.array:
        (scale, shift, mean, variance), (_, _, residual, activation) = self.vectors, epilogue[:4]
        whole = Epilogue(scale, shift, residual, activation, mean, variance, None, self.eps)
        return self.inputs[0].finished(whole)


class Normalization(Step):
    """Batch normalisation of known values by their own moments."""

    def __init__(
        self, values: mx.array, moments: Sequence[mx.array], eps: float, affine: Epilogue
    ) -> None:
        super().__init__((), values.shape, values.dtype)
        self.values, self.moments, self.eps = snapshot(values), moments, eps
        self.scale, self.shift = snapshot(affine.scale), snapshot(affine.shift)

    def _accepts(self, epilogue: Epilogue) -> bool:
        return not epilogue.has_vectors

    def _emit(self, epilogue: Epilogue) -> mx.array:
        whole = Epilogue(self.scale, self.shift, epilogue.residual, epilogue.activation)
        return backend.batch_normalize(self.values, self.moments, self.eps, whole)


class Sum(Step):
    """``left + right``, in which one side becomes the residual of the other's kernel."""

    def __init__(self, left: Step, right: Step) -> None:
        super().__init__((left, right), left.shape, left.dtype)

    def _accepts(self, epilogue: Epilogue) -> bool:
        return epilogue.residual is None and not epilogue.has_vectors

    def _emit(self, epilogue: Epilogue) -> mx.array:
        main, other = self.inputs
        if not main.folds(epilogue) or isinstance(main, Sum):
            main, other = other, main
        return main.finished(Epilogue(None, None, other.value(), epilogue.activation))


class Activate(Step):
    """ReLU or SiLU, which ends an epilogue."""

    def __init__(self, source: Step, activation: Activation) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.activation = activation

    def _emit(self, epilogue: Epilogue) -> mx.array:
        return self.inputs[0].finished(_ACTIVATIONS[self.activation])


class Slot(list):
    """Where a tensor made inside `fused` holds its step, and later the array that replaces it."""

    def filled(self) -> mx.array:
        """The array, as the one object that callers see and may write to."""
        if isinstance(self[0], Step):
            step = self[0]
            self[0] = step.value()
            step.array = snapshot(step.array)
        return self[0]


open_slots: ContextVar[list[weakref.ref[Slot]] | None] = ContextVar("open_slots", default=None)
"""The slots that the present call of a `fused` function has made; None outside one."""
