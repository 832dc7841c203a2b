"""Semantic segmentation of point-cloud files: training, labelling and scoring, and their pieces."""

from mlx_lattice.segmentation.data.features import Feature
from mlx_lattice.segmentation.data.labels import LabelScheme
from mlx_lattice.segmentation.data.scene import Patch, Scene
from mlx_lattice.segmentation.data.survey import choose_voxel_size, describe, voxel_statistics
from mlx_lattice.segmentation.data.synthetic import SCENE_CLASSES, generate_scene
from mlx_lattice.segmentation.distributed import shard
from mlx_lattice.segmentation.inference.comparison import compare_files
from mlx_lattice.segmentation.inference.files import evaluate, segment_files
from mlx_lattice.segmentation.inference.prediction import (
    TileResult,
    predict,
    predict_scene,
    predict_tile,
)
from mlx_lattice.segmentation.inference.tiles import Tile, Tiling
from mlx_lattice.segmentation.model import SegmentationModel, quantize_model
from mlx_lattice.segmentation.model_folder import load_model, save_model
from mlx_lattice.segmentation.networks import MODEL_SIZES, PointUNet, build_network
from mlx_lattice.segmentation.plots.charts import plot_confusion, plot_curves
from mlx_lattice.segmentation.plots.clouds import plot_segmentation
from mlx_lattice.segmentation.scores import ConfusionMatrix
from mlx_lattice.segmentation.training.augmentation import Augmentation
from mlx_lattice.segmentation.training.batches import (
    Batch,
    CropSampler,
    class_weights,
    collate,
    count_classes,
    fit_features,
    prefetch,
)
from mlx_lattice.segmentation.training.checkpoint import Checkpoint
from mlx_lattice.segmentation.training.loop import TrainResult, train
from mlx_lattice.segmentation.training.settings import TrainSettings
from mlx_lattice.segmentation.training.step import LossScale, StepResult, loss_and_gradients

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
    "PointUNet",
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
    "compare_files",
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
