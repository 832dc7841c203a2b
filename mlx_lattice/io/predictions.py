"""Writing a copy of a cloud with new classes."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlx_lattice._util.files import PathLike, atomic_path
from mlx_lattice.io.cloud import table_from_cloud
from mlx_lattice.io.files import iter_points, naming, read_points, read_table, write_table
from mlx_lattice.io.formats import Format, format_of, las, sweep
from mlx_lattice.io.formats.label import label_file, pack_labels, write_labels
from mlx_lattice.io.names import AXES, CHANNELS, find_column, find_label_field, standard_names
from mlx_lattice.io.table import Table, finite_rows, holds, standard_columns


def _target_format(path: Path) -> Format | None:
    """``None`` stands for a file of labels alone."""
    return None if path.suffix.lower() == ".label" else format_of(path)


def _refuse_overwrite(source: Path, path: Path) -> None:
    written = [path, path.with_suffix(".label")] if path.suffix.lower() == ".bin" else [path]
    for kept in filter(None, (source, label_file(source))):
        if any(file.exists() and file.samefile(kept) for file in written):
            raise ValueError(f"Writing {path} would overwrite the input {kept}; name another file.")


def _checked_field(source: Path, path: Path, classes: np.ndarray, field: str | None) -> str | None:
    """The field for the classes, unless the source's own fields are to decide."""
    _refuse_overwrite(source, path)
    target, is_las = _target_format(path), format_of(source) is las
    with naming("write", path):
        if field in (*AXES, *CHANNELS, "X", "Y", "Z", "rgb", ""):
            raise ValueError(f"classes cannot go into the field '{field}'")
        if target in (None, sweep):
            pack_labels({"label": classes})
            return "label"
        if target is las:
            field = field or "classification"
            las.check_classes(source if is_las else None, field, classes)
    return field


def check_predictions(
    source: PathLike, path: PathLike, classes: Sequence[int], *, field: str | None = None
) -> None:
    """Raise now what :func:`write_predictions` would raise after the work is done.

    Args:
        source: The cloud to be labelled.
        path: Where its labelled copy will go.
        classes: Every class that may be predicted.
        field: As in :func:`write_predictions`.
    """
    source, path = Path(source), Path(path)
    is_named = field is not None
    field = _checked_field(source, path, np.asarray(classes), field)
    target = _target_format(path)
    if target is not None and (is_named or target is not format_of(source)):
        # A trial on the first points shows whether the format holds every field.
        sample = next(iter_points(source, 1000))
        with tempfile.TemporaryDirectory() as folder, naming("write", path):
            table = table_from_cloud(sample)
            trial = _with_field(table, field or "label", np.zeros(len(sample), int), fill=0)
            target.write(Path(folder, path.name), trial)


def _with_field(table: Table, field: str, labels: np.ndarray, *, fill: int) -> Table:
    """Rows that are not points keep their place, and their old class if they had one."""
    finite = finite_rows(table)
    if len(labels) != finite.sum():
        raise ValueError(f"there are {len(labels)} labels for {finite.sum()} points")
    name = find_column(table.columns, field) or field
    if standard_names(table.columns).get(name) in AXES:
        raise ValueError(f"classes cannot go into the field '{field}', which holds coordinates")
    old = table.columns.get(name)
    if old is not None and old.ndim == 1 and holds(old.dtype, labels):
        values = np.array(old)
    else:
        dtype = np.int32 if holds(np.int32, labels) else np.int64
        values = np.full(len(table), fill, dtype)
    values[finite] = labels
    return replace(table, columns={**table.columns, name: values})


def write_predictions(
    source: PathLike, path: PathLike, labels: np.ndarray, *, field: str | None = None
) -> str:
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

    Returns:
        The field that they went into.
    """
    source, path, labels = Path(source), Path(path), np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(f"labels is {labels.dtype} {labels.shape}; pass one integer a point.")
    extremes = np.array([labels.min(), labels.max()] if len(labels) else [0])
    field = _checked_field(source, path, extremes, field)
    source_format, target = format_of(source), _target_format(path)
    if field and source_format is target is las:
        with naming("write", path), atomic_path(path) as scratch:
            las.copy_with_field(source, scratch, field, labels)
        return field
    if target in (source_format, None):
        table = read_table(source)
    else:
        table = table_from_cloud(read_points(source))
    field = field or find_label_field(standard_columns(table)) or "label"
    with naming("write", path):
        table = _with_field(table, field, labels, fill=0 if target in (None, sweep) else -1)
    if target is None:
        with naming("write", path):
            write_labels(path, {"label": table.columns[find_column(table.columns, field) or field]})
    else:
        write_table(path, table)
    return field
