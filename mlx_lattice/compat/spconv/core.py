"""spconv's tensor: rows inside a box."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat.arrays import as_array, as_cells
from mlx_lattice.compat.output_rows import SHARED_MANAGER, extent
from mlx_lattice.compat.spconv.irregular import MERGE_THEM, has_repeats, overhangs
from mlx_lattice.compat.tensor import Context, Tensor
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.tensor import layout_of, wrap
from mlx_lattice.engine.checks import per_axis
from mlx_lattice.engine.kernel import KernelSpec
from mlx_lattice.engine.layout import Layout, layout_for

__all__ = ["IndiceData", "SparseConvTensor"]


class IndiceData(NamedTuple):
    """What a layer leaves under its ``indice_key``, so that an inverse convolution can undo it.

    Attributes:
        source: The layer's input voxels, whose coordinates are `indices`.
        result: Its output voxels, whose coordinates are `out_indices`.
        spec: Its kernel.
        family: ``"forward"``, ``"submanifold"`` or ``"transposed"``.
        shape: The input's box, which is also `spatial_shape`.
    """

    source: Layout
    result: Layout
    spec: KernelSpec
    family: str
    shape: tuple[int, ...]

    @property
    def indices(self) -> mx.array:
        return self.source.identity.coords

    @property
    def out_indices(self) -> mx.array:
        return self.result.identity.coords

    @property
    def spatial_shape(self) -> list[int]:
        return list(self.shape)


def _context(shape: tuple[int, ...], batch_size: int, pairs: dict[Any, IndiceData]) -> Context:
    known = tuple((key, data.source.serial, data.spec) for key, data in pairs.items())
    return Context((shape, batch_size, known), shape=shape, batch_size=batch_size, pairs=pairs)


class SparseConvTensor(Tensor):
    """A batch of voxels inside a box, with a row of features at each.

    Args:
        features: ``(N, C)`` features, from MLX or NumPy.
        indices: ``(N, 1 + D)`` integer coordinates inside the box, the batch index first.
        spatial_shape: The size of the box on each axis.
        batch_size: The number of batch items.
        grid: Has no effect.
        voxel_num: Has no effect.
        indice_dict: That of another tensor, to reach the layers that it has passed.
        benchmark: Has no effect.
        permanent_thrust_allocator: Has no effect.
        enable_timer: Has no effect.
        force_algo: Has no effect.
    """

    def __init__(
        self,
        features: Any,
        indices: Any,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        coords = as_cells(indices, "indices")
        native = SparseTensor(coords, as_array(features, "features"), coord_manager=SHARED_MANAGER)
        self._become(self.from_native(native, spatial_shape, batch_size, indice_dict))

    grid = voxel_num = None

    @classmethod
    def from_native(
        cls,
        x: SparseTensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        indice_dict: dict[Any, IndiceData] | None = None,
    ) -> Self:
        """An `mlx_lattice.SparseTensor` in a box, with no copy."""
        shape = per_axis(spatial_shape, x.ndim, name="spatial_shape", minimum=1)
        (items,) = per_axis(batch_size, 1, name="batch_size", minimum=1)
        layout = layout_of(x)
        if layout.geometry.traced:
            rows = layout.geometry.rows
            outside = (rows < 0) | (rows >= mx.array((items, *shape)))
            layout.geometry.guard(outside, "indices lie outside batch_size and spatial_shape.")
        else:
            low, high = extent(layout.geometry)
            if min(low) < 0 or any(a > b for a, b in zip(high, (items - 1, *shape), strict=True)):
                raise ValueError(
                    f"indices run from {list(low)} to {list(high)}, outside batch_size {items} and "
                    f"spatial_shape {list(shape)}; crop them, or enlarge the box. The batch index "
                    f"comes first."
                )
        if layout.declared_batch_size != items:
            x = wrap(layout_for(layout.identity, items), x.feats)
        return cls._of(_context(shape, items, {} if indice_dict is None else indice_dict), x)

    @classmethod
    def from_dense(cls, x: Any) -> Self:
        """The cells of a ``(B, n₁, …, n_D, C)`` array that have a non-zero channel."""
        dense = as_array(x, "x")
        found = ops.from_dense(dense)
        return cls(found.feats, found.coords, dense.shape[1:-1], dense.shape[0])

    def with_native(self, x: SparseTensor) -> Self:
        """An `mlx_lattice.SparseTensor` in this tensor's box."""
        return self._of(self._context, x)

    def _moved(
        self, result: SparseTensor, shape: tuple[int, ...], pairs: dict[Any, IndiceData]
    ) -> "SparseConvTensor":
        return SparseConvTensor._of(_context(shape, self.batch_size, pairs), result)

    def __repr__(self) -> str:
        return f"SparseConvTensor(shape={self.payload.shape}, spatial_shape={self.spatial_shape})"

    @property
    def features(self) -> mx.array:
        """``(N, C)`` features."""
        return self._features

    @features.setter
    def features(self, features: Any) -> None:
        self._become(self.replace_feature(features))

    @property
    def indices(self) -> mx.array:
        """``(N, 1 + D)`` int32 cells, the batch index first."""
        return layout_of(self.payload).identity.coords

    @indices.setter
    def indices(self, indices: Any) -> None:
        self._become(type(self)(self.features, indices, self.spatial_shape, self.batch_size))

    @property
    def native(self) -> SparseTensor:
        """The same rows as an `mlx_lattice.SparseTensor`."""
        if not layout_of(self.payload).identity.is_unchanged():
            self.indices = self.indices
        return self.payload

    @property
    def spatial_shape(self) -> list[int]:
        """The size of the box."""
        return list(self._context.shape)

    @spatial_shape.setter
    def spatial_shape(self, shape: Sequence[int]) -> None:
        rows = (self.features, self.indices, shape, self.batch_size)
        self._become(type(self)(*rows, indice_dict=self.indice_dict))

    @property
    def spatial_size(self) -> int:
        """The number of cells in the box."""
        return prod(self.spatial_shape)

    @property
    def batch_size(self) -> int:
        """The number of batch items."""
        return self._context.batch_size

    @property
    def indice_dict(self) -> dict[Any, IndiceData]:
        """What the layers so far have left under their ``indice_key``."""
        return self._context.pairs

    @indice_dict.setter
    def indice_dict(self, pairs: dict[Any, IndiceData]) -> None:
        self._become(self._moved(self.native, self._context.shape, pairs))

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        """The entry of `indice_dict` under ``key``, or None."""
        return self.indice_dict.get(key)

    def shadow_copy(self) -> Self:
        """Another tensor with the same contents."""
        return self._of(self._context, self.payload)

    def select_by_index(self, valid_indices: Any) -> Self:
        """The rows that are listed, or where a mask is true."""
        rows = as_array(valid_indices, "valid_indices")
        kept = (ops.prune_mask if rows.dtype == mx.bool_ else ops.prune)(self.native, rows)
        return self._of(_context(self._context.shape, self.batch_size, {}), kept)

    def minus(self) -> Self:
        """The tensor with its features negated."""
        return self._row_by_row(-1, "mul")

    def dense(self, channels_first: bool = True) -> mx.array:
        """The tensor as ``(B, C, n₁, …, n_D)``, or with the channels last."""
        layout = layout_of(self.native)
        if has_repeats(layout):
            raise ValueError(f"indices has duplicate rows, and a cell holds one. {MERGE_THEM}.")
        if overhangs(layout, self._context.shape):
            raise ValueError(
                f"indices reach {list(extent(layout.geometry)[1][1:])}, outside spatial_shape "
                f"{self.spatial_shape}; make that one more than the largest coordinate."
            )
        array = ops.to_dense(self.native, shape=self.spatial_shape)
        return mx.moveaxis(array, -1, 1) if channels_first else array

    def __add__(self, other: Any) -> Self:
        return self._row_by_row(other, "add")

    def __iadd__(self, other: Any) -> Self:
        return self._become(self + other)

    __radd__ = __add__
