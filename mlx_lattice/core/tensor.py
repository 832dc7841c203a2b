"""The sparse tensor."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.coords.manager import CoordinateManager
from mlx_lattice.engine.checks import (
    FLOATS,
    PerAxis,
    check_feats,
    per_axis,
    read_count,
    require_batch_fits,
    require_choice,
    require_instance,
    validate_coords,
)
from mlx_lattice.engine.fusion import Known, Slot, Step, Sum, open_slots
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.identity import CoordinateMapKey, Identity
from mlx_lattice.engine.joins import BINARY_OPS, BinaryOp, Join, gather_filled, joined
from mlx_lattice.engine.layout import Handle, Layout, layout_for, physical

__all__ = ["SparseTensor", "SparseTensorComponents"]

_BYTES_OF_AN_ARRAY = 1024


def _checked_batch_counts(counts: Any, capacity: int, size: int | None) -> tuple[int, ...] | None:
    if counts is None:
        return None
    try:
        values = tuple(
            map(operator.index, counts.tolist() if hasattr(counts, "tolist") else counts)
        )
    except TypeError:
        raise ValueError(f"batch_counts is {counts!r}; pass one int per batch item.") from None
    if min(values, default=0) < 0:
        raise ValueError(f"batch_counts is {values}; row counts must be non-negative.")
    if sum(values) > capacity or (size is not None and sum(values) not in (capacity, size)):
        raise ValueError(
            f"batch_counts {values} add up to {sum(values)}; they must cover the tensor's "
            f"{capacity if size is None else size} rows."
        )
    return values


def _keyed_identity(
    manager: CoordinateManager | None,
    key: CoordinateMapKey,
    coords: mx.array,
    stride: PerAxis,
    active_rows: mx.array | None,
) -> Identity:
    if manager is None:
        raise ValueError("coord_manager is required with coord_key; pass the key's manager.")
    identity = Identity.of_key(manager, key, "coord_key")
    if per_axis(stride, len(identity.stride), name="stride") != identity.stride:
        raise ValueError(
            f"stride is {stride}, but coord_key has stride {identity.stride}; pass that."
        )
    if coords is not identity.coords:
        raise ValueError(
            "coords must be the manager-owned array of coord_key; pass coord_manager.coords(key)."
        )
    if (active_rows is None or active_rows is identity.active_rows) and identity.is_unchanged():
        return identity
    return Identity.of_arrays(
        manager, coords, stride, identity.active_rows if active_rows is None else active_rows
    )


def _binary(name: BinaryOp, *, reflected: bool = False) -> Callable[[Any, Any], SparseTensor]:
    def method(self: SparseTensor, other: Any) -> SparseTensor:
        return _operator(other, self, name) if reflected else _operator(self, other, name)

    return method


class SparseTensor(tuple):
    """A batch of voxels: integer coordinates, with a row of features at each.

    A tensor is immutable; `replace` gives a changed one. Tensors that are made from one another
    without a change of rows share a coordinate *identity*, and with it their cached kernel maps.

    Between two tensors, ``+`` and ``-`` work on the union of their voxels, and ``*`` (or ``&``) and
    ``/`` on the intersection. The other operand may also be a scalar.

    A tensor passes through ``mx.eval``, ``mx.compile``, ``mx.checkpoint``, pickling and copying.
    ``mx.grad`` and ``mx.vmap`` take its features.

    Args:
        coords: ``(N, 1 + D)`` int32 or int64 coordinates, the batch index first, already divided by
            ``stride``. They may be negative. Rows that are not padding must be unique.
        feats: ``(N, C)`` features.
        stride: The size of a cell in cells of the finest level, as one int or one for each axis.
        coord_key: The key of a set whose identity the tensor is to share. It needs
            ``coord_manager``, and ``coords`` must be that manager's own array.
        coord_manager: The manager to register the coordinates with. The default is a new one.
        batch_counts: The number of rows of each batch item. Its length is the batch size, which
            every result keeps.
        active_rows: ``(1,)`` int32. Rows at or past this count are padding, and affect nothing.
    """

    # MLX's transforms rebuild it as cls(handle, feats, tag); see `mlx_internals.Constant`.
    __slots__ = ()
    _fields = ("handle", "feats", "tag")
    __array_ufunc__ = None

    def __new__(
        cls,
        coords: mx.array,
        feats: mx.array = None,  # type: ignore[assignment]
        stride: PerAxis = 1,
        *,
        coord_key: CoordinateMapKey | None = None,
        coord_manager: CoordinateManager | None = None,
        batch_counts: Sequence[int] | None = None,
        active_rows: mx.array | None = None,
    ) -> SparseTensor:
        if isinstance(coords, Iterator):
            # Some containers, such as addict's, copy a tuple as cls(iterator).
            return cls(*coords)
        if isinstance(coords, Handle):
            handle, tag = coords.rebuilt(stride)
            return tuple.__new__(cls, (handle, feats, tag))
        validate_coords(coords, ndim=None)
        check_feats(feats, coords.shape[0])
        if coord_manager is not None:
            require_instance(coord_manager, CoordinateManager, "coord_manager")
        if coord_key is None:
            identity = Identity.of_arrays(
                coord_manager or CoordinateManager(), coords, stride, active_rows
            )
        else:
            identity = _keyed_identity(coord_manager, coord_key, coords, stride, active_rows)
        counts = _checked_batch_counts(batch_counts, coords.shape[0], identity.geometry.size)
        handle = Handle(layout_for(identity, counts, identity.ancestor))
        handle.shown = identity.coords, identity.active_rows
        return tuple.__new__(cls, (handle, feats, handle.tag))

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseTensor, (self[0], self.feats, None)

    def __repr__(self) -> str:
        geometry = self._layout.geometry
        active = f", active_rows={geometry.size}" if geometry.is_padded else ""
        return f"SparseTensor(shape={self.shape}, dtype={self.dtype}, stride={self.stride}{active})"

    @property
    def _layout(self) -> Layout:
        return self[0].layout

    @property
    def coords(self) -> mx.array:
        """``(N, 1 + D)`` coordinates, already divided by the stride."""
        return self[0].arrays()[0]

    @property
    def physical_coords(self) -> mx.array:
        """`coords` with the spatial columns multiplied by the stride."""
        return physical(self._layout)

    @property
    def feats(self) -> mx.array:
        """``(N, C)`` features."""
        return self[1]

    @property
    def stride(self) -> tuple[int, ...]:
        """The size of a cell on each axis."""
        return self._layout.stride

    @property
    def ndim(self) -> int:
        """The number of spatial axes, ``D``."""
        return len(self.stride)

    @property
    def coord_key(self) -> CoordinateMapKey:
        """The key of the coordinate set."""
        return self._layout.identity.key

    @property
    def coord_manager(self) -> CoordinateManager:
        """The manager that owns `coord_key`."""
        return self._layout.identity.manager

    @property
    def active_rows(self) -> mx.array:
        """``(1,)`` int32: how many rows are not padding."""
        return self[0].arrays()[1]

    @property
    def active_count(self) -> mx.array:
        """Another name for `active_rows`."""
        return self.active_rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the features, ``(N, C)``."""
        return self.feats.shape

    @property
    def capacity(self) -> int:
        """The number of rows ``N``, padding included."""
        return self.shape[0]

    @property
    def channels(self) -> int:
        """The number of channels, ``C``."""
        return self.shape[1]

    @property
    def dtype(self) -> mx.Dtype:
        """The features' dtype."""
        return self.feats.dtype

    @property
    def batch_counts(self) -> tuple[int, ...] | None:
        """Rows per batch item; None if the batch size was never stated."""
        return self._layout.batch_counts

    @property
    def batch_size(self) -> int:
        """``len(batch_counts)`` if set, or else the largest active batch index plus one."""
        return self._layout.batch_size

    @property
    def batch_indices(self) -> mx.array:
        """The batch column of `coords`."""
        return self._layout.geometry.rows[:, 0].astype(self.coords.dtype)

    @property
    def batch_rows(self) -> tuple[mx.array, ...]:
        """For each batch item, its active rows in ascending order."""
        self._layout.geometry.read_batches()
        require_batch_fits(self.batch_size, _BYTES_OF_AN_ARRAY)
        segments = self._layout.geometry.batch_segments(self.batch_size)
        offsets: Any = segments.offsets.tolist()
        return tuple(segments.sources[start:end] for start, end in pairwise(offsets))

    @property
    def decomposed_coordinates(self) -> tuple[mx.array, ...]:
        """For each batch item, its ``(n, D)`` coordinates."""
        return tuple(map(self._coordinates_of, self.batch_rows))

    @property
    def decomposed_features(self) -> tuple[mx.array, ...]:
        """For each batch item, its ``(n, C)`` features."""
        return tuple(backend.gather_rows(self.feats, rows) for rows in self.batch_rows)

    @property
    def decomposed_coordinates_and_features(
        self,
    ) -> tuple[tuple[mx.array, ...], tuple[mx.array, ...]]:
        """`decomposed_coordinates` and `decomposed_features`."""
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> mx.array:
        """The ``(n, D)`` coordinates of one batch item, in row order.

        Args:
            batch_index: The item, from 0 to ``batch_size − 1``.
        """
        return self._coordinates_of(self._rows_at(batch_index))

    def features_at(self, batch_index: int) -> mx.array:
        """The ``(n, C)`` features of one batch item, in row order.

        Args:
            batch_index: The item, from 0 to ``batch_size − 1``.
        """
        return backend.gather_rows(self.feats, self._rows_at(batch_index))

    def _rows_at(self, batch_index: int) -> mx.array:
        if not 0 <= batch_index < self.batch_size:
            raise ValueError(
                f"batch_index is {batch_index}, but the batch has {self.batch_size} items."
            )
        (rows,) = (self._layout.geometry.read_batches() == batch_index).nonzero()
        return mx.array(rows, mx.int32)

    def _coordinates_of(self, rows: mx.array) -> mx.array:
        cells = backend.gather_rows(self._layout.geometry.rows[:, 1:], rows)
        return cells.astype(self.coords.dtype)

    def astype(self, dtype: mx.Dtype) -> SparseTensor:
        """The same tensor with its features cast.

        Args:
            dtype: The features' new dtype.
        """
        return cast_features(self, dtype)

    def replace(
        self,
        *,
        coords: mx.array | None = None,
        feats: mx.array | None = None,
        stride: PerAxis | None = None,
    ) -> SparseTensor:
        """A tensor like this one, with some parts changed.

        New features alone keep the identity, and so the cached kernel maps. Other coordinates or
        another stride get a new key in the same manager, and lose `batch_counts`.

        Args:
            coords: New ``(N, 1 + D)`` coordinates.
            feats: New ``(N, C')`` features, with any number of channels.
            stride: A new stride. The coordinates are not rescaled.
        """
        identity, feats = self._layout.identity, self.feats if feats is None else feats
        strides = identity.stride if stride is None else per_axis(stride, self.ndim, name="stride")
        same_rows = coords is None or (coords is identity.coords and identity.is_unchanged())
        if same_rows and strides == identity.stride:
            return with_feats(self, feats)
        count = identity.active_rows if coords is identity.coords else None
        if coords is None:
            coords, count = identity.arrays()
        count = count if identity.geometry.may_pad else None
        return SparseTensor(
            coords, feats, strides, coord_manager=identity.manager, active_rows=count
        )

    def same_coords(self, other: SparseTensor) -> bool:
        """Whether two tensors share a coordinate identity. Equal coordinates are not enough.

        Args:
            other: The tensor to compare with.
        """
        return self._layout.identity is layout_of(other, "other").identity

    def reuse_coords_from(self, other: SparseTensor) -> SparseTensor:
        """This tensor's features, with the batch counts and other metadata of another.

        Args:
            other: A tensor of the same identity.
        """
        if not self.same_coords(other):
            raise ValueError(
                f"coordinates must match in identity, got {self.coord_key} and {other.coord_key}; "
                f"use reindex_sparse to move features onto other coordinates."
            )
        return other.replace(feats=self.feats)

    def export_components(self) -> SparseTensorComponents:
        """The plain arrays and numbers that make up the tensor."""
        coords, count = self._layout.identity.arrays()
        return SparseTensorComponents(coords, self.feats, count, self.stride, self.batch_counts)

    @classmethod
    def from_components(
        cls, components: SparseTensorComponents, *, coord_manager: CoordinateManager | None = None
    ) -> SparseTensor:
        """Build a tensor from what `export_components` returned.

        Args:
            components: The arrays and numbers of the tensor.
            coord_manager: The manager to register the coordinates with. The default is a new one.
        """
        return cls(
            components.coords,
            components.feats,
            components.stride,
            coord_manager=coord_manager,
            batch_counts=components.batch_counts,
            active_rows=components.active_rows,
        )

    __add__ = _binary("add")
    __radd__ = _binary("add", reflected=True)
    __sub__ = _binary("sub")
    __rsub__ = _binary("sub", reflected=True)
    __mul__ = __and__ = _binary("mul")
    __rmul__ = _binary("mul", reflected=True)
    __truediv__ = _binary("div")
    __rtruediv__ = _binary("div", reflected=True)

    def __neg__(self) -> SparseTensor:
        return self * -1

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__


