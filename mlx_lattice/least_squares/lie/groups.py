"""Rotations and rigid motions, tracked or not."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Self

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import CallableArray, in_transform, initialize, mixed
from mlx_lattice.least_squares.arrays import alias, call_in, to_floats, to_mlx
from mlx_lattice.least_squares.errors import list_some
from mlx_lattice.least_squares.lie import formulas
from mlx_lattice.least_squares.lie.components import Components, stack, unstack
from mlx_lattice.least_squares.pickling import Pickled, reduced
from mlx_lattice.least_squares.tracking.tracked import (
    Operand,
    Tracked,
    combine,
    is_tracked,
    refusal,
)

_Formula = Callable[..., Components]
# Within the first of 1, a quaternion's length harms no result. Up to the second, it has been
# printed with few digits; beyond, it is no rotation, as when the columns are in another order.
_UNIT, _NEARLY_UNIT = 1e-5, 1e-2


def _vectors(data: Any, width: int, owner: str, layout: str) -> Any:
    stored = data.tensor() if isinstance(data, Operand) else to_floats(data)
    if stored.shape[-1:] != (width,):
        raise ValueError(
            f"{owner} needs {width} numbers on the last axis, {layout}; got shape {stored.shape}."
        )
    return stored


def _deferring(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: NotImplemented if is_tracked(other) else method(x, other)


class Tangent(mixed(Pickled, mx.array)):  # type: ignore[misc]
    """Tangent vectors: an MLX array that knows its group, so that it has ``Exp``."""

    group: ClassVar[type["LieGroup"]]

    def __new__(cls, data: Any) -> Any:
        if is_tracked(data):
            return Tracked(cls.group._tangents(data)._node, cls)
        return super().__new__(cls)

    def __init__(self, data: Any) -> None:
        initialize(self, self.group._tangents(data))

    def Exp(self) -> Any:
        """The group elements."""
        return self.group.Exp(self)

    def tensor(self) -> mx.array:
        """The same numbers as a plain array."""
        return alias(self)

    def _lie_type(self) -> Any:
        return type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(type(self), np.array(self))

    def __deepcopy__(self, memo: Any) -> Self:
        return type(self)(self)

    # Python asks a tracked operand first only if the other one is exactly an mx.array.
    __add__, __iadd__ = _deferring(mx.array.__add__), _deferring(mx.array.__iadd__)
    __sub__, __isub__ = _deferring(mx.array.__sub__), _deferring(mx.array.__isub__)
    __mul__, __imul__ = _deferring(mx.array.__mul__), _deferring(mx.array.__imul__)


class LieGroup(Operand):
    """A batch of group elements, stored along the last axis. float64 stays float64.

    Operations broadcast over the leading axes and are recorded when an operand is tracked.
    """

    _width: ClassVar[int]
    _tangent_width: ClassVar[int]
    _point_width: ClassVar[int]
    _layout: ClassVar[str]
    _quaternion: ClassVar[slice | None]
    _algebra: ClassVar[type[Tangent]]
    _inverse: ClassVar[_Formula]
    _compose: ClassVar[_Formula]
    _act: ClassVar[_Formula]
    _exp: ClassVar[_Formula]
    _log: ClassVar[_Formula]
    _pull: ClassVar[_Formula]
    _move: ClassVar[_Formula]

    # It came from one of our operations, so its quaternions need no check.
    _is_derived = False

    def __init__(self, data: Any) -> None:
        self._stored = _vectors(data, self._width, type(self).__name__, self._layout)
        if self._quaternion is not None and not isinstance(data, Operand | mx.array):
            numbers = np.array(self._stored)
            errors = np.abs((lengths := self._lengths(numbers)) - 1)
            rounded = (errors > _UNIT) & (errors <= _NEARLY_UNIT)
            numbers[..., self._quaternion] /= np.where(rounded, lengths, 1)[..., None]
            self._stored = to_mlx(numbers)

    @classmethod
    @np.errstate(all="ignore")
    def _lengths(cls, numbers: np.ndarray) -> np.ndarray:
        quaternions = numbers[..., cls._quaternion]
        return np.sqrt(np.einsum("...i,...i", quaternions, quaternions))

    @classmethod
    def _require_unit(cls, stored: Any, owner: str) -> None:
        if cls._quaternion is None or in_transform():
            return
        wrong = np.abs(cls._lengths(np.asarray(stored)) - 1) > _NEARLY_UNIT
        if wrong.any():
            rows = np.unique(np.nonzero(np.atleast_1d(wrong))[0])
            raise ValueError(
                f"{owner} has quaternions that are not of unit length, in rows {list_some(rows)}. "
                f"Store each pose as {cls._layout} and normalise the quaternion. To solve for "
                "poses, make the Parameter of a Lie group, or set its trim_SE3_grad."
            )

    @classmethod
    def identity(cls, *shape: int, dtype: mx.Dtype = mx.float32) -> Self:
        """A batch of identity elements.

        Args:
            *shape: The leading axes, such as ``N`` for a table of poses.
            dtype: ``mx.float32`` or ``mx.float64``.
        """
        return cls.Exp(mx.array(np.zeros((*shape, cls._tangent_width)), dtype))

    @classmethod
    def Exp(cls, tangent: Any) -> Self:
        """The exponential map, from tangent vectors to group elements.

        Args:
            tangent: Shape ``(..., 6)`` for `SE3`, else ``(..., 3)``, with translation first.
        """
        group = cls._group()
        return group._element(group._exp, "Exp", cls._tangents(tangent))

    def Log(self) -> Any:
        """The logarithm, with a rotation angle of at most π; the inverse of `Exp`."""
        group = self._group()
        return group._algebra(_evaluate(group._log, "Log", self))

    def Inv(self) -> Self:
        """The inverse elements."""
        group = self._group()
        return group._element(group._inverse, "Inv", self)

    def Act(self, points: Any) -> Any:
        """Rotate and translate points, giving ``R p + t``.

        Args:
            points: Shape ``(..., 3)``, or ``(..., 2)`` for `SE2`. Leading axes broadcast.
        """
        group = self._group()
        if self.dtype == mx.float64 and not hasattr(points, "dtype"):
            points = to_mlx(points)
        points = _vectors(points, self._point_width, f"{group.__name__}.Act", "one point each")
        return _evaluate(group._act, "Act", self, points)

    def __matmul__(self, other: Any) -> Any:
        """Compose with elements of the same group, or act on points."""
        if not isinstance(other, LieGroup):
            return self.Act(other)
        group = self._group()
        if other._group() is not group:
            raise ValueError(f"Cannot compose {group.__name__} with {other._group().__name__}.")
        return group._element(group._compose, "Operator @", self, other)

    def __mul__(self, other: Any) -> Any:
        """Compose with group elements, as PyPose does; else multiply the stored numbers."""
        return self @ other if isinstance(other, LieGroup) else super().__mul__(other)

    def tensor(self) -> Any:
        """The stored numbers without a Lie type, still tracked if this value is."""
        return self._stored if isinstance(self._stored, Tracked) else alias(self._stored)

    def __getitem__(self, key: Any) -> Any:
        """Select elements; a key that reaches the last axis gives plain numbers."""
        stored = self.tensor()
        if isinstance(stored, Tracked):
            return self._group()(stored[key])
        parts = key if isinstance(key, tuple) else (key,)
        selected = _select(stored, parts)
        axes = sum(part is not None for part in parts)
        reaches_last = axes >= stored.ndim or any(part is Ellipsis for part in parts[:-1])
        whole = parts[-1] is Ellipsis or (isinstance(parts[-1], slice) and parts[-1] == slice(None))
        return selected if reaches_last and not whole else self._group()(selected)

    def __iter__(self) -> Any:
        if is_tracked(self):
            return iter(self.tensor())
        return (self[row] for row in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(mx.array, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.tensor(), name)

    @property
    def __mlx_array__(self) -> Any:
        if is_tracked(self):
            return refusal("An MLX function, or array + group in place of array + group.tensor(),")
        return alias(self._stored, CallableArray)

    # A chain of untracked operations hands on components, so MLX evaluates only the last stack.
    @cached_property
    def _components(self) -> Components:
        return unstack(self._stored)

    @cached_property
    def _stored(self) -> Any:
        return stack(self._components)

    def _attributes(self) -> dict[str, Any]:
        # A parameter stores its numbers itself, and has no components.
        has_own = "_stored" in vars(self) or "_components" in vars(self)
        return super()._attributes() | ({"_stored": self._stored} if has_own else {})

    def _set_version_1(self, attributes: dict[str, Any]) -> None:
        if components := attributes.pop("_components", None):
            attributes.setdefault("_stored", mx.stack(list(components), axis=-1))
        super()._set_version_1(attributes)

    @classmethod
    def _group(cls) -> Any:
        """SO3, SE3 or SE2, also for a parameter's class."""
        return cls._algebra.group

    _lie_type = _group

    @classmethod
    def _tangents(cls, data: Any) -> Any:
        owner = f"A tangent vector of {cls._group().__name__}"
        return _vectors(data, cls._tangent_width, owner, "translation first")

    @classmethod
    def _element(cls, formula: _Formula, name: str, *operands: Any) -> Any:
        if any(is_tracked(operand) for operand in operands):
            element = cls(_evaluate(formula, name, *operands))
        else:
            element = cls.__new__(cls)
            element._components = _on_components(formula, operands)
        element._is_derived = True
        return element


