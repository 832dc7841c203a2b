"""What a sparse tensor and a tensor field share."""

from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx
import numpy as np

from mlx_lattice import backend, core
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.minkowski.enums import SparseTensorQuantizationMode, require_member
from mlx_lattice.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from mlx_lattice.compat.tensor import Context, Tensor
from mlx_lattice.core.tensor import wrap
from mlx_lattice.engine.checks import check_feats
from mlx_lattice.engine.joins import BinaryOp, Merge
from mlx_lattice.engine.layout import Layout

Mode = SparseTensorQuantizationMode

_MERGES: dict[Mode, Merge] = {
    Mode.RANDOM_SUBSAMPLE: "first",
    Mode.NO_QUANTIZATION: "first",
    Mode.UNWEIGHTED_AVERAGE: "mean",
    Mode.UNWEIGHTED_SUM: "sum",
    Mode.MAX_POOL: "max",
}


class KeyMismatchError(ValueError, AssertionError):
    """Ported code catches the ``AssertionError`` that MinkowskiEngine raises."""


def merge_of(mode: Mode, rows: int, voxels: int | None) -> Merge:
    require_member(mode, Mode, "quantization_mode")
    if mode not in _MERGES:
        raise ValueError(f"quantization_mode is {mode.name}; call TensorField.splat() for that.")
    if mode is Mode.NO_QUANTIZATION and voxels not in (rows, None):
        raise ValueError(
            f"The {rows} coordinates have duplicates, and fill {voxels} voxels; NO_QUANTIZATION "
            f"needs unique ones. Pass another quantization_mode, such as UNWEIGHTED_AVERAGE."
        )
    return _MERGES[mode]


def context_of(
    manager: CoordinateManager, key: CoordinateMapKey, mode: Mode, **more: Any
) -> Context:
    identity = (manager._serial, key._layout.serial, mode.value, bool(more))
    return Context(identity, manager=manager, key=key, mode=mode, **more)


def checked_features(features: Any) -> mx.array:
    values = as_array(features, "features")
    if values.ndim != 2:
        raise ValueError(
            f"features must have shape (N, C), got {values.shape}; add a channel axis."
        )
    return values


def require_one_source(coordinates: Any, key: Any, manager: Any, name: str) -> None:
    if (coordinates is None) == (key is None) or (key is not None and manager is None):
        raise ValueError(f"Pass either coordinates, or {name} with its coordinate_manager.")
    if not isinstance(manager, CoordinateManager | None):
        raise ValueError(f"coordinate_manager is {manager!r}; pass a CoordinateManager.")


def _arithmetic(op: BinaryOp) -> tuple[Any, Any, Any]:
    def plain(self: "MinkowskiTensor", other: Any) -> Any:
        other = self._adopted(other)
        if isinstance(other, Tensor) and not self.has_key_of(other):
            return self._across_keys(other, op)
        return self._row_by_row(other, op)

    def reflected(self: "MinkowskiTensor", other: Any) -> Any:
        return self._row_by_row(other, op, reflected=True)

    def in_place(self: "MinkowskiTensor", other: Any) -> Any:
        other = self._adopted(other)
        if isinstance(other, Tensor):
            self.require_key([other], "An in-place operation")
        return self._become(self._row_by_row(other, op))

    return plain, reflected, in_place


