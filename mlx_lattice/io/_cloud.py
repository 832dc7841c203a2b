"""The record that files are read into, and the table that stands between it and a format."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]

_LABEL_FIELDS = ("label", "classification", "class", "labels", "semantic", "segment")


@dataclass(frozen=True)
class Layout:
    """What a file says besides its values, kept so that it can be written back.

    Attributes:
        format: Name of the format that ``details`` belongs to.
        details: That format's own header.
        xyz_dtype: The type in which the file stores coordinates.
        colour_peak: The largest colour value in the whole file, which tells its range.
        deep_colour: ``(N, 3)`` 16-bit colour, where ``rgb`` holds only the top 8 bits.
        units: Names of the horizontal and vertical length units, where declared.
    """

    format: str = ""
    details: Any = None
    xyz_dtype: type = np.float64
    colour_peak: float | None = None
    deep_colour: np.ndarray | None = None
    units: tuple[str, str] | None = None


@dataclass(frozen=True)
class Table:
    """A file's columns under its own names and types, non-finite rows included."""

    columns: Columns
    layout: Layout = Layout()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def rows(self, start: int, stop: int) -> "Table":
        return replace(self, columns={k: v[start:stop] for k, v in self.columns.items()})

    def records(self) -> np.ndarray:
        """The columns as one structured array."""
        types = [(name, v.dtype.newbyteorder("="), v.shape[1:]) for name, v in self.columns.items()]
        records = np.empty(len(self), types)
        for name, values in self.columns.items():
            records[name] = values
        return records


def bare_name(name: str) -> str:
    """A field's name without the case, separators and prefix in which formats differ."""
    return re.sub(r"^scalar_|[\s_-]", "", name.lower())


def find_column(columns: Columns, name: str) -> str | None:
    """The column called ``name``, or else the first with another spelling of it."""
    spellings = (other for other in columns if bare_name(other) == bare_name(name))
    return name if name in columns else next(spellings, None)


def find_label_field(columns: Columns) -> str | None:
    """The column that holds classes, going by its name."""
    return next(filter(None, (find_column(columns, name) for name in _LABEL_FIELDS)), None)


def columns_of(records: np.ndarray) -> Columns:
    """Views of a structured array's fields."""
    return {name: records[name] for name in records.dtype.names or ()}


@dataclass(frozen=True, eq=False)
class PointCloud:
    """Points, and the values that each carries.

    Attributes:
        xyz: ``(N, 3)`` float64 coordinates, all finite.
        fields: Arrays of ``N`` rows by name. Colour is ``rgb``: ``(N, 3)`` uint8.
        dropped: How many of the file's points were left out for a NaN or infinite coordinate.
    """

    xyz: np.ndarray
    fields: Columns = field(default_factory=dict)
    dropped: int = 0
    _layout: Layout = field(default=Layout(), repr=False)

    def __post_init__(self) -> None:
        xyz = np.asarray(self.xyz, dtype=np.float64)
        if xyz.ndim != 2 or xyz.shape[1] != 3:
            raise ValueError(f"xyz has shape {xyz.shape}; pass one row per point, shape (N, 3).")
        if not np.isfinite(xyz).all():
            raise ValueError("xyz holds NaN or infinite values; remove those points first.")
        fields = {name: np.asarray(values) for name, values in self.fields.items()}
        for name, values in fields.items():
            if name in ("x", "y", "z"):
                raise ValueError(f"A field cannot be named '{name}'; coordinates go in xyz.")
            if values.ndim not in (1, 2) or len(values) != len(xyz):
                raise ValueError(
                    f"Field '{name}' has shape {values.shape}; pass one value or one row for "
                    f"each of the {len(xyz)} points."
                )
        object.__setattr__(self, "xyz", xyz)
        object.__setattr__(self, "fields", fields)

    def __len__(self) -> int:
        return len(self.xyz)

    @property
    def units(self) -> tuple[str, str] | None:
        """The horizontal and vertical units that a LAS header declares, such as ``"metre"``."""
        return self._layout.units

    @property
    def label_field(self) -> str | None:
        """The field that holds classes, going by its name."""
        return find_label_field(self.fields)

    def find_field(self, name: str) -> str | None:
        """The cloud's spelling of a field: ``scalar_Class`` finds ``class``, and the reverse."""
        return find_column(self.fields, name)

    def select(self, rows: np.ndarray | slice) -> "PointCloud":
        """The points at ``rows`` (indices, a mask or a slice), in the same coordinate system."""
        deep = self._layout.deep_colour
        layout = replace(self._layout, deep_colour=None if deep is None else deep[rows])
        fields = {name: values[rows] for name, values in self.fields.items()}
        return PointCloud(self.xyz[rows], fields, self.dropped, layout)

    def with_fields(self, **fields: np.ndarray) -> "PointCloud":
        """A copy with these fields added or replaced."""
        return replace(self, fields={**self.fields, **fields})
