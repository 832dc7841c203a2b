"""The residual sparse U-Net of Choy, Gwak and Savarese (CVPR 2019), and its published sizes."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from mlx_lattice import nn
from mlx_lattice.core import SparseTensor
from mlx_lattice.engine.checks import require_choice
from mlx_lattice.models.blocks import BasicBlock, Bottleneck, Unit
from mlx_lattice.models.ordering import in_preferred_order
from mlx_lattice.nn.module import Module

__all__ = [
    "MinkUNet",
    "MinkUNet14",
    "MinkUNet14A",
    "MinkUNet14B",
    "MinkUNet14C",
    "MinkUNet14D",
    "MinkUNet18",
    "MinkUNet18A",
    "MinkUNet18B",
    "MinkUNet18D",
    "MinkUNet34",
    "MinkUNet34A",
    "MinkUNet34B",
    "MinkUNet34C",
    "MinkUNet50",
    "MinkUNet101",
]

_MOST_LAYERS = 1000
_BLOCKS: dict[str, Any] = {"basic": BasicBlock, "bottleneck": Bottleneck}


class MinkUNet(Module):
    """A residual sparse U-Net, which gives class scores for each voxel of its input.

    A submanifold stem is followed by stages that halve the resolution, and by as many that double
    it and take in a skip connection. The result is a tensor of ``num_classes`` logits on the
    input's coordinates. Norms, residual sums and activations run fused.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        planes: The width of each stage, those of the encoder first. There must be an even number.
        layers: The number of residual blocks, as one int or one for each stage.
        block: ``"basic"``, or ``"bottleneck"``, whose output is four times as wide as its planes.
        stem_channels: The width of the stem.
        stem_kernel_size: The odd kernel size of the stem.
        ndim: The number of spatial axes, ``D``.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        planes: Sequence[int] = (32, 64, 128, 256, 256, 128, 96, 96),
        layers: int | Sequence[int] = 2,
        block: Literal["basic", "bottleneck"] = "basic",
        stem_channels: int = 32,
        stem_kernel_size: int = 5,
        ndim: int = 3,
    ) -> None:
        super().__init__()
        require_choice(block, tuple(_BLOCKS), "block")
        counts = [layers] * len(planes) if isinstance(layers, int) else list(layers)
        if not planes or len(planes) % 2 or len(counts) != len(planes) or min(counts) < 1:
            raise ValueError(
                f"planes is {planes} and layers is {layers}; give an even number of planes, and "
                f"at least one layer for each."
            )
        if max(counts) > _MOST_LAYERS:
            raise ValueError(f"layers is {layers}; a stage takes at most {_MOST_LAYERS} blocks.")
        self.in_channels, self.num_classes, self.ndim = in_channels, num_classes, ndim
        self.planes, self.layers, self.block = tuple(planes), tuple(counts), block
        self.stem_channels, self.stem_kernel_size = stem_channels, stem_kernel_size

        def stage(index: int, channels: int) -> list[Module]:
            blocks = []
            for _ in range(counts[index]):
                blocks.append(_BLOCKS[block](channels, planes[index], ndim=ndim))
                channels = blocks[-1].out_channels
            return blocks

        stem = nn.SubmConvNd(
            in_channels, stem_channels, ndim=ndim, kernel_size=stem_kernel_size, bias=False
        )
        self.stem = Unit(stem)
        self.down, self.encoder, self.up, self.decoder = [], [], [], []
        halving: dict[str, Any] = {"ndim": ndim, "kernel_size": 2, "stride": 2, "bias": False}
        width, skips = stem_channels, []
        for index in range(self._levels):
            skips.append(width)
            self.down.append(Unit(nn.ConvNd(width, width, **halving)))
            self.encoder.append(stage(index, width))
            width = self.encoder[-1][-1].out_channels
        for index in range(self._levels, len(planes)):
            self.up.append(Unit(nn.ConvTransposeNd(width, planes[index], **halving)))
            self.decoder.append(stage(index, planes[index] + skips.pop()))
            width = self.decoder[-1][-1].out_channels
        self.head = nn.Linear(width, num_classes)

    @property
    def _levels(self) -> int:
        return len(self.planes) // 2

    @property
    def config(self) -> dict[str, Any]:
        """JSON-ready arguments from which ``MinkUNet(**config)`` builds this architecture."""
        names = ("in_channels", "num_classes", "block", "stem_channels", "stem_kernel_size", "ndim")
        sizes = {"planes": list(self.planes), "layers": list(self.layers)}
        return {name: getattr(self, name) for name in names} | sizes

    @property
    def stride(self) -> int:
        """The size of the coarsest cell. Moving the input by a multiple of it moves the output."""
        return 2**self._levels

    @property
    def receptive_radius(self) -> int:
        """No output depends on an input more than this many cells away on any axis."""
        cells = [2**level for level in (*range(1, self._levels + 1), *range(self._levels)[::-1])]
        reach = sum(count * cell for count, cell in zip(self.layers, cells, strict=True))
        per_block = 2 if self.block == "basic" else 1
        return self.stem_kernel_size // 2 + per_block * reach + self.stride - 1

    def _features(self, x: SparseTensor) -> SparseTensor:
        x, skips = self.stem(x), []
        for down, blocks in zip(self.down, self.encoder, strict=True):
            skips.append(x)
            x = down(x)
            for block in blocks:
                x = block(x)
        for up, blocks in zip(self.up, self.decoder, strict=True):
            x = blocks[0](up(x), skips.pop())
            for block in blocks[1:]:
                x = block(x)
        return x

    @in_preferred_order
    def features(self, x: SparseTensor) -> SparseTensor:
        """Run every layer but the last, which turns these features into class scores.

        Args:
            x: A tensor with ``in_channels`` channels.
        """
        return self._features(x)

    @in_preferred_order
    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self.head(self._features(x))


