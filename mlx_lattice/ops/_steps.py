"""Steps that can share one kernel: a product or a norm, then scale, residual and activation.

A step is emitted with the epilogue of the steps after it. It takes that epilogue in only if nothing
else can ask for its own value, so no work is ever done twice.
"""

import copy
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import NO_EPILOGUE, Epilogue, KernelMap
from mlx_lattice.backend.structures import Activation, Weight

# Emitting recurses through the pending steps, so a longer chain is cut.
_DEEPEST = 48


def _nobody() -> None:
    return None


def _kept(vector: mx.array | None) -> mx.array | None:
    """A parameter as it is now, whatever its owner writes to it before the step is emitted."""
    return copy.copy(vector)


class Step:
    """A pending ``(N, C)`` array.

    Attributes:
        holder: Returns None once no tensor stands for this step.
        exposed: The value as the object that a caller holds, and may write to. ``array`` is then
            a copy, which steps that are already waiting for it read.
    """

    def __init__(self, inputs: Sequence["Step"], shape: tuple[int, ...], dtype: mx.Dtype) -> None:
        for step in inputs:
            step.readers += 1
            if step.depth > _DEEPEST:
                step.value()
        self.inputs = inputs
        self.shape = shape
        self.dtype = dtype
        self.depth: int = 1 + max((step.depth for step in inputs), default=0)
        self.readers: int = 0
        self.holder: Callable[[], object] = _nobody
        self.array: mx.array | None = None
        self.exposed: mx.array | None = None

    def value(self) -> mx.array:
        if self.array is None:
            self.array = self._emit(NO_EPILOGUE, None)
            self.inputs, self.depth = (), 0
        return self.array

    def expose(self) -> mx.array:
        """The value, for a caller."""
        if self.exposed is None:
            self.exposed = self.value()
            self.array = copy.copy(self.exposed)
        return self.exposed

    def parts(self) -> list[mx.array]:
        """Arrays whose concatenation is the value."""
        return [self.value()]

    def folds(self, epilogue: Epilogue, center: mx.array | None = None) -> bool:
        is_private = self.array is None and self.readers == 1 and self.holder() is None
        return is_private and self._accepts(epilogue, center)

    def finished(self, epilogue: Epilogue, center: mx.array | None = None) -> mx.array:
        """``epilogue(value - center)``."""
        if self.folds(epilogue, center):
            return self._emit(epilogue, center)
        return backend.channel_affine(self.value(), epilogue, center)

    def _accepts(self, epilogue: Epilogue, center: mx.array | None) -> bool:
        return False

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        raise NotImplementedError


def _only_follows_scaling(epilogue: Epilogue, center: mx.array | None) -> bool:
    return epilogue.scale is None and epilogue.shift is None and center is None


class Known(Step):
    def __init__(self, array: mx.array) -> None:
        super().__init__((), array.shape, array.dtype)
        self.exposed, self.array = array, copy.copy(array)


class Concatenation(Step):
    def __init__(self, inputs: Sequence[Step]) -> None:
        channels = sum(step.shape[1] for step in inputs)
        super().__init__(inputs, (inputs[0].shape[0], channels), inputs[0].dtype)

    def parts(self) -> list[mx.array]:
        return [part for step in self.inputs for part in step.parts()] or [self.value()]

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        return backend.concatenate(self.parts())


class Product(Step):
    def __init__(
        self, source: Step, weight: Weight, kernel_map: KernelMap | None, bias: mx.array | None
    ) -> None:
        rows = source.shape[0] if kernel_map is None else kernel_map.n_out
        super().__init__((source,), (rows, weight.shape[0]), source.dtype)
        self.weight, self.kernel_map, self.bias = weight, kernel_map, _kept(bias)

    def _accepts(self, epilogue: Epilogue, center: mx.array | None) -> bool:
        return True

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        shift = None if self.bias is None else self.bias.astype(backend.accumulator(self.dtype))
        if center is not None:
            shift = -center if shift is None else shift - center
        if shift is not None:
            shift = shift if epilogue.scale is None else shift * epilogue.scale
            shift = shift if epilogue.shift is None else shift + epilogue.shift
            epilogue = epilogue._replace(shift=shift)
        return backend.gather_gemm(self.inputs[0].parts(), self.weight, self.kernel_map, epilogue)


class Scaling(Step):
    """``(value - center) * scale + shift``."""

    def __init__(
        self, source: Step, center: mx.array | None, scale: mx.array | None, shift: mx.array | None
    ) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.center, self.scale, self.shift = _kept(center), _kept(scale), _kept(shift)

    _accepts = staticmethod(_only_follows_scaling)

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        whole = epilogue._replace(scale=self.scale, shift=self.shift)
        return self.inputs[0].finished(whole, self.center)


class Normalization(Step):
    """Batch normalisation of known values by their own moments."""

    def __init__(
        self, values: mx.array, moments: Sequence[mx.array], eps: float, affine: Epilogue
    ) -> None:
        super().__init__((), values.shape, values.dtype)
        self.values, self.moments, self.eps = copy.copy(values), moments, eps
        self.affine = Epilogue(_kept(affine.scale), _kept(affine.shift))

    _accepts = staticmethod(_only_follows_scaling)

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        whole = epilogue._replace(scale=self.affine.scale, shift=self.affine.shift)
        return backend.batch_normalize(self.values, self.moments, self.eps, whole)


class Sum(Step):
    def __init__(self, left: Step, right: Step) -> None:
        super().__init__((left, right), left.shape, left.dtype)

    def _accepts(self, epilogue: Epilogue, center: mx.array | None) -> bool:
        return epilogue.residual is None and _only_follows_scaling(epilogue, center)

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        main, other = self.inputs
        if not main.folds(epilogue) or isinstance(main, Sum):
            main, other = other, main
        return main.finished(epilogue._replace(residual=other.value()))


class Activate(Step):
    def __init__(self, source: Step, activation: Activation) -> None:
        super().__init__((source,), source.shape, source.dtype)
        self.activation = activation

    def _emit(self, epilogue: Epilogue, center: mx.array | None) -> mx.array:
        return self.inputs[0].finished(Epilogue(activation=self.activation))