def wrap(layout: Layout, feats: mx.array) -> SparseTensor:
    """A result, whose features are known to fit ``layout``."""
    handle = Handle(layout)
    return tuple.__new__(SparseTensor, (handle, feats, handle.tag))


def layout_of(value: Any, name: str = "x") -> Layout:
    """The layout of an argument that must be a sparse tensor."""
    if not isinstance(value, SparseTensor):
        raise ValueError(
            f"{name} is a {type(value).__name__}; pass a SparseTensor, such as "
            f"SparseTensor(coords, feats) or the result of voxelize."
        )
    return value[0].layout


@dataclass(frozen=True, eq=False)
class SparseTensorComponents:
    """A sparse tensor as plain arrays and numbers, with no identity and no caches.

    `SparseTensor.export_components` makes one, and `SparseTensor.from_components` reads it.

    Args:
        coords: ``(N, 1 + D)`` coordinates, the batch index first, already divided by ``stride``.
        feats: ``(N, C)`` features.
        active_rows: ``(1,)`` int32, the number of rows that are not padding.
        stride: The size of a cell on each axis.
        batch_counts: The number of rows of each batch item, if it is known.
    """

    coords: mx.array
    feats: mx.array
    active_rows: mx.array
    stride: tuple[int, ...] = (1, 1, 1)
    batch_counts: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        validate_coords(self.coords, ndim=None)
        capacity, ndim = self.coords.shape[0], self.coords.shape[1] - 1
        check_feats(self.feats, capacity)
        size = read_count(self.active_rows, capacity)
        is_default = isinstance(self.stride, tuple) and self.stride == (1, 1, 1)
        vars(self).update(
            stride=per_axis(1 if is_default else self.stride, ndim, name="stride", minimum=1),
            batch_counts=_checked_batch_counts(self.batch_counts, capacity, size),
        )


