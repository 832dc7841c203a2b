"""Writing a copy of a cloud with new classes."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from mlx_lattice._util.files import PathLike, check_writable
from mlx_lattice.io.cloud import cloud_from_table, table_from_cloud
from mlx_lattice.io.companions import parts_of
from mlx_lattice.io.formats import COPC, format_of, is_writable, label, las, sweep, text, writer_of
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.io.names import AXES, CHANNELS, find_column, find_label_field, standard_names
from mlx_lattice.io.pieces import Pieces, spans, summarise
from mlx_lattice.io.reading import located, naming, open_pieces
from mlx_lattice.io.table import Columns, Layout, Table, finite_rows, holds, standard_columns
from mlx_lattice.io.writing import write_file, writing

_NOT_FOR_CLASSES = (*AXES, *CHANNELS, "X", "Y", "Z", "rgb", "rgba", "")


def copy_name(source: Path) -> str:
    """A name for the labelled copy: the source's own, with ``.laz`` after one that is only read.

    A copy of a COPC file is plain LAZ, and is named so.
    """
    if source.name.lower().endswith(COPC):
        return source.name[: -len(COPC)] + source.suffix
    return source.name if is_writable(source) else f"{source.name}.laz"


def written_files(source: PathLike, path: PathLike) -> list[Path]:
    """Every file that :func:`write_predictions` writes for this source and path."""
    source, path = located(source, None)[0], Path(path)
    suffix = path.suffix.lower()
    if suffix in (".las", ".laz") and format_of(source) is las:
        with naming("read", source):
            return [path, *las.waveform_files(las.layout_of(source), path)]
    return [path, path.with_suffix(".label")] if suffix == ".bin" else [path]


def _in_pieces(columns: Columns) -> Pieces:
    table = Table(columns)
    return Pieces(lambda: map(table.rows, spans(len(table))), Layout(), len(table))


class _Copy:
    """How one source's labelled copy is made. The check and the writing both go through it."""

    def __init__(
        self, source: PathLike, path: PathLike, field: str | None, columns: ColumnNames
    ) -> None:
        self._source, self._headings = located(source, columns)
        self._path = path = Path(path)
        self._target = label if path.suffix.lower() in label.SUFFIXES else writer_of(path)
        for kept in parts_of(self._source):
            if any(file.exists() and file.samefile(kept) for file in written_files(source, path)):
                raise ValueError(
                    f"Writing {path} would overwrite the input {kept}; name another file."
                )
        pieces, own = open_pieces(self._source, self._headings), format_of(self._source)
        self._pieces = pieces if self._target in (own, label) else self._as_read(pieces)
        with naming("read", self._source):
            self._first = next(iter(self._pieces))
            names = standard_columns(self._first)
        is_same_table = own is text and path.suffix.lower() == self._source.suffix.lower()
        # These formats copy their source themselves, and need only the columns that change.
        self._is_direct = own is self._target is las or is_same_table
        if self._target in (label, sweep) and field not in _NOT_FOR_CLASSES:
            field = "label"
        elif field is None:
            field = "classification" if self._target is las else find_label_field(names) or "label"
        self.field = field

    @staticmethod
    def _as_read(pieces: Pieces) -> Pieces:
        """The points under our names, for a format other than the source's."""

        def tables() -> Iterator[Table]:
            return (table_from_cloud(cloud_from_table(table), as_read=True) for table in pieces)

        return Pieces(tables, pieces.layout)

    def _own_names(self, columns: Columns) -> Columns:
        """The new columns, each under the source's spelling if it has that field."""
        renamed, standard = {}, standard_names(self._first.columns)
        for field, values in columns.items():
            name = find_column(standard, field) or field
            if field in _NOT_FOR_CLASSES or standard.get(name) in (*AXES, *CHANNELS):
                held = ", which holds coordinates" if standard.get(name) in AXES else ""
                raise ValueError(f"classes cannot go into the field '{field}'{held}")
            if name not in standard and standard_names([*standard, name])[name] in AXES:
                raise ValueError(f"the field '{field}' would be read as a coordinate; rename it")
            is_apart = self._target in (label, sweep) and field == "label"
            renamed["label" if is_apart else name] = values
        if len(renamed) < len(columns):
            raise ValueError(
                f"the fields {', '.join(columns)} are one field; give each its own name"
            )
        return renamed

    def _merged(
        self, table: Table, name: str, values: np.ndarray, sample: np.ndarray
    ) -> np.ndarray:
        """Rows that are not points keep their place, and their old value if they had one."""
        finite, old = finite_rows(table), table.columns.get(name)
        has_old = old is not None and old.ndim == 1 and old.dtype.kind in "fiu"
        is_apart = self._target in (label, sweep)
        if old is not None and has_old and is_apart:
            merged = np.where((old >= 0) & (old < 1 << 16), old, 0).astype(np.int64)
        elif old is not None and has_old:
            fits = holds(old.dtype, sample) and (sample.dtype.kind != "f" or old.dtype.kind == "f")
            merged = old.astype(old.dtype if fits else np.result_type(old, sample))
        elif sample.dtype.kind == "f":
            merged = np.full(len(table), np.nan, sample.dtype)
        else:
            dtype = np.int32 if holds(np.int32, sample) else np.int64
            merged = np.full(len(table), 0 if is_apart else -1, dtype)
        merged[finite] = values
        return merged

    def _labelled(self, pieces: Pieces, columns: Columns) -> Pieces:
        count, samples = summarise(_in_pieces(columns))

        def tables() -> Iterator[Table]:
            done = 0
            for table in pieces:
                rows = slice(done, done := done + int(finite_rows(table).sum()))
                if done <= count:
                    merged = {
                        name: self._merged(table, name, values[rows], samples.columns[name])
                        for name, values in columns.items()
                    }
                    yield table.with_columns(merged)
            if done != count:
                raise ValueError(f"there are {count} labels for {done} points")

        return pieces.read_by(tables)

    def _write_file(self, path: Path, pieces: Pieces, columns: Columns, *, is_trial: bool) -> None:
        """Write the one file at ``path``."""
        columns = self._own_names(columns)
        if self._is_direct and self._target is las:
            changes = Pieces.of(Table(columns)) if is_trial else _in_pieces(columns)
            las.copy(self._source, path, changes, is_trial=is_trial)
        elif self._is_direct:
            text.copy(self._source, path, self._labelled(pieces, columns), columns, self._headings)
        elif self._target is not label:
            write_file(path, self._labelled(pieces, columns), path if is_trial else self._path)
        elif len(columns) > 1:
            raise ValueError("a file of labels holds no other field; write .ply or .laz")
        else:
            tables = self._labelled(pieces, columns)
            label.write(path, (Table({"label": table.columns["label"]}) for table in tables))

    def write(self, columns: Columns) -> None:
        """Write the copy with these columns, the first of which has the classes."""
        with writing(self._path, self._pieces.layout) as scratch:
            self._write_file(scratch, self._pieces, columns, is_trial=False)

    def try_out(self, columns: Columns) -> None:
        """Write a few rows that stand for all, with each of these values, and throw them away."""
        with tempfile.TemporaryDirectory() as folder, naming("write", self._path):
            count, rows = max(map(len, columns.values())), self._first.rows(slice(0))
            if not self._is_direct:
                rows = summarise(Pieces.of(self._pieces.sample))[1]
                if len(points := np.flatnonzero(finite_rows(rows))):
                    rows = rows.rows(np.append(np.arange(len(rows)), np.resize(points, count)))
            if not (self._is_direct and self._target is las):
                count = finite_rows(rows).sum()
            trial = {name: np.resize(values, count) for name, values in columns.items()}
            self._write_file(Path(folder, self._path.name), Pieces.of(rows), trial, is_trial=True)


