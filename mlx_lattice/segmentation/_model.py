"""A network with everything needed to run it on a file, and its folder on disk."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice._util.files import PathLike, atomic_path, write_text
from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation._features import Feature
from mlx_lattice.segmentation._labels import LabelScheme
from mlx_lattice.segmentation._scene import Scene
from mlx_lattice.segmentation._sources import Source

CONFIG = "config.json"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint/state.safetensors"
_FORMAT = "mlx-lattice segmentation model"
_VERSION = 1
_CONFIG_LIMIT = 1 << 20
_MAX_BLOCKS = 1000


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
        return bool(_quantized_layers(self.network))

    def scene(self, source: Source, **options: Any) -> Scene:
        """Prepare a file or a cloud for this model. The options are those of :class:`Scene`."""
        return Scene(source, self.voxel_size, self.features, self.labels, unit=self.unit, **options)


def flat_weights(network: nn.Module) -> dict[str, mx.array]:
    """Every parameter and running statistic, by its dotted path."""
    return dict(tree_flatten(network.parameters()))


def _quantized_layers(network: nn.Module) -> dict[str, dict[str, int]]:
    return {
        path: {"bits": module.bits, "group_size": module.group_size}
        for path, module in sorted(network.named_modules())
        if "scales" in module
    }


def model_config(model: SegmentationModel) -> dict[str, Any]:
    """All of a model but its weights, ready for JSON."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "architecture": {"name": "MinkUNet", **model.network.config},
        "voxel_size": model.voxel_size,
        "unit": model.unit,
        "features": [asdict(feature) for feature in model.features],
        "classes": model.classes,
        "class_names": model.class_names,
        "labels": asdict(model.labels),
        "quantization": _quantized_layers(model.network) or None,
    }


def check_version(stored: Any, name: str, version: int) -> None:
    """Refuse another kind of file, or one from a later release."""
    if not isinstance(stored, dict) or stored.get("format") != name:
        raise ValueError(f"it is not an {name}")
    if stored.get("version") not in range(1, version + 1):
        raise ValueError(
            f"it has format version {stored.get('version')}, and this release reads up to "
            f"version {version}; upgrade mlx-lattice"
        )


def model_from_config(config: Any) -> SegmentationModel:
    """The inverse of :func:`model_config`, with untrained weights."""
    check_version(config, _FORMAT, _VERSION)
    architecture = dict(config["architecture"])
    if (name := architecture.pop("name")) != "MinkUNet":
        raise ValueError(f"its architecture {name!r} is unknown")
    if np.sum(architecture["layers"]) > _MAX_BLOCKS:
        raise ValueError(f"its network has more than {_MAX_BLOCKS} blocks")
    network = MinkUNet(**architecture)
    if layers := config["quantization"]:
        nn.quantize(network, class_predicate=lambda path, _: layers.get(path, False))
    return SegmentationModel(
        network,
        config["voxel_size"],
        tuple(Feature(**feature) for feature in config["features"]),
        config["classes"],
        config["class_names"],
        config["unit"],
        LabelScheme(**config["labels"]),
    )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a damaged file as a ValueError that names it."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"Cannot read {path}: it has no entry {error}.") from error
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def artifact_conflict(folder: PathLike) -> str:
    """Why no model may be written here, if an artifact's weights file has the same name."""
    if Path(folder, "graph.mlir").exists():
        return f"Writing {folder} would overwrite an artifact; name another folder."
    return ""


def save_model(model: SegmentationModel, folder: PathLike) -> None:
    """Write ``config.json`` and ``weights.safetensors`` into a folder, each atomically."""
    if conflict := artifact_conflict(folder):
        raise ValueError(conflict)
    with atomic_path(Path(folder, WEIGHTS)) as scratch:
        mx.save_safetensors(str(scratch), flat_weights(model.network))
    write_text(Path(folder, CONFIG), json.dumps(model_config(model), indent=2) + "\n")


def load_model(folder: PathLike) -> SegmentationModel:
    """Read what :func:`save_model` wrote. The network is in evaluation mode."""
    config, weights = Path(folder, CONFIG), Path(folder, WEIGHTS)
    if not config.is_file() and Path(folder, CHECKPOINT).is_file():
        raise FileNotFoundError(f"{folder} holds an unfinished run; end it with 'train --resume'.")
    for path in (config, weights):
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} is not a model folder: it has no {path.name}. "
                "'mlx-lattice train' and 'mlx-lattice convert --arch' write one."
            )
    with reading(config):
        if config.stat().st_size > _CONFIG_LIMIT:
            raise ValueError(f"it is larger than {_CONFIG_LIMIT} bytes")
        model = model_from_config(json.loads(config.read_bytes()))
    with reading(weights):
        model.network.load_weights(str(weights))
        mx.eval(model.network.parameters())
    model.network.eval()
    return model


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
