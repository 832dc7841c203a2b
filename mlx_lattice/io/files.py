"""Reading and writing any format, chosen by the file's suffix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.io.cloud import PointCloud, cloud_from_table, table_from_cloud
from mlx_lattice.io.colour import with_colour_peak
from mlx_lattice.io.formats import format_of, las, sweep
from mlx_lattice.io.formats.label import label_file, read_label_columns, write_labels
from mlx_lattice.io.table import Layout, Table, standard_columns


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
    """A file's own columns, with the labels that lie beside it or in ``labels``."""
    reader = format_of(path).read
    with naming("read", path):
        table = reader(path)
        names = standard_columns(table)
    if labels is None and "label" not in names:
        labels = label_file(path)
    if labels is None:
        return table
    with naming("read", Path(labels)):
        columns = read_label_columns(Path(labels))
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
        return cloud_from_table(table)


def iter_points(path: PathLike, chunk_size: int = 500_000) -> Iterator[PointCloud]:
    """Read the points that :func:`read_points` reads, a piece at a time.

    LAS, LAZ, binary PLY and ``.npy`` files are streamed, and may be larger than memory.

    Args:
        path: Any file that :func:`read_points` reads.
        chunk_size: The most points in a piece. An empty file gives one piece with none.
    """
    path = Path(path)
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1.")
    whole = None if format_of(path) is las else read_table(path)
    with naming("read", path):
        if whole is None:
            tables = las.read_chunks(path, chunk_size)
        else:
            # A PLY file's details hold all of its points, which a piece must not keep alive.
            whole = with_colour_peak(replace(whole, layout=Layout()))
            starts = range(0, max(len(whole), 1), chunk_size)
            tables = (whole.rows(start, start + chunk_size) for start in starts)
        yield from map(cloud_from_table, tables)


def read_labels(path: PathLike) -> np.ndarray:
    """Read the ``(N,)`` classes of a SemanticKITTI ``.label`` file, or of a ``.npy`` vector."""
    with naming("read", Path(path)):
        return read_label_columns(Path(path))["label"]


def write_table(path: Path, table: Table) -> None:
    """Write a table atomically, in the format that the suffix names."""
    file_format = format_of(path)
    with naming("write", path), atomic_path(path) as scratch:
        file_format.write(scratch, table)
        if file_format is sweep and "label" in table.columns:
            write_labels(path.with_suffix(".label"), table.columns)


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
        table = table_from_cloud(cloud)
    write_table(Path(path), table)
