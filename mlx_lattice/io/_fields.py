"""One name and one range for each kind of value, whatever a format calls it."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mlx_lattice.io._cloud import Columns, PointCloud, Table, bare_name

AXES = ("x", "y", "z")
CHANNELS = ("red", "green", "blue")

_STANDARD = (
    *AXES, *CHANNELS, "rgb", "rgba", "alpha", "nx", "ny", "nz", "normal_x", "normal_y", "normal_z",
    "intensity", "ring", "label", "instance", "classification", "return_number",
    "number_of_returns", "scan_direction_flag", "edge_of_flight_line", "synthetic", "key_point",
    "withheld", "overlap", "scan_angle", "scan_angle_rank", "user_data", "point_source_id",
    "gps_time", "class",
)  # fmt: skip
_KNOWN = {name.replace("_", ""): name for name in _STANDARD}
# Each of these is taken as a set, and only where the standard names are absent.
_SYNONYMS = (
    (("easting", "northing"), AXES[:2]),
    (("east", "north"), AXES[:2]),
    (("elevation",), AXES[2:]),
    (("height",), AXES[2:]),
    (("altitude",), AXES[2:]),
    (("r", "g", "b"), CHANNELS),
    (("diffusered", "diffusegreen", "diffuseblue"), CHANNELS),
)
_COMPONENT = re.compile(r"(.+)__\d{4}")


def is_standard(name: str) -> bool:
    """Whether ``name`` is some spelling of a well-known field."""
    return bare_name(name) in _KNOWN


def standard_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of a file's column names to ours. Unknown and clashing names stay as they are."""
    renamed = {name: name for name in names}
    for name in renamed:
        standard = _KNOWN.get(bare_name(name))
        if standard and standard not in renamed.values():
            renamed[name] = standard
    by_bare = {bare_name(name): name for name in renamed}
    for synonyms, standards in _SYNONYMS:
        if set(synonyms) <= by_bare.keys() and not set(standards) & set(renamed.values()):
            renamed.update(zip((by_bare[name] for name in synonyms), standards, strict=True))
    return renamed


def positional_names(values: list[np.ndarray], *, pts: bool = False) -> list[str]:
    """Names for columns that have none. One whose meaning is in doubt is ``column_N``."""

    def colour(start: int) -> bool:
        block = values[start : start + 3]
        if count == 6 and all(((v >= 0) & (v <= 1)).all() for v in block):
            return True
        return all(((v >= 0) & (v <= 65535) & (v == np.round(v))).all() for v in block)

    def normal(start: int) -> bool:
        return np.allclose(sum(np.square(v) for v in values[start : start + 3]), 1, atol=1e-2)

    count, normals = len(values), ("nx", "ny", "nz")
    extra: Iterable[str] = (f"column_{index + 1}" for index in range(3, count))
    if count == 4:
        extra = ("intensity",)
    elif count == 6 and normal(3):
        extra = normals
    elif count == 6 and colour(3):
        extra = CHANNELS
    elif count == 7 and colour(4) and (pts or not colour(3)):
        extra = ("intensity", *CHANNELS)
    elif count == 9 and colour(3) and normal(6):
        extra = (*CHANNELS, *normals)
    elif count == 9 and normal(3) and colour(6):
        extra = (*normals, *CHANNELS)
    return [*AXES, *extra]


def standard_columns(table: Table) -> Columns:
    """The columns under our names."""
    names = standard_names(table.columns)
    columns = {names[name]: values for name, values in table.columns.items()}
    if not set(AXES) <= columns.keys():
        raise ValueError(f"it needs columns x, y and z, and has {', '.join(columns) or 'none'}")
    return columns


def finite_rows(table: Table) -> np.ndarray:
    """A mask of the rows that become points."""
    columns = standard_columns(table)
    return np.logical_and.reduce([np.isfinite(columns[axis]) for axis in AXES])


def _colour_channels(columns: Columns) -> list[np.ndarray]:
    if set(CHANNELS) <= columns.keys():
        return [columns[name] for name in CHANNELS]
    if "rgb" in columns and columns["rgb"].shape[1:] == (3,):
        return list(columns["rgb"].T)
    return []


def with_colour_peak(table: Table) -> Table:
    """Note the largest colour value, so that every slice of the table gets the same range."""
    if table.layout.colour_peak is not None:
        return table
    channels = _colour_channels(standard_columns(table))
    peak = max((float(np.nanmax(values, initial=0)) for values in channels), default=0.0)
    return replace(table, layout=replace(table.layout, colour_peak=peak))


