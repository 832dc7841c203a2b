"""A cloud of any size, sorted into columns on disk so that any part of it reads quickly."""

import functools
import os
import tempfile
import weakref
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_lattice.segmentation.data.features import DERIVED, Feature, field_values, range_problem
from mlx_lattice.segmentation.data.ground import COLUMN, corner_levels, ground_level
from mlx_lattice.segmentation.data.labels import UNLABELLED, LabelScheme, withheld
from mlx_lattice.segmentation.data.sources import Source, chunks_of, name_of, unit_factors
from mlx_lattice.segmentation.data.voxels import unique_rows, voxel_indices

_SAMPLED_POINTS = 256
# A run is the points of one column that came in one chunk of the file.
_RUN = np.dtype(
    [
        ("column", "i4", 2),
        ("offset", "i8"),
        ("points", "i4"),
        ("voxels", "i4"),
        ("labelled", "i4"),
        ("ground", "f4", 4),
    ]
)


class _Scratch:
    """A nameless temporary file, which the system frees however the process ends."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, records: np.ndarray) -> int:
        offset = self._file.tell()
        self._file.write(records.view(np.uint8).data)
        self._file.flush()
        return offset

    def read_into(self, records: np.ndarray, offset: int) -> None:
        buffer = records.view(np.uint8).data
        while len(buffer):
            count = os.preadv(self._file.fileno(), [buffer[: 1 << 30]], offset)
            if not count:
                raise OSError("The temporary copy of the points ended early.")
            buffer, offset = buffer[count:], offset + count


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

    Memory use does not grow with the cloud. The file takes about 50 bytes a point, in ``TMPDIR``.

    Args:
        source: A file or a cloud.
        voxel_size: The edge of a voxel, in ``unit``.
        features: What :meth:`read` computes for each point.
        labels: How to read classes.
        unit: The length unit to work in.
        convert_units: Scale a file that declares another unit, rather than refuse it.
        keep_withheld: Keep the points that LAS marks as deleted. They never have a label.
        beside: A scene whose temporary file to share, so that thousands can be open at once.

    Attributes:
        rows: The number of finite points in the source.
        points: The number of those that are kept.
        voxels: An upper bound on the number of voxels, exact for small files.
        dropped: The number of points with a non-finite coordinate.
        label_field: The field that the classes came from, if any.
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
        beside: "Scene | None" = None,
    ) -> None:
        self.name, self.voxel_size, self.features = name_of(source), voxel_size, tuple(features)
        self.points = self.voxels = self.dropped = self.checksum = 0
        self.class_counts: Counter[int] = Counter()
        self._scratch: _Scratch = beside._scratch if beside else _Scratch()
        stored = [feature for feature in features if feature.name not in DERIVED]
        fields = [(f"field {feature.name}", "f4", (feature.width,)) for feature in stored]
        self._record = np.dtype(
            [("xyz", "f8", 3), ("row", "i8"), ("label", "i4"), *dict.fromkeys(fields)]
        )
        self._sample = {f.name: [np.empty((0, f.width), np.float32)] for f in stored}
        runs, lowest, first_row = [np.empty(0, _RUN)], [np.empty(0)], 0
        for chunk in chunks_of(source):
            records = np.empty(len(chunk), self._record)
            records["xyz"] = chunk.xyz * unit_factors(chunk, unit, self.name, convert=convert_units)
            records["row"] = np.arange(first_row, first_row + len(chunk))
            records["label"] = labels.read(chunk, self.name) if labels else UNLABELLED
            for feature in stored:
                records[f"field {feature.name}"] = field_values(chunk, feature, self.name)
            self.label_field = labels.find(chunk) if labels else None
            first_row += len(chunk)
            self.dropped += chunk.dropped
            records = records if keep_withheld else records[~withheld(chunk)]
            if len(records):
                chunk_runs, chunk_lowest = self._store(records)
                runs.append(chunk_runs)
                lowest.append(chunk_lowest)
        index = np.concatenate(runs)
        if any(feature.name == "height" for feature in features):
            index["ground"] = corner_levels(index["column"], np.concatenate(lowest))
        self.rows = first_row
        self._index = (self._scratch.append(index), len(index))

    def _store(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
        runs = np.zeros(is_first.sum(), _RUN)
        runs["column"] = distinct[is_first, :2]
        runs["points"] = np.bincount(run_of)
        runs["voxels"] = np.diff(np.flatnonzero(is_first), append=len(distinct))
        starts = np.cumsum(runs["points"]) - runs["points"]
        runs["offset"] = self._scratch.append(records) + starts * records.itemsize
        is_labelled = records["label"] != UNLABELLED
        runs["labelled"] = np.add.reduceat(is_labelled.astype(np.int32), starts)
        classes, counts = np.unique(records["label"][is_labelled], return_counts=True)
        self.class_counts.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
        self.checksum = zlib.crc32(records.view(np.uint8).data, self.checksum)
        for name, parts in self._sample.items():
            parts.append(records[f"field {name}"][:: -(-len(records) // _SAMPLED_POINTS)].copy())
        self.points += len(records)
        self.voxels += len(distinct)
        return runs, np.minimum.reduceat(records["xyz"][:, 2], starts)

    @property
    def warnings(self) -> list[str]:
        """A sentence for each field whose values are far from those its feature was scaled for."""
        stored = (feature for feature in self.features if feature.name in self._sample)
        problems = (range_problem(f, np.concatenate(self._sample[f.name])) for f in stored)
        return [f"{self.name}: {problem}" for problem in problems if problem]

    @property
    def _runs(self) -> np.ndarray:
        return _load_index(weakref.ref(self._scratch), *self._index)

    def _read_runs(self, runs: np.ndarray) -> Patch:
        """The points of ``runs``, which must be in stored order."""
        records = np.empty(runs["points"].sum(), self._record)
        places = np.append(0, np.cumsum(runs["points"]))
        ends = runs["offset"] + runs["points"].astype(np.int64) * records.itemsize
        breaks = np.flatnonzero(np.append(-1, ends) != np.append(runs["offset"], -2))
        for first, last in zip(breaks[:-1].tolist(), breaks[1:].tolist(), strict=True):
            self._scratch.read_into(records[places[first] : places[last]], runs["offset"][first])
        xyz = np.ascontiguousarray(records["xyz"])
        feats = []
        for feature in self.features:
            if feature.name == "ones":
                values = np.ones((len(xyz), feature.width), np.float32)
            elif feature.name == "height":
                corners = np.repeat(runs["ground"], runs["points"], axis=0)
                values = (xyz[:, 2] - ground_level(xyz, corners, self.voxel_size))[:, None]
            elif feature.name in DERIVED:
                values = xyz[:, ["xyz".index(axis) for axis in feature.name]]
            else:
                values = records[f"field {feature.name}"]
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

    def crop(self, voxels: int, rng: np.random.Generator) -> Patch:
        """An upright cylinder of up to ``voxels`` voxels, around a random labelled place."""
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
        radius = distances[order[enough]]
        while True:
            # A column's corners are within 0.71 of its centre.
            near = distances <= radius + 1.42
            patch = self._read_runs(runs[near])
            cells = voxel_indices(patch.xyz, self.voxel_size)
            distinct, inverse = unique_rows(cells)
            if len(distinct) >= voxels or near.all():
                break
            radius = 2 * radius + 1  # Chunks that share voxels made the counts too high.
        reach = np.hypot(*(distinct[:, :2] + 0.5 - centre * COLUMN).T)
        is_kept = np.zeros(len(distinct), bool)
        is_kept[np.argsort(reach, kind="stable")[:voxels]] = True
        return patch.select(is_kept[inverse])


@functools.lru_cache(maxsize=2)
def _load_index(scratch: "weakref.ref[_Scratch]", offset: int, count: int) -> np.ndarray:
    """Indices stay on disk too: those of a whole data set would take gigabytes."""
    runs = np.empty(count, _RUN)
    owner = scratch()
    assert owner is not None
    owner.read_into(runs, offset)
    return runs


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
