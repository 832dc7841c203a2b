"""A network with everything that is needed to run it on a file."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation.data.features import Feature
from mlx_lattice.segmentation.data.labels import LabelScheme
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import Source


@dataclass(frozen=True, eq=False)
class SegmentationModel:
    """A network, with how to make its input and how to read its output.

    Attributes:
        network: The U-Net, float or quantised.
        voxel_size: A point lies in voxel ``floor(xyz / voxel_size)``.
        features: The input channels, in order.
        classes: The class that each output channel stands for.
        class_names: A name for each class, for tables and legends.
        unit: The length unit of ``voxel_size``.
        labels: How the training labels were read, and so how to score other files.
    """

    network: MinkUNet
    voxel_size: float
    features: tuple[Feature, ...]
    classes: tuple[int, ...]
    class_names: tuple[str, ...] | None = None
    unit: str = "metre"
    labels: LabelScheme = field(default_factory=LabelScheme)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))
        object.__setattr__(self, "classes", tuple(int(value) for value in self.classes))
        config = self.network.config
        if not (self.voxel_size > 0 and math.isfinite(self.voxel_size)):
            raise ValueError(f"voxel_size is {self.voxel_size}; it must be a positive number.")
        if config["ndim"] != 3:
            raise ValueError(f"The network has {config['ndim']} axes; point clouds have 3.")
        if self.in_channels != config["in_channels"]:
            raise ValueError(
                f"The features {', '.join(feature.name for feature in self.features)} make "
                f"{self.in_channels} channels, but the network takes {config['in_channels']}."
            )
        if not len(set(self.classes)) == len(self.classes) == config["num_classes"]:
            raise ValueError(
                f"The network has {config['num_classes']} outputs; give as many distinct "
                f"classes, not {list(self.classes)}."
            )
        if self.class_names is not None:
            object.__setattr__(self, "class_names", tuple(map(str, self.class_names)))
            if len(self.class_names) != len(self.classes):
                raise ValueError(
                    f"There are {len(self.class_names)} names for {len(self.classes)} classes."
                )

    @property
    def in_channels(self) -> int:
        """The total width of the features."""
        return sum(feature.width for feature in self.features)

    @property
    def names(self) -> dict[int, str]:
        """The name of each class that has one."""
        return {
            c: name for c, name in zip(self.classes, self.class_names or (), strict=False) if name
        }

    @property
    def nbytes(self) -> int:
        """The size of the weights in memory."""
        return sum(array.nbytes for array in flat_weights(self.network).values())

    @property
    def is_quantized(self) -> bool:
        """Whether any layer has packed weights."""
        return bool(quantized_layers(self.network))

    def scene(self, source: Source, **options: Any) -> Scene:
        """Prepare a file or a cloud for this model. The options are those of :class:`Scene`."""
        return Scene(source, self.voxel_size, self.features, self.labels, unit=self.unit, **options)


def flat_weights(network: nn.Module) -> dict[str, mx.array]:
    """Every parameter and running statistic, by its dotted path."""
    return dict(tree_flatten(network.parameters()))


def quantized_layers(network: nn.Module) -> dict[str, dict[str, int]]:
    """The bits and group size of each packed layer, by its dotted path."""
    return {
        path: {"bits": module.bits, "group_size": module.group_size}
        for path, module in sorted(network.named_modules())
        if hasattr(module, "bits")
    }


def quantize_model(
    model: SegmentationModel, *, bits: int = 4, group_size: int | None = None
) -> SegmentationModel:
    """A copy with packed weights.

    Layers with fewer than 16 input channels, which padding would make no smaller, and the last
    layer, which is small and decides the classes, stay float.

    Args:
        model: A float model.
        bits: 4 or 8.
        group_size: Input channels that share a scale: 32, 64 or 128, or else by layer width.
    """
    if model.is_quantized:
        raise ValueError("The model is already quantised; start from the float one.")
    network = copy.deepcopy(model.network)

    def choose(_: str, module: nn.Module) -> dict[str, Any] | bool:
        if not hasattr(module, "to_quantized") or module is network.head:
            return False
        return module.weight.shape[-1] >= 16 and {"bits": bits, "group_size": group_size}

    nn.quantize(network, class_predicate=choose)
    return replace(model, network=network)
