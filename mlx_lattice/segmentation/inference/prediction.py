"""Labelling clouds of any size, a tile at a time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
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
from mlx_lattice.segmentation.inference.keeping import Keeping
from mlx_lattice.segmentation.inference.memory import Gauge, small_cache
from mlx_lattice.segmentation.inference.tiles import Tile, Tiling, recut
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.networks import point_scores, voxel_parts
from mlx_lattice.segmentation.scores import ConfusionMatrix, summed

_POINTS_AT_ONCE = 100_000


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
    try:
        with small_cache():
            yield
    finally:
        model.network.train(was_training)


def _tile_scores(
    model: SegmentationModel, scene: Scene, tile: Tile, gauge: Gauge | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """The rows, scores and true classes of the tile's own points, in at least one piece."""
    patch = scene.read([v - tile.halo for v in tile.low], [v + tile.halo for v in tile.high])
    voxels, inverse = unique_rows(voxel_indices(patch.xyz, model.voxel_size))
    owned = within(voxels, tile.low, tile.high)[inverse]
    coords = mx.array(network_coords(voxels, model.network.stride))
    x = SparseTensor(
        coords, mx.array(voxel_means(patch.feats, inverse)), batch_counts=(len(coords),)
    )
    rows, labels, feats = patch.rows[owned], patch.labels[owned], patch.feats[owned]
    inverse = inverse[owned].astype(np.int32)
    del patch, voxels
    with _evaluating(model):
        with gauge.watching(len(coords)) if gauge else nullcontext():
            parts = voxel_parts(model.network, x)
            del x
            mx.eval(parts)
        for start in range(0, max(len(rows), 1), _POINTS_AT_ONCE):
            some = slice(start, start + _POINTS_AT_ONCE)
            scores = point_scores(
                model.network, parts, *map(mx.array, (inverse[some], feats[some]))
            )
            yield rows[some], np.asarray(scores.astype(mx.float32)), labels[some]


def predict_tile(model: SegmentationModel, scene: Scene, tile: Tile) -> TileResult:
    """Run the network on a tile with its halo, and keep the results inside the tile.

    Args:
        model: The model.
        scene: From ``model.scene``.
        tile: One of those that :meth:`Tiling.plan` gives for this model and scene.
    """
    pieces = [(r, scores.argmax(axis=1), t) for r, scores, t in _tile_scores(model, scene, tile)]
    return TileResult(*map(np.concatenate, zip(*pieces, strict=True)))


def scored_labels(classes: Collection[int], scene: Scene, labels: np.ndarray) -> np.ndarray:
    """Class 0 is what files hold before anyone labels them; it counts if it can be predicted."""
    is_blank_las = scene.label_field == "classification" and set(scene.class_counts) == {0}
    if is_blank_las or 0 not in classes:
        return np.where(labels == 0, -1, labels)
    return labels


def label_scene(
    model: SegmentationModel,
    scene: Scene,
    tiles: Sequence[Tile],
    classes: Sequence[int],
    *,
    tiling: Tiling | None = None,
    with_confidence: bool = False,
    group: Group = None,
    on_tile: Callable[[], None] | None = None,
) -> tuple[np.ndarray, np.ndarray | None, ConfusionMatrix, list[int]]:
    """Each point's class, perhaps that class's probability, the scores, and each tile's memory.

    ``classes`` has one for each output of the network. Where several outputs share a class, their
    probabilities add up. With the ``tiling`` that planned the tiles, each one's peak memory is
    measured, and the later ones are cut again if it was more than the estimate.
    """
    smallest = np.result_type(*map(np.min_scalar_type, (min(classes), max(classes))))
    table, own = np.array(classes, smallest), ConfusionMatrix()
    predicted = np.zeros(scene.rows, smallest)
    confidence = np.zeros(scene.rows, np.float32) if with_confidence else None
    gauge, done = Gauge(model.network), []

    def scores_in(planned: Tile) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        waiting = [planned]
        while waiting:
            tile = waiting.pop()
            tile, *others = (
                recut(tiling, model, scene, tile, gauge.correction) if tiling else [tile]
            )
            waiting += others
            yield from _tile_scores(
                model, scene, tile, gauge if tiling and len(tiles) > 1 else None
            )
            done.append(tile.memory)

    for planned in shard(tiles, group):
        for rows, scores, labels in scores_in(planned):
            predicted[rows] = best = table[scores.argmax(axis=1)]
            own.update(scored_labels(classes, scene, labels), best)
            if confidence is not None:
                odds = np.exp(scores - scores.max(axis=1, keepdims=True))
                confidence[rows] = (odds * (table == best[:, None])).sum(axis=1) / odds.sum(axis=1)
        if on_tile:
            on_tile()
    confidence = None if confidence is None else sum_over(confidence, group)
    ran = [memory for part in gather(done, group) for memory in part]
    return sum_over(predicted, group), confidence, summed(gather(own.summary(), group)), ran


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
        A point that the scene left out, as withheld or as noise, gets 0.
    """
    tiling = None
    if tiles is None:
        tiling = Tiling()
        tiles = tiling.plan(model, scene, at_least=rank_and_size(group)[1])
    found = label_scene(
        model, scene, tiles, model.classes, tiling=tiling, group=group, on_tile=on_tile
    )
    return found[0], found[2]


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
        source: A file or a cloud, with the fields that the model cannot do without.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        ``(N,)`` int64 classes, one for each point that ``read_points`` gives. Noise and
        withheld points, which the network does not see, have the class that the source gives them.
    """
    source = one_source(source, columns)
    # Without labels, so that a field of some other kind under that name does no harm.
    scene = model.scene(source, labels=None, convert_units=convert_units)
    tiling = tiling or Tiling()
    classes = label_scene(model, scene, tiling.plan(model, scene), model.classes, tiling=tiling)[0]
    if scene.points < scene.rows:
        classes = Keeping(model.labels, model.noise_classes).restore(source, classes)[0]
    return classes.astype(np.int64)
