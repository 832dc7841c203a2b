"""Encodings of a tensor's coordinates, in its own cells."""

import math

import mlx.core as mx
import numpy as np

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, map_feats
from mlx_lattice.engine.checks import head_width, require_feats_fit, require_float
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.hooks import interceptable

__all__ = ["rotary_embedding", "sinusoidal_embedding"]


def _waves(geometry: Geometry, count: int, base: float) -> tuple[mx.array, mx.array]:
    # In 64-bit fractions of a turn the product wraps exactly, however large the coordinate.
    turns = base ** (-np.arange(count) / count) / math.tau
    steps = mx.array((turns * 2.0**64).astype(np.uint64))
    phases = geometry.rows[:, 1:, None].astype(mx.int64).astype(mx.uint64) * steps
    angles = (phases >> 32).astype(mx.int32).astype(mx.float32) * (math.tau / 2**32)
    return mx.sin(angles), mx.cos(angles)


def _waves_for(x: SparseTensor, width: int, base: float, name: str) -> tuple[mx.array, mx.array]:
    """``(N, D, width // 2D)`` sines and cosines, cached with the coordinates."""
    if not hasattr(width, "__index__") or width < 2 * x.ndim:
        raise ValueError(
            f"{name} is {width!r}; {x.ndim} axes need an int of at least {2 * x.ndim}, for a sine "
            f"and a cosine of each."
        )
    require_feats_fit(x.capacity, width, 32)
    if not 1 <= base < math.inf:
        raise ValueError(f"base is {base!r}; it must be at least 1.")
    return layout_of(x).geometry.cached(_waves, width // (2 * x.ndim), base)


@interceptable
def sinusoidal_embedding(
    x: SparseTensor, dims: int | None = None, *, base: float = 1e4
) -> SparseTensor:
    """Encode each voxel's coordinates as sines and cosines, to be added to its features.

    There are ``F = dims // (2·D)`` frequencies, ``base ** (-f / F)``. Each axis in turn gets ``F``
    sines and then ``F`` cosines, and channels left over are 0.

    Args:
        x: A sparse tensor, whose own cells are the unit.
        dims: The number of channels, at least ``2·D``. The default is that of ``x``.
        base: The frequencies fall from 1 towards ``1 / base`` radians a cell.

    Returns:
        A tensor with ``dims`` channels, and the coordinates and dtype of ``x``.
    """
    layout_of(x)
    require_float(x)
    dims = x.channels if dims is None else dims
    table = mx.concatenate(list(_waves_for(x, dims, base, "dims")), axis=2).flatten(1)
    table = mx.pad(table.astype(x.dtype), [(0, 0), (0, dims - table.shape[1])])
    return map_feats(x, lambda _: table)


@interceptable
def rotary_embedding(x: SparseTensor, *, num_heads: int = 1, base: float = 1e4) -> SparseTensor:
    """Rotate queries or keys by their coordinates, so that attention sees relative positions.

    Each head's channels form adjacent pairs. With ``F = head width // (2·D)``, pair ``a·F + f``
    turns by ``coordinate[a] · base ** (-f / F)`` radians. Channels left over are unchanged.

    Args:
        x: The queries or the keys, whose own cells are the unit.
        num_heads: The number of heads. Each needs at least ``2·D`` channels.
        base: The frequencies fall from 1 towards ``1 / base`` radians a cell.

    Returns:
        A tensor that shares the coordinates and cached kernel maps of ``x``.
    """
    layout_of(x)
    require_float(x)
    width = head_width(x.channels, num_heads, "x")
    sin, cos = (w.flatten(1)[:, None] for w in _waves_for(x, width, base, "The width of a head"))
    turned = 2 * sin.shape[2]

    def rotate(feats: mx.array) -> mx.array:
        heads = feats.reshape(x.capacity, num_heads, width)
        pairs = heads[..., :turned].astype(backend.accumulator(x.dtype))
        even, odd = pairs[..., ::2], pairs[..., 1::2]
        pairs = mx.stack([even * cos - odd * sin, even * sin + odd * cos], axis=3)
        return mx.concatenate([pairs.flatten(2).astype(x.dtype), heads[..., turned:]], 2).flatten(1)

    return map_feats(x, rotate)
