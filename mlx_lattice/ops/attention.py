"""Multi-head attention over the rows of sparse tensors, and encodings of their positions.

Head ``h`` has the ``h``-th run of consecutive channels. Memory is linear in the rows, in training
too, since the scores are never stored: the gradient computes them again.
"""

from typing import get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import Groups
from mlx_lattice.backend.primitives.morton import Order
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.attention import Windows, patch_groups, token_groups, window_groups
from mlx_lattice.engine.checks import (
    PerAxis,
    head_width,
    per_axis,
    positive_count,
    require_array,
    require_choice,
    require_float,
    require_probability,
)
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.replay import require_replay
from mlx_lattice.ops.positions import rotary_embedding, sinusoidal_embedding

__all__ = [
    "cross_attention",
    "patch_attention",
    "rotary_embedding",
    "sinusoidal_embedding",
    "sparse_attention",
]


def _windows(window_size: PerAxis | None, shift: PerAxis, ndim: int) -> Windows:
    shifts = per_axis(shift, ndim, name="shift")
    if window_size is None:
        if any(shifts):
            raise ValueError(f"shift is {shift!r}, but there are no windows; pass window_size too.")
        return None
    sizes = per_axis(window_size, ndim, name="window_size", minimum=1)
    return sizes, tuple(step % size for step, size in zip(shifts, sizes, strict=True))


def _require_same_rows(**tensors: SparseTensor) -> None:
    (name, first), (other_name, other) = tensors.items()
    geometries = layout_of(first, name).geometry, layout_of(other, other_name).geometry
    if geometries[0] is not geometries[1] and first.coords is not other.coords:
        raise ValueError(
            f"{name} and {other_name} must share their coordinates, got {first.coord_key} and "
            f"{other.coord_key}; make one from the other, as with {name}.replace(feats=...)."
        )


@interceptable
def grouped_attention(
    groups: Groups,
    query: SparseTensor,
    key: mx.array,
    value: mx.array,
    num_heads: int,
    scale: float | None,
    position_bias: mx.array | None = None,
    dropout: float = 0.0,
) -> SparseTensor:
    """The one attention that every function and module calls."""
    for name, operand in (("query", query.feats), ("key", key), ("value", value)):
        require_float(operand, name)
        head_width(operand.shape[1], num_heads, name)
    if key.shape[1] != query.channels:
        raise ValueError(
            f"query has {query.channels} channels and key has {key.shape[1]}; they must match."
        )
    layout, scale = (
        layout_of(query),
        (key.shape[1] // num_heads) ** -0.5 if scale is None else scale,
    )
    cells = None if position_bias is None else layout.geometry.rows[:, 1:]
    seed = None
    if dropout:
        require_replay("Attention dropout")
        seed = mx.random.randint(0, 2**31 - 1, (1,)).astype(mx.uint32)
    scoring = backend.Scoring(int(num_heads), float(scale), position_bias, cells, dropout, seed)
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    return wrap(layout, backend.attention(query.feats, key, value, groups, scoring))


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
    _require_same_rows(key=key, value=value)
    asked.geometry.require_ndim(known.geometry, "query", "key")
    windows = _windows(window_size, shift, query.ndim)
    if windows and asked.stride != known.stride:
        raise ValueError(
            f"query has stride {asked.stride} and key has {known.stride}; windows need one stride."
        )
    cache, name = asked.geometry.shared_with(known.geometry), (window_groups, windows)
    if name not in cache:
        cache[name] = window_groups(asked.geometry, known.geometry, windows)
    values = layout_of(value).geometry.cleared(value.feats)
    return grouped_attention(cache[name], query, key.feats, values, num_heads, scale)


@interceptable
def patch_attention(
    query: SparseTensor,
    key: SparseTensor,
    value: SparseTensor,
    *,
    num_heads: int = 1,
    patch_size: int = 1024,
    order: Order = "z",
    scale: float | None = None,
    position_bias: mx.array | None = None,
    dropout: float = 0.0,
) -> SparseTensor:
    """Attend within patches of voxels that follow one another along a space-filling curve.

    This is the attention of Point Transformer V3. Each batch item is put in the order of
    `serialize` and cut into patches. The voxels left over at its end attend to its last
    ``patch_size`` voxels, and an item that is shorter than a patch attends within itself.

    Args:
        query: A sparse tensor with ``C`` channels.
        key: A sparse tensor with ``C`` channels, on the same coordinates.
        value: A sparse tensor with ``C'`` channels, on the same coordinates.
        num_heads: The number of heads. It must divide the channels of the query and of the value.
        patch_size: The number of voxels in a patch.
        order: ``"z"``, ``"z-trans"``, ``"hilbert"`` or ``"hilbert-trans"``.
        scale: Multiplies the scores. The default is one over the square root of a head's width.
        position_bias: A ``(D·(2R + 1), num_heads)`` table, which can be learned. For each axis
            ``a``, a score gains row ``a·(2R + 1) + R + offset``, where the offset is the query's
            coordinate less the key's, clamped to ``±R``.
        dropout: The probability of zeroing each attention weight, by MLX's global random state.

    Returns:
        A tensor with ``C'`` channels, and the coordinates, row order and dtype of ``query``.
    """
    _require_same_rows(query=query, key=key)
    _require_same_rows(key=key, value=value)
    require_choice(order, get_args(Order), "order")
    require_probability(dropout, "dropout")
    if position_bias is not None:
        require_array(position_bias, "position_bias")
        require_float(position_bias, "position_bias")
        shape, ndim = position_bias.shape, query.ndim
        if shape[1:] != (num_heads,) or shape[0] % (2 * ndim) != ndim:
            raise ValueError(
                f"position_bias has shape {shape}; for {ndim} axes and offsets of up to R cells, "
                f"pass shape ({ndim}·(2R + 1), {num_heads})."
            )
    groups = patch_groups(layout_of(query), order, positive_count(patch_size, "patch_size"))
    options = (num_heads, scale, position_bias, dropout)
    return grouped_attention(groups, query, key.feats, value.feats, *options)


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
        groups = layout.geometry.cached(token_groups, items, length, None)
    else:
        require_array(mask, "mask")
        if mask.shape != (items, length) or mask.dtype != mx.bool_:
            raise ValueError(
                f"mask must be boolean with shape {(items, length)}, one value a token; got "
                f"{mask.dtype} with shape {mask.shape}."
            )
        groups = token_groups(layout.geometry, items, length, mask)
    return grouped_attention(
        groups, query, key.flatten(0, 1), value.flatten(0, 1), num_heads, scale
    )
