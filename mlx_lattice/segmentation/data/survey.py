"""Looking at clouds: what they hold, and which voxel size suits them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.core import SparseTensor
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.ops import subm_conv3d
from mlx_lattice.segmentation.data.sources import Source, chunks_of, one_source, unit_factors
from mlx_lattice.segmentation.data.voxels import bounds, network_coords, unique_rows, voxel_indices

_SAMPLE_POINTS = 400_000
_SAMPLE_FILES = 9
_LISTED_CLASSES = 1000
_SIZES = [float(f"{m}e{e}") for e in range(-5, 5) for m in (1, 1.5, 2, 2.5, 3, 4, 5, 7.5)]
# A closed surface gives each voxel 9 neighbours, itself included.
_ENOUGH_NEIGHBOURS = 7.5
# Lines and scattered clumps never get there.
_TOO_MANY_POINTS = 8


def voxel_statistics(xyz: np.ndarray, voxel_size: float) -> dict[str, Any]:
    """Count the voxels of some points, and the edges of a 3³ submanifold convolution on them.

    Args:
        xyz: ``(N, 3)`` coordinates.
        voxel_size: The edge of a voxel.

    Returns:
        ``voxel_size``, ``voxels``, ``edges``, ``points_per_voxel`` and the mean ``neighbours``.
    """
    voxels, _ = unique_rows(voxel_indices(xyz, voxel_size))
    ones = SparseTensor(mx.array(network_coords(voxels)), mx.ones((len(voxels), 1)))
    neighbours = np.asarray(subm_conv3d(ones, mx.ones((27, 1, 1))).feats)
    edges, count = int(neighbours.sum(dtype=np.int64)), max(len(voxels), 1)
    return {
        "voxel_size": voxel_size,
        "voxels": len(voxels),
        "edges": edges,
        "neighbours": edges / count,
        "points_per_voxel": len(xyz) / count,
    }


def _dense_sample(chunks: Iterable[np.ndarray]) -> np.ndarray:
    """All the points, or all those near one place: thinning would change the spacing."""
    sample, centre = np.empty((0, 3)), None
    for xyz in chunks:
        sample = np.concatenate([sample, xyz])
        if len(sample) > _SAMPLE_POINTS:
            centre = np.median(sample, axis=0) if centre is None else centre
            distances = np.hypot(*(sample - centre)[:, :2].T)
            sample = sample[np.argpartition(distances, _SAMPLE_POINTS)[:_SAMPLE_POINTS]]
    return sample


def _size_index(xyz: np.ndarray) -> int:
    """Bisect for the smallest round size at which the points join up."""
    least = max(np.ptp(xyz, axis=0).max() / 2**29, np.abs(xyz).max() / 2**33)
    low, high = min(int(np.searchsorted(_SIZES, least)), len(_SIZES) - 1), len(_SIZES) - 1
    # Repeated points say nothing about spacing.
    xyz = xyz[np.unique(xyz @ [1, np.pi, np.e], return_index=True)[1]]
    while low < high:
        middle = (low + high) // 2
        found = voxel_statistics(xyz, _SIZES[middle])
        crowded = found["points_per_voxel"] >= min(_TOO_MANY_POINTS, len(xyz))
        if crowded or found["neighbours"] >= _ENOUGH_NEIGHBOURS:
            high = middle
        else:
            low = middle + 1
    return low


def choose_voxel_size(sources: Sequence[Source], *, unit: str | None = None) -> float:
    """The smallest round voxel size at which the points of these clouds join into surfaces.

    Args:
        sources: Files or clouds. The result is the lower median of up to nine, evenly spread.
        unit: The unit of the result, if not that of the files.
    """
    indices = []
    for source in sources[:: -(-len(sources) // _SAMPLE_FILES) or 1]:
        sample = _dense_sample(
            chunk.xyz * (unit_factors(chunk, unit, "The cloud", convert=True) if unit else 1)
            for chunk in chunks_of(source)
        )
        if len(sample):
            indices.append(_size_index(sample))
    if not indices:
        raise ValueError("There are no points to choose a voxel size from.")
    # The U-Net's coarser levels make up for voxels that are too small, but nothing for large ones.
    return _SIZES[statistics.median_low(indices)]


def describe(
    source: Source, voxel_sizes: Sequence[float] | None = None, *, columns: ColumnNames = None
) -> dict[str, Any]:
    """What ``mlx-lattice info`` prints, ready for JSON. The file is streamed.

    Args:
        source: A file or a cloud.
        voxel_sizes: Where to count voxels. By default a few sizes around the suggested one.
            In a large cloud they are counted in one patch, of ``voxel_sample_points`` points.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.
    """
    source = one_source(source, columns)
    facts: dict[str, Any] = {"points": 0, "dropped": 0}
    corners: list[np.ndarray] = []
    classes: Counter[float] = Counter()

    def coordinates() -> Iterable[np.ndarray]:
        for chunk in chunks_of(source):
            facts["points"] += len(chunk)
            facts["dropped"] += chunk.dropped
            facts["fields"] = {
                name: values.dtype.name + (f" x {values.shape[1]}" if values.ndim > 1 else "")
                for name, values in chunk.fields.items()
            }
            facts.update(units=chunk.units, label_field=chunk.label_field)
            corners.extend(bounds(chunk.xyz) if len(chunk) else ())
            if chunk.label_field and len(classes) <= _LISTED_CLASSES:
                values, counts = np.unique(chunk.fields[chunk.label_field], return_counts=True)
                pairs = zip(values.tolist(), counts.tolist(), strict=True)
                classes.update({value: count for value, count in pairs if value == value})
            yield chunk.xyz

    sample = _dense_sample(coordinates())
    listed = sorted(classes.items()) if len(classes) <= _LISTED_CLASSES else []
    facts["classes"] = {str(value).removesuffix(".0"): count for value, count in listed}
    facts.update(bounds=None, suggested_voxel_size=None, voxel_sample_points=len(sample), voxels=[])
    if len(sample):
        low, high = bounds(np.array(corners))
        best = _size_index(sample)
        sizes = voxel_sizes or [_SIZES[best] * factor for factor in (0.5, 1, 2, 4)]
        facts.update(
            bounds={"min": low.tolist(), "max": high.tolist()},
            suggested_voxel_size=_SIZES[best],
            voxels=[voxel_statistics(sample, size) for size in sizes],
        )
    return facts
