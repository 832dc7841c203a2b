"""Labelling clouds of any size, a tile at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice.core import SparseTensor
from mlx_lattice.segmentation._architecture import bytes_per_voxel
from mlx_lattice.segmentation._distributed import Group, gather, rank_and_size, shard, sum_over
from mlx_lattice.segmentation._metrics import ConfusionMatrix
from mlx_lattice.segmentation._model import SegmentationModel
from mlx_lattice.segmentation._scene import Scene, within
from mlx_lattice.segmentation._sources import Source
from mlx_lattice.segmentation._tiles import Tile, plan_tiles
from mlx_lattice.segmentation._voxels import network_coords, unique_rows, voxel_indices, voxel_means

DEFAULT_MEMORY = 1_500_000_000
# Python, the libraries and the chunks of a file in flight.
_BASE_BYTES = 350_000_000


@dataclass(frozen=True)
class Tiling:
    """How to cut a cloud that is too large to label at once.

    Attributes:
        memory: The bytes that the process should stay under.
        halo: Voxels of context around each tile. By default the network's receptive field, which
            makes the result that of the whole cloud at once. A smaller one is faster.
    """

    memory: int = DEFAULT_MEMORY
    halo: int | None = None

    def __post_init__(self) -> None:
        if self.memory <= 0 or not 0 <= (self.halo or 0) < 2**30:
            raise ValueError(
                f"memory is {self.memory} and halo {self.halo}; memory must be positive, and "
                "halo from 0 to 2**30."
            )

    def tile_memory(self, model: SegmentationModel, scene: Scene) -> int:
        """What is left for one tile."""
        left = self.memory - _BASE_BYTES - 2 * model.nbytes - 4 * scene.points
        return max(left, self.memory // 4, 1)

    def plan(self, model: SegmentationModel, scene: Scene, *, at_least: int = 1) -> list[Tile]:
        """The tiles in which ``model`` labels ``scene``."""
        return plan_tiles(
            scene,
            memory=self.tile_memory(model, scene),
            voxel_bytes=bytes_per_voxel(model.network),
            halo=model.network.receptive_radius if self.halo is None else self.halo,
            stride=model.network.stride,
            at_least=at_least,
        )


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
    """Run the network on a tile with its halo."""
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
    return sum_over(predicted, group), merged(own, group)


def merged(own: ConfusionMatrix, group: Group) -> ConfusionMatrix:
    """The sum of every process's scores."""
    scores = ConfusionMatrix()
    for summary in gather(own.summary(), group):
        scores.add_summary(summary)
    return scores


def predict(
    model: SegmentationModel,
    source: Source,
    *,
    tiling: Tiling | None = None,
    convert_units: bool = False,
) -> np.ndarray:
    """The class of each point of a file or a cloud, as int64."""
    # Without labels, so that a field of some other kind under that name does no harm.
    scene = Scene(
        source, model.voxel_size, model.features, unit=model.unit, convert_units=convert_units
    )
    return predict_scene(model, scene, (tiling or Tiling()).plan(model, scene))[0].astype(np.int64)
