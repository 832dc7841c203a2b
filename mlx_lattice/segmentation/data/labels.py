"""Which field holds the classes, and which of its values count."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from mlx_lattice.io import PointCloud

UNLABELLED = -1
NOISE = (7, 18)
"""The classes that LAS gives to low and to high noise."""


@dataclasses.dataclass(frozen=True)
class LabelScheme:
    """How to read classes from a file. A negative or NaN value always means "no label".

    Attributes:
        field: The field that holds them. ``None`` takes ``label``, ``classification`` or the like.
        ignore: Classes that are neither learnt nor scored, before or after ``class_map``.
        class_map: Classes to replace with others, which merges them.
    """

    field: str | None = None
    ignore: tuple[int, ...] = ()
    class_map: Mapping[int, int] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ignore", tuple(sorted({int(value) for value in self.ignore})))
        object.__setattr__(self, "class_map", {int(k): int(v) for k, v in self.class_map.items()})

    def find(self, cloud: PointCloud) -> str | None:
        """The cloud's field of classes, if it has one."""
        return cloud.label_field if self.field is None else cloud.find_field(self.field)

    def require(self, cloud: PointCloud, where: str, option: str = "--label-field") -> str:
        """The cloud's field of classes, or an error that lists the fields it has."""
        if (name := self.find(cloud)) is None:
            wanted = f"field '{self.field}'" if self.field else "field of labels"
            raise ValueError(
                f"{where} has no {wanted}; it has {', '.join(cloud.fields) or 'only coordinates'}. "
                f"Name the right one with {option}."
            )
        return name

    def still_to_map(self, class_map: Mapping[int, int]) -> dict[int, int]:
        """The entries of another map that this one lacks. Repeating one must not apply it twice."""
        return {old: new for old, new in class_map.items() if self.class_map.get(old) != new}

    def followed_by(self, class_map: Mapping[int, int]) -> "LabelScheme":
        """A scheme that also applies another map to the classes that this one gives."""
        more = self.still_to_map(class_map)
        chained = {old: more.get(new, new) for old, new in self.class_map.items()}
        return dataclasses.replace(self, class_map=chained | more)

    def read(self, cloud: PointCloud, where: str = "The cloud") -> np.ndarray:
        """Each point's class as int32, or -1 where it is unlabelled, ignored or withheld."""
        name = self.find(cloud)
        if name is None:
            return np.full(len(cloud), UNLABELLED, np.int32)
        raw = whole_classes(cloud, name, where)
        labels = raw.copy()
        for old, new in self.class_map.items():
            labels[raw == old] = new
        skipped = np.isin(raw, self.ignore) | np.isin(labels, self.ignore) | (labels < 0)
        labels[skipped | withheld(cloud)] = UNLABELLED
        return labels


def whole_classes(cloud: PointCloud, name: str, where: str) -> np.ndarray:
    """A field's values as int32, with -1 for NaN."""
    raw = cloud.fields[name]
    if raw.dtype.kind == "f":
        raw = np.where(np.isnan(raw), UNLABELLED, raw)
    if len(wrong := _not_classes(raw)):
        raise ValueError(
            f"Field '{name}' of {where} has {wrong[0].tolist()!r}, not one whole number a "
            "point; number the classes, or name another field with --label-field."
        )
    return raw.reshape(-1).astype(np.int32)


def _not_classes(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "U" and not np.char.isdecimal(values).all():
        return values[~np.char.isdecimal(values)]
    if values.dtype.kind not in "fiub" or values.shape[1:] not in ((), (1,)):
        return values
    return values[(values != np.round(values * 1.0)) | (np.abs(values) >= 2.0**31)]


def withheld(cloud: PointCloud) -> np.ndarray:
    """A mask of the points that LAS marks as deleted."""
    return cloud.fields.get("withheld", np.zeros(len(cloud))) == 1


def set_aside(cloud: PointCloud, noise: Collection[int]) -> np.ndarray:
    """A mask of the points that are withheld, or have one of these classes in LAS's own field."""
    classes = cloud.fields.get("classification")
    if classes is None or classes.ndim != 1 or classes.dtype.kind not in "fiu":
        return withheld(cloud)
    return withheld(cloud) | np.isin(classes, list(noise))


_ASPRS = {
    0: "never classified",
    1: "unclassified",
    2: "ground",
    3: "low vegetation",
    4: "medium vegetation",
    5: "high vegetation",
    6: "building",
    7: "low noise",
    8: "key point",
    9: "water",
    10: "rail",
    11: "road surface",
    12: "overlap",
    13: "wire guard",
    14: "wire conductor",
    15: "transmission tower",
    16: "wire connector",
    17: "bridge deck",
    18: "high noise",
    19: "overhead structure",
    20: "ignored ground",
    21: "snow",
    22: "temporal exclusion",
}


def standard_class_names(label_field: str | None, class_map: Mapping[int, int]) -> dict[int, str]:
    """The names that LAS gives to the values of ``classification`` that keep their meaning."""
    moved = {old: new for old, new in class_map.items() if new != old}
    # Merging classes into one leaves it its name. Numbering them afresh does not.
    is_renumbering = any(new == 0 or new in moved for new in moved.values())
    changed = set(moved.values()) if is_renumbering else set()
    names = _ASPRS if label_field == "classification" else {}
    return {value: name for value, name in names.items() if value not in changed}
