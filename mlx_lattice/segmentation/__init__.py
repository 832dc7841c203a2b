"""Semantic segmentation of point-cloud files: training, labelling and scoring, and their pieces."""

from mlx_lattice.segmentation._architecture import MODEL_SIZES, build_network
from mlx_lattice.segmentation._checkpoint import Checkpoint
from mlx_lattice.segmentation._data import (
    Augmentation,
    Batch,
    CropSampler,
    class_weights,
    collate,
    count_classes,
    fit_features,
    prefetch,
)
from mlx_lattice.segmentation._distributed import shard
from mlx_lattice.segmentation._features import Feature
from mlx_lattice.segmentation._files import evaluate, segment_files
from mlx_lattice.segmentation._inference import (
    TileResult,
    Tiling,
    predict,
    predict_scene,
    predict_tile,
)
from mlx_lattice.segmentation._labels import LabelScheme
from mlx_lattice.segmentation._metrics import ConfusionMatrix
from mlx_lattice.segmentation._model import (
    SegmentationModel,
    load_model,
    quantize_model,
    save_model,
)
from mlx_lattice.segmentation._plots import (
    plot_confusion,
    plot_curves,
    plot_segmentation,
)
from mlx_lattice.segmentation._scene import Patch, Scene
from mlx_lattice.segmentation._settings import TrainSettings
from mlx_lattice.segmentation._step import LossScale, StepResult, loss_and_gradients
from mlx_lattice.segmentation._survey import choose_voxel_size, describe, voxel_statistics
from mlx_lattice.segmentation._synthetic import SCENE_CLASSES, generate_scene
from mlx_lattice.segmentation._tiles import Tile
from mlx_lattice.segmentation._training import TrainResult, train

__all__ = [
    "MODEL_SIZES",
    "SCENE_CLASSES",
    "Augmentation",
    "Batch",
    "Checkpoint",
    "ConfusionMatrix",
    "CropSampler",
    "Feature",
    "LabelScheme",
    "LossScale",
    "Patch",
    "Scene",
    "SegmentationModel",
    "StepResult",
    "Tile",
    "TileResult",
    "Tiling",
    "TrainResult",
    "TrainSettings",
    "build_network",
    "choose_voxel_size",
    "class_weights",
    "collate",
    "count_classes",
    "describe",
    "evaluate",
    "fit_features",
    "generate_scene",
    "load_model",
    "loss_and_gradients",
    "plot_confusion",
    "plot_curves",
    "plot_segmentation",
    "predict",
    "predict_scene",
    "predict_tile",
    "prefetch",
    "quantize_model",
    "save_model",
    "segment_files",
    "shard",
    "train",
    "voxel_statistics",
]
