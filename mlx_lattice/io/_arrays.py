"""Bare arrays: NumPy's .npy and .npz, the sweeps of KITTI and nuScenes, and their label files."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from mlx_lattice.io import _fields
from mlx_lattice.io._cloud import Columns, Layout, Table, columns_of

_KITTI = ("x", "y", "z", "intensity")
_NUSCENES = (*_KITTI, "ring")
_POINT_KEYS = ("xyz", "points", "coords", "coord", "pos", "positions", "vertices", "arr_0")
_COLOUR_KEYS = ("color", "colors", "colour", "colours")
_USUAL_COLUMNS = 16
_DEFLATE_MAX_RATIO = 1032


def _check_header(file: IO[bytes], size: int) -> None:
    formats = np.lib.format
    version = formats.read_magic(file)
    read = formats.read_array_header_1_0 if version == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which are never loaded; save plain arrays")
    _fields.require_bytes(size - file.tell(), math.prod(shape) * dtype.itemsize, (*shape, 1)[0])


def _load_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        _check_header(file, path.stat().st_size)
    return np.load(path, mmap_mode="r")


def _point_columns(array: np.ndarray) -> Columns:
    if array.dtype.names:
        return columns_of(array.reshape(-1))
    if array.ndim != 2 or not 3 <= array.shape[1] <= 1024 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"its array has shape {array.shape} and type {array.dtype}; points are numbers of "
            "shape (N, 3) or wider, x, y and z first"
        )
    if len(array) == 3 and array.shape[1] > _USUAL_COLUMNS:
        raise ValueError(f"its array has shape {array.shape}; transpose it to a row for each point")
    values = list(array.T)
    return dict(zip(_fields.positional_names(values), values, strict=True))


def read_npy(path: Path) -> Table:
    return Table(_point_columns(_load_npy(path)), Layout("npy"))


def write_npy(path: Path, table: Table) -> None:
    """A plain matrix if that reads back under the same names, or else named records."""
    values = list(table.columns.values())
    same_type = all(v.ndim == 1 and v.dtype == values[0].dtype for v in values)
    is_plain = same_type and list(table.columns) == _fields.positional_names(values)
    with path.open("wb") as file:
        np.save(file, np.stack(values, axis=1) if is_plain else table.records())


def read_npz(path: Path) -> Table:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            stored = min(member.compress_size, path.stat().st_size)
            ratio = _DEFLATE_MAX_RATIO if member.compress_type else 1
            with archive.open(member) as file:
                _check_header(file, min(member.file_size, stored * ratio))
    with np.load(path) as archive:
        arrays = dict(archive)
    key = next((key for known in _POINT_KEYS for key in arrays if key.lower() == known), None)
    points = _point_columns(arrays.pop(key)) if key else {}
    count = len(_fields.standard_columns(Table({**points, **arrays}))["x"])
    others = {}
    for name, values in arrays.items():
        if values.ndim in (1, 2) and len(values) == count:
            is_colour = name.lower() in _COLOUR_KEYS and values.shape[1:] == (3,)
            points["rgb" if is_colour else name] = (
                values[:, 0] if values.shape[1:] == (1,) else values
            )
        elif _fields.is_standard(name) or name.lower() == "labels":
            raise ValueError(f"its array '{name}' has shape {values.shape}, for {count} points")
        else:
            others[name] = values
    return Table(points, Layout("npz", (key, others)))


def write_npz(path: Path, table: Table) -> None:
    key, others = table.layout.details if table.layout.format == "npz" else ("xyz", {})
    arrays = {**others, **table.columns}
    for name, parts in ((key, _fields.AXES), ("rgb", _fields.CHANNELS)):
        if name and name not in arrays and set(parts) <= arrays.keys():
            arrays[name] = np.stack([arrays.pop(part) for part in parts], axis=1)
    # np.savez would take a field named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, values, allow_pickle=False)


def read_bin(path: Path) -> Table:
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
    for axis in _fields.AXES:
        values = columns[axis]
        if not np.allclose(values.astype(np.float32), values, rtol=0, atol=1e-4, equal_nan=True):
            raise ValueError(
                "a .bin sweep is float32, too coarse for these coordinates; write .ply"
            )
    return names


def write_bin(path: Path, table: Table) -> None:
    names = _sweep_columns(path, table.columns)
    values = [table.columns.get(name, np.zeros(len(table))) for name in names]
    np.stack(values, axis=1).astype("<f4").tofile(path)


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
    if path.suffix.lower() == ".npy":
        values = _load_npy(path)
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
        if not _fields.holds(np.uint16, values):
            worst = values.min() if values.min() < 0 else values.max()
            raise ValueError(f"a .label file holds 0 to 65535, not class {worst}; write .ply")
    return np.stack(halves, axis=1).astype("<u2")
