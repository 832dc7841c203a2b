"""Finding Point Transformer V3's weights in a checkpoint of Pointcept."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import mlx.nn
from mlx.utils import tree_flatten

from mlx_lattice._util.checkpoints import Checkpoint, read_checkpoint

STEM = "embedding.stem.conv.weight"


def read_backbone(checkpoint: Checkpoint, prefix: str | None) -> dict[str, mx.array]:
    """The network's own tensors, without their prefix, and without those of a head beside it."""
    tensors = read_checkpoint(checkpoint)
    found = [name.removesuffix(STEM) for name in tensors if f".{name}".endswith(f".{STEM}")]
    # Reading has already removed the prefix of data-parallel training.
    wanted = (
        None if prefix is None else f"{prefix.rstrip('.')}.".removeprefix("module.").lstrip(".")
    )
    chosen = [each for each in found if wanted in (None, each)]
    if not found:
        raise ValueError(
            f"The checkpoint holds no Point Transformer V3: no key ends with {STEM!r}. Its keys "
            f"start with {list(tensors)[:3]}."
        )
    if len(chosen) != 1:
        raise ValueError(
            f"prefix is {prefix!r}, and the checkpoint has networks under {found}; pass one."
        )
    starts = tuple(f"{chosen[0]}{part}." for part in ("embedding", "enc", "dec"))
    return {
        name.removeprefix(chosen[0]): tensor
        for name, tensor in tensors.items()
        if name.startswith(starts) and not name.endswith(".num_batches_tracked")
    }


def require_fit(model: mlx.nn.Module, tensors: Mapping[str, mx.array]) -> None:
    """Refuse tensors that are not exactly the model's."""
    named: Any = tree_flatten(model.parameters())
    shapes = {name: value.shape for name, value in named}
    faults = [
        f"{name} has shape {tensors[name].shape}, not {shape}"
        if name in tensors
        else f"{name} is missing"
        for name, shape in shapes.items()
        if name not in tensors or tensors[name].shape != shape
    ]
    faults += [f"{name} has no place" for name in tensors if name not in shapes]
    if faults:
        others = f"; and {len(faults) - 4} more" if len(faults) > 4 else ""
        raise ValueError(
            f"The checkpoint does not fit these arguments: {'; '.join(faults[:4])}{others}. Pass "
            f"those that it was trained with, which are model.backbone in Pointcept's config.py."
        )
