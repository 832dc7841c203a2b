"""One name for each kind of value, whatever a format calls it."""

import re
from collections.abc import Collection, Iterable

import numpy as np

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

_LABEL_FIELDS = ("label", "classification", "class", "labels", "semantic", "segment")


def bare_name(name: str) -> str:
    """A field's name without the case, separators and prefix in which formats differ."""
    return re.sub(r"^scalar_|[\s_-]", "", name.lower())


def find_column(columns: Collection[str], name: str) -> str | None:
    """The column called ``name``, or else the first with another spelling of it."""
    spellings = (other for other in columns if bare_name(other) == bare_name(name))
    return name if name in columns else next(spellings, None)


def find_label_field(columns: Collection[str]) -> str | None:
    """The column that holds classes, going by its name."""
    return next(filter(None, (find_column(columns, name) for name in _LABEL_FIELDS)), None)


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
