"""A network with everything that is needed to run it on a file."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation.data.features import Feature
from mlx_lattice.segmentation.data.labels import NOISE, LabelScheme
from mlx_lattice.segmentation.data.likeness import differences
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import Source
from mlx_lattice.segmentation.networks import PointUNet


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
        noise: The classes that mark noise in the field ``classification``, unless they are among
            ``classes``. Such points and withheld ones are hidden from the
            network. With ``None``, as in version 1 folders, it sees every point.
        training_data: The least and the greatest of some statistics of the training files, by
            which to tell that another file is unlike them.
    """

    network: MinkUNet
    voxel_size: float
    features: tuple[Feature, ...]
    classes: tuple[int, ...]
    class_names: tuple[str, ...] | None = None
    unit: str = "metre"
    labels: LabelScheme = field(default_factory=LabelScheme)
    noise: tuple[int, ...] | None = NOISE
    training_data: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of version 1 have neither.
        vars(self).update({"noise": None, "training_data": {}} | state)

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", tuple(self.features))
        object.__setattr__(self, "classes", tuple(int(value) for value in self.classes))
        object.__setattr__(self, "noise", None if self.noise is None else tuple(self.noise))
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

    @property
    def noise_classes(self) -> frozenset[int]:
        """The classes whose points keep them when a file is labelled."""
        noise = set(NOISE).difference(self.labels.class_map) if self.noise is None else self.noise
        return frozenset(noise).difference(self.classes)

    def warnings(self, scene: Scene) -> list[str]:
        """A sentence for each way in which a scene is unlike the training data."""
        return [*scene.warnings, *differences(scene, self.training_data, self.unit)]

    def scene(self, source: Source, **options: Any) -> Scene:
        """Prepare a file or a cloud for this model. The options are those of :class:`Scene`."""
        own = {"labels": self.labels, "unit": self.unit, "noise": self.noise_classes}
        options = {**own, "keep_withheld": self.noise is None, **options}
        return Scene(source, self.voxel_size, self.features, **options)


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

    Layers with fewer than 16 input channels, which padding would make no smaller, stay float. So
    do the layers after the U-Net, which are small and decide the classes, and the first layer of
    a `PointUNet`, which reads fine differences of height.

    Args:
        model: A float model.
        bits: 4 or 8.
        group_size: Input channels that share a scale: 32, 64 or 128, or else by layer width.
    """
    if model.is_quantized:
        raise ValueError("The model is already quantised; start from the float one.")
    network = copy.deepcopy(model.network)

    def choose(path: str, module: nn.Module) -> dict[str, Any] | bool:
        is_first = isinstance(network, PointUNet) and path.startswith("stem")
        if not hasattr(module, "to_quantized") or "." not in path or is_first:
            return False
        return module.weight.shape[-1] >= 16 and {"bits": bits, "group_size": group_size}

    nn.quantize(network, class_predicate=choose)
    return replace(model, network=network)