def _new_columns(
    field: str, labels: np.ndarray, fields: Mapping[str, np.ndarray] | None
) -> Columns:
    others = {name: np.asarray(values) for name, values in (fields or {}).items()}
    for name, values in others.items():
        if name == field or values.ndim != 1 or values.dtype.kind not in "fiu":
            raise ValueError(
                f"fields['{name}'] is {values.dtype} {values.shape}; pass one number a point, "
                "under another name than that of the classes."
            )
    return {field: labels, **others}


def check_predictions(
    source: PathLike,
    path: PathLike,
    classes: Sequence[int],
    *,
    field: str | None = None,
    fields: Mapping[str, np.ndarray] | None = None,
    columns: ColumnNames = None,
) -> None:
    """Raise now what :func:`write_predictions` would raise after the work is done.

    Args:
        source: The cloud to be labelled.
        path: Where its labelled copy will go.
        classes: Every class that may be predicted.
        field: As in :func:`write_predictions`.
        fields: For each further field, a few values of its type that include its extremes.
        columns: As in :func:`read_points`.
    """
    copy = _Copy(source, path, field, columns)
    check_writable(path)
    copy.try_out(_new_columns(copy.field, np.array(classes, np.int64), fields))


def write_predictions(
    source: PathLike,
    path: PathLike,
    labels: np.ndarray,
    *,
    field: str | None = None,
    fields: Mapping[str, np.ndarray] | None = None,
    columns: ColumnNames = None,
) -> str:
    """Write a copy of ``source`` in which each point has a new class.

    The copy keeps the order, precision and other fields of the points. In the same format it
    also keeps a LAS header with its records, a PLY file's faces, a table's cells and comments, and
    the rows that hold no point. It is streamed.

    Args:
        source: The cloud that was labelled. It is never overwritten.
        path: Any file that :func:`write_points` writes, or a ``.label`` or ``.labels`` file for
            classes alone.
        labels: One integer for each point that :func:`read_points` gives.
        field: Where the classes go. By default ``classification`` in LAS, and elsewhere the
            source's field of classes, or ``label``.
        fields: Further fields to add or replace, each with one number a point.
        columns: As in :func:`read_points`.

    Returns:
        The field that the classes went into.
    """
    labels = np.asarray(labels)
    if labels.ndim != 1 or labels.dtype.kind not in "iu":
        raise ValueError(f"labels is {labels.dtype} {labels.shape}; pass one integer a point.")
    copy = _Copy(source, path, field, columns)
    new = _new_columns(copy.field, labels, fields)
    for name, values in new.items():
        if len(values) != len(labels):
            raise ValueError(f"fields['{name}'] has {len(values)} values for {len(labels)} labels.")
    copy.write(new)
    return copy.field
