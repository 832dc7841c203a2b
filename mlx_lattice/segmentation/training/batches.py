"""Batches for training: random crops, augmented, voxelised and loaded ahead of the step."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import mlx.core as mx
import numpy as np

from mlx_lattice.core import SparseTensor
from mlx_lattice.segmentation.data.features import Feature, channels_of
from mlx_lattice.segmentation.data.labels import UNLABELLED
from mlx_lattice.segmentation.data.scene import Patch, Scene, nearest_voxels
from mlx_lattice.segmentation.data.voxels import (
    network_coords,
    unique_rows,
    voxel_indices,
    voxel_means,
)
from mlx_lattice.segmentation.distributed import Group, rank_and_size
from mlx_lattice.segmentation.training.augmentation import Augmentation
from mlx_lattice.segmentation.training.sites import disturb

T = TypeVar("T")
R = TypeVar("R")

_FITTING_CROPS = 32
_FITTING_VOXELS = 8000
_POINTS_PER_VOXEL = 3
# A site takes longer to make than a crop, so it serves several. Those are spread among the crops
# of a few other sites. Its size is in crops, and its radius in cells of the terrain.
_SITE_USES, _SITES_IN_USE = 6, 3
_SITE_CROPS, _SITE_RADIUS, _SITE_POINTS_PER_VOXEL = 6, 80, 8
# The power of its inverse frequency by which a class is weighted, and the frequency above which
# classes count alike. Weights among common classes only push their borders the wrong way.
WEIGHTINGS = {"rare": (0.5, 0.08), "sqrt": (0.5, 1.0), "inverse": (1.0, 1.0), "none": (0.0, 1.0)}


class BatchPoints(NamedTuple):
    """The points of a batch.

    Attributes:
        voxels: ``(P,)`` int32, the row of each one's voxel.
        feats: ``(P, C)`` float32 features.
        targets: ``(P, classes)`` float32, with a 1 for its class.
    """

    voxels: np.ndarray
    feats: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True, eq=False)
class Batch:
    """Voxelised crops, as NumPy arrays, so that another thread can make them.

    Attributes:
        coords: ``(V, 4)`` int32 coordinates, the crop's number first.
        feats: ``(V, C)`` float32 features.
        targets: ``(V, classes)`` float32: how many points of each class a voxel holds.
        counts: The number of voxels in each crop.
        points: The labelled points, or in a dense cloud some of them.
    """

    coords: np.ndarray
    feats: np.ndarray
    targets: np.ndarray
    counts: tuple[int, ...]
    points: BatchPoints | None = None

    def tensor(self, dtype: mx.Dtype = mx.float32) -> SparseTensor:
        """The network's input: ``V`` rows of ``C`` features in ``dtype``, an item for each crop."""
        feats = mx.array(self.feats).astype(dtype)
        return SparseTensor(mx.array(self.coords), feats, batch_counts=self.counts)


