"""The sizes of network that training offers, and what they cost."""

from typing import Any

from mlx_lattice.models import MinkUNet

_SHALLOW = {"layers": 1, "stem_channels": 16, "stem_kernel_size": 3}
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {**_SHALLOW, "planes": (16, 32, 32, 16)},
    "small": {**_SHALLOW, "planes": (32, 32, 64, 32, 32, 16)},
    "medium": {"layers": 1, "planes": (32, 64, 96, 128, 96, 64, 48, 32)},
    "large": {},
}
MODEL_SIZES = tuple(_SIZES)


def build_network(size: str, in_channels: int, num_classes: int) -> MinkUNet:
    """Build an untrained U-Net of one of the sizes that ``train`` offers.

    Args:
        size: ``tiny``, ``small``, ``medium`` or ``large``, which is MinkUNet18.
        in_channels: The total width of the features.
        num_classes: The number of output channels.
    """
    if size not in _SIZES:
        raise ValueError(f"size is {size!r}; use one of {', '.join(MODEL_SIZES)}.")
    return MinkUNet(in_channels, num_classes, **_SIZES[size])


def with_new_head(network: MinkUNet, num_classes: int) -> MinkUNet:
    """A network that shares every layer of this one but the last."""
    fresh = MinkUNet(**{**network.config, "num_classes": num_classes})
    fresh.update_modules({k: v for k, v in network.children().items() if k != "head"})
    return fresh


def bytes_per_voxel(network: MinkUNet) -> int:
    """The peak memory of inference, for each input voxel."""
    widest = max(network.stem_channels, network.decoder[-1][-1].out_channels)
    # Words for the neighbour tables, and for the activations that are alive at once.
    return 4 * (network.stem_kernel_size**3 + 60 + 6 * widest + 2 * network.num_classes)
