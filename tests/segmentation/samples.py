"""A generated town, and settings that train in about a second."""

import numpy as np

from mlx_lattice import segmentation as seg
from mlx_lattice.segmentation.model import flat_weights

QUICK_FLAGS = ("--model-size", "tiny", "--voxel-size", "0.6", "--crop-voxels", "400", "--no-plots")


def quick(**changes):
    settings = {"model_size": "tiny", "voxel_size": 0.6, "crop_voxels": 1200, "steps": 2}
    return seg.TrainSettings(**{**settings, "batch_size": 2, **changes})


def weights(folder):
    return {name: np.array(v) for name, v in flat_weights(seg.load_model(folder).network).items()}


TOWN = seg.generate_scene(0, size=40, density=3)
FEATURES = [seg.Feature("height"), seg.Feature("intensity", 100, 50), seg.Feature("xyz")]


def scene_of(cloud=TOWN, **options):
    return seg.Scene(cloud, 0.5, FEATURES, seg.LabelScheme(), **options)
