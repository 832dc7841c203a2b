"""Attention modules. Their parameters are named as in ``mlx.nn.MultiHeadAttention``."""

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.core.tensor import SparseTensor
from mlx_lattice.engine.checks import PerAxis, head_width, require_array
from mlx_lattice.nn.feature import Linear
from mlx_lattice.nn.module import Module

__all__ = ["CrossAttention", "RotaryEmbedding", "SelfAttention", "SinusoidalEmbedding"]


class RotaryEmbedding(Module):
    """`rotary_embedding` as a module."""

    def __init__(self, num_heads: int = 1, *, base: float = 1e4) -> None:
        super().__init__()
        self.num_heads, self.base = num_heads, base

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return ops.rotary_embedding(x, num_heads=self.num_heads, base=self.base)


class SinusoidalEmbedding(Module):
    """Adds `sinusoidal_embedding` to the features."""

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
    """`sparse_attention` of a tensor to itself, between linear projections.

    Args:
        dims: Channels in and out.
        num_heads: It must divide ``dims``.
        window_size: Attend within windows of this many cells; by default within each batch item.
        shift: Moves the windows.
        rotary: Apply `rotary_embedding` to queries and keys.
        bias: Whether the projections have one.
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


class CrossAttention(_Projections):
    """`cross_attention` between linear projections.

    Call it with a tensor, ``(B, T, token_dims)`` tokens and, if some of those are padding, a
    ``(B, T)`` mask that is true on the others.

    Args:
        dims: Channels in and out.
        num_heads: It must divide ``dims``.
        token_dims: Channels of the tokens; ``dims`` by default.
        bias: Whether the projections have one.
    """

    def __init__(
        self, dims: int, num_heads: int, *, token_dims: int | None = None, bias: bool = True
    ) -> None:
        super().__init__(dims, num_heads, dims if token_dims is None else token_dims, bias)

    def __call__(
        self, x: SparseTensor, tokens: mx.array, mask: mx.array | None = None
    ) -> SparseTensor:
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
