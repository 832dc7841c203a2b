"""Coordinate maps, named by their tensor stride and a string id."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice import backend, core
from mlx_lattice.compat.arrays import as_cells
from mlx_lattice.compat.minkowski.enums import (
    CoordinateMapType,
    GPUMemoryAllocatorType,
    MinkowskiAlgorithm,
    RegionType,
)
from mlx_lattice.compat.minkowski.kernels import KernelGenerator, require_dimension
from mlx_lattice.compat.output_rows import host_cells
from mlx_lattice.engine.checks import PerAxis, first_true, per_axis, validate_coords
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.identity import Identity
from mlx_lattice.engine.joins import Merged, rows_in
from mlx_lattice.engine.kernel import window_of
from mlx_lattice.engine.layout import Layout, layout_for, physical
from mlx_lattice.engine.points import infer_batch_size

__all__ = ["CoordinateManager", "CoordinateMapKey"]

_serials = itertools.count(1)
_MAPS = ("_maps", "_fields")


class CoordinateMapKey:
    """The name of a coordinate map, such as ``CoordinateMapKey([2, 2, 2], "")``.

    Keys compare by value.

    Args:
        tensor_stride: The size of a cell on each axis. A single int, ``1 + D``, makes a key that is
            not set yet.
        string_id: Tells apart the maps of one tensor stride.
    """

    # A key that a manager gave out holds its map, and the id of the input that it descends from.
    _layout: Layout
    _root = ""
    _held: Sequence["CoordinateMapKey"] = ()

    def __init__(self, tensor_stride: int | Sequence[int], string_id: str = "") -> None:
        self._stride: tuple[int, ...] = ()
        if isinstance(tensor_stride, int):
            self._size, self._id = tensor_stride, string_id
        else:
            self.set_key(tensor_stride, string_id)

    def set_key(self, tensor_stride: Sequence[int], string_id: str = "") -> None:
        """Give the key its value."""
        self._stride = per_axis(tensor_stride, len(tensor_stride), name="tensor_stride", minimum=0)
        self._size, self._id = len(self._stride) + 1, string_id

    def is_key_set(self) -> bool:
        """Whether it has a value."""
        return bool(self._stride)

    def get_key(self) -> tuple[list[int], str]:
        """The tensor stride and the string id."""
        return list(self._stride), self._id

    def get_tensor_stride(self) -> list[int]:
        """The size of a cell on each axis; 0 after global pooling."""
        return list(self._stride)

    def get_coordinate_size(self) -> int:
        """``1 + D``."""
        return self._size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CoordinateMapKey) and self.get_key() == other.get_key()

    def __hash__(self) -> int:
        return hash((self._stride, self._id))

    def __repr__(self) -> str:
        return f"coordinate map key:{list(self._stride)}" + (f":{self._id}" if self._id else "")


class _Maps:
    """Keys by value. Those with an empty id stay; any other goes with its last holder."""

    def __init__(self, keys: Sequence[CoordinateMapKey] = ()) -> None:
        self.live: weakref.WeakValueDictionary[Any, CoordinateMapKey]
        self.live, self.kept = weakref.WeakValueDictionary(), []  # type: ignore[var-annotated]
        for key in keys:
            self.add(key)

    def add(self, key: CoordinateMapKey, *, keep: bool = False) -> None:
        self.live[key._stride, key._id] = key
        if keep or not key._id:
            self.kept.append(key)


class CoordinateManager:
    """Holds coordinate maps. Tensors that are made from one another share a manager.

    Args:
        D: The number of spatial axes.
        num_threads: Has no effect.
        coordinate_map_type: Has no effect.
        allocator_type: Has no effect.
        minkowski_algorithm: Has no effect.
    """

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: CoordinateMapType | None = None,
        allocator_type: GPUMemoryAllocatorType | None = None,
        minkowski_algorithm: MinkowskiAlgorithm | None = None,
    ) -> None:
        self.D = require_dimension(D, "D")
        self.minkowski_algorithm = minkowski_algorithm or MinkowskiAlgorithm.DEFAULT
        self._native = core.CoordinateManager()
        self._maps, self._fields = _Maps(), _Maps()
        self._origins: dict[tuple[int, ...], CoordinateMapKey] = {}
        self._serial, self._named = next(_serials), 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {name: list(vars(self)[name].live.values()) for name in _MAPS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, **{name: _Maps(state[name]) for name in _MAPS})

    def __repr__(self) -> str:
        return f"CoordinateManager(D={self.D}, maps={list(self._maps.live.values())})"

    def _find(self, stride: tuple[int, ...], string_id: str) -> CoordinateMapKey | None:
        return self._maps.live.get((stride, string_id))

    def _fresh_id(self, stem: str) -> str:
        self._named += 1
        return f"{stem or 'map'}-{self._named}"

    def _name(
        self,
        key: CoordinateMapKey,
        layout: Layout,
        root: str | None,
        maps: _Maps,
        keep: bool = False,
    ) -> CoordinateMapKey:
        if (key._stride, key._id) in maps.live:
            key._id = self._fresh_id(key._id)
        key._layout, key._root = layout, key._id if root is None else root
        if key._id != key._root:
            # A transposed layer may return to these after their last tensors are gone.
            key._held = [each for each in maps.live.values() if each._id == key._root]
        maps.add(key, keep=keep)
        return key

    def _add(
        self, layout: Layout, string_id: str = "", root: str | None = None, *, keep: bool = False
    ) -> CoordinateMapKey:
        """A key for a new map, with another id if that one is taken. Without a root it is one."""
        known = self._find(layout.stride, string_id)
        if known is not None and known._layout.identity is layout.identity:
            return known
        return self._name(
            CoordinateMapKey(layout.stride, string_id), layout, root, self._maps, keep
        )

    def _own(self, key: Any, name: str = "coordinate_map_key", maps: _Maps | None = None) -> Any:
        """The key that holds the map, for a key or a tensor stride."""
        if not isinstance(key, CoordinateMapKey):
            key = CoordinateMapKey(per_axis(key, self.D, name=name))
        live = (maps or self._maps).live
        own = live.get((key._stride, key._id))
        if own is None:
            raise ValueError(
                f"{name} is {key!r}, which this coordinate manager does not hold; it has "
                f"{list(live.values())}. Pass the manager of the tensor that the key is from."
            )
        return own

    def _layout_of(self, geometry: Geometry, stride: tuple[int, ...]) -> Layout:
        return layout_for(
            Identity.of_geometry(self._native, geometry, stride), infer_batch_size(geometry, None)
        )

    def _cells(self, coordinates: Any, tensor_stride: PerAxis) -> tuple[mx.array, tuple[int, ...]]:
        """Physical coordinates in the cells of their tensor stride."""
        coords = as_cells(coordinates, "coordinates")
        validate_coords(coords, name="coordinates", ndim=self.D)
        stride = per_axis(tensor_stride, self.D, name="tensor_stride", minimum=1)
        if set(stride) == {1}:
            return mx.array(coords), stride
        step = mx.array((1, *stride), mx.int32)
        wrong = (coords % step != 0).any(axis=1)
        coords = backend.guarded(coords, wrong, "coordinates must be multiples of tensor_stride.")
        row = first_true(wrong)
        if row is not None:
            raise ValueError(
                f"coordinates row {row} is {coords[row].tolist()}, which is not a multiple of "
                f"tensor_stride {list(stride)}; multiply cells by the stride, or round down to it."
            )
        return coords // step, stride

    def _insert(
        self, coordinates: Any, tensor_stride: PerAxis, string_id: str = "", *, keep: bool = False
    ) -> tuple[CoordinateMapKey, Merged]:
        cells, stride = self._cells(coordinates, tensor_stride)
        merged = Merged(cells) if backend.settle(cells) else Merged.of_unique(cells)
        return self._add(self._layout_of(merged.geometry, stride), string_id, keep=keep), merged

    def _origin(self, batches: tuple[int, ...]) -> CoordinateMapKey:
        if batches not in self._origins:
            rows = np.zeros((len(batches), 1 + self.D), np.int32)
            rows[:, 0] = batches
            layout = self._layout_of(Geometry.of_distinct(mx.array(rows)), (1,) * self.D)
            key = CoordinateMapKey([0] * self.D)
            self._origins[batches] = self._name(key, layout, "", self._maps)
        return self._origins[batches]

    def _strided(self, key: CoordinateMapKey, stride: tuple[int, ...], string_id: str = "") -> Any:
        """The map of a strided layer's output, which all layers that reach its stride share."""
        if set(stride) == {1}:
            return key
        layout = key._layout
        coarse = tuple(a * b for a, b in zip(layout.stride, stride, strict=True))
        coarse = per_axis(coarse, self.D, name="The output's tensor stride")
        name = string_id or key._id
        known = self._find(coarse, name)
        if known is not None:
            return known
        result = layout.derived(layout.geometry.coarsened(stride), coarse, strided=True)
        child = self._add(result, name, key._root, keep=bool(string_id))
        # A transposed layer may come back here after the last tensor of this map is gone.
        child._held = [*child._held, key]
        return child

    def insert_and_map(
        self, coordinates: Any, tensor_stride: PerAxis = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[mx.array, mx.array]]:
        """Make a coordinate map, in which equal rows merge.

        Args:
            coordinates: ``(N, 1 + D)`` multiples of the tensor stride, the batch index first.
            tensor_stride: The size of a cell.
            string_id: The id of the new key. Another is chosen if it is taken.

        Returns:
            The key, and a pair of the first row of each voxel and the voxel of each row.
        """
        key, merged = self._insert(coordinates, tensor_stride, string_id, keep=True)
        return key, (mx.array(merged.first_rows), mx.array(merged.inverse))

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: PerAxis, string_id: str = ""
    ) -> CoordinateMapKey:
        """The key of the map whose tensor stride is ``stride`` times larger."""
        steps = per_axis(stride, self.D, name="stride", minimum=1)
        return self._strided(self._own(coordinate_map_key), steps, string_id)

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        """The number of rows of a map."""
        return self._own(coordinate_map_key)._layout.geometry.capacity

    def get_coordinates(self, coords_key_or_tensor_strides: Any) -> mx.array:
        """The ``(N, 1 + D)`` physical coordinates of a key, or of the first map at a stride."""
        return physical(self._own(coords_key_or_tensor_strides)._layout)

    def get_coordinate_field(self, coords_key_or_tensor_strides: Any) -> mx.array:
        """The positions of a field's points."""
        return self._own(coords_key_or_tensor_strides, maps=self._fields)._positions

    def get_coordinate_map_keys(self, tensor_stride: PerAxis) -> list[CoordinateMapKey]:
        """The keys of all maps at a tensor stride."""
        stride = per_axis(tensor_stride, self.D, name="tensor_stride")
        return [key for key in self._maps.live.values() if key._stride == stride]

    def origin(self) -> CoordinateMapKey:
        """The key of the map with one row ``(b, 0, …)`` for each batch index in use."""
        keys = [*self._maps.live.values(), *self._fields.live.values()]
        return self._origin(tuple(sorted({b for key in keys for b in batches_of(key._layout)})))

    def number_of_unique_batch_indices(self) -> int:
        """The number of batch indices in use."""
        return self.size(self.origin())

    def origin_map(self, key: CoordinateMapKey) -> tuple[mx.array, list[mx.array]]:
        """The batch indices that a map has, and the rows of each."""
        layout = self._own(key, "key")._layout
        column, batches = layout.geometry.read_batches(), batches_of(layout)
        return mx.array(batches, mx.int32), [mx.array(np.flatnonzero(column == b)) for b in batches]

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[mx.array, mx.array]:
        """Rows of the first map, and the rows of the coarser second one that hold them."""
        fine, coarse = (
            self._own(in_key, "in_key")._layout,
            self._own(stride_key, "stride_key")._layout,
        )
        cells = physical(fine) // mx.array((1, *coarse.stride), mx.int32)
        pairs = _pairs(np.asarray(backend.lookup_rows(coarse.geometry.index, cells)))
        return pairs[1], pairs[0]

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Any]:
        """Set ``out_key`` to the union, and pair each input's rows with its, as ``(2, n)``."""
        layouts = [self._own(key, "in_keys")._layout for key in in_keys]
        key, _ = self._insert(mx.concatenate([*map(physical, layouts)]), layouts[0].stride, "merge")
        out_key.set_key(*key.get_key())
        out_key._held = [key]
        return [
            _pairs(np.asarray(rows_in(key._layout.geometry, a.geometry)))[::-1] for a in layouts
        ]

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
        stride: PerAxis = 1,
        kernel_size: PerAxis = 3,
        dilation: PerAxis = 1,
        region_type: RegionType = RegionType.HYPER_CUBE,
        region_offset: Any = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, mx.array]:
        """List the kernel map between two coordinate maps.

        Args:
            in_key: The key, or the tensor stride, of the input.
            out_key: That of the output.
            stride: The layer's stride. It matters only with ``is_pool``, since the keys give it
                too.
            kernel_size: The kernel's size on each axis. An odd size is centred, and an even one
                starts at 0.
            dilation: The spacing of the kernel's taps, in cells.
            region_type: A `RegionType`: a cube, a cross or a custom region.
            region_offset: The ``(K, D)`` offsets of a custom region.
            is_transpose: Whether the output is the finer of the two.
            is_pool: If the size equals the stride, list all pairs under tap 0, as for pooling.

        Returns:
            For each tap that has any pairs, their ``(2, n)`` input and output rows.
        """
        source, target = self._own(in_key, "in_key")._layout, self._own(out_key, "out_key")._layout
        fine, coarse = (target, source) if is_transpose else (source, target)
        if any(c % f for c, f in zip(coarse.stride, fine.stride, strict=True)):
            raise ValueError(
                f"No kernel leads from tensor stride {source.stride} to {target.stride} with "
                f"is_transpose={is_transpose}; swap the keys, or change that."
            )
        # The two maps' own strides settle where the windows lie.
        ratio = [c // f for c, f in zip(coarse.stride, fine.stride, strict=True)]
        region = RegionType(region_type)
        generator = KernelGenerator(
            kernel_size, ratio, dilation, False, region, region_offset, dimension=self.D
        )
        is_cell = is_pool and generator.kernel_size == list(per_axis(stride, self.D, name="stride"))
        spec = generator._pooling(False) if is_cell else generator._spec
        links = fine.geometry.map_to(coarse.geometry, window_of(spec))
        table = np.asarray(backend.neighbor_table(links.T if is_transpose else links))
        maps = {tap: _pairs(column) for tap, column in enumerate(table.T) if (column >= 0).any()}
        return {0: mx.concatenate(list(maps.values()), axis=1)} if is_cell and maps else maps

    get_kernel_map = kernel_map


def _pairs(found: np.ndarray) -> mx.array:
    """``(2, n)``: the entries that are not −1, and their positions."""
    (positions,) = np.nonzero(found >= 0)
    return mx.array(np.stack([found[positions], positions]), mx.int32)


def _batches(geometry: Geometry) -> tuple[int, ...]:
    return tuple(np.unique(host_cells(geometry)[:, 0]).tolist())


def batches_of(layout: Layout) -> tuple[int, ...]:
    """The batch indices that have rows, in ascending order."""
    return layout.geometry.cached(_batches)
