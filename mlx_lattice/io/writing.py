"""Writing any format, chosen by the file's suffix."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.io.cloud import PointCloud, table_from_cloud
from mlx_lattice.io.formats import label, las, sweep, writer_of
from mlx_lattice.io.migration import current_layout
from mlx_lattice.io.pieces import Pieces, write_bytes
from mlx_lattice.io.reading import naming
from mlx_lattice.io.table import Layout


@contextmanager
def writing(path: Path, source: Layout) -> Iterator[Path]:
    """Yield a scratch path for ``path``, and copy the source's file of waveforms beside it."""
    with naming("write", path), ExitStack() as stack:
        yield stack.enter_context(atomic_path(path))
        for beside, span in las.waveform_files(source, path).items():
            with stack.enter_context(atomic_path(beside)).open("wb") as file:
                write_bytes(file, span)


def write_file(scratch: Path, pieces: Pieces, path: Path) -> None:
    """Write what is to become ``path``, in the format that its suffix names."""
    module = writer_of(path)
    module.write(scratch, pieces)
    if module is sweep and "label" in pieces.sample.columns:
        with atomic_path(path.with_suffix(".label")) as labels:
            label.write(labels, pieces)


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
    path = Path(path)
    writer_of(path)
    with naming("write", path):
        table = table_from_cloud(cloud)
        table = replace(table, layout=current_layout(table.layout))
    with writing(path, table.layout) as scratch:
        write_file(scratch, Pieces.of(table), path)