Target = SparseTensor | CoordinateMapKey | mx.array
"""All the rows of an output: a tensor, a key, or coordinates in the output's own cells."""


def rows_of(target: Any) -> Any:
    """A `Target`, or None, as the engine takes it."""
    return layout_of(target) if isinstance(target, SparseTensor) else target


class Pending(SparseTensor):
    """A result inside `fused`. It holds a `Slot` where another tensor holds its features."""

    __slots__ = ()

    def __new__(cls, *parts: Any) -> Any:
        handle, slot, tag = parts if len(parts) > 1 else parts[0]
        # MLX rebuilds what it is given, and it would have taken a step for a constant.
        if isinstance(slot[0], Step):
            raise ValueError(
                "A result inside a fused function was passed to an MLX transform, such as "
                "mx.checkpoint or mx.compile. Apply the transform around the fused function, or "
                "pass x.replace(feats=x.feats)."
            )
        return SparseTensor(handle, slot[0], tag)

    @property
    def feats(self) -> mx.array:
        return self[1].filled()

    @property
    def shape(self) -> tuple[int, ...]:
        return self[1][0].shape

    @property
    def dtype(self) -> mx.Dtype:
        return self[1][0].dtype


def step_of(x: SparseTensor) -> Step:
    """The features of ``x`` as the input of another step, with any padding cleared."""
    handle, feats = x[0], x[1][0] if type(x) is Pending else x[1]
    if isinstance(feats, Step):
        return feats
    geometry = handle.layout.geometry
    return Known(geometry.cleared(feats) if geometry.is_padded else feats)


