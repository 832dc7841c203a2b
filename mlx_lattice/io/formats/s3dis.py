"""The rooms of S3DIS, whose folder ``Annotations`` has a table for each object."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_lattice.io.lines import Block, number_rows, read_blocks
from mlx_lattice.io.names import AXES, CHANNELS, bare_name
from mlx_lattice.io.pieces import Pieces
from mlx_lattice.io.table import Layout, Table, standard_columns

ANNOTATIONS = "Annotations"
# In the order of the benchmark, which counts stairs as clutter.
_CLASSES = (
    "ceiling", "floor", "wall", "beam", "column", "window", "door", "table", "chair", "sofa",
    "bookcase", "board", "clutter",
)  # fmt: skip
_OBJECT = re.compile(r"([a-z]+)_\d+\.txt", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f]")
_LOST_DIGITS = {ord(digit) & ~0x20: digit for digit in "0123456789"}


def object_files(folder: Path) -> list[Path]:
    """The tables in a room's ``Annotations``, such as ``chair_1.txt``."""
    return sorted(path for path in folder.iterdir() if _OBJECT.fullmatch(path.name))


def _class_name(path: Path) -> str:
    return path.name.partition("_")[0].lower()


def is_annotations(path: Path) -> bool:
    """Whether this is a room's folder of objects."""
    is_folder = path.name == ANNOTATIONS and path.is_dir()
    return is_folder and any(_class_name(file) in _CLASSES for file in object_files(path))


def is_room(path: Path) -> bool:
    """Whether this is a room's own table. Area 6 has ``copy_Room_1.txt`` in ``copyRoom_1``."""
    is_named = bare_name(path.name) == bare_name(f"{path.absolute().parent.name}.txt")
    return is_named and is_annotations(path.with_name(ANNOTATIONS))


def mended_blocks(path: Path) -> Iterator[Block]:
    """A table's lines. In a few published ones, a digit or a space has lost its bit 0x20."""

    def mended(line: str) -> str:
        with_digits = _CONTROL.sub(" ", line.translate(_LOST_DIGITS))
        return with_digits if len(with_digits.split()) >= 6 else _CONTROL.sub(" ", line)

    for numbers, lines in read_blocks(path):
        yield Block(numbers, [line if line.isprintable() else mended(line) for line in lines])


def _objects(folder: Path) -> Iterator[Table]:
    def table(rows: np.ndarray, label: int, instance: int) -> Table:
        columns = dict(zip(AXES, rows.T, strict=False))
        columns.update(zip(CHANNELS, rows[:, 3:].T.round().astype(np.int32), strict=True))
        classes = {"label": np.int16(label), "instance": np.int32(instance)}
        return Table(columns | {k: np.full(len(rows), value) for k, value in classes.items()})

    yield table(np.empty((0, 6)), 0, 0)
    for instance, path in enumerate(object_files(folder)):
        name = _class_name(path)
        label = _CLASSES.index(name if name in _CLASSES else "clutter")
        try:
            for block in mended_blocks(path):
                yield table(number_rows(block, [6]), label, instance)
        except ValueError as error:
            raise ValueError(f"in {path.name}, {error}") from None


def read(folder: Path) -> Pieces:
    """The objects, one after another."""
    return Pieces(lambda: _objects(folder), Layout("s3dis"))


def _position_keys(table: Table) -> np.ndarray:
    """One number for each position, to a tenth of a millimetre."""
    columns, keys = standard_columns(table), np.zeros(len(table), np.uint64)
    for axis in AXES:
        cells = np.rint(np.nan_to_num(columns[axis]) * 1e4).astype(np.int64).view(np.uint64)
        keys = (keys ^ cells) * np.uint64(0x9E3779B97F4A7C15)
        keys ^= keys >> np.uint64(29)
    return keys


def labels_for(room: Pieces, folder: Path) -> Pieces:
    """The class and the object of each of a room's points, or -1 for one that is in no object."""
    parts = [(_position_keys(t), t.columns["label"], t.columns["instance"]) for t in read(folder)]
    known, label, instance = map(np.concatenate, zip(*parts, strict=True))
    del parts
    wanted = np.concatenate([_position_keys(table) for table in room])
    by_key, order = np.argsort(known, kind="stable"), np.argsort(wanted, kind="stable")
    known, wanted = known[by_key], wanted[order]
    # Points that share a position take the objects that have it in turn.
    turn = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
    first, stop = (np.searchsorted(known, wanted, side) for side in ("left", "right"))
    found = first < stop
    if found.sum() < len(wanted) / 2:
        raise ValueError(
            f"its objects hold only {found.sum()} of the room's {len(wanted)} points; to read "
            "them without the room's own table, name this folder"
        )
    rows = by_key[np.minimum(first + turn, stop - 1)[found]]
    columns = {}
    for name, values in (("label", label), ("instance", instance)):
        columns[name] = np.full(len(wanted), -1, values.dtype)
        columns[name][order[found]] = values[rows]
    return Pieces.of(Table(columns))