def _select(stored: mx.array, parts: tuple[Any, ...]) -> mx.array:
    # MLX's indexing takes no stream.
    if stored.dtype == mx.float64 and not in_transform():
        key = tuple(np.asarray(p) if isinstance(p, mx.array) else p for p in parts)
        return to_mlx(np.asarray(stored)[key])
    parts = tuple(mx.array(p) if getattr(p, "ndim", 0) else p for p in parts)
    return call_in(stored.dtype, lambda: stored[parts])


def _require_rotations(operands: Any) -> None:
    for x in operands:
        if isinstance(x, LieGroup) and not x._is_derived:
            x._require_unit(x.detach(), f"An {x._group().__name__} of shape {x.shape}")


def _on_components(formula: _Formula, operands: Any) -> Components:
    _require_rotations(operands)
    return formula(*(x._components if isinstance(x, LieGroup) else unstack(x) for x in operands))


def _evaluate(formula: _Formula, name: str, *operands: Any) -> Any:
    if any(is_tracked(operand) for operand in operands):
        _require_rotations(operands)
        return combine(lambda *arrays: stack(formula(*map(unstack, arrays))), name, *operands)
    return stack(_on_components(formula, operands))


class so3(Tangent):
    """Rotation vectors, axis times angle, with ``Exp`` to `SO3`.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 3)``.
    """