def result_of(layout: Layout, step: Step) -> SparseTensor:
    """The tensor that holds a step's value; inside `fused`, one that will."""
    slots = open_slots.get()
    if layout.geometry.is_padded:
        return wrap(layout, layout.geometry.cleared(step.value()))
    if slots is None:
        return wrap(layout, step.value())
    slot = Slot((step,))
    slots.append(weakref.ref(slot))
    handle = Handle(layout)
    return tuple.__new__(Pending, (handle, slot, handle.tag))


def map_feats(x: SparseTensor, function: Callable[[mx.array], mx.array]) -> SparseTensor:
    """Apply a function of the features, from which padding is kept out both ways."""
    layout = layout_of(x)
    return wrap(layout, layout.geometry.cleared(function(layout.geometry.cleared(x.feats))))


@interceptable
def with_feats(x: SparseTensor, feats: mx.array) -> SparseTensor:
    layout = layout_of(x)
    check_feats(feats, x.capacity)
    return wrap(layout, feats)


@interceptable
def cast_features(x: SparseTensor, dtype: mx.Dtype) -> SparseTensor:
    return wrap(x._layout, x.feats.astype(dtype))


def comparable(
    lhs: SparseTensor, rhs: SparseTensor, names: tuple[str, str] = ("lhs", "rhs")
) -> tuple[Layout, Layout]:
    """The layouts of two operands, which must have one stride."""
    left, right = layout_of(lhs, names[0]), layout_of(rhs, names[1])
    if left.stride != right.stride:
        raise ValueError(
            f"{names[0]} has stride {left.stride} and {names[1]} has stride {right.stride}; they "
            f"need the same stride, so pool or upsample one first."
        )
    return left, right


