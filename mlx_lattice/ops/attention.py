"""Multi-head attention over the rows of sparse tensors, and encodings of their positions.

Head ``h`` has the ``h``-th run of consecutive channels. Memory is linear in the rows, in training
too, since scores are computed in chunks and computed again for the gradient.
"""

from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.attention import Plan, attend, plan_for
from mlx_lattice.engine.checks import PerAxis, head_width, per_axis, require_array, require_float
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.ops.positions import rotary_embedding, sinusoidal_embedding

__all__ = ["cross_attention", "rotary_embedding", "sinusoidal_embedding", "sparse_attention"]


_Windows = tuple[tuple[int, ...], tuple[int, ...]] | None


def _windows(window_size: PerAxis | None, shift: PerAxis, ndim: int) -> _Windows:
    shifts = per_axis(shift, ndim, name="shift")
    if window_size is None:
        if any(shifts):
            raise ValueError(f"shift is {shift!r}, but there are no windows; pass window_size too.")
        return None
    sizes = per_axis(window_size, ndim, name="window_size", minimum=1)
    return sizes, tuple(step % size for step, size in zip(shifts, sizes, strict=True))


def _plan_between(queries: Geometry, keys: Geometry, windows: _Windows) -> Plan:
    sides = [queries] if queries is keys else [queries, keys]
    rows = mx.concatenate([side.rows for side in sides])
    if windows is None:
        cells = mx.broadcast_to(rows[:, :1], rows.shape)
    else:
        moved = rows + mx.array((0, *windows[1]), mx.int64)
        cells = (moved // mx.array((1, *windows[0]))).astype(mx.int32)
    active = mx.concatenate([side.active_mask() for side in sides])
    groups, total = backend.unique_rows(cells, active).inverse, rows.shape[0]
    return plan_for(groups[: queries.capacity], groups[total - keys.capacity :], total)


def _plan_to_tokens(queries: Geometry, items: int, length: int, mask: mx.array | None) -> Plan:
    groups = mx.broadcast_to(mx.arange(items, dtype=mx.int32)[:, None], (items, length))
    groups = groups if mask is None else mx.where(mx.stop_gradient(mask), groups, -1)
    return plan_for(queries.batch_keys(items), mx.stop_gradient(groups.flatten()), items)


def _attended(
    plan: Plan, query: SparseTensor, key: Any, value: Any, num_heads: int, scale: float | None
) -> SparseTensor:
    for name, operand in (("query", query), ("key", key), ("value", value)):
        require_float(operand, name)
        head_width(operand.shape[1], num_heads, name)
    if key.shape[1] != query.channels:
        raise ValueError(
            f"query has {query.channels} channels and key has {key.shape[1]}; they must match."
        )
    scale = (query.channels // num_heads) ** -0.5 if scale is None else scale
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    return wrap(layout_of(query), attend(plan, query.feats, key, value, num_heads, scale))


@interceptable
def sparse_attention(
    query: SparseTensor,
    key: SparseTensor,
    value: SparseTensor,
    *,
    num_heads: int = 1,
    window_size: PerAxis | None = None,
    shift: PerAxis = 0,
    scale: float | None = None,
) -> SparseTensor:
    """Attend from each voxel to the voxels of its batch item, or of its window in that item.

    Memory is linear in the number of voxels, in training too.

    Args:
        query: A sparse tensor with ``C`` channels.
        key: A sparse tensor with ``C`` channels, on the same coordinates or on others.
        value: A sparse tensor with ``C'`` channels, on the coordinates of ``key``.
        num_heads: The number of heads. It must divide the channels of the query and of the value.
        window_size: Attend only within windows of this many cells. Two voxels meet when
            ``floor((coords + shift) / window_size)`` is equal.
        shift: Moves the windows. Alternate between 0 and ``window_size // 2`` to connect them.
        scale: Multiplies the scores. The default is one over the square root of a head's width.

    Returns:
        A tensor with ``C'`` channels, and the coordinates and dtype of ``query``. A voxel that
        meets no key gets zeros.
    """
    asked, known = layout_of(query, "query"), layout_of(key, "key")
    if layout_of(value, "value").geometry is not known.geometry and value.coords is not key.coords:
        raise ValueError(
            f"key and value must share their coordinates, got {key.coord_key} and "
            f"{value.coord_key}; make one from the other, as with key.replace(feats=...)."
        )
    asked.geometry.require_ndim(known.geometry, "query", "key")
    windows = _windows(window_size, shift, query.ndim)
    if windows and asked.stride != known.stride:
        raise ValueError(
            f"query has stride {asked.stride} and key has {known.stride}; windows need one stride."
        )
    plans, name = asked.geometry.shared_with(known.geometry), (sparse_attention, windows)
    if name not in plans:
        plans[name] = _plan_between(asked.geometry, known.geometry, windows)
    values = layout_of(value).geometry.cleared(value.feats)
    return _attended(plans[name], query, key.feats, values, num_heads, scale)


@interceptable
def cross_attention(
    query: SparseTensor,
    key: mx.array,
    value: mx.array,
    *,
    num_heads: int = 1,
    mask: mx.array | None = None,
    scale: float | None = None,
) -> SparseTensor:
    """Attend from each voxel to the tokens of its batch item, such as those of a text or an image.

    Args:
        query: A sparse tensor with ``C`` channels and ``B`` batch items.
        key: A ``(B, T, C)`` array, for ``T`` tokens.
        value: A ``(B, T, C')`` array.
        num_heads: The number of heads. It must divide the channels of the query and of the value.
        mask: ``(B, T)`` bool, true on the tokens that count. The others may hold anything.
        scale: Multiplies the scores. The default is one over the square root of a head's width.

    Returns:
        A tensor with ``C'`` channels, and the coordinates and dtype of ``query``. The voxels of an
        item with no tokens get zeros.
    """
    layout = layout_of(query, "query")
    require_array(key, "key")
    require_array(value, "value")
    if key.ndim != 3 or value.ndim != 3 or key.shape[:2] != value.shape[:2]:
        raise ValueError(
            f"key and value must both have shape (B, T, channels), got {key.shape} and "
            f"{value.shape}."
        )
    items, length, _ = key.shape
    # Without batch_counts, the tensor cannot know of empty items at the end.
    expected = layout.declared_batch_size
    if expected is None:
        expected = items if layout.geometry.traced else max(items, layout.batch_size)
    if items != expected:
        raise ValueError(
            f"key has shape {key.shape}, and query has {expected} batch items; they must match."
        )
    layout.geometry.require_within_batch(items)
    if mask is None:
        plan = layout.geometry.cached(_plan_to_tokens, items, length, None)
    else:
        require_array(mask, "mask")
        if mask.shape != (items, length) or mask.dtype != mx.bool_:
            raise ValueError(
                f"mask must be boolean with shape {(items, length)}, one value a token; got "
                f"{mask.dtype} with shape {mask.shape}."
            )
        plan = _plan_to_tokens(layout.geometry, items, length, mask)
    return _attended(plan, query, key.flatten(0, 1), value.flatten(0, 1), num_heads, scale)
