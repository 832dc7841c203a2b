"""The entries of a batch of vectors, with arithmetic that sends float64 to the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX
from mlx_lattice.least_squares.arrays import stream_for


def _lifted(name: str) -> Callable[..., "Component"]:
    """MLX's function of that name, on components and numbers."""

    def function(*operands: Any) -> "Component":
        arguments, stream = [], None
        for operand in operands:
            is_component = type(operand) is Component
            arguments.append(operand.array if is_component else operand)
            if is_component and operand.stream is not None:
                stream = operand.stream
        return Component(getattr(mx, name)(*arguments, stream=stream), stream)

    return function


def _operator_pair(name: str) -> tuple[Callable[..., "Component"], Callable[..., "Component"]]:
    function = _lifted(name)
    return function, lambda x, y: function(y, x)


class Component:
    """One entry of each vector, and the stream on which to compute with it."""

    __slots__ = ("array", "stream")

    def __init__(self, array: mx.array, stream: mx.DeviceType | None) -> None:
        self.array, self.stream = array, stream

    def sign(self) -> "Component":
        """-1 below zero, and else 1."""
        negative = (self < 0).array.astype(self.array.dtype, stream=self.stream)
        return 1 - 2 * Component(negative, self.stream)

    __add__, __radd__ = _operator_pair("add")
    __sub__, __rsub__ = _operator_pair("subtract")
    __mul__, __rmul__ = _operator_pair("multiply")
    __truediv__, __rtruediv__ = _operator_pair("divide")
    __lt__, __neg__, __invert__ = _lifted("less"), _lifted("negative"), _lifted("logical_not")


Components = Sequence[Component]

_sin, _cos, _tan, arctan2 = map(_lifted, ("sin", "cos", "tan", "arctan2"))
square, sqrt, ceil = _lifted("square"), _lifted("sqrt"), _lifted("ceil")
where, stop_gradient = _lifted("where"), _lifted("stop_gradient")


def sin(angle: Component) -> Component:
    return _sin_and_cos(angle)[0] if _is_rough(angle) else _sin(angle)


def cos(angle: Component) -> Component:
    return _sin_and_cos(angle)[1] if _is_rough(angle) else _cos(angle)


def _is_rough(angle: Component) -> bool:
    return IS_OLDER_MLX and angle.array.dtype == mx.float64


def _sin_and_cos(angle: Component) -> tuple[Component, Component]:
    """The values come from a tangent, and the derivatives from MLX's functions at exactly zero."""
    fixed = stop_gradient(angle)
    tangent, zero = _tan(fixed * 0.5), angle - fixed
    scale = 2 / (1 + square(tangent))
    sine, cosine = scale * tangent, scale - 1
    return sine * _cos(zero) + cosine * _sin(zero), cosine * _cos(zero) - sine * _sin(zero)


# Each component is kept contiguous: elementwise operations on strided columns are three times
# slower on the CPU, and one split differentiates more cheaply than a slice per column.
def unstack(array: mx.array) -> Components:
    """The entries of the last axis."""
    stream = stream_for(array.dtype)
    columns = mx.contiguous(mx.moveaxis(array, -1, 0, stream=stream), stream=stream)
    parts = mx.split(columns, array.shape[-1], stream=stream)
    return [Component(part.squeeze(0, stream=stream), stream) for part in parts]


def stack(components: Components) -> mx.array:
    """The inverse of `unstack`."""
    arrays = [component.array for component in components]
    stream = stream_for(*(array.dtype for array in arrays))
    return mx.moveaxis(mx.stack(arrays, stream=stream), 0, -1, stream=stream)
