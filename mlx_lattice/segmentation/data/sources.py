"""Files and clouds in memory, treated alike, and whether one suits a model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from mlx_lattice._util.files import PathLike
from mlx_lattice.io import METRES_PER_UNIT, PointCloud, find_point_files, iter_points
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.segmentation.data.features import DERIVED, Feature, field_values

Source = PathLike | PointCloud


def expand(sources: Source | Iterable[Source]) -> list[Source]:
    """Files, folders and clouds, as a list of files and clouds."""
    items = [sources] if isinstance(sources, str | os.PathLike | PointCloud) else list(sources)
    clouds = [item for item in items if isinstance(item, PointCloud)]
    return [*find_point_files([i for i in items if not isinstance(i, PointCloud)]), *clouds]


def one_source(source: Source, columns: ColumnNames) -> Source:
    """A file that carries the names of its columns, if there are any."""
    if columns is None:
        return source
    source = source if isinstance(source, PointCloud) else Path(source)
    return with_columns([source], columns)[0]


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


def unit_factors(cloud: PointCloud, unit: str, where: str, *, convert: bool) -> np.ndarray:
    """What to multiply x, y and z by to get ``unit``. A file that declares none has that unit."""
    factors = []
    for declared in cloud.units or (unit, unit):
        if declared == "degree":
            raise ValueError(
                f"{where} is in degrees; reproject it to a system in metres or feet. If it is a "
                "table of lengths after all, give their unit in its header, as in 'x (m)'."
            )
        if declared == unit:
            factors.append(1.0)
        elif convert and {declared, unit} <= METRES_PER_UNIT.keys():
            factors.append(METRES_PER_UNIT[declared] / METRES_PER_UNIT[unit])
        else:
            fix = "reproject it" if convert else "pass --convert-units to scale it as it is read"
            raise ValueError(
                f"{where} declares the length unit '{declared}', and "
                f"the model's unit is '{unit}'; {fix}."
            )
    return np.array([factors[0], *factors])


def check_input(
    sample: PointCloud, where: str, features: Sequence[Feature], unit: str, *, convert_units: bool
) -> None:
    """Refuse a cloud that lacks a feature or is in another unit, before any work is done on it."""
    unit_factors(sample, unit, where, convert=convert_units)
    for feature in features:
        if feature.name not in DERIVED:
            field_values(sample, feature, where)
