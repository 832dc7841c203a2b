"""Attention modules. Their parameters are named as in ``mlx.nn.MultiHeadAttention``."""

from typing import get_args

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.backend.primitives.morton import Order
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.engine.checks import (
    PerAxis,
    head_width,
    positive_count,
    require_array,
    require_choice,
    require_probability,
)
from mlx_lattice.nn.feature import Linear
from mlx_lattice.nn.module import Module

__all__ = [
    "CrossAttention",
    "PatchAttention",
    "RotaryEmbedding",
    "SelfAttention",
    "SinusoidalEmbedding",
]


class RotaryEmbedding(Module):
    """Rotates queries or keys by their coordinates, so that attention sees relative positions.

    It has no parameters. `mlx_lattice.ops.rotary_embedding` gives the angles.

    Args:
        num_heads: The number of heads. Each needs at least two channels for each spatial axis.
        base: The frequencies fall from 1 towards ``1 / base`` radians a cell.
    """

    def __init__(self, num_heads: int = 1, *, base: float = 1e4) -> None:
        super().__init__()
        self.num_heads, self.base = num_heads, base

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.rotary_embedding(x, num_heads=self.num_heads, base=self.base)


class SinusoidalEmbedding(Module):
    """Adds sines and cosines of each voxel's coordinates to its features.

    It has no parameters, and needs at least two channels for each spatial axis.
    `mlx_lattice.ops.sinusoidal_embedding` gives their order.

    Args:
        base: The frequencies fall from 1 towards ``1 / base`` radians a cell.
    """

    def __init__(self, *, base: float = 1e4) -> None:
        super().__init__()
        self.base = base

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return x + ops.sinusoidal_embedding(x, base=self.base)


class _Projections(Module):
    def __init__(self, dims: int, num_heads: int, key_dims: int, bias: bool) -> None:
        super().__init__()
        head_width(dims, num_heads, "dims")
        self.num_heads = num_heads
        self.query_proj, self.out_proj = Linear(dims, dims, bias), Linear(dims, dims, bias)
        self.key_proj, self.value_proj = Linear(key_dims, dims, bias), Linear(key_dims, dims, bias)


class SelfAttention(_Projections):
    """Multi-head attention among the voxels of each batch item, or of each window in it.

    The result has the input's coordinates, and memory is linear in the number of voxels. The
    projections are named as in ``mlx.nn.MultiHeadAttention``.

    Args:
        dims: The number of input and output channels.
        num_heads: The number of heads. It must divide ``dims``.
        window_size: Attend only within windows of this many cells. Two voxels meet when
            ``floor((coords + shift) / window_size)`` is equal.
        shift: Moves the windows. Alternate between 0 and ``window_size // 2`` to connect them.
        rotary: Whether to apply a `RotaryEmbedding` to the queries and keys.
        bias: Whether the four projections have a bias.
    """

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        window_size: PerAxis | None = None,
        shift: PerAxis = 0,
        rotary: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__(dims, num_heads, dims, bias)
        self.window_size, self.shift = window_size, shift
        self.rope = RotaryEmbedding(num_heads) if rotary else None

    def __call__(self, x: SparseTensor) -> SparseTensor:
        query, key = self.query_proj(x), self.key_proj(x)
        if self.rope is not None:
            query, key = self.rope(query), self.rope(key)
        attended = ops.sparse_attention(
            query,
            key,
            self.value_proj(x),
            num_heads=self.num_heads,
            window_size=self.window_size,
            shift=self.shift,
        )
        return self.out_proj(attended)


class PatchAttention(_Projections):
    """Multi-head attention within patches of voxels that follow one another along a curve.

    This is the attention of Point Transformer V3; `mlx_lattice.ops.patch_attention` says how the
    patches are cut. The result has the input's coordinates and row order. The projections are named
    as in ``mlx.nn.MultiHeadAttention``.

    Args:
        dims: The number of input and output channels.
        num_heads: The number of heads. It must divide ``dims``.
        patch_size: The number of voxels in a patch.
        order: ``"z"``, ``"z-trans"``, ``"hilbert"`` or ``"hilbert-trans"``. Change it from layer to
            layer to connect the patches.
        dropout: In training, the probability of zeroing each attention weight.
        bias: Whether the four projections have a bias.
    """

    def __init__(
        self,
        dims: int,
        num_heads: int,
        *,
        patch_size: int = 1024,
        order: Order = "z",
        dropout: float = 0.0,
        bias: bool = True,
    ) -> None:
        super().__init__(dims, num_heads, dims, bias)
        require_choice(order, get_args(Order), "order")
        require_probability(dropout, "dropout")
        self.patch_size = positive_count(patch_size, "patch_size")
        self.order, self.dropout = order, dropout

    def __call__(self, x: SparseTensor) -> SparseTensor:
        attended = ops.patch_attention(
            self.query_proj(x),
            self.key_proj(x),
            self.value_proj(x),
            num_heads=self.num_heads,
            patch_size=self.patch_size,
            order=self.order,
            dropout=self.dropout if self.training else 0.0,
        )
        return self.out_proj(attended)


class CrossAttention(_Projections):
    """Multi-head attention from each voxel to the tokens of its batch item, such as a text's.

    Call it as ``layer(x, tokens, mask)``. The result has the coordinates of ``x``. The projections
    are named as in ``mlx.nn.MultiHeadAttention``.

    Args:
        dims: The number of input and output channels.
        num_heads: The number of heads. It must divide ``dims``.
        token_dims: The number of channels of a token. The default is ``dims``.
        bias: Whether the four projections have a bias.
    """

    def __init__(
        self, dims: int, num_heads: int, *, token_dims: int | None = None, bias: bool = True
    ) -> None:
        super().__init__(dims, num_heads, dims if token_dims is None else token_dims, bias)

    def __call__(
        self, x: SparseTensor, tokens: mx.array, mask: mx.array | None = None
    ) -> SparseTensor:
        """Attend.

        Args:
            x: A sparse tensor with ``dims`` channels and ``B`` batch items.
            tokens: A ``(B, T, token_dims)`` array.
            mask: ``(B, T)`` bool, true on the tokens that count. The default is all.
        """
        query = self.query_proj(x)
        require_array(tokens, "tokens")
        if tokens.ndim != 3:
            raise ValueError(f"tokens must have shape (B, T, token_dims), got {tokens.shape}.")
        if isinstance(mask, mx.array) and mask.shape == tokens.shape[:2]:
            # Padding must not reach the projections' gradients.
            tokens = mx.where(mask[..., None], tokens, 0)
        rows = tokens.flatten(0, 1).astype(x.dtype)
        key, value = (
            project(rows).reshape(*tokens.shape[:2], query.channels)
            for project in (self.key_proj, self.value_proj)
        )
        attended = ops.cross_attention(query, key, value, num_heads=self.num_heads, mask=mask)
        return self.out_proj(attended)
