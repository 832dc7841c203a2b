"""The .bin sweeps of KITTI and nuScenes: rows of float32, with no header."""

from pathlib import Path

import numpy as np

from mlx_lattice.io.names import AXES
from mlx_lattice.io.table import Columns, Layout, Table

_KITTI = ("x", "y", "z", "intensity")
_NUSCENES = (*_KITTI, "ring")


def read(path: Path) -> Table:
    size = path.stat().st_size
    values = np.fromfile(path, "<f4")
    # The two layouts have no header; a fifth column of beam numbers tells them apart.
    has_ring = size > 0 and size % 20 == 0 and np.isin(values[4::5], np.arange(256)).all()
    is_nuscenes = path.name.lower().endswith(".pcd.bin") or (
        has_ring and (size % 16 != 0 or values[4::5].any())
    )
    names = _NUSCENES if is_nuscenes else _KITTI
    if size % (4 * len(names)):
        raise ValueError(
            f"it is truncated or not a sweep: {size} bytes is no whole number of float32 rows "
            f"of {', '.join(names)}"
        )
    return Table(dict(zip(names, values.reshape(-1, len(names)).T, strict=True)), Layout("bin"))


def _sweep_columns(path: Path, columns: Columns) -> tuple[str, ...]:
    """The columns of the sweep at ``path``, if it can hold these without loss."""
    names = _NUSCENES if "ring" in columns or path.name.lower().endswith(".pcd.bin") else _KITTI
    if extra := [name for name in columns if name not in (*names, "label", "instance")]:
        raise ValueError(f"a .bin sweep cannot hold {', '.join(extra)}; write .ply, .laz or .npz")
    for axis in AXES:
        values = columns[axis]
        if not np.allclose(values.astype(np.float32), values, rtol=0, atol=1e-4, equal_nan=True):
            raise ValueError(
                "a .bin sweep is float32, too coarse for these coordinates; write .ply"
            )
    return names


def write(path: Path, table: Table) -> None:
    names = _sweep_columns(path, table.columns)
    values = [table.columns.get(name, np.zeros(len(table))) for name in names]
    np.stack(values, axis=1).astype("<f4").tofile(path)
