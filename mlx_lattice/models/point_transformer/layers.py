"""The layers of Point Transformer V3. Their attributes are named as in published checkpoints."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice import backend, nn, ops
from mlx_lattice.backend import Epilogue, Groups
from mlx_lattice.core.tensor import SparseTensor, map_feats
from mlx_lattice.nn.module import Module
from mlx_lattice.ops.attention import grouped_attention

CONTEXT_CHANNELS = 256

MakeNorm = Callable[[int], Any]
"""From a number of channels to a norm."""


class Prompt(NamedTuple):
    """For prompt-driven norms: the number of the batch's data set, and its ``(1, 256)`` context."""

    condition: int
    context: mx.array | None


class PromptNorm(Module):
    """A norm for each of ``copies`` data sets, or one for all. A context may then modulate it."""

    def __init__(self, channels: int, make: MakeNorm, copies: int | None, adaptive: bool) -> None:
        super().__init__()
        self.norm = make(channels) if copies is None else [make(channels) for _ in range(copies)]
        if adaptive:
            self.modulation = [nn.SiLU(), nn.Linear(CONTEXT_CHANNELS, 2 * channels)]

    def __call__(self, x: SparseTensor, prompt: Prompt) -> SparseTensor:
        x = (self.norm[prompt.condition] if isinstance(self.norm, list) else self.norm)(x)
        if "modulation" not in self:
            return x
        shift, gain = through(self.modulation, prompt.context, prompt).reshape(2, -1)
        return map_feats(x, lambda feats: backend.channel_affine(feats, Epilogue(1 + gain, shift)))


def through(layers: Sequence[Any], x: Any, prompt: Prompt) -> Any:
    """Apply layers in turn."""
    for layer in layers:
        x = layer(x, prompt) if isinstance(layer, PromptNorm) else layer(x)
    return x


class Embedding(Module):
    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        conv = nn.SubmConv3d(in_channels, channels, kernel_size=5, bias=False)
        self.stem = {"conv": conv, "norm": norm(channels)}

    @ops.fused
    def __call__(self, x: SparseTensor, prompt: Prompt) -> SparseTensor:
        return ops.gelu(through([self.stem["conv"], self.stem["norm"]], x, prompt))


class Attention(Module):
    """With a ``reach``, it learns a bias for each offset of up to so many cells on each axis."""

    def __init__(
        self,
        channels: int,
        heads: int,
        *,
        bias: bool,
        scale: float | None,
        dropout: float,
        reach: int | None,
    ) -> None:
        super().__init__()
        self.heads, self.scale, self.dropout = heads, scale, dropout
        self.qkv, self.proj = nn.Linear(channels, 3 * channels, bias), nn.Linear(channels, channels)
        if reach is not None:
            self.rpe = {"rpe_table": mx.random.normal((3 * (2 * reach + 1), heads), scale=0.02)}

    def __call__(self, x: SparseTensor, patches: Groups) -> SparseTensor:
        query, key, value = backend.split(self.qkv(x).feats, 3)
        table = self.rpe["rpe_table"] if "rpe" in self else None
        options = (self.heads, self.scale, table, self.dropout if self.training else 0.0)
        return self.proj(grouped_attention(patches, x.replace(feats=query), key, value, *options))


class Mlp(Module):
    def __init__(self, channels: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(channels, hidden), nn.Linear(hidden, channels)
        self.drop = nn.Dropout(dropout)

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self.fc2(self.drop(ops.gelu(self.fc1(x))))


class Block(Module):
    """Three residual branches: a convolution that encodes position, attention, and an MLP."""

    def __init__(
        self,
        channels: int,
        attention: Attention,
        norm: MakeNorm,
        *,
        hidden: int,
        dropout: float,
        drop_path: float,
        pre_norm: bool,
    ) -> None:
        super().__init__()
        self.cpe = [
            nn.SubmConv3d(channels, channels),
            nn.Linear(channels, channels),
            norm(channels),
        ]
        self.norm1, self.attn = [norm(channels)], attention
        self.norm2, self.mlp = [norm(channels)], [Mlp(channels, hidden, dropout)]
        self.drop, self.drop_path = nn.Dropout(dropout), nn.DropPath(drop_path)
        self.pre_norm = pre_norm

    @ops.fused
    def __call__(
        self, x: SparseTensor, patches: Groups, prompt: Prompt, placed: SparseTensor | None = None
    ) -> SparseTensor:
        """``placed`` is what the convolution reads, if that is not ``x``."""
        x = x + through(self.cpe, x if placed is None else placed, prompt)
        for norm, branch in (
            (self.norm1, lambda y: self.attn(y, patches)),
            (self.norm2, self.mlp[0]),
        ):
            x = x + self.drop_path(
                self.drop(branch(through(norm, x, prompt) if self.pre_norm else x))
            )
            x = x if self.pre_norm else through(norm, x, prompt)
        return x


class Down(Module):
    def __init__(self, in_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.proj, self.norm = nn.Linear(in_channels, channels), [norm(channels)]

    def __call__(self, x: SparseTensor, stride: int, prompt: Prompt) -> SparseTensor:
        return ops.gelu(through(self.norm, ops.grid_pool(self.proj(x), stride), prompt))


class Up(Module):
    def __init__(self, in_channels: int, skip_channels: int, channels: int, norm: MakeNorm) -> None:
        super().__init__()
        self.proj = [nn.Linear(in_channels, channels), norm(channels)]
        self.proj_skip = [nn.Linear(skip_channels, channels), norm(channels)]

    @ops.fused
    def __call__(
        self, x: SparseTensor, skip: SparseTensor, prompt: Prompt
    ) -> tuple[SparseTensor, SparseTensor]:
        """The sum of both projections at the level of ``skip``, and that of ``skip`` alone."""
        skip = ops.gelu(through(self.proj_skip, skip, prompt))
        return skip + ops.grid_unpool(ops.gelu(through(self.proj, x, prompt)), skip), skip
