"""The table that every format reads and writes, and the checks that formats share."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mlx_lattice.io.names import AXES, standard_names

Columns = dict[str, np.ndarray]
_COMPONENT = re.compile(r"(.+)__\d{4}")


@dataclass(frozen=True)
class Layout:
    """What a file says besides its values, kept so that it can be written back.

    Attributes:
        format: Name of the format that ``details`` belongs to.
        details: That format's own header.
        xyz_dtype: The type in which the file stores coordinates.
        colour_peak: The largest colour value in the whole file, which tells its range.
        deep_colour: ``(N, 3)`` 16-bit colour, where ``rgb`` holds only the top 8 bits.
        units: Names of the horizontal and vertical length units, where known.
        signed_colour: Whether colour runs from -1 to 1, as it is fed to networks.
    """

    format: str = ""
    details: Any = None
    xyz_dtype: type = np.float64
    colour_peak: float | None = None
    deep_colour: np.ndarray | None = None
    units: tuple[str, str] | None = None
    signed_colour: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Table:
    """A file's columns under its own names and types, non-finite rows included."""

    columns: Columns
    layout: Layout = Layout()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def rows(self, rows: slice | np.ndarray) -> "Table":
        """Some of the rows."""
        return replace(self, columns={k: v[rows] for k, v in self.columns.items()})

    def with_columns(self, columns: Columns) -> "Table":
        """The table with these columns added or replaced."""
        return replace(self, columns={**self.columns, **columns})

    def records(self) -> np.ndarray:
        """The columns as one structured array."""
        types = [(name, v.dtype.newbyteorder("="), v.shape[1:]) for name, v in self.columns.items()]
        records = np.empty(len(self), types)
        for name, values in self.columns.items():
            records[name] = values
        return records


def columns_of(records: np.ndarray) -> Columns:
    """Views of a structured array's fields."""
    return {name: records[name] for name in records.dtype.names or ()}


def standard_columns(table: Table) -> Columns:
    """The columns under our names."""
    names = standard_names(table.columns)
    columns = {names[name]: values for name, values in table.columns.items()}
    if not set(AXES) <= columns.keys():
        raise ValueError(f"it needs columns x, y and z, and has {', '.join(columns) or 'none'}")
    if any(columns[axis].dtype.kind not in "fiu" or columns[axis].ndim > 1 for axis in AXES):
        raise ValueError("its columns x, y and z must each hold one number a point")
    return columns


def finite_rows(table: Table) -> np.ndarray:
    """A mask of the rows that become points."""
    columns = standard_columns(table)
    return np.logical_and.reduce([np.isfinite(columns[axis]) for axis in AXES])


def group_components(columns: Columns) -> Columns:
    """Join ``name__0000``, ``name__0001``, ... into one two-dimensional field."""
    groups: dict[str, list[np.ndarray]] = {}
    for name, values in columns.items():
        match = _COMPONENT.fullmatch(name)
        groups.setdefault(match[1] if match else name, []).append(values)
    return {
        name: columns[name] if name in columns else np.stack(parts, axis=1)
        for name, parts in groups.items()
    }


def split_components(columns: Columns) -> Columns:
    """The inverse of :func:`group_components`, for formats with one number a column."""
    flat = {}
    for name, values in columns.items():
        if values.ndim == 1:
            flat[name] = values
        else:
            flat.update({f"{name}__{index:04d}": part for index, part in enumerate(values.T)})
    return flat


def holds(dtype: np.dtype | type, values: np.ndarray) -> bool:
    """Whether ``dtype`` stores every one of ``values`` exactly."""
    if np.dtype(dtype).kind not in "fiu" or values.dtype.kind not in "fiu":
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        stored = values.astype(dtype)
        # NumPy compares a 64-bit integer with a float as two floats, so go back as well.
        both = (stored, stored.astype(values.dtype))
        return all(np.array_equal(v, values, equal_nan=values.dtype.kind == "f") for v in both)


def is_near_float32(positions: np.ndarray) -> bool:
    """Whether float32 moves none of these coordinates by more than a tenth of a millimetre."""
    with np.errstate(over="ignore"):
        return np.allclose(positions.astype("f4"), positions, rtol=0, atol=1e-4, equal_nan=True)


def require_numbers(columns: Columns, format_name: str) -> None:
    """Refuse text columns, which only tables and NumPy files can store."""
    for name, values in columns.items():
        if values.dtype.kind not in "fiu":
            raise ValueError(f"{format_name} cannot hold the text of '{name}'; write .csv or .npz")


def require_distinct(names: list[str]) -> None:
    """Refuse a header in which one column would hide another."""
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"its header names two fields '{name}'; rename one")


def require_bytes(available: int, needed: int, points: int) -> None:
    """Refuse a file that is too short for its header, before anything is allocated."""
    if points < 0 or needed > available:
        raise ValueError(
            f"it is truncated or its header is wrong: {points} points need at least {needed} "
            f"bytes, and {max(available, 0)} follow the header"
        )
