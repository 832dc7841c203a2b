"""MinkowskiEngine's published U-Nets, whose layers have other names than ours."""

import re

from mlx_lattice import models
from mlx_lattice.models import MinkUNet

ARCHITECTURES: tuple[str, ...] = tuple(
    sorted(
        (name for name in models.__all__ if re.fullmatch(r"MinkUNet\d+[A-Z]?", name)),
        key=lambda name: (int(re.sub(r"\D", "", name)), name),
    )
)
"""The names that `convert_minkunet` takes."""

STEM = "conv0p1s1"


def build_architecture(
    name: str, in_channels: int, num_classes: int, stem_kernel_size: int
) -> MinkUNet:
    """An untrained network, by one of the names in `ARCHITECTURES` in any letter case."""
    known = {each.lower(): each for each in ARCHITECTURES}
    if name.lower() not in known:
        raise ValueError(f"The architecture {name!r} is unknown; use {', '.join(ARCHITECTURES)}.")
    architecture = getattr(models, known[name.lower()])
    return architecture(in_channels, num_classes, stem_kernel_size=stem_kernel_size)


def minkunet_names(network: MinkUNet) -> dict[str, str]:
    """Our name for each of MinkowskiEngine's modules."""
    levels = len(network.down)
    names = {STEM: "stem.conv", "bn0": "stem.norm", "final": "head"}
    for level in range(levels):
        up = levels + level
        names[f"conv{level + 1}p{2**level}s2"] = f"down.{level}.conv"
        names[f"bn{level + 1}"] = f"down.{level}.norm"
        names[f"convtr{up}p{2 ** (levels - level)}s2"] = f"up.{level}.conv"
        names[f"bntr{up}"] = f"up.{level}.norm"
        for number, stage in ((level + 1, f"encoder.{level}"), (up + 1, f"decoder.{level}")):
            names[f"block{number}"] = stage
            names[f"block{number}.0.downsample.0"] = f"{stage}.0.shortcut.conv"
            names[f"block{number}.0.downsample.1"] = f"{stage}.0.shortcut.norm"
    return names
