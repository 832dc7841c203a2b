"""A model on disk: a folder with its configuration and its weights."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice._util.folders import CONFIG, WEIGHTS, check_model_folder, locked
from mlx_lattice._util.tensor_files import write_tensors
from mlx_lattice.models import MinkUNet
from mlx_lattice.segmentation.data.features import Feature, describe_channels
from mlx_lattice.segmentation.data.labels import LabelScheme
from mlx_lattice.segmentation.integrity import (
    check_finite,
    check_not_blanked,
    check_version,
    checksum,
    reading,
)
from mlx_lattice.segmentation.model import SegmentationModel, flat_weights, quantized_layers
from mlx_lattice.segmentation.networks import PointUNet

CHECKPOINT = "checkpoint/state.safetensors"
_FORMAT = "mlx-lattice segmentation model"
_VERSION = 2
_NETWORKS = {"MinkUNet": MinkUNet, "PointUNet": PointUNet}
_SUM = "mlx-lattice sha256"
_CONFIG_LIMIT = 1 << 20
_MAX_BLOCKS = 1000


def model_config(model: SegmentationModel) -> dict[str, Any]:
    """All of a model but its weights, ready for JSON."""
    name = "PointUNet" if isinstance(model.network, PointUNet) else "MinkUNet"
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "architecture": {"name": name, **model.network.config},
        "voxel_size": model.voxel_size,
        "unit": model.unit,
        "features": [asdict(feature) for feature in model.features],
        "classes": model.classes,
        "class_names": model.class_names,
        "labels": asdict(model.labels),
        "noise": model.noise,
        "training_data": dict(model.training_data),
        "quantization": quantized_layers(model.network) or None,
    }


def describe_model(model: SegmentationModel) -> dict[str, Any]:
    """What ``mlx-lattice info`` prints, ready for JSON."""
    config = model_config(model)
    return {
        **{k: v for k, v in config.items() if k not in ("format", "version", "quantization")},
        "class_names": {str(value): name for value, name in model.names.items()},
        "channels": [
            channel for feature in model.features for channel in describe_channels(feature)
        ],
        "weight_bytes": model.nbytes,
        "bits": sorted({layer["bits"] for layer in quantized_layers(model.network).values()}),
    }


def model_from_config(config: Any) -> SegmentationModel:
    """The inverse of :func:`model_config`, with untrained weights."""
    check_version(config, _FORMAT, _VERSION)
    architecture = dict(config["architecture"])
    if (name := architecture.pop("name")) not in _NETWORKS:
        raise ValueError(f"its architecture {name!r} is unknown")
    if np.sum(architecture["layers"]) > _MAX_BLOCKS:
        raise ValueError(f"its network has more than {_MAX_BLOCKS} blocks")
    network = _NETWORKS[name](**architecture)
    if layers := config["quantization"]:
        nn.quantize(network, class_predicate=lambda path, _: layers.get(path, False))
    is_first_version = config["version"] == 1
    return SegmentationModel(
        network,
        config["voxel_size"],
        tuple(Feature(**feature) for feature in config["features"]),
        config["classes"],
        config["class_names"],
        config["unit"],
        LabelScheme(**config["labels"]),
        noise=None if is_first_version else config["noise"],
        training_data={} if is_first_version else config["training_data"],
    )


def _bound(config: dict[str, Any]) -> dict[str, Any]:
    """What the checksum covers: all but the names of the classes, which users may edit."""
    return {key: value for key, value in config.items() if key != "class_names"}


def write_model(model: SegmentationModel, folder: PathLike) -> None:
    """:func:`save_model`, for a caller that holds the folder's lock."""
    config, weights = model_config(model), flat_weights(model.network)
    try:
        check_finite(weights)
    except ValueError as error:
        raise ValueError(f"Cannot write {folder}: {error}.") from None
    # The checksum goes with the weights, so that better weights replace others in one step.
    with atomic_path(Path(folder, CONFIG)) as scratch:
        scratch.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        write_tensors(Path(folder, WEIGHTS), weights, {_SUM: checksum(_bound(config), weights)})


def save_model(model: SegmentationModel, folder: PathLike) -> None:
    """Write a model as ``config.json`` and ``weights.safetensors``, bound by a checksum.

    Args:
        model: The model, float or quantised.
        folder: Created if need be. A model that is already there is replaced.
    """
    check_model_folder(folder)
    with locked(folder):
        write_model(model, folder)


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
        settings = json.loads(config.read_bytes())
        model = model_from_config(settings)
    with reading(weights):
        loaded: Any = mx.load(str(weights), return_metadata=True)
        arrays, metadata = loaded
        mx.eval(arrays)
        check_finite(arrays)
        if settings["version"] == 1 and _SUM not in metadata:
            check_not_blanked(arrays)
        elif metadata.get(_SUM) != checksum(_bound(settings), arrays):
            raise ValueError(
                f"its checksum fails, so it is damaged, it is another model's, or {CONFIG} was "
                "edited; copy the folder again, or finish its run with 'train --resume'"
            )
        model.network.load_weights(list(arrays.items()))
    model.network.eval()
    return model
