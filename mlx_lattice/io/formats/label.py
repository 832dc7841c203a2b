"""Classes in a file of their own, as SemanticKITTI, Semantic3D and others keep them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mlx_lattice.io.formats.npy import array_pieces, load_array
from mlx_lattice.io.lines import read_blocks, typed_rows
from mlx_lattice.io.pieces import Pieces, read_records, remembered
from mlx_lattice.io.table import Columns, Layout, Table, columns_of, holds

SUFFIXES = (".label", ".labels")


def _binary(path: Path, names: list[str], kind: str) -> Pieces:
    dtype = np.dtype([(name, kind) for name in names])
    count, rest = divmod(path.stat().st_size, dtype.itemsize)
    if rest:
        raise ValueError(f"it is truncated: such a file has {dtype.itemsize} bytes a point")

    def tables() -> Iterator[Table]:
        for records in read_records(path, 0, dtype, count):
            yield Table(columns_of(records))

    return Pieces(tables, Layout(), count)


def _lines(path: Path) -> Iterator[Table]:
    yield Table({"label": np.empty(0, np.int32)})
    for block in read_blocks(path):
        yield Table(columns_of(typed_rows(block, np.dtype([("label", "i4")]))))


@remembered
def _count_lines(path: Path) -> int:
    return sum(map(len, _lines(path)))


def read(path: Path) -> Pieces:
    """The column ``label``, and from a .label file ``instance`` too."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        shape = load_array(path).shape
        if not shape or shape[1:] not in ((), (1,)):
            raise ValueError(f"its array has shape {shape}; labels are (N,) or (N, 1)")
        return array_pieces(path, lambda values: {"label": values.reshape(-1)})
    if suffix in (".labels", ".txt"):
        return Pieces(lambda: _lines(path), Layout(), _count_lines(path))
    if suffix == ".bin" and path.absolute().parent.name.endswith("_mask"):
        is_instance = path.absolute().parent.name == "instance_mask"
        return _binary(path, ["instance" if is_instance else "label"], "<i8")
    return _binary(path, ["label", "instance"], "<u2")


def _packed(columns: Columns) -> np.ndarray:
    """SemanticKITTI's words: the class in the low half, the instance in the high one."""
    halves = [columns["label"], columns.get("instance", np.zeros_like(columns["label"]))]
    for values in halves:
        if not holds(np.uint16, values):
            worst = next(value for value in values if not holds(np.uint16, np.array(value)))
            raise ValueError(f"a .label file holds 0 to 65535, not class {worst}; write .ply")
    return np.stack(halves, axis=1).astype("<u2")


def write(path: Path, pieces: Iterable[Table]) -> None:
    """Write the column ``label``, and into a .label file ``instance`` too."""
    with path.open("wb") as file:
        for table in pieces:
            if path.suffix.lower() == ".labels":
                file.write("".join(f"{v}\n" for v in table.columns["label"].tolist()).encode())
            else:
                file.write(_packed(table.columns).tobytes())
