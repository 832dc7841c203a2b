"""Features at float positions, in any dimension."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend.mlx_internals import Constant, in_transform, snapshot
from mlx_lattice.core.coords.manager import CoordinateManager
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import PerAxis, check_feats, per_axis, require_float
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.joins import Merge, Merged
from mlx_lattice.engine.layout import Layout, layout_for
from mlx_lattice.engine.points import (
    FloatPerAxis,
    Located,
    Points,
    Tether,
    corner_cells,
    frozen_points,
    infer_batch_size,
    interpolated,
    locate_batched,
    point_reader,
)
from mlx_lattice.engine.tags import Owner, Tags

__all__ = ["TensorField"]


_serials = itertools.count(1)


class Cloud(Constant):
    """A field's points and all that is derived from them."""

    arguments: tuple[Any, ...]
    located: Located
    tether: Tether
    tags: Tags
    owner: Owner
    levels: dict[tuple[Any, ...], tuple[Layout, Any, Any]]
    readers: weakref.WeakKeyDictionary[Geometry, dict[Any, backend.Segments]]

    def __new__(cls, coords: Points, *arguments: Any) -> Cloud:
        cloud = super().__new__(cls, next(_serials))
        cloud.located = locate_batched(coords, *arguments[:2])
        backend.settle(cloud.located)
        cloud.arguments = (frozen_points(coords), *arguments)
        cloud.tether = Tether(cloud.located)
        cloud.tags = Tags(int(cloud))
        cloud.owner = cloud.tags.new_owner()
        cloud.levels, cloud.readers = {}, weakref.WeakKeyDictionary()
        return cloud

    def tag(self, given: Any = None) -> Any:
        """The tag of a new field, or of one that MLX puts together again with ``given``."""
        if isinstance(given, mx.array) and given is not self.tags.outside:
            self.tags.check(given, self.located.cells.shape[0], is_callers=False)
            return given if in_transform() else self.tags.outside
        if given is not None:
            return given
        return (
            self.tether.tied(self.tags.inside_transform()) if in_transform() else self.tags.outside
        )

    def level(
        self, stride: PerAxis, build: Callable[..., tuple[Geometry, Any]], capacity: int | None
    ) -> tuple[Layout, Any]:
        """The voxels that ``build`` makes at a stride, and its way of filling them."""
        strides = per_axis(stride, self.located.fractions.shape[1], name="stride", minimum=1)
        if (strides, build, capacity) not in self.levels:
            geometry, filler = build(self.located.coarsened(strides), capacity)
            batch_size, manager = self.arguments[3:]
            identity = Identity.of_geometry(manager, geometry, strides)
            layout = layout_for(identity, infer_batch_size(geometry, batch_size))
            self.levels[strides, build, capacity] = layout, filler, geometry.claim()
        return self.levels[strides, build, capacity][:2]

    def reader(self, x: SparseTensor, *, linear: bool) -> backend.Segments:
        """The rows of ``x`` that each point reads."""
        layout = layout_of(x)
        known = self.readers.setdefault(layout.geometry, {})
        if (layout.stride, linear) not in known:
            known[layout.stride, linear] = point_reader(self.located, layout, linear=linear)
        return known[layout.stride, linear]


def _own_cells(located: Located, capacity: int | None) -> tuple[Geometry, Merged]:
    merged = Merged(located.cells, located.mask, capacity=capacity)
    return merged.geometry, merged


