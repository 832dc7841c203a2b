"""A model on disk: a folder with its configuration and its weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path, write_text
from mlx_lattice._util.folders import CONFIG, GRAPH, WEIGHTS
from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation.data.features import Feature
from mlx_lattice.segmentation.data.labels import LabelScheme
from mlx_lattice.segmentation.model import SegmentationModel, flat_weights, quantized_layers

CHECKPOINT = "checkpoint/state.safetensors"
_FORMAT = "mlx-lattice segmentation model"
_VERSION = 1
_CONFIG_LIMIT = 1 << 20
_MAX_BLOCKS = 1000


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
        "quantization": quantized_layers(model.network) or None,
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
    if Path(folder, GRAPH).exists():
        return f"Writing {folder} would overwrite an artifact; name another folder."
    return ""


def save_model(model: SegmentationModel, folder: PathLike) -> None:
    """Write a model as ``config.json`` and ``weights.safetensors``, each atomically.

    Args:
        model: The model, float or quantised.
        folder: Created if need be. A model that is already there is replaced.
    """
    if conflict := artifact_conflict(folder):
        raise ValueError(conflict)
    with atomic_path(Path(folder, WEIGHTS)) as scratch:
        mx.save_safetensors(str(scratch), flat_weights(model.network))
    write_text(Path(folder, CONFIG), json.dumps(model_config(model), indent=2) + "\n")


def load_model(folder: PathLike) -> SegmentationModel:
    """Read a model, with its network in evaluation mode.

    Args:
        folder: One that :func:`train` or :func:`save_model` wrote, in this or an earlier release.
    """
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
