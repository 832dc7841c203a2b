"""Reading and writing any format, chosen by the file's suffix."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.io import _arrays, _fields, _las, _pcd, _ply, _text
from mlx_lattice.io._cloud import Layout, PointCloud, Table


class Format(NamedTuple):
    read: Callable[[Path], Table]
    write: Callable[[Path, Table], None]


LAS = Format(_las.read, _las.write)
SWEEP = Format(_arrays.read_bin, _arrays.write_bin)
_FORMATS = {
    ".las": LAS,
    ".laz": LAS,
    ".ply": Format(_ply.read, _ply.write),
    ".pcd": Format(_pcd.read, _pcd.write),
    ".bin": SWEEP,
    ".npy": Format(_arrays.read_npy, _arrays.write_npy),
    ".npz": Format(_arrays.read_npz, _arrays.write_npz),
    **dict.fromkeys([".xyz", ".txt", ".csv", ".pts"], Format(_text.read, _text.write)),
}
# Rows of numbers that data sets keep beside their scans.
_NOT_CLOUDS = {"calib.txt", "poses.txt", "readme.txt", "license.txt", "metrics.csv"}


def format_of(path: Path) -> Format:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(
            f"{path} has no known point-cloud suffix; use one of {', '.join(_FORMATS)}."
        )
    return _FORMATS[path.suffix.lower()]


@contextmanager
def naming(action: str, path: Path) -> Iterator[None]:
    """Turn whatever a format's library raises into a ValueError that names the file."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).rstrip(".")
        if type(error) is not ValueError:
            damage = "it is truncated or damaged: " if action == "read" else ""
            cause = f"{damage}{type(error).__name__}: {cause}"
        raise ValueError(f"Cannot {action} {path}: {cause}.") from error


def read_table(path: Path, labels: PathLike | None = None) -> Table:
    reader = format_of(path).read
    with naming("read", path):
        table = reader(path)
        names = _fields.standard_columns(table)
    if labels is None and "label" not in names:
        labels = _arrays.label_file(path)
    if labels is None:
        return table
    with naming("read", Path(labels)):
        columns = _arrays.read_label_columns(Path(labels))
        if len(columns["label"]) != len(table):
            raise ValueError(
                f"it has {len(columns['label'])} labels for the {len(table)} points of {path}"
            )
    return replace(table, columns={**table.columns, **columns})


def read_points(path: PathLike, *, labels: PathLike | None = None) -> PointCloud:
    """Read a point cloud.

    Args:
        path: A LAS, LAZ, PLY, PCD, ``.bin``, ``.npy``, ``.npz``, ``.xyz``, ``.txt``, ``.csv``
            or ``.pts`` file.
        labels: A ``.label`` or ``.npy`` file to read as the field ``label``. One that lies
            where SemanticKITTI or Open3D-ML keeps it is found without this.

    Returns:
        The points with finite coordinates, in the file's order.

    Raises:
        ValueError: The file is damaged, truncated or ambiguous.
    """
    table = read_table(Path(path), labels)
    with naming("read", Path(path)):
        return _fields.cloud_from_table(table)


def iter_points(path: PathLike, chunk_size: int = 500_000) -> Iterator[PointCloud]:
    """Read what :func:`read_points` reads, in at least one piece of at most ``chunk_size`` points.

    LAS, LAZ, binary PLY and ``.npy`` files are streamed, and may be larger than memory.
    """
    path = Path(path)
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1.")
    whole = None if format_of(path) is LAS else read_table(path)
    with naming("read", path):
        if whole is None:
            tables = _las.read_chunks(path, chunk_size)
        else:
            # A PLY file's details hold all of its points, which a piece must not keep alive.
            whole = _fields.with_colour_peak(replace(whole, layout=Layout()))
            starts = range(0, max(len(whole), 1), chunk_size)
            tables = (whole.rows(start, start + chunk_size) for start in starts)
        yield from map(_fields.cloud_from_table, tables)


def read_labels(path: PathLike) -> np.ndarray:
    """Read the classes of a SemanticKITTI ``.label`` file, or of a ``.npy`` vector."""
    with naming("read", Path(path)):
        return _arrays.read_label_columns(Path(path))["label"]


def write_table(path: Path, table: Table) -> None:
    file_format = format_of(path)
    with naming("write", path), atomic_path(path) as scratch:
        file_format.write(scratch, table)
        if file_format is SWEEP and "label" in table.columns:
            with atomic_path(path.with_suffix(".label")) as label_scratch:
                _arrays.pack_labels(table.columns).tofile(label_scratch)


def write_points(
    path: PathLike, cloud: PointCloud | np.ndarray, fields: Mapping[str, np.ndarray] | None = None
) -> None:
    """Write a point cloud, atomically, in the format that the suffix names.

    A cloud read from LAS keeps its point format, scales and coordinate system.

    Args:
        path: Where to write. A ``.bin`` sweep's ``label`` field goes into a ``.label`` file
            beside it.
        cloud: A cloud, or ``(N, 3)`` coordinates.
        fields: Fields to add or replace.

    Raises:
        ValueError: The format cannot hold one of the fields.
    """
    if not isinstance(cloud, PointCloud):
        cloud = PointCloud(cloud)
    cloud = replace(cloud, fields={**cloud.fields, **(fields or {})})
    with naming("write", Path(path)):
        table = _fields.table_from_cloud(cloud)
    write_table(Path(path), table)


def _is_cloud(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS or path.name.lower() in _NOT_CLOUDS:
        return False
    return suffix not in (".txt", ".csv") or _text.is_table(path)


def _clouds_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike ``rglob``, this enters linked folders, and reports one that it cannot list."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield from filter(_is_cloud, [path])
        elif path.resolve() not in seen:
            yield from _clouds_under(path, seen)


def find_point_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """Expand folders, at any depth and in sorted order, into the point clouds that they hold.

    Links are followed. Hidden files, label files and text files without a table are left out.
    """
    found: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if not path.is_dir():
            found.append(path)
            continue
        inside = list(_clouds_under(path, set()))
        if not inside:
            raise ValueError(f"{path} holds no point clouds ({', '.join(_FORMATS)}).")
        found += inside
    labels = {label.resolve() for label in map(_arrays.label_file, found) if label}
    unique = {file.resolve(): file for file in found}
    return [file for resolved, file in unique.items() if resolved not in labels]