class TensorField(tuple):
    """Points at float positions, with features that can go to voxels and come back.

    A field is immutable. It caches the maps between its points and voxels, and shares them with the
    fields that `replace`, `slice` and `interpolate` return.

    Args:
        coords: ``(P, 1 + D)`` float32 or float64 positions, from MLX or NumPy, the batch index
            first.
        feats: ``(P, C)`` features.
        *tag: Only MLX passes this, when it rebuilds a field.
        voxel_size: The size of a voxel at stride 1, in the units of ``coords``.
        origin: The position of the lowest corner of voxel 0.
        batch_size: The number of batch items. The default is the largest batch index plus one.
        coord_manager: The manager of the tensors that the field makes. The default is a new one.
    """

    __slots__ = ()
    _fields = ("cloud", "feats", "tag")

    def __new__(
        cls,
        coords: Points,
        feats: mx.array = None,  # type: ignore[assignment]
        *tag: Any,
        voxel_size: FloatPerAxis = 1.0,
        origin: FloatPerAxis = 0.0,
        batch_size: int | None = None,
        coord_manager: CoordinateManager | None = None,
    ) -> TensorField:
        if isinstance(coords, Iterator):
            return cls(*coords)
        if isinstance(coords, Cloud):
            return tuple.__new__(cls, (coords, feats, coords.tag(*tag)))
        if tag:
            raise TypeError("TensorField takes its options by keyword, as in voxel_size=0.5.")
        manager = coord_manager or CoordinateManager()
        cloud = Cloud(coords, voxel_size, origin, batch_size, manager)
        check_feats(feats, coords.shape[0])
        return tuple.__new__(cls, (cloud, feats, cloud.tag()))

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorField, self[:2]

    def __repr__(self) -> str:
        return f"TensorField(shape={self.feats.shape}, dtype={self.feats.dtype})"

    def __len__(self) -> int:
        return self.feats.shape[0]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    def __add__(self, other: Any) -> Any:
        raise TypeError("A TensorField has no arithmetic; use field.replace(feats=...).")

    __mul__ = __rmul__ = __add__
    __hash__ = object.__hash__

    @property
    def coords(self) -> Points:
        """``(P, 1 + D)`` positions, the batch index first."""
        return frozen_points(self[0].arguments[0])

    @property
    def feats(self) -> mx.array:
        """``(P, C)`` features."""
        return self[1]

    def replace(self, *, feats: mx.array) -> TensorField:
        """The same points with other features.

        Args:
            feats: ``(P, C')`` features, with any number of channels.
        """
        check_feats(feats, self.feats.shape[0])
        return TensorField(self[0], feats)

    def sparse(
        self, stride: PerAxis = 1, *, reduction: Merge = "mean", capacity: int | None = None
    ) -> SparseTensor:
        """Voxelise the field, by merging the features of the points in each cell.

        Args:
            stride: The size of a cell, in voxels.
            reduction: How features merge: ``"first"``, ``"mean"``, ``"sum"`` or ``"max"``.
            capacity: Pad the result to this many rows, as ``mx.compile`` needs for traced points.

        Returns:
            The occupied cells, in the order in which they first occur.
        """
        layout, merged = self[0].level(stride, _own_cells, capacity)
        return wrap(layout, merged.reduce(self.feats, reduction))

    def splat(self, stride: PerAxis = 1, *, capacity: int | None = None) -> SparseTensor:
        """Spread each point's features over the ``2^D`` corners around it, with linear weights.

        This is the adjoint of `interpolate`.

        Args:
            stride: The size of a cell, in voxels.
            capacity: Pad the result to this many rows, as ``mx.compile`` needs for traced points.
        """
        require_float(self.feats)
        self[0].tether.require_reachable()
        layout, segments = self[0].level(stride, corner_cells, capacity)
        return wrap(layout, backend.segment_reduce(self.feats, segments))

    def inverse_mapping(self, x: SparseTensor) -> mx.array:
        """Find the voxel that holds each point.

        Args:
            x: A tensor of any stride.

        Returns:
            ``(P,)`` int32 rows of ``x``, with −1 for a point that lies in none of its voxels.
        """
        return snapshot(self[0].reader(x, linear=False).sources)

    def slice(self, x: SparseTensor) -> TensorField:
        """Give each point the features of the voxel that holds it, or zeros if there is none.

        Args:
            x: A tensor of any stride.
        """
        reader = self[0].reader(x, linear=False)
        return self.replace(feats=backend.gather_rows(x.feats, reader))

    def interpolate(self, x: SparseTensor, *, normalize: bool = False) -> TensorField:
        """Give each point the linear interpolation of the ``2^D`` voxels around it.

        Args:
            x: A tensor of any stride. A voxel's value sits at its lowest corner, and an absent
                voxel counts as 0.
            normalize: Divide each point's weights by their sum over the voxels that exist, as
                TorchSparse does, so that absent voxels are left out and do not count as 0.
        """
        reader = self[0].reader(x, linear=True)
        require_float(x.feats)
        self[0].tether.require_reachable()
        return self.replace(feats=interpolated(x.feats, reader, normalize=normalize))
