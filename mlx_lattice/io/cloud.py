"""The point cloud that users see, and its way to and from a format's table."""

from dataclasses import dataclass, field, replace

import numpy as np

from mlx_lattice.io.colour import merge_colour, stored_colour, with_colour_range
from mlx_lattice.io.names import AXES, CHANNELS, find_column, find_label_field
from mlx_lattice.io.table import (
    Columns,
    Layout,
    Table,
    finite_rows,
    group_components,
    standard_columns,
)
from mlx_lattice.io.units import units_of_positions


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
        """The horizontal and vertical units, such as ``"metre"``, where the file tells them."""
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


def with_ranges(sample: Table) -> Layout:
    """The layout with what only a whole file's values tell: the range of colour, and degrees."""
    layout, columns = with_colour_range(sample), standard_columns(sample)
    return replace(
        layout, units=layout.units or units_of_positions(*map(columns.__getitem__, AXES))
    )


def cloud_from_table(table: Table) -> PointCloud:
    """Standard names and ranges, without the non-finite points."""
    finite = finite_rows(table)
    # Either way this copies, which frees each field from the records that it was read in.
    take = np.array if finite.all() else lambda values: np.asarray(values)[finite]
    columns = {
        name: take(values).astype(values.dtype.newbyteorder("="), copy=False)
        for name, values in standard_columns(table).items()
    }
    xyz = np.stack([columns.pop(axis) for axis in AXES], axis=1)
    columns = group_components(columns)
    deep = merge_colour(columns, table.layout)
    xyz_dtype = np.float32 if xyz.dtype == np.float32 else np.float64
    layout = replace(table.layout, deep_colour=deep, xyz_dtype=xyz_dtype)
    return PointCloud(xyz, columns, len(finite) - len(xyz), layout)


def table_from_cloud(cloud: PointCloud, *, as_read: bool = False) -> Table:
    """The columns to store, with colour as ``red``, ``green`` and ``blue``.

    ``as_read`` says that the cloud is an untouched piece of a file, whose types it must keep.
    """
    xyz: np.ndarray = cloud.xyz.astype(cloud._layout.xyz_dtype, copy=False)
    if not np.array_equal(xyz, cloud.xyz):
        xyz = cloud.xyz
    columns = dict(zip(AXES, xyz.T, strict=True))
    for name, values in cloud.fields.items():
        if name == "rgb":
            deep = cloud._layout.deep_colour
            colour = deep if as_read and deep is not None else stored_colour(values, deep)
            columns.update(zip(CHANNELS, colour.T, strict=True))
        else:
            columns[name] = values.astype(np.uint8) if values.dtype == bool else values
    return Table(columns, cloud._layout)
