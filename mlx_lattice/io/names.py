"""One name for each kind of value, whatever a format calls it."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

AXES = ("x", "y", "z")
CHANNELS = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")

_STANDARD = (
    *AXES, *CHANNELS, "rgb", "rgba", "alpha", *NORMALS, "normal_x", "normal_y", "normal_z",
    "intensity", "ring", "label", "instance", "classification", "return_number",
    "number_of_returns", "scan_direction_flag", "edge_of_flight_line", "synthetic", "key_point",
    "withheld", "overlap", "scan_angle", "scan_angle_rank", "user_data", "point_source_id",
    "gps_time", "class",
)  # fmt: skip
_KNOWN = {name.replace("_", ""): name for name in _STANDARD}
_HEIGHTS = ("elevation", "elev", "elev.", "el", "height", "ht", "altitude", "alt", "h", "rl")
# Each of these is taken as a set, and only where the standard names are absent.
_SYNONYMS = (
    (("east", "north", "up"), AXES),
    (("e", "n", "u"), AXES),
    (("e", "n", "h"), AXES),
    (("pointx", "pointy", "pointz"), AXES),
    (("easting", "northing"), AXES[:2]),
    (("east", "north"), AXES[:2]),
    (("e", "n"), AXES[:2]),
    *(((name,), AXES[2:]) for name in _HEIGHTS),
    (("r", "g", "b"), CHANNELS),
    (("rf", "gf", "bf"), CHANNELS),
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


def is_axis(name: str) -> bool:
    """Whether ``name`` is some word for a coordinate."""
    words = (word for words, to in _SYNONYMS if to != CHANNELS for word in words)
    return bare_name(name) in {*AXES, *words, "lon", "long", "longitude", "lat", "latitude"}


def has_axes(names: Iterable[str]) -> bool:
    """Whether x, y and z are among these names, in any spelling."""
    return set(AXES) <= set(standard_names(names).values())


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


def positional_names(values: Sequence[np.ndarray], *, pts: bool = False) -> list[str]:
    """Names for columns that have none. One whose meaning is in doubt is ``column_N``."""

    def colour(start: int) -> bool:
        block = values[start : start + 3]
        if count == 6 and all(((v >= 0) & (v <= 1)).all() for v in block):
            return True
        return all(((v >= 0) & (v <= 65535) & (v == np.round(v))).all() for v in block)

    def normal(start: int) -> bool:
        lengths = np.linalg.norm(np.array(values[start : start + 3], float), axis=0)
        return np.allclose(lengths, 1, atol=5e-3)

    count = len(values)
    extra: Iterable[str] = (f"column_{index + 1}" for index in range(3, count))
    if count == 4:
        extra = ("intensity",)
    elif count == 6 and normal(3):
        extra = NORMALS
    elif count == 6 and colour(3):
        extra = CHANNELS
    elif count == 7 and colour(4) and (pts or not colour(3)):
        extra = ("intensity", *CHANNELS)
    elif count == 9 and colour(3) and normal(6):
        extra = (*CHANNELS, *NORMALS)
    elif count == 9 and normal(3) and colour(6):
        extra = (*NORMALS, *CHANNELS)
    return [*AXES, *extra]