def _merge_colour(columns: Columns, peak: float) -> np.ndarray | None:
    """Replace the file's colour columns with ``rgb``; return the 16-bit original, if any."""
    if channels := _colour_channels(columns):
        colour = np.nan_to_num(np.stack(channels, axis=1))
        for name in CHANNELS:
            columns.pop(name, None)
        if peak > 255:
            deep = colour.clip(0, 65535).astype(np.uint16)
            columns["rgb"] = (deep >> 8).astype(np.uint8)
            return deep
        if colour.dtype.kind == "f":
            colour = np.rint(colour * (255 if peak <= 1 else 1))
        columns["rgb"] = colour.clip(0).astype(np.uint8)
        return None
    for name in {"rgb", "rgba"} & columns.keys():
        packed = columns[name]
        if packed.ndim == 1 and packed.dtype.kind in "fiu":
            # A float32 holds 0xAARRGGBB in its bits, not in its value.
            bits = packed.view(np.uint32) if packed.dtype == np.float32 else packed.astype("u4")
            del columns[name]
            columns["rgb"] = np.stack([bits >> 16, bits >> 8, bits], axis=1).astype(np.uint8)
            if name == "rgba":
                columns["alpha"] = (bits >> 24).astype(np.uint8)
    return None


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


def cloud_from_table(table: Table) -> PointCloud:
    """Standard names and ranges, without the non-finite points."""
    table = with_colour_peak(table)
    finite = finite_rows(table)
    # Either way this copies, which frees the cloud from a memory-mapped file.
    take = np.array if finite.all() else lambda values: np.asarray(values)[finite]
    columns = {
        name: take(values).astype(values.dtype.newbyteorder("="), copy=False)
        for name, values in standard_columns(table).items()
    }
    xyz = np.stack([columns.pop(axis) for axis in AXES], axis=1)
    columns = group_components(columns)
    deep = _merge_colour(columns, table.layout.colour_peak or 0.0)
    xyz_dtype = np.float32 if xyz.dtype == np.float32 else np.float64
    layout = replace(table.layout, deep_colour=deep, xyz_dtype=xyz_dtype)
    return PointCloud(xyz, columns, len(finite) - len(xyz), layout)


def table_from_cloud(cloud: PointCloud) -> Table:
    """The columns to store, with colour as ``red``, ``green`` and ``blue``."""
    xyz: np.ndarray = cloud.xyz.astype(cloud._layout.xyz_dtype, copy=False)
    if not np.array_equal(xyz, cloud.xyz):
        xyz = cloud.xyz
    columns = dict(zip(AXES, xyz.T, strict=True))
    for name, values in cloud.fields.items():
        if name == "rgb":
            colour = _stored_colour(values, cloud._layout.deep_colour)
            columns.update(zip(CHANNELS, colour.T, strict=True))
        else:
            columns[name] = values.astype(np.uint8) if values.dtype == bool else values
    return Table(columns, cloud._layout)


def _stored_colour(rgb: np.ndarray, deep: np.ndarray | None) -> np.ndarray:
    if rgb.shape[1:] != (3,) or not np.isin(rgb, np.arange(256)).all():
        raise ValueError("field 'rgb' must have shape (N, 3) and hold whole numbers from 0 to 255")
    unchanged = deep is not None and np.array_equal(deep >> 8, rgb) and rgb.any()
    return deep if deep is not None and unchanged else rgb.astype(np.uint8)


def holds(dtype: np.dtype | type, values: np.ndarray) -> bool:
    """Whether ``dtype`` stores every one of ``values`` exactly."""
    if np.dtype(dtype).kind not in "fiu" or values.dtype.kind not in "fiu":
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=values.dtype.kind == "f")


def require_numbers(columns: Columns, format_name: str) -> None:
    """Refuse text columns, which only tables and NumPy files can store."""
    for name, values in columns.items():
        if values.dtype.kind not in "fiu":
            raise ValueError(f"{format_name} cannot hold the text of '{name}'; write .csv or .npz")


def require_bytes(available: int, needed: int, points: int) -> None:
    """Refuse a file that is too short for its header, before anything is allocated."""
    if points < 0 or needed > available:
        raise ValueError(
            f"it is truncated or its header is wrong: {points} points need at least {needed} "
            f"bytes, and {max(available, 0)} follow the header"
        )