def aligned(
    lhs: SparseTensor, rhs: SparseTensor, join: Join, lhs_fill: float = 0.0, rhs_fill: float = 0.0
) -> tuple[Layout, SparseTensor, SparseTensor]:
    """The layout of the join, and both operands with its rows."""
    left, right = comparable(lhs, rhs)
    if left.identity is right.identity:
        return left if left is right else left.moved(left.identity, other=right), lhs, rhs
    geometry, lhs_rows, rhs_rows = joined(left.geometry, right.geometry, join)
    layout = left.derived(geometry, other=right)
    return (
        layout,
        wrap(layout, gather_filled(lhs.feats, lhs_rows, lhs_fill)),
        wrap(layout, gather_filled(rhs.feats, rhs_rows, rhs_fill)),
    )


def require_same_channels(tensors: Sequence[SparseTensor]) -> None:
    if len({x.channels for x in tensors}) > 1:
        raise ValueError(
            f"The operands have {[x.channels for x in tensors]} channels; they must have the same "
            f"channel count. To put channels side by side, use cat."
        )


@interceptable
def combine(
    lhs: SparseTensor,
    rhs: SparseTensor,
    op: BinaryOp,
    join: Join,
    lhs_fill: float = 0.0,
    rhs_fill: float = 0.0,
) -> SparseTensor:
    """Arithmetic between two tensors, for the operators and for `sparse_binary_op`."""
    require_choice(op, tuple(BINARY_OPS), "op")
    layout, lhs, rhs = aligned(lhs, rhs, join, lhs_fill, rhs_fill)
    require_same_channels((lhs, rhs))
    left, right = step_of(lhs), step_of(rhs)
    if op == "add" and left.dtype == right.dtype and left.dtype in FLOATS:
        return result_of(layout, Sum(left, right))
    return wrap(layout, layout.geometry.cleared(BINARY_OPS[op](left.value(), right.value())))


@interceptable
def scalar_binary_op(lhs: Any, rhs: Any, op: BinaryOp) -> SparseTensor:
    """Arithmetic between a tensor and a number, on either side, or a 0-d array."""
    if isinstance(lhs, SparseTensor):
        return map_feats(lhs, lambda feats: BINARY_OPS[op](feats, rhs))
    return map_feats(rhs, lambda feats: BINARY_OPS[op](lhs, feats))


def _operator(lhs: Any, rhs: Any, op: BinaryOp) -> SparseTensor:
    if isinstance(lhs, SparseTensor) and isinstance(rhs, SparseTensor):
        return combine(lhs, rhs, op, "outer" if op in ("add", "sub") else "inner")
    lhs, rhs = (side.item() if isinstance(side, np.generic) else side for side in (lhs, rhs))
    other = rhs if isinstance(lhs, SparseTensor) else lhs
    if not (isinstance(other, int | float) or (isinstance(other, mx.array) and not other.ndim)):
        # NotImplemented would let the tuple underneath concatenate or repeat itself.
        raise TypeError(
            f"A SparseTensor takes another or a scalar as operand, not {type(other).__name__}; "
            f"use broadcast_add for per-item vectors, or x.replace(feats=...)."
        )
    return scalar_binary_op(lhs, rhs, op)
