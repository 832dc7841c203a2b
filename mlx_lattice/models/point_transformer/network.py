"""The network as a whole."""

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, Self, get_args

import mlx.core as mx
import numpy as np

from mlx_lattice import nn
from mlx_lattice._util.checkpoints import Checkpoint
from mlx_lattice.backend.primitives.morton import Order
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import (
    positive_count,
    require_choice,
    require_float,
    require_probability,
)
from mlx_lattice.models.point_transformer.checkpoints import STEM, read_backbone, require_fit
from mlx_lattice.models.point_transformer.layers import (
    CONTEXT_CHANNELS,
    Attention,
    Block,
    Down,
    Embedding,
    MakeNorm,
    Prompt,
    PromptNorm,
    Up,
)
from mlx_lattice.models.point_transformer.levels import Level, corner_of, moved, pooling_stride
from mlx_lattice.nn.module import Module

__all__ = ["PointTransformerV3"]

_PER_STAGE = ("depths", "channels", "num_head", "patch_size")


def _counts(settings: SimpleNamespace, name: str, length: int | None) -> tuple[int, ...]:
    values, least = getattr(settings, name), 0 if name.endswith("depths") else 1
    listed: list[Any] = list(values) if isinstance(values, Sequence | np.ndarray) else [None]
    if not all(hasattr(value, "__index__") and value >= least for value in listed):
        raise ValueError(f"{name} is {values!r}; pass a sequence of ints of at least {least}.")
    if len(listed) != (max(len(listed), 1) if length is None else length):
        raise ValueError(
            f"{name} is {values!r}; enc_depths has {len(settings.enc_depths)} stages, so pass "
            f"{length or 'some'} values."
        )
    return tuple(map(int, listed))


def _check(settings: SimpleNamespace) -> None:
    """Refuse what cannot work, and turn sequences into tuples."""
    stages = len(_counts(settings, "enc_depths", None))
    settings.stride = _counts(settings, "stride", stages - 1)
    for half, length in [("enc", stages), ("dec", stages - 1)][: 1 if settings.cls_mode else 2]:
        values = [_counts(settings, f"{half}_{name}", length) for name in _PER_STAGE]
        vars(settings).update(zip((f"{half}_{name}" for name in _PER_STAGE), values, strict=True))
        if any(channels % heads for channels, heads in zip(*values[1:3], strict=True)):
            raise ValueError(
                f"{half}_num_head is {values[2]}; it must divide {half}_channels, {values[1]}."
            )
    is_prompted = settings.pdnorm_bn or settings.pdnorm_ln
    for name in ("order", "pdnorm_conditions") if is_prompted else ("order",):
        value = getattr(settings, name)
        if not (isinstance(value, Sequence) and value):
            raise ValueError(f"{name} is {value!r}; pass one name or several.")
        setattr(settings, name, (value,) if isinstance(value, str) else tuple(value))
    for order in settings.order:
        require_choice(order, get_args(Order), "order")
    for name in ("attn_drop", "proj_drop", "drop_path"):
        require_probability(getattr(settings, name), name)
    positive_count(settings.in_channels, "in_channels")
    if not (isinstance(settings.mlp_ratio, int | float) and settings.mlp_ratio > 0):
        raise ValueError(f"mlp_ratio is {settings.mlp_ratio!r}; it must be a positive number.")
    if not isinstance(settings.qk_scale, int | float | None):
        raise ValueError(f"qk_scale is {settings.qk_scale!r}; pass a number, or None.")


def _batch_norm(channels: int, affine: bool = True) -> nn.BatchNorm:
    norm = nn.BatchNorm(channels, eps=1e-3, momentum=0.01, affine=affine)
    norm.unbiased = True
    return norm


def _norm(settings: SimpleNamespace, plain: Any, is_prompted: bool) -> MakeNorm:
    if not is_prompted:
        return plain
    make = functools.partial(plain, affine=settings.pdnorm_affine)
    copies = len(settings.pdnorm_conditions) if settings.pdnorm_decouple else None
    return lambda channels: PromptNorm(channels, make, copies, settings.pdnorm_adaptive)


def _blocks(settings: SimpleNamespace, half: str, stage: int) -> dict[str, Any]:
    depths, channels, heads, sizes = (getattr(settings, f"{half}_{name}") for name in _PER_STAGE)
    # The rates rise from the finest stage to the coarsest, so they fall along the decoder.
    rates = np.linspace(0, settings.drop_path, sum(depths))[sum(depths[:stage]) :][: depths[stage]]
    # In floating point, as published: 1,024 gives 31.
    reach = int((4 * sizes[stage]) ** (1 / 3) * 2) if settings.enable_rpe else None

    def block(rate: float) -> Block:
        attention = Attention(
            channels[stage],
            heads[stage],
            bias=settings.qkv_bias,
            scale=settings.qk_scale or None,
            dropout=settings.attn_drop,
            reach=reach,
        )
        return Block(
            channels[stage],
            attention,
            _norm(settings, nn.LayerNorm, settings.pdnorm_ln),
            hidden=int(channels[stage] * settings.mlp_ratio) or channels[stage],
            dropout=settings.proj_drop,
            drop_path=rate,
            pre_norm=settings.pre_norm,
        )

    ordered = rates.tolist()[:: 1 if half == "enc" else -1]
    return {f"block{number}": block(rate) for number, rate in enumerate(ordered)}


