"""Reading any format, chosen by the file's suffix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike
from mlx_lattice.io.cloud import PointCloud, cloud_from_table, with_ranges
from mlx_lattice.io.companions import companions, scene_in
from mlx_lattice.io.formats import WITHOUT_NAMES, format_of, label, ply, pointcept, s3dis
from mlx_lattice.io.headings import ColumnNames, Headings, given_headings
from mlx_lattice.io.names import standard_names
from mlx_lattice.io.pieces import Feed, Pieces, remembered
from mlx_lattice.io.table import Layout, Table, standard_columns


class PointFile(type(Path())):  # type: ignore[misc]
    """A path that carries the names of its file's columns to whatever reads it."""

    headings: Headings | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return PointFile, (str(self),), {"headings": self.headings}


@contextmanager
def naming(action: str, path: Path) -> Iterator[None]:
    """Turn whatever a format's library raises into a ValueError that names the file."""
    try:
        yield
    except (OSError, ImportError, MemoryError):
        raise
    except BaseException as error:
        # A panic in lazrs is no Exception.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        cause = str(error).rstrip(".")
        if cause.startswith(("Cannot read ", "Cannot write ")):  # Named by an inner block.
            raise
        if type(error) is not ValueError:
            damage = "it is truncated or damaged: " if action == "read" else ""
            cause = f"{damage}{type(error).__name__}: {cause}"
        raise ValueError(f"Cannot {action} {path}: {cause}.") from error


def located(path: PathLike, columns: ColumnNames) -> tuple[Path, Headings | None]:
    """The file that a user means, and the names that they gave to its columns."""
    headings = given_headings(columns) or (path.headings if isinstance(path, PointFile) else None)
    path = Path(path)
    path = (scene_in(path) if path.is_dir() else None) or path
    if pointcept.is_array(path):
        raise ValueError(
            f"{path} is one array of a Pointcept scene; read {path.with_name(pointcept.POSITIONS)}."
        )
    if headings and format_of(path) not in WITHOUT_NAMES:
        raise ValueError(f"{path} names its own columns; --columns is for .bin, .npy and tables.")
    return path, headings


def _named(pieces: Pieces, path: Path) -> Pieces:
    """The same pieces, whose errors name ``path`` wherever they are read."""

    def tables() -> Iterator[Table]:
        with naming("read", path):
            yield from pieces

    return pieces.read_by(tables)


def _open(path: Path, headings: Headings | None) -> Pieces:
    module = format_of(path)
    with naming("read", path):
        return _named(module.read(path, headings) if headings else module.read(path), path)


@remembered
def _ranges(path: Path, headings: Headings | None) -> Layout:
    return replace(with_ranges(_open(path, headings).sample), details=None)


def _open_companion(path: Path, pieces: Pieces, cloud: Path) -> Pieces:
    with naming("read", path):
        if path.is_dir():
            return s3dis.labels_for(pieces, path)
        is_array = pointcept.is_array(path)
        more = _named(pointcept.read_field(path) if is_array else label.read(path), path)
        if more.count != pieces.count:
            kind = "rows" if is_array else "labels"
            raise ValueError(f"it has {more.count} {kind} for the {pieces.count} points of {cloud}")
    return more


def _with_companions(pieces: Pieces, path: Path, labels: PathLike | None) -> Pieces:
    """Add the fields that lie beside a cloud, unless it has its own, and those in ``labels``."""
    files = [file for file in companions(path) if labels is None or pointcept.is_array(file)]
    own = set(standard_names(next(iter(pieces)).columns).values()) if files else set()
    files = [file for file in files if "label" not in own or pointcept.is_array(file)]
    found = [_open_companion(file, pieces, path) for file in files]
    asked = [_open_companion(Path(labels), pieces, path)] if labels is not None else []

    def tables() -> Iterator[Table]:
        feeds = [(Feed(more), own) for more in found] + [(Feed(more), set()) for more in asked]
        for table in pieces:
            for feed, kept in feeds:
                columns = feed.take(len(table)).columns
                table = table.with_columns({k: v for k, v in columns.items() if k not in kept})
            yield table

    return pieces.read_by(tables) if found or asked else pieces


def open_pieces(path: Path, headings: Headings | None) -> Pieces:
    """A file's own columns with those of its companions, and the ranges of the whole."""
    pieces = _with_companions(_open(path, headings), path, None)
    layout = pieces.layout
    if layout.colour_peak is None:
        # A scene's colour is in another file, and some formats are too slow to open twice.
        is_alone = path.name != pointcept.POSITIONS and layout.format not in ("npz", "pcd")
        with naming("read", path):
            found = _ranges(path, headings) if is_alone else with_ranges(pieces.sample)
        layout = replace(found, details=layout.details)
    return pieces.with_layout(layout)


def read_points(
    path: PathLike, *, labels: PathLike | None = None, columns: ColumnNames = None
) -> PointCloud:
    """Read a point cloud.

    Args:
        path: A LAS, LAZ, PLY, PCD, E57, PTX, ``.bin``, ``.npy`` or ``.npz`` file, a text table,
            or the folder of a Pointcept scene or an S3DIS room.
        labels: A ``.label``, ``.labels`` or ``.npy`` file to read as the field ``label``. One that
            lies where its data set keeps it is found without this.
        columns: The name of each column of a ``.bin`` file, a ``.npy`` array or a table, as a list
            or as ``"x,y,z,red,green,blue"``. They replace a table's own header.

    Returns:
        The points with finite coordinates, in the file's order.

    Raises:
        ValueError: The file is damaged, truncated or ambiguous.
    """
    path, headings = located(path, columns)
    table = _with_companions(_open(path, headings), path, labels).whole()
    with naming("read", path):
        standard_columns(table)
        if table.layout.colour_peak is None:
            table = replace(table, layout=with_ranges(table))
        if table.layout.format == "ply":
            table = replace(table, layout=ply.detached(table))
        return cloud_from_table(table)


def iter_points(
    path: PathLike, chunk_size: int = 500_000, *, columns: ColumnNames = None
) -> Iterator[PointCloud]:
    """Read the points that :func:`read_points` reads, a piece at a time.

    Every format but ``.npz`` and compressed PCD is streamed, and may be larger than memory.

    Args:
        path: Anything that :func:`read_points` reads.
        chunk_size: The most points in a piece. An empty file gives one piece with none.
        columns: As in :func:`read_points`.
    """
    if chunk_size < 1:
        raise ValueError(f"chunk_size is {chunk_size}; it must be at least 1.")
    path, headings = located(path, columns)
    pieces = open_pieces(path, headings)
    if pieces.layout.format in ("ply", "npz"):
        # Faces, and an archive's other arrays, belong to the whole file.
        pieces = pieces.with_layout(replace(pieces.layout, format="", details=None))
    with naming("read", path):
        yield from map(cloud_from_table, pieces.sized(chunk_size))


def read_labels(path: PathLike) -> np.ndarray:
    """Read the ``(N,)`` classes of a ``.label`` or ``.labels`` file, or of a ``.npy`` vector."""
    with naming("read", Path(path)):
        return np.array(label.read(Path(path)).whole().columns["label"])