class MinkowskiTensor(Tensor):
    """Features on the rows of a map or a field."""

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("sub")
    __mul__, __rmul__, __imul__ = _arithmetic("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("div")

    def __neg__(self) -> Self:
        return self * -1

    def __pow__(self, exponent: Any) -> Self:
        return self._with_features(self.F**exponent)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, {self._key!r})"

    @property
    def _key(self) -> Any:
        return self._context.key

    @property
    def _layout(self) -> Layout:
        return self._key._layout

    @property
    def _manager(self) -> CoordinateManager:
        return self._context.manager

    def _place(self, context: Context, features: mx.array) -> None:
        """Pooled features stay a plain array, as they are for our own layers."""
        layout = context.key._layout
        check_feats(features, layout.geometry.capacity)
        self._fill(context, wrap(layout, features) if any(context.key._stride) else features)

    def _with_features(self, features: Any) -> Self:
        values = checked_features(features)
        check_feats(values, len(self))
        return super()._with_features(values)

    def _adopted(self, other: Any) -> Any:
        """An operand, with a native tensor turned into one of ours."""
        return other

    def has_key_of(self, other: Any) -> bool:
        """Whether ``other`` has the same rows, under the same key and manager."""
        if not isinstance(other, MinkowskiTensor):
            return False
        return other._layout.identity is self._layout.identity

    def require_key(self, others: Sequence[Any], action: str) -> None:
        """Refuse tensors with another key, as the operands of ``action``."""
        for other in others:
            if self.has_key_of(other):
                continue
            found = f"a {type(other).__name__}"
            if isinstance(other, type(self)):
                is_ours = other._manager is self._manager
                found = f"{other._key!r}" + ("" if is_ours else " of another coordinate manager")
            raise KeyMismatchError(
                f"{action} needs tensors with the same coordinate_map_key and coordinate_manager, "
                f"but got {self._key!r} and {found}. Build one with the other's key, or use + or "
                f"MinkowskiUnion to combine different coordinates."
            )

    def _across_keys(self, other: Any, op: BinaryOp) -> Any:
        self.require_key([other], "Arithmetic")

    @property
    def native(self) -> core.SparseTensor:
        """The same rows as an `mlx_lattice.SparseTensor`, whose coordinates are divided."""
        payload = self.payload
        return wrap(self._layout, payload) if isinstance(payload, mx.array) else payload

    @property
    def F(self) -> mx.array:
        """``(N, C)`` features."""
        return self._features

    @F.setter
    def F(self, features: Any) -> None:
        self._become(self._with_features(features))

    features = _F = F

    @property
    def coordinates(self) -> mx.array:
        """``(N, 1 + D)`` physical coordinates, the batch index first."""
        if set(self._layout.stride) == {1}:
            return mx.array(self._layout.geometry.rows)
        return self.native.physical_coords

    @property
    def C(self) -> mx.array:
        """Another name for `coordinates`."""
        return self.coordinates

    @property
    def coordinate_manager(self) -> CoordinateManager:
        """The manager of the tensor's map."""
        return self._manager

    @property
    def coordinate_key(self) -> CoordinateMapKey:
        """The key of the tensor's map or field."""
        return self._key

    @property
    def quantization_mode(self) -> Mode:
        """How rows of one voxel merge."""
        return self._context.mode

    @property
    def tensor_stride(self) -> list[int]:
        """The size of a cell on each axis."""
        return self._key.get_tensor_stride()

    @property
    def D(self) -> int:
        """The number of spatial axes."""
        return self._manager.D

    dimension = D

    @property
    def shape(self) -> tuple[int, ...]:
        """``(N, C)``."""
        return self.payload.shape

    @property
    def dtype(self) -> mx.Dtype:
        """The features' dtype."""
        return self.payload.dtype

    @property
    def device(self) -> mx.Device:
        """MLX's default device."""
        return mx.default_device()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Has no effect: MLX differentiates the arguments of a function."""
        return self

    def size(self, dim: int | None = None) -> Any:
        """`shape`, or one entry of it."""
        return self.shape if dim is None else self.shape[dim]

    def _rows_at(self, batch_index: int) -> mx.array:
        index = batch_index + self._layout.batch_size if batch_index < 0 else batch_index
        return mx.array(
            np.flatnonzero(self._layout.geometry.read_batches() == int(index)), mx.int32
        )

    @property
    def decomposition_permutations(self) -> list[mx.array]:
        """The rows of each batch item, in ascending order. An item with none keeps its place."""
        return list(self.native.batch_rows)

    @property
    def decomposed_coordinates(self) -> list[mx.array]:
        """Each batch item's ``(n, D)`` coordinates."""
        positions = self.C[:, 1:]
        return [backend.gather_rows(positions, rows) for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[mx.array]:
        """Each batch item's ``(n, C)`` features."""
        return [backend.gather_rows(self.F, rows) for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[mx.array], list[mx.array]]:
        """`decomposed_coordinates` and `decomposed_features`."""
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> mx.array:
        """One batch item's ``(n, D)`` coordinates; no rows if there is no such item."""
        return backend.gather_rows(self.C[:, 1:], self._rows_at(batch_index))

    def features_at(self, batch_index: int) -> mx.array:
        """One batch item's ``(n, C)`` features; no rows if there is no such item."""
        return backend.gather_rows(self.F, self._rows_at(batch_index))

    def coordinates_and_features_at(self, batch_index: int) -> tuple[mx.array, mx.array]:
        """`coordinates_at` and `features_at`."""
        return self.coordinates_at(batch_index), self.features_at(batch_index)