class PointTransformerV3(Module):
    """Point Transformer V3: a U-Net whose blocks attend within patches along space-filling curves.

    The arguments, their defaults and the parameters' names are those of its authors' code. It gives
    features and not scores, so put a `Linear` after it. The result has the input's coordinates and
    row order, and ``out_channels`` channels. It is deterministic in evaluation.

    Args:
        in_channels: The number of input channels.
        order: The curves that a stage's blocks take in turn, out of ``"z"``, ``"z-trans"``,
            ``"hilbert"`` and ``"hilbert-trans"``.
        stride: The factor by which each encoder stage but the first pools.
        enc_depths: The number of blocks in each encoder stage, the finest first.
        enc_channels: The width of each encoder stage.
        enc_num_head: The number of heads in each encoder stage.
        enc_patch_size: The number of voxels in a patch, in each encoder stage.
        dec_depths: The number of blocks in each decoder stage, the finest first.
        dec_channels: The width of each decoder stage.
        dec_num_head: The number of heads in each decoder stage.
        dec_patch_size: The number of voxels in a patch, in each decoder stage. With
            ``enable_flash``, it is at most that of the encoder at the same resolution.
        mlp_ratio: How many times wider than its block an MLP is.
        qkv_bias: Whether the projection to queries, keys and values has a bias.
        qk_scale: Multiplies the scores. The default is one over the square root of a head's width.
        attn_drop: In training, the probability of zeroing each attention weight.
        proj_drop: In training, the dropout after attention, and inside and after each MLP.
        drop_path: In training, the largest probability that a voxel skips a block's branch.
        pre_norm: Whether a block normalises before each branch, or else after each sum.
        shuffle_orders: Whether training shuffles the curves at each resolution.
        enable_rpe: Whether attention learns a bias for the offset between two voxels.
        enable_flash: What happens to a batch item that is shorter than a patch. If true, it attends
            within itself. If false, all items' patches shrink to its size. The kernel is the same.
        upcast_attention: Has no effect, since scores are always computed in float32.
        upcast_softmax: Has no effect, since the softmax is always computed in float32.
        cls_mode: Leave out the decoder, and return the coarsest encoder stage.
        pdnorm_bn: Whether the batch norms are prompt-driven, for training on several data sets.
        pdnorm_ln: Whether the layer norms are prompt-driven.
        pdnorm_decouple: Whether such a norm has a copy for each of ``pdnorm_conditions``.
        pdnorm_adaptive: Whether a context vector scales and shifts the result of such a norm.
        pdnorm_affine: Whether such a norm learns a scale and a shift of its own.
        pdnorm_conditions: The names of the data sets.
    """

    def __init__(
        self,
        in_channels: int = 6,
        order: str | Sequence[str] = ("z", "z-trans", "hilbert", "hilbert-trans"),
        stride: Sequence[int] = (2, 2, 2, 2),
        enc_depths: Sequence[int] = (2, 2, 2, 6, 2),
        enc_channels: Sequence[int] = (32, 64, 128, 256, 512),
        enc_num_head: Sequence[int] = (2, 4, 8, 16, 32),
        enc_patch_size: Sequence[int] = (1024, 1024, 1024, 1024, 1024),
        dec_depths: Sequence[int] = (2, 2, 2, 2),
        dec_channels: Sequence[int] = (64, 64, 128, 256),
        dec_num_head: Sequence[int] = (4, 4, 8, 16),
        dec_patch_size: Sequence[int] = (1024, 1024, 1024, 1024),
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        drop_path: float = 0.3,
        pre_norm: bool = True,
        shuffle_orders: bool = True,
        enable_rpe: bool = False,
        enable_flash: bool = True,
        upcast_attention: bool = False,
        upcast_softmax: bool = False,
        cls_mode: bool = False,
        pdnorm_bn: bool = False,
        pdnorm_ln: bool = False,
        pdnorm_decouple: bool = True,
        pdnorm_adaptive: bool = False,
        pdnorm_affine: bool = True,
        pdnorm_conditions: Sequence[str] = ("ScanNet", "S3DIS", "Structured3D"),
    ) -> None:
        arguments = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        super().__init__()
        self._settings = settings = SimpleNamespace(**arguments)
        _check(settings)
        norm, widths = _norm(settings, _batch_norm, pdnorm_bn), settings.enc_channels
        self.embedding = Embedding(in_channels, widths[0], norm)
        self.enc = {f"enc{stage}": _blocks(settings, "enc", stage) for stage in range(len(widths))}
        for stage, pair in enumerate(itertools.pairwise(widths), start=1):
            self.enc[f"enc{stage}"]["down"] = Down(pair[0], pair[1], norm)
        self.out_channels = widths[-1]
        if not cls_mode:
            self.dec = {}
            for stage, width in reversed(list(enumerate(settings.dec_channels))):
                up = Up(self.out_channels, widths[stage], width, norm)
                self.dec[f"dec{stage}"] = {"up": up, **_blocks(settings, "dec", stage)}
                self.out_channels = width

    @property
    def config(self) -> dict[str, Any]:
        """JSON-ready arguments from which ``PointTransformerV3(**config)`` builds this network."""
        settings = vars(self._settings).items()
        return {
            name: list(value) if isinstance(value, tuple) else value for name, value in settings
        }

    @classmethod
    def from_pretrained(cls, path: Checkpoint, *, prefix: str | None = None, **config: Any) -> Self:
        """Build the network with the weights of a checkpoint, in evaluation mode.

        Nothing that the file names is imported or run, and PyTorch need not be installed.

        Args:
            path: A ``.pth`` file as Pointcept saves it, a ``.safetensors`` or ``.npz`` file, or a
                loaded state dict. What lies beside the network, such as a head, is passed over.
            prefix: Where the network lies, such as ``"backbone"``, if the file holds several.
            **config: The arguments that it was trained with, if they are not the defaults.
                ``in_channels`` is read from the weights. Pointcept's ``type="PT-v3m1"`` is
                accepted, as is its other name for ``cls_mode``, ``enc_mode``.
        """
        require_choice(config.pop("type", "PT-v3m1"), ("PT-v3m1",), "type")
        if "enc_mode" in config:
            config.setdefault("cls_mode", config.pop("enc_mode"))
        tensors = read_backbone(path, prefix)
        config.setdefault("in_channels", tensors[STEM].shape[-1] if tensors[STEM].ndim else 1)
        model = cls(**config)
        if "dec" not in model:
            tensors = {name: each for name, each in tensors.items() if not name.startswith("dec.")}
        require_fit(model, tensors)
        model.load_weights(list(tensors.items()))
        model.eval()
        return model

    def _prompt(self, condition: str | None, context: mx.array | None) -> Prompt:
        settings, number = self._settings, 0
        is_prompted = settings.pdnorm_bn or settings.pdnorm_ln
        if is_prompted and settings.pdnorm_decouple:
            require_choice(condition, settings.pdnorm_conditions, "condition")
            number = settings.pdnorm_conditions.index(condition)
        if not (is_prompted and settings.pdnorm_adaptive):
            return Prompt(number, None)
        shapes = (CONTEXT_CHANNELS,), (1, CONTEXT_CHANNELS)
        if not isinstance(context, mx.array) or context.shape not in shapes:
            found = f"has shape {context.shape}" if isinstance(context, mx.array) else "is no array"
            raise ValueError(
                f"context {found}; with pdnorm_adaptive, pass one mx.array of shape {shapes[0]} "
                f"for the whole batch."
            )
        return Prompt(number, context.reshape(1, -1))

    def __call__(
        self, x: SparseTensor, *, condition: str | None = None, context: mx.array | None = None
    ) -> SparseTensor:
        """Compute each voxel's features.

        Args:
            x: A 3-D sparse tensor with ``in_channels`` channels. An axis that has negative
                coordinates is counted from the least of them.
            condition: For prompt-driven norms, the batch's data set out of ``pdnorm_conditions``.
            context: With ``pdnorm_adaptive``, a ``(256,)`` vector for the whole batch.
        """
        layout, settings = layout_of(x), self._settings
        require_float(x)
        if (x.ndim, x.channels) != (3, settings.in_channels):
            raise ValueError(
                f"x has {x.ndim} spatial axes and {x.channels} channels; this network takes 3 "
                f"axes, and in_channels is {settings.in_channels}."
            )
        prompt, corner = self._prompt(condition, context), corner_of(x)
        y = self._run(x if corner is None else moved(x, -corner, "to the origin"), prompt)
        if not settings.cls_mode:
            return wrap(layout, y.feats)
        return y if corner is None else moved(y, corner // (y.stride[0] // x.stride[0]), "back")

    def _run(self, x: SparseTensor, prompt: Prompt) -> SparseTensor:
        settings, skips = self._settings, []
        shuffled = self.training and settings.shuffle_orders
        x = self.embedding(x, prompt)
        for number, size in enumerate(settings.enc_patch_size):
            stage = self.enc[f"enc{number}"]
            if number:
                x = stage["down"](x, pooling_stride(x, settings.stride[number - 1]), prompt)
            level = Level(x, settings.order, shuffled=shuffled, flash=settings.enable_flash)
            for block in range(settings.enc_depths[number]):
                x = stage[f"block{block}"](x, level.patches(block, size), prompt)
            skips.append((x, level))
        for number in () if settings.cls_mode else reversed(range(len(skips) - 1)):
            stage, (skip, level) = self.dec[f"dec{number}"], skips[number]
            # As in the code that trained the published weights, the first block's convolution reads
            # the skip connection alone, and not its sum with the coarser stage.
            x, placed = stage["up"](x, skip, prompt)
            for block in range(settings.dec_depths[number]):
                patches = level.patches(block, settings.dec_patch_size[number])
                x = stage[f"block{block}"](x, patches, prompt, None if block else placed)
        return x