class _Published(MinkUNet):
    _preset: ClassVar[dict[str, Any]]

    def __init__(self, in_channels: int, num_classes: int, **options: Any) -> None:
        super().__init__(in_channels, num_classes, **self._preset | options)


class MinkUNet14(_Published):
    """A `MinkUNet` with one basic block in each of its eight stages.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset: ClassVar = {"layers": 1}


class MinkUNet18(_Published):
    """A `MinkUNet` with two basic blocks in each of its eight stages.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset: ClassVar = {"layers": 2}


class MinkUNet34(_Published):
    """A `MinkUNet` with 2, 3, 4 and 6 basic blocks in the encoder, and two in each later stage.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset: ClassVar = {"layers": (2, 3, 4, 6, 2, 2, 2, 2)}


class MinkUNet50(_Published):
    """A `MinkUNet` with 2, 3, 4 and 6 bottleneck blocks in the encoder, and two in later stages.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset: ClassVar = {"layers": (2, 3, 4, 6, 2, 2, 2, 2), "block": "bottleneck"}


class MinkUNet101(_Published):
    """A `MinkUNet` with 2, 3, 4 and 23 bottleneck blocks in the encoder, and two in later stages.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset: ClassVar = {"layers": (2, 3, 4, 23, 2, 2, 2, 2), "block": "bottleneck"}


class MinkUNet14A(MinkUNet14):
    """A `MinkUNet14` whose decoder stages are 128, 128, 96 and 96 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet14._preset | {"planes": (32, 64, 128, 256, 128, 128, 96, 96)}


class MinkUNet14B(MinkUNet14):
    """A `MinkUNet14` whose decoder stages are 128, 128, 128 and 128 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet14._preset | {"planes": (32, 64, 128, 256, 128, 128, 128, 128)}


class MinkUNet14C(MinkUNet14):
    """A `MinkUNet14` whose decoder stages are 192, 192, 128 and 128 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet14._preset | {"planes": (32, 64, 128, 256, 192, 192, 128, 128)}


class MinkUNet14D(MinkUNet14):
    """A `MinkUNet14` whose decoder stages are 384, 384, 384 and 384 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet14._preset | {"planes": (32, 64, 128, 256, 384, 384, 384, 384)}


class MinkUNet18A(MinkUNet18):
    """A `MinkUNet18` whose decoder stages are 128, 128, 96 and 96 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet18._preset | {"planes": (32, 64, 128, 256, 128, 128, 96, 96)}


class MinkUNet18B(MinkUNet18):
    """A `MinkUNet18` whose decoder stages are 128, 128, 128 and 128 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet18._preset | {"planes": (32, 64, 128, 256, 128, 128, 128, 128)}


class MinkUNet18D(MinkUNet18):
    """A `MinkUNet18` whose decoder stages are 384, 384, 384 and 384 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet18._preset | {"planes": (32, 64, 128, 256, 384, 384, 384, 384)}


class MinkUNet34A(MinkUNet34):
    """A `MinkUNet34` whose decoder stages are 256, 128, 64 and 64 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet34._preset | {"planes": (32, 64, 128, 256, 256, 128, 64, 64)}


class MinkUNet34B(MinkUNet34):
    """A `MinkUNet34` whose decoder stages are 256, 128, 64 and 32 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet34._preset | {"planes": (32, 64, 128, 256, 256, 128, 64, 32)}


class MinkUNet34C(MinkUNet34):
    """A `MinkUNet34` whose decoder stages are 256, 128, 96 and 96 channels wide.

    Args:
        in_channels: The number of input channels.
        num_classes: The number of scores for each voxel.
        **options: Other arguments of `MinkUNet`, which override this size's.
    """

    _preset = MinkUNet34._preset | {"planes": (32, 64, 128, 256, 256, 128, 96, 96)}
