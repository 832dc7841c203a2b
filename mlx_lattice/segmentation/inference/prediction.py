"""Labelling clouds of any size, a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.core import SparseTensor
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.segmentation.data.scene import Scene, within
from mlx_lattice.segmentation.data.sources import Source, one_source
from mlx_lattice.segmentation.data.voxels import (
    network_coords,
    unique_rows,
    voxel_indices,
    voxel_means,
)
from mlx_lattice.segmentation.distributed import Group, gather, rank_and_size, shard, sum_over
from mlx_lattice.segmentation.inference.tiles import Tile, Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.scores import ConfusionMatrix, summed


class TileResult(NamedTuple):
    """The points that one tile owns.

    Attributes:
        rows: Their places in the file's finite points.
        outputs: For each, the network's highest output channel.
        labels: Their true classes, or -1.
    """

    rows: np.ndarray
    outputs: np.ndarray
    labels: np.ndarray


@contextmanager
def _evaluating(model: SegmentationModel) -> Iterator[None]:
    was_training = model.network.training
    model.network.eval()
    # MLX keeps freed buffers for reuse, and every tile needs other sizes.
    cache_limit = mx.set_cache_limit(64 << 20)
    try:
        yield
    finally:
        mx.set_cache_limit(cache_limit)
        model.network.train(was_training)


def predict_tile(model: SegmentationModel, scene: Scene, tile: Tile) -> TileResult:
    """Run the network on a tile with its halo, and keep the results inside the tile.

    Args:
        model: The model.
        scene: From ``model.scene``.
        tile: One of those that :meth:`Tiling.plan` gives for this model and scene.
    """
    patch = scene.read([v - tile.halo for v in tile.low], [v + tile.halo for v in tile.high])
    voxels, inverse = unique_rows(voxel_indices(patch.xyz, model.voxel_size))
    owned = within(voxels, tile.low, tile.high)[inverse]
    coords = mx.array(network_coords(voxels, model.network.stride))
    feats = mx.array(voxel_means(patch.feats, inverse))
    rows, labels, inverse = patch.rows[owned], patch.labels[owned], inverse[owned]
    del patch, voxels
    with _evaluating(model):
        logits = model.network(SparseTensor(coords, feats, batch_counts=(len(coords),))).feats
        best = np.asarray(logits.astype(mx.float32)).argmax(axis=1)
    return TileResult(rows, best[inverse], labels)


def _scored_labels(model: SegmentationModel, scene: Scene, labels: np.ndarray) -> np.ndarray:
    """Class 0 is what files hold before anyone labels them; it counts if the model knows it."""
    is_blank_las = scene.label_field == "classification" and set(scene.class_counts) == {0}
    if is_blank_las or 0 not in model.classes:
        return np.where(labels == 0, -1, labels)
    return labels


def predict_scene(
    model: SegmentationModel,
    scene: Scene,
    tiles: Sequence[Tile] | None = None,
    *,
    group: Group = None,
    on_tile: Callable[[], None] | None = None,
) -> tuple[np.ndarray, ConfusionMatrix]:
    """Label every point of a scene, and score those that have a true class.

    Args:
        model: The model.
        scene: From ``model.scene``.
        tiles: By default those of ``Tiling()``.
        group: Processes that share the tiles. Each gets the whole result.
        on_tile: Called after each of this process's tiles.

    Returns:
        Each point's class, in the smallest integer type that holds them all, and the scores.
    """
    if tiles is None:
        tiles = Tiling().plan(model, scene, at_least=rank_and_size(group)[1])
    classes = np.array(model.classes)
    classes = classes.astype(
        np.result_type(*map(np.min_scalar_type, (classes.min(), classes.max())))
    )
    predicted, own = np.zeros(scene.rows, classes.dtype), ConfusionMatrix()
    for tile in shard(tiles, group):
        rows, outputs, labels = predict_tile(model, scene, tile)
        predicted[rows] = classes[outputs]
        own.update(_scored_labels(model, scene, labels), classes[outputs])
        if on_tile:
            on_tile()
    return sum_over(predicted, group), summed(gather(own.summary(), group))


def predict(
    model: SegmentationModel,
    source: Source,
    *,
    tiling: Tiling | None = None,
    convert_units: bool = False,
    columns: ColumnNames = None,
) -> np.ndarray:
    """Predict the class of each point, in tiles if the cloud is large.

    Args:
        model: The model.
        source: A file or a cloud, with the fields that the model takes as features.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        ``(N,)`` int64 classes, one for each point that ``read_points`` gives.
    """
    source = one_source(source, columns)
    # Without labels, so that a field of some other kind under that name does no harm.
    scene = Scene(
        source, model.voxel_size, model.features, unit=model.unit, convert_units=convert_units
    )
    return predict_scene(model, scene, (tiling or Tiling()).plan(model, scene))[0].astype(np.int64)
