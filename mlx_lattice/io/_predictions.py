"""Writing a copy of a cloud with new classes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_lattice._support.files import PathLike, atomic_path
from mlx_lattice.io import _arrays, _fields, _files, _las
from mlx_lattice.io._cloud import Table


def _is_label_file(path: Path) -> bool:
    return path.suffix.lower() == ".label"


def _refuse_overwrite(source: Path, path: Path) -> None:
    written = [path, path.with_suffix(".label")] if path.suffix.lower() == ".bin" else [path]
    for kept in filter(None, (source, _arrays.label_file(source))):
        if any(file.exists() and file.samefile(kept) for file in written):
            raise ValueError(f"Writing {path} would overwrite the input {kept}; name another file.")


def check_predictions(
    source: PathLike, path: PathLike, classes: Sequence[int], *, field: str | None = None
) -> str:
    """Raise now what :func:`write_predictions` would raise after the work is done.

    Args:
        source: The cloud to be labelled.
        path: Where its labelled copy will go.
        classes: Every class that may be predicted.
        field: As in :func:`write_predictions`.

    Returns:
        The field that the classes will go into.
    """
    source, path, values = Path(source), Path(path), np.asarray(classes)
    _refuse_overwrite(source, path)
    sample = next(_files.iter_points(source, 1000))
    target = None if _is_label_file(path) else _files.format_of(path)
    with _files.naming("write", path):
        if field in (*_fields.AXES, *_fields.CHANNELS, "X", "Y", "Z", "rgb", ""):
            raise ValueError(f"classes cannot go into the field '{field}'")
        if target is None or target is _files.SWEEP:
            _arrays.pack_labels({"label": values})
            if target is not None:
                _arrays.check_sweep(path, _fields.table_from_cloud(sample).columns)
            return "label"
        if target is _files.LAS:
            field = field or "classification"
            _las.check_classes(
                source if _files.format_of(source) is target else None, field, values
            )
    return field or sample.label_field or "label"


def _with_field(table: Table, field: str, labels: np.ndarray, *, fill: int) -> Table:
    """Rows that are not points keep their place, and their old class if they had one."""
    finite = _fields.finite_rows(table)
    if len(labels) != finite.sum():
        raise ValueError(f"there are {len(labels)} labels for {finite.sum()} points")
    stored = {ours: theirs for theirs, ours in _fields.standard_names(table.columns).items()}
    name = stored.get(field, field)
    old = table.columns.get(name)
    if old is not None and old.ndim == 1 and _fields.holds(old.dtype, labels):
        values = np.array(old)
    else:
        values = np.full(
            len(table), fill, np.int32 if _fields.holds(np.int32, labels) else np.int64
        )
    values[finite] = labels
    return replace(table, columns={**table.columns, name: values})


def write_predictions(
    source: PathLike, path: PathLike, labels: np.ndarray, *, field: str | None = None
) -> None:
    """Write a copy of ``source`` in which each point has a new class.

    The copy keeps the order, precision and other fields of the points. In the same format it
    also keeps a LAS header with its coordinate system, a PLY file's faces, and the rows of an
    organised PCD file that hold no point. LAS to LAS is streamed.

    Args:
        source: The cloud that was labelled. It is never overwritten.
        path: Any file that :func:`write_points` writes, or a ``.label`` file for classes alone.
        labels: One integer for each point that :func:`read_points` gives.
        field: Where the classes go. By default ``classification`` in LAS, and elsewhere the
            source's field of classes, or ``label``.
    """
    source, path, labels = Path(source), Path(path), np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(f"labels is {labels.dtype} {labels.shape}; pass one integer a point.")
    extremes = [labels.min(), labels.max()] if len(labels) else [0]
    field = check_predictions(source, path, extremes, field=field)
    source_format = _files.format_of(source)
    target_format = None if _is_label_file(path) else _files.format_of(path)
    if source_format is target_format is _files.LAS:
        with _files.naming("write", path), atomic_path(path) as scratch:
            _las.copy_with_field(source, scratch, field, labels)
        return
    if target_format in (source_format, None):
        table = _files.read_table(source)
    else:
        table = _fields.table_from_cloud(_files.read_points(source))
    is_unsigned = target_format in (None, _files.SWEEP)
    with _files.naming("write", path):
        table = _with_field(table, field, labels, fill=0 if is_unsigned else -1)
    if target_format is None:
        with atomic_path(path) as scratch:
            _arrays.pack_labels({"label": _fields.standard_columns(table)[field]}).tofile(scratch)
    else:
        _files.write_table(path, table)