def collate(patches: Sequence[Patch], voxel_size: float, classes: Sequence[int]) -> Batch:
    """Voxelise patches, and join them into one batch.

    Args:
        patches: One or more, each of which becomes a batch item.
        voxel_size: The edge of a voxel. Its features are the means of its points' features.
        classes: The columns of ``targets``. Points of other classes are context only.
    """
    coords, feats, targets, points, first = [], [], [], [], 0
    for item, patch in enumerate(patches):
        voxels, inverse = unique_rows(voxel_indices(patch.xyz, voxel_size))
        coords.append(network_coords(voxels, stride=64))
        coords[-1][:, 0] = item
        feats.append(voxel_means(patch.feats, inverse))
        votes = [np.bincount(inverse[patch.labels == c], minlength=len(voxels)) for c in classes]
        targets.append(np.stack(votes, axis=1).astype(np.float32))
        rows = np.flatnonzero(np.isin(patch.labels, classes))
        rows = rows[:: len(rows) // (_POINTS_PER_VOXEL * len(voxels) + 1) + 1]
        is_class = (patch.labels[rows, None] == classes).astype(np.float32)
        own_feats = patch.feats[rows].astype(np.float32, copy=False)
        points.append(((inverse[rows] + first).astype(np.int32), own_feats, is_class))
        first += len(voxels)
    return Batch(
        np.concatenate(coords),
        np.concatenate(feats),
        np.concatenate(targets),
        tuple(map(len, coords)),
        BatchPoints(*map(np.concatenate, zip(*points, strict=True))),
    )


def count_classes(scenes: Iterable[Scene]) -> dict[int, int]:
    """Count the labelled points of each class in ``scenes``, in the order of the classes."""
    return dict(sorted(sum((scene.class_counts for scene in scenes), Counter()).items()))


def class_weights(counts: Sequence[int], weighting: str = "sqrt") -> np.ndarray:
    """Weights that make rare classes count for more.

    Args:
        counts: The number of points of each class.
        weighting: ``"inverse"`` frequency, its ``"sqrt"``, that only for ``"rare"`` classes of
            under 8% of the points, or ``"none"``.
    """
    if weighting not in WEIGHTINGS:
        raise ValueError(f"weighting is {weighting!r}; use one of {', '.join(WEIGHTINGS)}.")
    shares = np.asarray(counts) / max(sum(counts), 1)
    # The floor keeps a handful of stray points from ruling the loss.
    power, common = WEIGHTINGS[weighting]
    weights = shares.clip(0.005, common) ** -power
    return (weights / weights.min()).astype(np.float32)


class CropSampler:
    """Batches of random crops. Each depends only on the seed and the step, so a run can resume.

    Args:
        scenes: Labelled scenes with one voxel size and one set of features.
        classes: The classes, in the order of the network's outputs.
        batch_size: Crops in a batch, for each process.
        crop_voxels: Voxels in a crop, before augmentation.
        augmentation: ``None`` leaves crops as they are.
        seed: Of all the random choices.
        group: Processes that each take their own part of one larger batch.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        classes: Sequence[int],
        *,
        batch_size: int = 4,
        crop_voxels: int = 4000,
        augmentation: Augmentation | None = Augmentation(),  # noqa: B008
        seed: int = 0,
        group: Group = None,
    ) -> None:
        sizes = np.array([scene.class_counts.total() for scene in scenes], dtype=float)
        if not sizes.any():
            raise ValueError("No point has a label; check --label-field and --ignore-label.")
        self.scenes, self.classes, self.augmentation = scenes, classes, augmentation
        self.batch_size, self.crop_voxels, self.seed = batch_size, crop_voxels, seed
        self._shares = sizes / sizes.sum()
        self._first_item = rank_and_size(group)[0] * batch_size
        self._cell = max(feature.cell or 0 for feature in scenes[0].features)
        self._sites: dict[tuple[int, int], tuple[Patch, np.ndarray, np.ndarray]] = {}

    def crop(self, step: int, item: int) -> Patch:
        """One item of a step's batch."""
        rng = np.random.default_rng([self.seed, step, item])
        if self.augmentation and self._cell:
            scene, patch = self.scenes[0], self._crop_of_site(step, item, rng)
        else:
            scene = self.scenes[rng.choice(len(self.scenes), p=self._shares)]
            patch = scene.crop(self.crop_voxels, rng)
        if self.augmentation is None:
            return patch
        return self.augmentation(patch, scene.voxel_size, scene.features, rng)

    def _crop_of_site(self, step: int, item: int, rng: np.random.Generator) -> Patch:
        # The items change their sites at different steps, which evens out the work.
        oldest = (step + item) // _SITE_USES
        key = (item, oldest + int(rng.integers(_SITES_IN_USE)))
        self._sites = {k: v for k, v in self._sites.items() if k[0] != item or k[1] >= oldest}
        if key not in self._sites:
            self._sites[key] = self._site(np.random.default_rng([self.seed, *key, 1]))
        site, voxels, inverse = self._sites[key]
        labelled = np.flatnonzero(np.bincount(inverse, site.labels != UNLABELLED))
        if not len(labelled):
            return site.select(labelled)
        place = voxels[rng.choice(labelled), :2]
        return site.select(nearest_voxels(voxels, place, self.crop_voxels)[inverse])

    def _site(self, rng: np.random.Generator) -> tuple[Patch, np.ndarray, np.ndarray]:
        """A disturbed site, its voxels, and each point's place among them."""
        assert self.augmentation
        scene = self.scenes[rng.choice(len(self.scenes), p=self._shares)]
        size = _SITE_CROPS * self.crop_voxels
        site = scene.crop(size, rng, reach=_SITE_RADIUS * self._cell)
        if len(site.xyz) > (most := _SITE_POINTS_PER_VOXEL * size):
            site = site.select(rng.random(len(site.xyz)) < most / len(site.xyz))
        if len(site.xyz) and rng.random() >= self.augmentation.untouched:
            site = disturb(site, scene.features, self.augmentation, rng)
        return site, *unique_rows(voxel_indices(site.xyz, scene.voxel_size))

    def __call__(self, step: int) -> Batch:
        """This process's batch for a step."""
        patches = [self.crop(step, self._first_item + item) for item in range(self.batch_size)]
        return collate(patches, self.scenes[0].voxel_size, self.classes)


def fit_features(scenes: Sequence[Scene]) -> tuple[Feature, ...]:
    """Scale each feature to mean 0 and variance 1, on a sample of crops.

    Args:
        scenes: Labelled scenes with the same unscaled features. Each is given the scaled ones.

    Returns:
        The scaled features, for the model.
    """
    sampler = CropSampler(scenes, (), crop_voxels=_FITTING_VOXELS, augmentation=None)
    crops = (sampler.crop(0, item).feats for item in range(_FITTING_CROPS))
    values = np.concatenate([feats[:: len(feats) // _FITTING_VOXELS + 1] for feats in crops])
    raw, voxel_size = scenes[0].features, scenes[0].voxel_size
    parts = (values[:, channels] for channels in channels_of(raw))
    features = tuple(f.fitted(part, voxel_size) for f, part in zip(raw, parts, strict=True))
    for scene in scenes:
        scene.features = features
    return features


def prefetch(load: Callable[[T], R], items: Iterable[T], *, ahead: int = 2) -> Iterator[R]:
    """Yield ``load(item)`` for each item in order, while a thread works on the next ones.

    Args:
        load: Such as a :class:`CropSampler`. It should return NumPy arrays, not lazy MLX ones.
        items: Such as the numbers of the steps.
        ahead: How many results may wait in memory.
    """
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(1, thread_name_prefix="mlx-lattice-loader")
    try:
        for item in items:
            pending.append(pool.submit(load, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
