"""The unknowns of a problem, and the space in which each one moves."""

import math
from typing import Any, Self

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import mixed
from mlx_lattice.least_squares.arrays import Working, cast, stream_for, to_floats, to_mlx
from mlx_lattice.least_squares.lie.components import stack, unstack
from mlx_lattice.least_squares.lie.groups import SE2, SE3, SO3, LieGroup, Tangent
from mlx_lattice.least_squares.tracking.graph import Leaf, Node
from mlx_lattice.least_squares.tracking.tracked import Operand, Tracked


class Parameter(Operand):
    """A table of unknowns, one block a row, whose use is recorded for `jacobian`.

    A parameter made from `SO3`, `SE3` or `SE2` is also an instance of that class, and a step
    moves it to ``Exp(δ) @ X``. A plain one moves by addition.

    Args:
        data: Initial value, with blocks along the first axis. float64 stays float64.
        sjac: Whether to solve for it; False holds it at its value.
        trim_SE3_grad: The first seven entries of each row of a plain array are an `SE3` pose.

    Attributes:
        requires_grad: Starts as ``sjac``. Clear it to hold the parameter during later steps.
    """

    def __new__(cls, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is not Parameter:
            return super().__new__(cls)
        group = data._group() if isinstance(data, LieGroup) else None
        kind = _CLASS_OF_GROUP[group]
        return kind.__new__(kind)

    def __init__(self, data: Any, sjac: bool = True, *, trim_SE3_grad: bool = False) -> None:
        self._value = _numbers(data)
        if self._value.ndim < 1 + isinstance(data, LieGroup):
            raise ValueError(
                f"A Parameter lists its blocks along the first axis, but data has shape "
                f"{self._value.shape}. For a single block, pass data[None]."
            )
        self.requires_grad = bool(sjac)
        self.trim_SE3_grad = trim_SE3_grad

    @property
    def trim_SE3_grad(self) -> bool:
        """Whether rows begin with a pose, so that 7 stored numbers take a step of 6, 10 of 9."""
        return self._trim

    @trim_SE3_grad.setter
    def trim_SE3_grad(self, trim: bool) -> None:
        if trim and (self._value.ndim < 2 or self._value.shape[-1] < SE3._width):
            raise ValueError(
                f"trim_SE3_grad needs rows that begin with a pose, {SE3._layout}, but the "
                f"parameter has shape {self._value.shape}."
            )
        self._trim = bool(trim)

    @property
    def data(self) -> mx.array:
        """The current numbers, untracked. Assign an array of the same shape to replace them."""
        return self.detach()

    @data.setter
    def data(self, data: Any) -> None:
        value = _numbers(data if isinstance(data, Operand) else to_mlx(data))
        if value.shape != self._value.shape:
            raise ValueError(f"data has shape {value.shape}; pass shape {self._value.shape}.")
        self._value = cast(value, self._value.dtype)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set ``requires_grad`` and return the parameter."""
        self.requires_grad = requires_grad
        return self

    def tensor(self) -> Tracked:
        """The stored numbers without a Lie type, still tracked."""
        return Tracked(self._node)

    @property
    def _node(self) -> Node:
        return Leaf(self._value, (), self)


class _ArrayParameter(mixed(Parameter, Tracked)):  # type: ignore[misc]
    def __init__(self, data: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(data, *args, **kwargs)
        self._algebra = type(data) if isinstance(data, Tangent) else None


class _SO3Parameter(Parameter, SO3):
    pass


class _SE3Parameter(Parameter, SE3):
    pass


class _SE2Parameter(Parameter, SE2):
    pass


_CLASS_OF_GROUP: dict[Any, type[Parameter]] = {
    None: _ArrayParameter,
    SO3: _SO3Parameter,
    SE3: _SE3Parameter,
    SE2: _SE2Parameter,
}


def _numbers(data: Any) -> mx.array:
    value = data.detach() if isinstance(data, Operand) else to_floats(data)
    value = mx.contiguous(value, stream=stream_for(value.dtype))
    mx.eval(value)
    return value


def leading_group(value: Any) -> Any:
    """The group that the first entries of each stored vector belong to, or None."""
    if isinstance(value, LieGroup):
        return value._group()
    return SE3 if getattr(value, "trim_SE3_grad", False) else None


def parameter_update_shape(parameter: Any) -> tuple[int, ...]:
    """The shape of a step: that of ``parameter``, with a pose's tangent width on the last axis.

    Args:
        parameter: A `Parameter`, a batch of group elements or an array.

    Returns:
        For example ``(N, 6)`` for `SE3` of shape ``(N, 7)``.
    """
    shape, group = tuple(parameter.shape), leading_group(parameter)
    if group is None:
        return shape
    return *shape[:-1], shape[-1] - group._width + group._tangent_width


def block_width(parameter: Parameter) -> int:
    """The number of unknowns in one row."""
    return math.prod(parameter_update_shape(parameter)[1:])


def resolution(parameter: Parameter) -> np.ndarray:
    """The least change that each unknown can store, as (rows, unknowns in a row)."""
    sizes, group = np.abs(parameter.numpy()), leading_group(parameter)
    if group is not None:
        # Angles are about 1, wherever the pose is.
        places = 0 if group is SO3 else group._point_width
        angles = np.ones_like(sizes[..., places : group._tangent_width])
        sizes = np.concatenate([sizes[..., :places], angles, sizes[..., group._width :]], axis=-1)
    return np.spacing(sizes).reshape(len(sizes), -1).astype(np.float64)


def moved(parameter: Parameter, centred_step: Working) -> mx.array:
    """The parameter's value after a step."""
    value, group = parameter._value, leading_group(parameter)
    stream = stream_for(value.dtype)
    step = cast(to_mlx(centred_step.reshape(parameter_update_shape(parameter))), value.dtype)
    if group is None:
        return mx.add(value, step, stream=stream)
    state, change = unstack(value), unstack(step)
    pose = group._move(state[: group._width], change[: group._tangent_width])
    rest = zip(state[group._width :], change[group._tangent_width :], strict=True)
    return mx.contiguous(stack([*pose, *(x + dx for x, dx in rest)]), stream=stream)
