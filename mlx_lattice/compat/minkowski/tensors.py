"""The sparse tensor and the tensor field, each of which can make the other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import mlx.core as mx

from mlx_lattice import backend, core, ops
from mlx_lattice.compat.arrays import as_array, as_cells
from mlx_lattice.compat.minkowski.base import (
    MinkowskiTensor,
    Mode,
    checked_features,
    context_of,
    merge_of,
    require_one_source,
)
from mlx_lattice.compat.minkowski.enums import MinkowskiAlgorithm, require_member
from mlx_lattice.compat.minkowski.manager import CoordinateManager, CoordinateMapKey
from mlx_lattice.compat.minkowski.points import FieldKey, located
from mlx_lattice.compat.minkowski.sharing import default_manager
from mlx_lattice.compat.output_rows import extent
from mlx_lattice.compat.tensor import require_kind
from mlx_lattice.core.tensor import layout_of, wrap
from mlx_lattice.engine.checks import PerAxis, check_feats, per_axis, require_float
from mlx_lattice.engine.joins import BinaryOp, Merged
from mlx_lattice.engine.layout import layout_for
from mlx_lattice.engine.points import Located, corner_cells, point_reader

__all__ = ["SparseTensor", "TensorField"]


class SparseTensor(MinkowskiTensor):
    """A batch of voxels: integer coordinates ``C``, with a row of features ``F`` at each.

    ``+ − * /`` work on the union of two tensors' voxels, and read an absent value as 0. Their
    in-place forms need both tensors to have one key.

    Args:
        features: ``(N, C)`` features, from MLX or NumPy.
        coordinates: ``(N, 1 + D)`` multiples of ``tensor_stride``, the batch index first. Floats
            are floored, and equal rows merge in the order in which they first occur.
        tensor_stride: The size of a cell.
        coordinate_map_key: The key of a map of ``coordinate_manager``, in place of coordinates.
        coordinate_manager: The manager to register with. The default is a new one, or the global
            one if that is shared.
        quantization_mode: How the features of equal rows merge. The default keeps the first.
        allocator_type: Has no effect.
        minkowski_algorithm: Has no effect.
        requires_grad: Has no effect, since MLX differentiates the arguments of a function.
        device: Has no effect.
    """

    def __init__(
        self,
        features: Any,
        coordinates: Any = None,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: Any = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        require_one_source(
            coordinates, coordinate_map_key, coordinate_manager, "coordinate_map_key"
        )
        require_member(quantization_mode, Mode, "quantization_mode")
        values = checked_features(features)
        if coordinates is None:
            assert coordinate_manager is not None
            key = coordinate_manager._own(coordinate_map_key)
            self._place(context_of(coordinate_manager, key, quantization_mode), values)
            return
        coords = as_cells(coordinates, "coordinates")
        check_feats(values, coords.shape[0])
        manager = coordinate_manager or default_manager(coords.shape[1] - 1, minkowski_algorithm)
        key, merged = manager._insert(coords, tensor_stride)
        how = merge_of(quantization_mode, len(values), merged.geometry.size)
        if merged.geometry.size != len(values):
            values = merged.reduce(values, how)
        rows = (merged.first_rows, merged.inverse)
        self._place(context_of(manager, key, quantization_mode, rows=rows), values)

    @classmethod
    def from_native(cls, x: core.SparseTensor) -> Self:
        """An `mlx_lattice.SparseTensor` with no copy, under a new manager."""
        layout = layout_of(x)
        if layout.geometry.is_padded and not layout.geometry.traced:
            return cls.from_native(ops.prune(x, mx.arange(layout.geometry.size or 0)))
        manager = CoordinateManager(x.ndim)
        manager._native = x.coord_manager
        ancestor = layout.ancestor
        while ancestor is not None:
            manager._add(ancestor)
            ancestor = ancestor.ancestor
        return cls._of(context_of(manager, manager._add(layout), Mode.RANDOM_SUBSAMPLE), x)

    def with_native(self, x: core.SparseTensor) -> Self:
        """``x`` as a tensor of this kind, with this one's key if it has this one's rows."""
        is_same = layout_of(x).identity is self._layout.identity
        return self._of(self._context, x) if is_same else self.from_native(x)

    def _on(self, key: CoordinateMapKey, payload: Any) -> SparseTensor:
        """A result on a map of this tensor's manager."""
        is_same = key is self._key
        context = (
            self._context if is_same else context_of(self._manager, key, Mode.RANDOM_SUBSAMPLE)
        )
        return SparseTensor._of(context, payload)

    def _on_new(self, x: core.SparseTensor, stem: str) -> SparseTensor:
        manager = self._manager
        return self._on(manager._add(layout_of(x), manager._fresh_id(stem), self._key._root), x)

    def _adopted(self, other: Any) -> Any:
        return self.with_native(other) if isinstance(other, core.SparseTensor) else other

    def _across_keys(self, other: Any, op: BinaryOp) -> SparseTensor:
        require_kind(other, SparseTensor, "The other operand")
        if self.tensor_stride != other.tensor_stride:
            raise ValueError(
                f"The operands have tensor strides {self.tensor_stride} and {other.tensor_stride}; "
                f"they need the same stride, so pool or upsample one first."
            )
        return self._on_new(
            ops.sparse_binary_op(self.native, other.native, op, join="outer"), "merge"
        )

    @property
    def coordinate_map_key(self) -> CoordinateMapKey:
        """The key of the tensor's map."""
        return self._key

    def _merged_rows(self, side: int) -> mx.array:
        rows = getattr(self._context, "rows", None)
        return mx.arange(len(self)) if rows is None else mx.array(rows[side])

    @property
    def unique_index(self) -> mx.array:
        """For each row, the first of the constructor's rows that fell into it."""
        return self._merged_rows(0)

    @property
    def inverse_mapping(self) -> mx.array:
        """For each of the constructor's rows, the row that it fell into."""
        return self._merged_rows(1)

    def _as_field(self) -> TensorField:
        """The rows as they were before equal ones merged."""
        context, rows = self._context, self.inverse_mapping
        if not hasattr(context, "field"):
            cells = backend.gather_rows(self.C, rows)
            points = Located(cells, mx.zeros((len(rows), self.D)), None)
            backend.settle(points)
            context.field = FieldKey(self._manager, points, cells)  # type: ignore[attr-defined]
        features = wrap(context.field._layout, backend.gather_rows(self.F, rows))
        return TensorField._of(context_of(self._manager, context.field, context.mode), features)

    def slice(self, X: TensorField | SparseTensor) -> TensorField:
        """Give each point of ``X`` the features of its voxel, at any stride; 0 if it has none.

        A sparse tensor stands for the rows that it was built from, duplicates included.
        """
        field = X._as_field() if isinstance(X, SparseTensor) else X
        require_kind(field, TensorField, "X")
        if self.has_key_of(X) and len(field) == len(self):
            return field._with_features(self.F)
        return field._with_features(backend.gather_rows(self.F, field._reader(self._key)))

    def cat_slice(self, X: TensorField | SparseTensor) -> TensorField:
        """`slice`, followed by the channels of ``X``."""
        field = X._as_field() if isinstance(X, SparseTensor) else X
        return self.slice(field)._beside([field])

    def interpolate(self, X: TensorField) -> TensorField:
        """Read the tensor multilinearly at the points of ``X``."""
        require_kind(X, TensorField, "X")
        require_float(self, "features")
        reader = X._key._reader(self._layout, linear=True)
        return X._with_features(backend.segment_reduce(self.F, reader))

    def _corners(self, query: Any) -> backend.Segments:
        require_float(self, "features")
        return point_reader(located(query, self.D, "query_coordinates"), self._layout, linear=True)

    def features_at_coordinates(self, query_coordinates: Any) -> mx.array:
        """Read the tensor multilinearly at ``(P, 1 + D)`` positions. Absent corners count as 0."""
        return backend.segment_reduce(self.F, self._corners(query_coordinates))

    def dense(
        self,
        shape: Sequence[int] | None = None,
        min_coordinate: Any = None,
        contract_stride: bool = True,
    ) -> tuple[mx.array, mx.array, mx.array]:
        """The tensor as a ``(B, C, n₁, …, n_D)`` array.

        Args:
            shape: The array's shape, whose channel count is ignored; by default just large enough.
            min_coordinate: The coordinates of the first cell; by default the origin.
            contract_stride: Whether the array's cells are the tensor's, or have size 1.

        Returns:
            The array; ``min_coordinate``, or else the smallest coordinates, as ``(1, D)``; and the
            tensor stride.
        """
        layout = self._layout
        if min_coordinate is None:
            corner = (0,) * self.D
            lowest = [
                c * s for c, s in zip(extent(layout.geometry)[0][1:], layout.stride, strict=True)
            ]
            if min(lowest) < 0:
                raise ValueError(
                    f"The coordinates are negative, down to {lowest}; pass min_coordinate."
                )
        else:
            given = as_array(min_coordinate, "min_coordinate")
            corner = per_axis(
                given.flatten() if given.ndim else given, self.D, name="min_coordinate"
            )
            lowest = list(corner)
        if any(c % s for c, s in zip(corner, layout.stride, strict=True)):
            raise ValueError(
                f"min_coordinate {lowest} must be divisible by tensor stride {self.tensor_stride}."
            )
        if shape is not None and len(shape) != self.D + 2:
            raise ValueError(f"shape is {tuple(shape)}; pass (B, C) and {self.D} spatial sizes.")
        x = self.native if contract_stride else core.SparseTensor(self.C, self.F)
        batch_size = layout.batch_size if shape is None else int(shape[0])
        array = ops.to_dense(
            wrap(layout_for(layout_of(x).identity, batch_size), self.F),
            shape=None if shape is None else shape[2:],
            min_coord=[c // s for c, s in zip(corner, x.stride, strict=True)],
        )
        return mx.moveaxis(array, -1, 1), mx.array([lowest]), mx.array(self.tensor_stride)


class TensorField(MinkowskiTensor):
    """Points at float positions, with features. `sparse` voxelises it, and ``slice`` comes back.

    Args:
        features: ``(N, C)`` features, from MLX or NumPy.
        coordinates: ``(N, 1 + D)`` positions in units of a voxel, the batch index first.
        tensor_stride: The tensor stride that the field's key is labelled with.
        coordinate_field_map_key: The key of a field of ``coordinate_manager``, in place of
            coordinates.
        coordinate_manager: The manager to register with. The default is a new one, or the global
            one if that is shared.
        quantization_mode: How `sparse` merges the features of one voxel. The default is their mean.
        allocator_type: Has no effect.
        minkowski_algorithm: Has no effect.
        requires_grad: Has no effect, since MLX differentiates the arguments of a function.
        device: Has no effect.
    """

    def __init__(
        self,
        features: Any,
        coordinates: Any = None,
        tensor_stride: PerAxis = 1,
        coordinate_field_map_key: CoordinateMapKey | None = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: Any = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
        requires_grad: bool | None = None,
        device: Any = None,
    ) -> None:
        name, manager = "coordinate_field_map_key", coordinate_manager
        require_one_source(coordinates, coordinate_field_map_key, manager, name)
        require_member(quantization_mode, Mode, "quantization_mode")
        values = checked_features(features)
        if coordinates is None:
            assert manager is not None
            key = manager._own(coordinate_field_map_key, name, manager._fields)
        else:
            points = located(coordinates, manager.D if manager else None, "coordinates")
            manager = manager or default_manager(points.fractions.shape[1], minkowski_algorithm)
            key = FieldKey(manager, points, coordinates, tensor_stride)
        self._place(context_of(manager, key, quantization_mode), key._tether.tied(values))

    def _with_features(self, features: Any) -> Self:
        return super()._with_features(self._key._tether.tied(checked_features(features)))

    @property
    def coordinates(self) -> mx.array:
        """``(N, 1 + D)`` float32 positions, the batch index first."""
        return self._key._positions

    @property
    def coordinate_field_map_key(self) -> CoordinateMapKey:
        """The key of the field's points."""
        return self._key

    def _reader(self, key: CoordinateMapKey) -> backend.Segments:
        if any(key._stride):
            return self._key._reader(key._layout, linear=False)
        origins = self._key.points.cells * (mx.arange(1 + self.D) == 0)
        rows = backend.lookup_rows(key._layout.geometry.index, origins)
        return backend.segments_from_table(rows, key._layout.geometry.capacity)

    def _result(self, key: CoordinateMapKey, features: mx.array) -> SparseTensor:
        return SparseTensor(features, coordinate_map_key=key, coordinate_manager=self._manager)

    def sparse(
        self,
        tensor_stride: PerAxis = 1,
        coordinate_map_key: CoordinateMapKey | None = None,
        quantization_mode: Mode | None = None,
    ) -> SparseTensor:
        """Merge the points of each voxel: at ``tensor_stride``, or on the rows of a given map."""
        manager, maps = self._manager, self._key.maps
        if coordinate_map_key is not None:
            key = manager._own(coordinate_map_key)
        else:
            stride = per_axis(tensor_stride, self.D, name="tensor_stride", minimum=1)
            if stride not in maps:
                geometry = Merged(self._key.points.coarsened(stride).cells).geometry
                maps[stride] = manager._add(manager._layout_of(geometry, stride), self._key._id)
            key = maps[stride]
        members = backend.transposed(self._reader(key))
        how = merge_of(quantization_mode or self.quantization_mode, len(self), members.n_out)
        if how != "first":
            require_float(self, "features")
            return self._result(key, backend.segment_reduce(self.F, members, how))
        starts, ends = members.offsets[:-1], members.offsets[1:]
        padded = mx.concatenate([members.sources, mx.array([-1])])
        return self._result(
            key, backend.gather_rows(self.F, mx.where(starts < ends, padded[starts], -1))
        )

    def splat(self) -> SparseTensor:
        """Spread each point over its ``2^D`` corners, with multilinear weights."""
        require_float(self, "features")
        manager, maps = self._manager, self._key.maps
        if "splat" not in maps:
            geometry, _ = corner_cells(self._key.points)
            maps["splat"] = manager._add(manager._layout_of(geometry, (1,) * self.D))
        reader = self._key._reader(maps["splat"]._layout, linear=True)
        return self._result(
            maps["splat"], backend.segment_reduce(self.F, backend.transposed(reader))
        )

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> mx.array:
        """For each point, the row of that map that holds it; −1 if none does."""
        key = self._manager._own(sparse_tensor_map_key, "sparse_tensor_map_key")
        return mx.array(self._reader(key).sources)


def as_sparse(input: Any, ndim: int | None = None) -> SparseTensor:
    """A layer's input, which may also be a native tensor."""
    x = SparseTensor.from_native(input) if isinstance(input, core.SparseTensor) else input
    require_kind(x, SparseTensor)
    if ndim not in (None, x.D):
        raise ValueError(f"The input has {x.D} spatial axes, and the layer has dimension={ndim}.")
    return x
