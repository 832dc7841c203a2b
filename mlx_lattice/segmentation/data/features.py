"""What a network sees of each point, and how those values are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlx_lattice.io import METRES_PER_UNIT, PointCloud
from mlx_lattice.segmentation.data.terrain import CHANNELS

# Features that need no field, with their widths.
DERIVED = {"ones": 1, "height": 1, "x": 1, "y": 1, "z": 1, "xyz": 3}
# The ways in which files hold a normal: as three fields, or as one of three channels.
_NORMALS = (("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"), ("normal",), ("normals",))
_SYNONYMS = {
    **dict.fromkeys(("colour", "color"), (("rgb",),)),
    **dict.fromkeys(("normal", "normals"), _NORMALS),
}
_USEFUL_FIELDS = ("intensity", "number_of_returns", "return_number", "rgb")
# Intensities of 8 and of 12 bits are 16 times apart.
_RANGE_FACTOR = 10
# Buildings set the scale at which the ground is found, unless the voxels say that this is no town.
_CELL_METRES, _CELL_VOXELS = 1.0, (0.6, 8.0)
_KNEE_CELLS = 0.15


@dataclass(frozen=True)
class Feature:
    """One input of a network: ``(value - offset) / scale``, averaged over each voxel.

    Attributes:
        name: A field of the files, such as ``intensity`` or ``rgb`` (0 to 255); ``ones``; the
            coordinates ``x``, ``y``, ``z`` or ``xyz``; or ``height`` above the local ground.
        offset: One number, or one for each channel.
        scale: Likewise.
        width: The number of channels. By default 3 for ``rgb`` and ``xyz``, otherwise 1.
        knee: If set, the value is first compressed to ``asinh(value / knee)``, which is linear
            below the knee and logarithmic above it.
        cell: For ``height``, the side of the cells in which the ground is sought. The feature then
            has 25 channels, which follow slopes and pass over stray points. Without a cell it has
            one, which suits only level ground.
        ranked: The value is first replaced by its rank within its file, from 0 to 1.
        optional: A file may lack the field, or hold one value throughout. The input is then 0, as
            it is in some of the crops that training draws.
    """

    name: str
    offset: float | tuple[float, ...] = 0.0
    scale: float | tuple[float, ...] = 1.0
    width: int = 0
    knee: float | None = None
    cell: float | None = None
    ranked: bool = False
    optional: bool = False

    def __post_init__(self) -> None:
        natural = 3 if self.name == "rgb" else DERIVED.get(self.name, 1)
        if self.cell is not None:
            if self.name != "height" or not 0 < self.cell < np.inf:
                raise ValueError(
                    f"Feature '{self.name}' has cell {self.cell}; only 'height' takes one, and it "
                    "must be positive."
                )
            natural = len(CHANNELS)
        if (self.ranked or self.optional) and self.name in DERIVED:
            raise ValueError(f"Feature '{self.name}' is no field, to be ranked or optional.")
        object.__setattr__(self, "width", self.width or natural)
        if self.width < 1 or (self.width != natural and self.name in DERIVED.keys() - {"ones"}):
            raise ValueError(f"Feature '{self.name}' has width {self.width}; use {natural}.")
        for key in ("offset", "scale"):
            value = np.asarray(getattr(self, key), dtype=float)
            if value.shape not in ((), (self.width,)) or not np.isfinite(value).all():
                raise ValueError(
                    f"Feature '{self.name}' has {key} {value}; give one finite number, "
                    f"or {self.width}."
                )
            object.__setattr__(self, key, tuple(value.tolist()) if value.ndim else float(value))
        if not np.all(self.scale) or not (self.knee is None or self.knee > 0):
            raise ValueError(f"Feature '{self.name}' needs a non-zero scale and a positive knee.")

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Scale raw values of shape ``(N, width)``. A NaN or infinite one becomes 0."""
        if self.knee is not None:
            values = np.arcsinh(values / self.knee)
        scaled = ((values - np.array(self.offset)) / np.array(self.scale)).astype(np.float32)
        return np.nan_to_num(scaled, copy=False, posinf=0, neginf=0)

    def raw(self, scaled: np.ndarray) -> np.ndarray:
        """The values that were scaled to these."""
        values = scaled * np.array(self.scale, np.float32) + np.array(self.offset, np.float32)
        return values if self.knee is None else self.knee * np.sinh(values)

    def fitted(self, values: np.ndarray, voxel_size: float) -> "Feature":
        """A copy that brings a sample of raw ``(N, width)`` values to mean 0 and variance 1."""
        values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
        if self.name == "ones" or not len(values):
            return self
        # Both have long tails, and their telling differences are small.
        knees = {"height": voxel_size, "intensity": float(np.median(np.abs(values))) or None}
        knee = None if self.ranked else _KNEE_CELLS if self.cell else knees.get(self.name)
        if knee is not None:
            values = np.arcsinh(values / knee)
        spread = values.std(axis=0)
        offset, scale = values.mean(axis=0), np.where(spread > 1e-9, spread, 1.0)
        return replace(
            self, offset=offset.squeeze().tolist(), scale=scale.squeeze().tolist(), knee=knee
        )


def channels_of(features: Sequence[Feature]) -> list[slice]:
    """Where each feature lies among the channels."""
    ends = np.cumsum([feature.width for feature in features]).tolist()
    return [slice(end - f.width, end) for f, end in zip(features, ends, strict=True)]


