"""A cloud of any size, sorted into columns on disk so that any part of it reads quickly."""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlx_lattice.segmentation.data.features import (
    DERIVED,
    Feature,
    absence_problem,
    field_values,
    range_problem,
)
from mlx_lattice.segmentation.data.ground import COLUMN, corner_levels, ground_level
from mlx_lattice.segmentation.data.labels import UNLABELLED, LabelScheme, set_aside
from mlx_lattice.segmentation.data.ranks import Ranks
from mlx_lattice.segmentation.data.sources import Source, chunks_of, name_of, unit_factors
from mlx_lattice.segmentation.data.store import RUN, Store, in_batches
from mlx_lattice.segmentation.data.terrain import REACH, Terrain, lowest_points
from mlx_lattice.segmentation.data.voxels import bounds, unique_rows, voxel_indices

_SAMPLED_POINTS = 100_000
# The terrain is found a block of cells at a time, whatever tiles are cut later.
_BLOCK_CELLS = 512
_BATCH_POINTS = 200_000


@dataclass(frozen=True, eq=False)
class Patch:
    """Some of a scene's points.

    Attributes:
        xyz: ``(N, 3)`` float64 coordinates.
        feats: ``(N, C)`` scaled features.
        labels: Each point's class, or -1.
        rows: Each point's place in the file's finite points.
    """

    xyz: np.ndarray
    feats: np.ndarray
    labels: np.ndarray
    rows: np.ndarray

    def select(self, rows: np.ndarray) -> "Patch":
        """The points at these indices, or where this mask is true."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        parts = (self.xyz, self.feats, self.labels, self.rows)
        return Patch(*(part.take(rows, axis=0) for part in parts))


class Scene:
    """A cloud, read once into a temporary file, from which crops and tiles are cut.

    Memory use does not grow with the cloud. The file takes about 100 bytes a point, in ``TMPDIR``.

    Args:
        source: A file or a cloud.
        voxel_size: The edge of a voxel, in ``unit``.
        features: What :meth:`read` computes for each point.
        labels: How to read classes.
        unit: The length unit to work in.
        convert_units: Scale a file that declares another unit, rather than refuse it.
        keep_withheld: Keep the points that LAS marks as deleted. They never have a label.
        noise: Without ``keep_withheld``, also leave out the points that have one of these classes
            in the field ``classification``.
        beside: A scene whose temporary file to share, so that thousands can be open at once.

    Attributes:
        rows: The number of finite points in the source.
        points: The number of those that are kept.
        area: About how much ground they cover.
        voxels: An upper bound on the number of voxels, exact for small files.
        dropped: The number of points with a non-finite coordinate.
        set_aside: The number that are withheld or noise, whether they were kept or not.
        label_field: The field that the classes came from, if any.
        absent: The optional features whose field is missing, or holds a single value.
        class_counts: The number of points of each class.
        checksum: Of the points, fields and labels, to tell whether two runs saw the same data.
    """

    def __init__(
        self,
        source: Source,
        voxel_size: float,
        features: Sequence[Feature],
        labels: LabelScheme | None = None,
        *,
        unit: str = "metre",
        convert_units: bool = False,
        keep_withheld: bool = True,
        noise: Collection[int] = (),
        beside: "Scene | None" = None,
    ) -> None:
        self.name, self.voxel_size, self.features = name_of(source), voxel_size, tuple(features)
        self.points = self.voxels = self.dropped = self.set_aside = self.checksum = 0
        self.class_counts: Counter[int] = Counter()
        self._store: Store = beside._store if beside else Store()
        stored = [feature for feature in features if feature.name not in DERIVED]
        fields = [(f"field {feature.name}", "f4", (feature.width,)) for feature in stored]
        fields += [(f"height {f.cell}", "f2", (f.width,)) for f in features if f.cell]
        self._record = np.dtype(
            [("xyz", "f8", 3), ("row", "i8"), ("label", "i4"), *dict.fromkeys(fields)]
        )
        ranks = {f.name: Ranks() for f in stored if f.ranked or f.optional}
        runs, lowest, first_row = [np.empty(0, RUN)], [np.empty(0)], 0
        corners: list[np.ndarray] = []
        for chunk in chunks_of(source):
            records = np.zeros(len(chunk), self._record)
            records["xyz"] = chunk.xyz * unit_factors(chunk, unit, self.name, convert=convert_units)
            records["row"] = np.arange(first_row, first_row + len(chunk))
            records["label"] = labels.read(chunk, self.name) if labels else UNLABELLED
            for feature in stored:
                records[f"field {feature.name}"] = field_values(chunk, feature, self.name)
            self.label_field = labels.find(chunk) if labels else None
            first_row += len(chunk)
            self.dropped += chunk.dropped
            is_aside = set_aside(chunk, noise)
            self.set_aside += int(is_aside.sum())
            records = records if keep_withheld or not is_aside.any() else records[~is_aside]
            if len(records):
                chunk_runs, chunk_lowest = self._append(records)
                runs.append(chunk_runs)
                lowest.append(chunk_lowest)
                corners.extend(bounds(records["xyz"]))
                for name, counter in ranks.items():
                    counter.add(records[f"field {name}"])
        index = np.concatenate(runs)
        if any(feature.name == "height" and not feature.cell for feature in features):
            index["ground"] = corner_levels(index["column"], np.concatenate(lowest))
        for cell in {feature.cell for feature in features if feature.cell}:
            self._add_heights(index, cell)
        self._quantiles = {name: counter.quantiles() for name, counter in ranks.items()}
        self.absent = [f.name for f in stored if f.optional and len(self._quantiles[f.name][0]) < 2]
        self.rows = first_row
        columns = len(unique_rows(index["column"].astype(int))[0])
        box = np.prod(np.ptp(corners, axis=0)[:2] + voxel_size) if corners else 0.0
        self.area = float(min(columns * (COLUMN * voxel_size) ** 2, box))
        self._index = (self._store.append(index), len(index))

    def _append(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write one chunk, column by column; return its runs and the lowest z of each."""
        voxels = voxel_indices(records["xyz"], self.voxel_size)
        x, y, z = voxels.T
        inside = (x % COLUMN) * COLUMN + y % COLUMN
        distinct, inverse = unique_rows(np.stack([x // COLUMN, y // COLUMN, inside, z], axis=1))
        is_first = np.append(True, (np.diff(distinct[:, :2], axis=0) != 0).any(axis=1))
        run_of = (np.cumsum(is_first) - 1)[inverse]
        # Stable, so that a voxel's points are summed in the file's order in every tile.
        records = records.take(
            np.argsort(run_of.astype(np.min_scalar_type(run_of.max())), kind="stable")
        )
        runs = np.zeros(is_first.sum(), RUN)
        runs["column"] = distinct[is_first, :2]
        runs["points"] = np.bincount(run_of)
        runs["voxels"] = np.diff(np.flatnonzero(is_first), append=len(distinct))
        starts = np.cumsum(runs["points"]) - runs["points"]
        runs["offset"] = self._store.append(records) + starts * records.itemsize
        is_labelled = records["label"] != UNLABELLED
        runs["labelled"] = np.add.reduceat(is_labelled.astype(np.int32), starts)
        classes, counts = np.unique(records["label"][is_labelled], return_counts=True)
        self.class_counts.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        self.checksum = zlib.crc32(records.view(np.uint8).data, self.checksum)
        self.points += len(records)
        self.voxels += len(distinct)
        return runs, np.minimum.reduceat(records["xyz"][:, 2], starts)

    def _add_heights(self, runs: np.ndarray, cell: float) -> None:
        """Find the terrain, and write each point's heights above it into its record."""
        cells = COLUMN * self.voxel_size / cell
        if cells > _BLOCK_CELLS / 4:
            raise ValueError(
                f"The feature 'height' has cells of {cell:g}, far smaller than voxels of "
                f"{self.voxel_size:g}; use smaller voxels or a larger cell."
            )
        for core, near in _blocks(runs, math.ceil(_BLOCK_CELLS / cells), math.ceil(REACH / cells)):
            parts = (self._store.read(b, self._record) for b in in_batches(near, _BATCH_POINTS))
            terrain = Terrain(np.concatenate([lowest_points(p["xyz"], cell) for p in parts]), cell)
            for batch in in_batches(core, _BATCH_POINTS):
                records = self._store.read(batch, self._record)
                records[f"height {cell}"] = terrain(records["xyz"])
                self._store.rewrite(batch, records)

    @property
    def warnings(self) -> list[str]:
        """A sentence for each field that is absent, or far from the values it was scaled for."""
        values = self.sample()
        problems = (range_problem(f, values[f.name]) for f in self.features if f.name in values)
        absent = [absence_problem(self.absent)] if self.absent and self.points else []
        return [f"{self.name}: {problem}" for problem in (*absent, *problems) if problem]

    def sample(self) -> dict[str, np.ndarray]:
        """The unscaled values of each stored feature, for points from all over the scene."""
        runs, every = self._runs, -(-self.points // _SAMPLED_POINTS)
        if every > 1:
            # Not every n-th run, which could follow the rows of the grid.
            runs = runs[np.sort(np.random.default_rng(0).permutation(len(runs))[::every])]
        parts = (self._store.read(b, self._record) for b in in_batches(runs, _BATCH_POINTS))
        step = int(runs["points"].sum()) // _SAMPLED_POINTS + 1
        records = np.concatenate([part[::step].copy() for part in parts])
        return {
            f.name: self._stored_values(records, f)
            for f in self.features
            if f.cell or f.name not in DERIVED
        }

    @property
    def _runs(self) -> np.ndarray:
        return self._store.index(*self._index)

    def _stored_values(self, records: np.ndarray, feature: Feature) -> np.ndarray:
        if feature.cell:
            return records[f"height {feature.cell}"].astype(np.float32)
        values = records[f"field {feature.name}"]
        if feature.name in self.absent:
            return np.full_like(values, np.nan)
        return np.interp(values, *self._quantiles[feature.name]) if feature.ranked else values

    def _read_runs(self, runs: np.ndarray) -> Patch:
        """The points of ``runs``, which must be in stored order."""
        records = self._store.read(runs, self._record)
        xyz = np.ascontiguousarray(records["xyz"])
        feats = []
        for feature in self.features:
            if feature.name == "ones":
                values = np.ones((len(xyz), feature.width), np.float32)
            elif feature.cell or feature.name not in DERIVED:
                values = self._stored_values(records, feature)
            elif feature.name == "height":
                corners = np.repeat(runs["ground"], runs["points"], axis=0)
                values = (xyz[:, 2] - ground_level(xyz, corners, self.voxel_size))[:, None]
            else:
                values = xyz[:, ["xyz".index(axis) for axis in feature.name]]
            feats.append(feature(values))
        return Patch(xyz, np.hstack(feats), records["label"].copy(), records["row"].copy())

    def read(self, low: Sequence[int] | None = None, high: Sequence[int] | None = None) -> Patch:
        """The points whose voxel's x and y are in ``[low, high)``; by default all of them."""
        runs = self._runs
        if low is None or high is None:
            return self._read_runs(runs)
        first, last = np.array(low) // COLUMN, (np.array(high) - 1) // COLUMN
        patch = self._read_runs(runs[within(runs["column"], first, last + 1)])
        inside = within(voxel_indices(patch.xyz[:, :2], self.voxel_size), low, high)
        return patch if inside.all() else patch.select(inside)

    def crop(self, voxels: int, rng: np.random.Generator, *, reach: float = math.inf) -> Patch:
        """An upright cylinder of up to ``voxels`` voxels, around a random labelled place.

        Args:
            voxels: How many to take.
            rng: Chooses the place.
            reach: Take fewer voxels rather than go much further than this from the place.
        """
        runs = self._runs
        if not len(runs):
            return self._read_runs(runs)
        weights = runs["labelled"] if self.class_counts else runs["points"]
        # By voxels rather than points, or every crop of a sweep would sit on the sensor.
        weights = weights / runs["points"] * runs["voxels"]
        centre = runs["column"][rng.choice(len(runs), p=weights / weights.sum())] + rng.random(2)
        distances = np.hypot(*(runs["column"] + 0.5 - centre).T)
        order = np.argsort(distances, kind="stable")
        enough = np.searchsorted(np.cumsum(runs["voxels"][order])[:-1], voxels)
        limit = reach / (COLUMN * self.voxel_size)
        radius = min(distances[order[enough]], limit)
        while True:
            # A column's corners are within 0.71 of its centre.
            near = distances <= radius + 1.42
            patch = self._read_runs(runs[near])
            cells = voxel_indices(patch.xyz, self.voxel_size)
            distinct, inverse = unique_rows(cells)
            if len(distinct) >= voxels or near.all() or radius >= limit:
                break
            radius = 2 * radius + 1  # Chunks that share voxels made the counts too high.
        return patch.select(nearest_voxels(distinct, centre * COLUMN, voxels)[inverse])


def nearest_voxels(voxels: np.ndarray, place: np.ndarray, count: int) -> np.ndarray:
    """A mask of the ``count`` voxels that are nearest to a place, seen from above."""
    is_kept = np.zeros(len(voxels), bool)
    is_kept[np.argsort(np.hypot(*(voxels[:, :2] + 0.5 - place).T), kind="stable")[:count]] = True
    return is_kept


def _blocks(runs: np.ndarray, side: int, margin: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The runs of each square of columns, and those in it or its margin, both in stored order."""
    if not len(runs):
        return
    columns = runs["column"].astype(np.int64)
    columns -= bounds(columns)[0]
    blocks, inverse = unique_rows(columns // side)
    members = np.split(np.argsort(inverse, kind="stable"), np.cumsum(np.bincount(inverse))[:-1])
    by_block = dict(zip(map(tuple, blocks.tolist()), members, strict=True))
    for (x, y), core in by_block.items():
        around = itertools.product(range(x - 1, x + 2), range(y - 1, y + 2))
        near = np.sort(np.concatenate([by_block[key] for key in around if key in by_block]))
        low = np.array([x, y]) * side
        yield runs[core], runs[near[within(columns[near], low - margin, low + side + margin)]]


def column_sizes(scene: Scene) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A scene's ``(N, 2)`` columns, which may repeat, and the voxels and points in each."""
    runs = scene._runs
    return runs["column"], runs["voxels"], runs["points"]


def within(
    cells: np.ndarray, low: Sequence[int] | np.ndarray, high: Sequence[int] | np.ndarray
) -> np.ndarray:
    """A mask of the rows whose first two columns are in ``[low, high)``."""
    x, y = cells[:, 0], cells[:, 1]
    return (x >= low[0]) & (x < high[0]) & (y >= low[1]) & (y < high[1])