class se3(Tangent):
    """Twists ``[v, ω]``, with ``Exp`` to `SE3`.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 6)``.
    """


class se2(Tangent):
    """Planar twists ``[vx, vy, θ]``, with ``Exp`` to `SE2`.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 3)``.
    """


class SO3(LieGroup):
    """3-D rotations, stored as unit quaternions ``[qx, qy, qz, qw]``.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 4)``.
    """

    _width, _tangent_width, _point_width = 4, 3, 3
    _layout, _quaternion, _algebra = "[qx, qy, qz, qw]", slice(0, 4), so3
    _inverse, _compose, _act = formulas.so3_inverse, formulas.so3_compose, formulas.so3_act
    _exp, _log = formulas.so3_exp, formulas.so3_log
    _pull, _move = formulas.so3_pull, formulas.so3_move


class SE3(LieGroup):
    """3-D rigid motions, stored as ``[tx, ty, tz, qx, qy, qz, qw]`` with a unit quaternion.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 7)``.
    """

    _width, _tangent_width, _point_width = 7, 6, 3
    _layout, _quaternion, _algebra = "[tx, ty, tz, qx, qy, qz, qw]", slice(3, 7), se3
    _inverse, _compose, _act = formulas.se3_inverse, formulas.se3_compose, formulas.se3_act
    _exp, _log = formulas.se3_exp, formulas.se3_log
    _pull, _move = formulas.se3_pull, formulas.se3_move
    _between, _into = formulas.se3_between, formulas.se3_into


class SE2(LieGroup):
    """Planar rigid motions, stored as ``[x, y, θ]``.

    Args:
        data: Array, nested list or tracked value of shape ``(..., 3)``.
    """

    _width, _tangent_width, _point_width = 3, 3, 2
    _layout, _quaternion, _algebra = "[x, y, θ]", None, se2
    _inverse, _compose, _act = formulas.se2_inverse, formulas.se2_compose, formulas.se2_act
    _exp, _log = formulas.se2_exp, formulas.se2_log
    _pull, _move = formulas.se2_pull, formulas.se2_move
    _between, _into = formulas.se2_between, formulas.se2_into


so3.group, se3.group, se2.group = SO3, SE3, SE2
