"""Classes kept beside a cloud: SemanticKITTI's .label files, and .npy vectors."""

from pathlib import Path

import numpy as np

from mlx_lattice._util.files import atomic_path
from mlx_lattice.io.formats.npy import load_array
from mlx_lattice.io.table import Columns, holds


def label_file(path: Path) -> Path | None:
    """The file of labels that data sets keep beside a sweep or a .npy array, if there is one."""
    folder = path.absolute().parent
    candidates = []
    if path.suffix.lower() == ".bin":
        candidates = [path.with_suffix(".label")]
        if folder.name == "velodyne":
            candidates.append(folder.parent / "labels" / f"{path.stem}.label")
    elif path.suffix.lower() == ".npy":
        candidates = [path.with_name(f"{path.stem.removesuffix('_points')}_labels.npy")]
        if folder.name == "points":
            candidates.append(folder.parent / "labels" / path.name)
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def read_label_columns(path: Path) -> Columns:
    """The column ``label``, and from a .label file ``instance`` too."""
    if path.suffix.lower() == ".npy":
        values = load_array(path)
        if values.ndim == 0 or values.shape[1:] not in ((), (1,)):
            raise ValueError(f"its array has shape {values.shape}; labels are (N,) or (N, 1)")
        return {"label": np.array(values).reshape(-1)}
    if path.stat().st_size % 4:
        raise ValueError("it is truncated: a .label file has 4 bytes a point")
    label, instance = np.fromfile(path, "<u2").reshape(-1, 2).T
    return {"label": label, "instance": instance}


def pack_labels(columns: Columns) -> np.ndarray:
    """SemanticKITTI's words: the class in the low half, the instance in the high one."""
    halves = [columns["label"], columns.get("instance", np.zeros_like(columns["label"]))]
    for values in halves:
        if not holds(np.uint16, values):
            worst = values.min() if values.min() < 0 else values.max()
            raise ValueError(f"a .label file holds 0 to 65535, not class {worst}; write .ply")
    return np.stack(halves, axis=1).astype("<u2")


def write_labels(path: Path, columns: Columns) -> None:
    """Write the columns ``label`` and ``instance`` as a .label file, atomically."""
    with atomic_path(path) as scratch:
        pack_labels(columns).tofile(scratch)
