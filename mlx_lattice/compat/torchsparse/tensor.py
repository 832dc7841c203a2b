"""TorchSparse's tensor, any part of which may be assigned to."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import mlx.core as mx

from mlx_lattice import core, ops
from mlx_lattice.compat.arrays import as_array, as_cells
from mlx_lattice.compat.output_rows import SHARED_MANAGER
from mlx_lattice.compat.tensor import Context, Tensor, require_kind
from mlx_lattice.compat.torchsparse.older import require_batch_first
from mlx_lattice.core.tensor import layout_of, wrap
from mlx_lattice.engine.checks import PerAxis, per_axis
from mlx_lattice.engine.layout import Layout, layout_for

__all__ = ["Descent", "SparseTensor"]

Range = tuple[int, ...] | None

_serials = itertools.count(1)


class Descent(NamedTuple):
    """What a strided layer leaves in ``_caches``, so that its transposed layer can undo it.

    Attributes:
        source: The layer's input voxels.
        spatial_range: The input's box, or None.
        spec: The layer's kernel.
    """

    source: Layout
    spatial_range: Range
    spec: core.KernelSpec


def _box(limits: Sequence[int] | None) -> Range:
    return None if limits is None else per_axis(limits, 4, name="spatial_range", minimum=1)


def _context(stride: tuple[int, ...], limits: Range, caches: Any, coords: Any = None) -> Context:
    known = tuple((key, descent.source.serial) for key, descent in caches.items())
    # Loose coordinates are constants of a compiled function, so each set needs its own trace.
    identity = (stride, limits, known, 0 if coords is None else next(_serials))
    return Context(identity, stride=stride, spatial_range=limits, caches=caches, coords=coords)


class SparseTensor(Tensor):
    """Features on integer coordinates.

    Args:
        feats: ``(N, C)``, from MLX or NumPy. For collating it may be anything with ``N`` rows,
            such as labels.
        coords: ``(N, 4)`` unique rows ``(batch, x, y, z)``, already divided by the stride; or
            ``(N, 3)`` for a sample that is yet to be collated.
        stride: The size of a cell.
        spatial_range: ``(B, X, Y, Z)``, the box that strided layers and `dense` keep to.
    """

    def __init__(
        self,
        feats: Any,
        coords: Any,
        stride: PerAxis = 1,
        spatial_range: Sequence[int] | None = None,
    ) -> None:
        self._hold(feats, coords, stride, spatial_range, {})

    def _hold(self, feats: Any, coords: Any, stride: PerAxis, limits: Any, caches: Any) -> None:
        """Parts that do not yet make a native tensor are kept as they are."""
        values, rows = as_array(feats, "feats"), as_array(coords, "coords")
        steps = per_axis(stride, 3, name="stride", minimum=1)
        box = _box(limits)
        is_whole = values.ndim == 2 and rows.shape == (len(values), 4)
        if is_whole and mx.issubdtype(rows.dtype, mx.integer):
            cells = as_cells(rows, "coords")
            native = core.SparseTensor(cells, values, steps, coord_manager=SHARED_MANAGER)
            if box is None and steps == (1, 1, 1):
                require_batch_first(layout_of(native), may_be_collated=True)
            self._fill(_context(steps, box, caches), native)
        else:
            self._fill(_context(steps, box, caches, rows), values)

    def _change(self, **parts: Any) -> None:
        now: dict[str, Any] = {"feats": self.feats, "coords": self.coords, "stride": self.stride}
        now.update(limits=self.spatial_range, caches=self._caches)
        self._hold(**now | parts)

    @classmethod
    def from_native(cls, x: core.SparseTensor, spatial_range: Sequence[int] | None = None) -> Self:
        """An `mlx_lattice.SparseTensor` with no copy."""
        return cls._of(_context(x.stride, _box(spatial_range), {}), x)

    def with_native(self, x: core.SparseTensor) -> Self:
        """``x`` as a tensor with this one's spatial range."""
        return self._of(_context(x.stride, self.spatial_range, self._caches), x)

    def _moved(self, result: core.SparseTensor, limits: Range, caches: Any) -> "SparseTensor":
        return SparseTensor._of(_context(result.stride, limits, caches), result)

    def __repr__(self) -> str:
        return f"SparseTensor(shape={self.payload.shape}, stride={self.stride})"

    @property
    def native(self) -> core.SparseTensor:
        """The same rows as an `mlx_lattice.SparseTensor`. Float coordinates are floored."""
        if isinstance(self.payload, mx.array):
            if self.feats.ndim != 2 or self.coords.shape != (len(self), 4):
                raise ValueError(
                    f"coords has shape {self.coords.shape} and feats has {self.feats.shape}; a "
                    f"layer needs (N, 4), the batch index first, and (N, C). sparse_collate adds "
                    f"the batch index."
                )
            self._change(coords=as_cells(self.coords, "coords"))
        elif not layout_of(self.payload).identity.is_unchanged():
            self._change()
        return self.payload

    @property
    def feats(self) -> mx.array:
        """``(N, C)`` features."""
        return self._features

    @feats.setter
    def feats(self, feats: Any) -> None:
        values = as_array(feats, "feats")
        if self._context.coords is None and values.shape[:-1] == (len(self),):
            self._become(self._with_features(values))
        else:
            self._change(feats=values)

    @property
    def coords(self) -> mx.array:
        """``(N, 4)`` coordinates, divided by the stride."""
        return (
            layout_of(self.payload).identity.coords
            if self._context.coords is None
            else self._context.coords
        )

    @coords.setter
    def coords(self, coords: Any) -> None:
        self._change(coords=coords)

    @property
    def stride(self) -> tuple[int, ...]:
        """The size of a cell on each axis."""
        return self._context.stride

    @stride.setter
    def stride(self, stride: PerAxis) -> None:
        self._change(stride=stride)

    @property
    def spatial_range(self) -> Range:
        """``(B, X, Y, Z)``, or None."""
        return self._context.spatial_range

    @spatial_range.setter
    def spatial_range(self, limits: Sequence[int] | None) -> None:
        self._change(limits=limits)

    # Ported code hands this on to the tensors that it builds itself.
    @property
    def _caches(self) -> dict[Any, Descent]:
        return self._context.caches

    @_caches.setter
    def _caches(self, caches: dict[Any, Descent]) -> None:
        context = _context(self.stride, self.spatial_range, caches, self._context.coords)
        self._fill(context, self.payload)

    F, C, s = feats, coords, stride

    def dense(self) -> mx.array:
        """The tensor as a ``(B, X, Y, Z, C)`` array, which needs a `spatial_range`."""
        if self.spatial_range is None:
            raise ValueError("dense needs a spatial_range; pass (B, X, Y, Z) to SparseTensor.")
        layout = layout_for(layout_of(self.native).identity, self.spatial_range[0])
        return ops.to_dense(wrap(layout, self.feats), shape=self.spatial_range[1:])

    def __add__(self, other: Any) -> Self:
        return self._row_by_row(other, "add")


def as_sparse(input: Any) -> SparseTensor:
    """A layer's input, which may also be a native tensor."""
    x = SparseTensor.from_native(input) if isinstance(input, core.SparseTensor) else input
    require_kind(x, SparseTensor)
    return x
