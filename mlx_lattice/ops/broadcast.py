"""Bringing one vector per batch item, such as global pooling gives, to each of that item's rows."""

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, map_feats, wrap
from mlx_lattice.engine.checks import require_array, require_feats_fit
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
    require_feats_fit(x.capacity, expected[1], values.dtype.size)
    layout.geometry.require_within_batch(items)
    rows = backend.gather_rows(values, backend.transposed(layout.geometry.batch_segments(items)))
    # Cast last, since the gradient is a sum over an item's rows.
    return rows.astype(x.dtype) if mx.issubdtype(x.dtype, mx.floating) else rows


@interceptable
def broadcast_to_rows(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Replace the features of each row by the vector of its batch item.

    Args:
        x: A sparse tensor with ``B`` batch items.
        values: A ``(B, C')`` array of any width.

    Returns:
        A tensor with ``C'`` channels on the coordinates of ``x``.
    """
    return wrap(layout_of(x), _per_row(x, values, "values", any_width=True))


@interceptable
def broadcast_add(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Add one vector per batch item to each of that item's rows.

    Args:
        x: A sparse tensor with ``C`` channels and ``B`` batch items.
        values: A ``(B, C)`` array, as global pooling returns.

    Returns:
        A tensor that shares the coordinates and cached kernel maps of ``x``.
    """
    return map_feats(x, lambda feats: feats + _per_row(x, values, "values"))


@interceptable
def broadcast_mul(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Multiply each row by the vector of its batch item, channel by channel.

    Args:
        x: A sparse tensor with ``C`` channels and ``B`` batch items.
        values: A ``(B, C)`` array, as global pooling returns.

    Returns:
        A tensor that shares the coordinates and cached kernel maps of ``x``.
    """
    return map_feats(x, lambda feats: feats * _per_row(x, values, "values"))


@interceptable
def broadcast_cat(x: SparseTensor, values: mx.array) -> SparseTensor:
    """Append one vector per batch item to the channels of each of that item's rows.

    Args:
        x: A sparse tensor with ``C`` channels and ``B`` batch items.
        values: A ``(B, C')`` array of any width.

    Returns:
        A tensor with ``C + C'`` channels on the coordinates of ``x``.
    """
    extra = _per_row(x, values, "values", any_width=True)
    return map_feats(x, lambda feats: backend.concatenate([feats, extra]))


@interceptable
def scale_shift(x: SparseTensor, scale: mx.array, shift: mx.array) -> SparseTensor:
    """Compute ``feats · scale + shift``, with a scale and a shift for each batch item.

    Args:
        x: A sparse tensor with ``C`` channels and ``B`` batch items.
        scale: A ``(B, C)`` array. For an adaptive norm, pass ``1 + scale``.
        shift: A ``(B, C)`` array.

    Returns:
        A tensor that shares the coordinates and cached kernel maps of ``x``.
    """
    return map_feats(x, lambda v: v * _per_row(x, scale, "scale") + _per_row(x, shift, "shift"))
