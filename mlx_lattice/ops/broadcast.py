"""Bringing one vector per batch item, such as global pooling gives, to each of that item's rows."""

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, map_feats, wrap
from mlx_lattice.engine.checks import require_array
from mlx_lattice.engine.hooks import interceptable

__all__ = ["broadcast_add", "broadcast_cat", "broadcast_mul", "broadcast_to_rows", "scale_shift"]


def _per_row(x: SparseTensor, values: mx.array, name: str, *, any_width: bool = False) -> mx.array:
    layout = layout_of(x)
    require_array(values, name)
    is_unknown = layout.geometry.traced and layout.declared_batch_size is None
    items = values.shape[0] if is_unknown and values.ndim else layout.batch_size
    # Without batch_counts, the tensor cannot know of empty items at the end.
    if layout.declared_batch_size is None and values.ndim:
        items = max(items, values.shape[0])
    expected = (items, values.shape[-1] if any_width and values.ndim else x.channels)
    if values.shape != expected:
        raise ValueError(
            f"{name} has shape {values.shape}; pass one row per batch item, shape {expected}."
        )
    layout.geometry.require_within_batch(items)
    rows = backend.gather_rows(values, backend.transposed(layout.geometry.batch_segments(items)))
    # Cast last, since the gradient is a sum over an item's rows.
    return rows.astype(x.dtype) if mx.issubdtype(x.dtype, mx.floating) else rows


@interceptable
def broadcast_to_rows(x: SparseTensor, values: mx.array) -> SparseTensor:
    """``x`` with each row's features replaced by its item's row of the ``(B, C')`` values."""
    return wrap(layout_of(x), _per_row(x, values, "values", any_width=True))


@interceptable
def broadcast_add(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Add each item's row of the ``(B, C)`` values to its rows."""
    return map_feats(x, lambda feats: feats + _per_row(x, values, "values"))


@interceptable
def broadcast_mul(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Multiply each item's rows by its row of the ``(B, C)`` values."""
    return map_feats(x, lambda feats: feats * _per_row(x, values, "values"))


@interceptable
def broadcast_cat(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Append each item's row of the ``(B, C')`` values to the channels of its rows."""
    extra = _per_row(x, values, "values", any_width=True)
    return map_feats(x, lambda feats: backend.concatenate([feats, extra]))


@interceptable
def scale_shift(x: SparseTensor, scale: mx.array, shift: mx.array) -> SparseTensor:
    """``feats · scale + shift``, by ``(B, C)`` arrays. For adaptive norms, pass ``1 + scale``."""
    return map_feats(x, lambda v: v * _per_row(x, scale, "scale") + _per_row(x, shift, "shift"))
