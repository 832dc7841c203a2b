"""Files and clouds in memory, treated alike."""

import os
from collections.abc import Iterable, Iterator

from mlx_lattice._util.files import PathLike
from mlx_lattice.io import PointCloud, find_point_files, iter_points

Source = PathLike | PointCloud


def expand(sources: Source | Iterable[Source]) -> list[Source]:
    """Files, folders and clouds, as a list of files and clouds."""
    items = [sources] if isinstance(sources, str | os.PathLike | PointCloud) else list(sources)
    clouds = [item for item in items if isinstance(item, PointCloud)]
    return [*find_point_files([i for i in items if not isinstance(i, PointCloud)]), *clouds]


def chunks_of(source: Source, size: int = 500_000) -> Iterator[PointCloud]:
    """A file or a cloud, in at least one piece."""
    if not isinstance(source, PointCloud):
        return iter_points(source, size)
    return (source.select(slice(i, i + size)) for i in range(0, max(len(source), 1), size))


def first_points(source: Source) -> PointCloud:
    """Enough of a cloud to tell its fields and units."""
    return next(chunks_of(source, 20_000))


def name_of(source: Source) -> str:
    """What messages call a source."""
    return "The cloud" if isinstance(source, PointCloud) else str(source)