def describe_channels(feature: Feature) -> list[dict[str, Any]]:
    """The name of each channel, a formula for its value ``v``, and its offset and scale."""
    numbers = range(feature.width) if feature.width > 1 else [""]
    value = "rank of v" if feature.ranked else "v"
    value = f"asinh({value} / {feature.knee:g})" if feature.knee else value
    parts = zip(
        CHANNELS if feature.cell else numbers,
        *(
            np.broadcast_to(getattr(feature, k), feature.width).tolist()
            for k in ("offset", "scale")
        ),
        strict=True,
    )
    suffix = ", optional" if feature.optional else ""
    return [
        {
            "name": f"{feature.name}: {part}".strip(": ") + suffix,
            "value": value,
            "offset": o,
            "scale": s,
        }
        for part, o, s in parts
    ]


def field_values(cloud: PointCloud, feature: Feature, where: str) -> np.ndarray:
    """A feature's raw ``(N, width)`` values."""
    name = cloud.find_field(feature.name)
    if name is None and feature.optional:
        return np.full((len(cloud), feature.width), np.nan, np.float32)
    if name is None:
        raise ValueError(
            f"{where} has no field '{feature.name}', which the model takes as a feature; it has "
            f"{', '.join(cloud.fields) or 'only coordinates'}. Train with other --features."
        )
    values = cloud.fields[name]
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind not in "fiub" or values.shape[1] != feature.width:
        raise ValueError(
            f"Field '{name}' of {where} has {values.shape[1]} {values.dtype} values a point; "
            f"the feature needs {feature.width} numbers."
        )
    return values


def choose_features(
    samples: Sequence[PointCloud], names: Sequence[str] | None, label_field: str
) -> tuple[Feature, ...]:
    """Unscaled features: those named, or the useful ones that every file has."""
    if names is None:
        names = ["ones", "height"] + [
            name
            for name in _USEFUL_FIELDS
            if name != label_field
            and all(name in s.fields and s.fields[name].dtype.kind in "fiub" for s in samples)
            and any(np.ptp(s.fields[name], axis=0).any() for s in samples if len(s))
        ]
    features = []
    for name in (name for typed in names for name in _spelled_out(typed, samples[0])):
        if name == label_field:
            raise ValueError(f"'{name}' holds the labels, so it cannot also be a feature.")
        is_field = name not in DERIVED and name in samples[0].fields
        shape = samples[0].fields[name].shape[1:] if is_field else ()
        features.append(Feature(name, width=shape[0] if shape else 0))
    return tuple(dict.fromkeys(features))


def for_any_survey(feature: Feature, voxel_size: float, unit: str, *, optional: bool) -> Feature:
    """The form of a chosen feature that depends least on the landscape and on the sensor."""
    if feature.name == "height":
        cell = _CELL_METRES / METRES_PER_UNIT.get(unit, 1.0)
        return Feature("height", cell=float(np.clip(cell, *np.multiply(_CELL_VOXELS, voxel_size))))
    is_ranked = feature.name == "intensity" and feature.width == 1
    return replace(feature, ranked=is_ranked, optional=optional and feature.name in _USEFUL_FIELDS)


def _spelled_out(typed: str, cloud: PointCloud) -> list[str]:
    """The features that a user's word stands for."""
    if typed.lower() in DERIVED:
        return [typed.lower()]
    for names in ((typed,), *_SYNONYMS.get(typed.lower(), ())):
        if all(map(cloud.find_field, names)):
            return [cloud.find_field(name) or name for name in names]
    return [typed]


def absence_problem(names: Sequence[str]) -> str:
    """Say that a file has no use of these optional features."""
    return (
        f"it has no varying {' or '.join(map(repr, names))}, which the training data had; the "
        "model does without, and is usually a little less accurate."
    )


def range_problem(feature: Feature, values: np.ndarray) -> str | None:
    """Say so if raw ``(N, width)`` values are of another magnitude than those in training."""
    values = values[np.isfinite(values)].astype(np.float64)
    # Without an offset, the feature was not fitted to data.
    if not len(values) or not np.any(feature.offset) or feature.ranked:
        return None
    compressed = np.arcsinh(values / feature.knee) if feature.knee else values
    squares = [np.mean(compressed**2), np.mean(np.hypot(feature.offset, feature.scale) ** 2)]
    found, expected = feature.knee * np.sinh(np.sqrt(squares)) if feature.knee else np.sqrt(squares)
    if expected / _RANGE_FACTOR <= found <= expected * _RANGE_FACTOR:
        return None
    return (
        f"its '{feature.name}' is about {found:.3g}, where the model expects about {expected:.3g}, "
        "so its classes may be wrong; rescale that field, or train without it (--features)."
    )


def has_normals(features: Sequence[Feature]) -> bool:
    """Whether some of the features make up a normal."""
    names = {feature.name.lower() for feature in features}
    return any(names.issuperset(parts) for parts in _NORMALS)


def turn_normals(feats: np.ndarray, features: Sequence[Feature], matrix: np.ndarray) -> None:
    """Change the normals among scaled ``feats``, in place, to suit points ``xyz @ matrix``."""
    widths = [feature.width for feature in features]
    names = np.repeat([feature.name.lower() for feature in features], widths)
    for parts in _NORMALS:
        channels = np.concatenate([np.flatnonzero(names == name) for name in parts])
        if len(channels) != 3:
            continue
        offset, scale = (
            np.concatenate([np.broadcast_to(getattr(f, key), f.width) for f in features])[channels]
            for key in ("offset", "scale")
        )
        before = feats[:, channels] * scale + offset
        after = np.einsum("ni,ji->nj", before, np.linalg.inv(matrix))
        lengths = np.linalg.norm([before, after], axis=2, keepdims=True)
        feats[:, channels] = (after * lengths[0] / lengths[1].clip(1e-12) - offset) / scale
