"""What a network sees of each point, and how those values are scaled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_lattice.io import PointCloud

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
    """

    name: str
    offset: float | tuple[float, ...] = 0.0
    scale: float | tuple[float, ...] = 1.0
    width: int = 0
    knee: float | None = None

    def __post_init__(self) -> None:
        natural = 3 if self.name == "rgb" else DERIVED.get(self.name, 1)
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

    def fitted(self, values: np.ndarray, voxel_size: float) -> "Feature":
        """A copy that brings a sample of raw ``(N, width)`` values to mean 0 and variance 1."""
        values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
        if self.name == "ones" or not len(values):
            return self
        # Both have long tails, and their telling differences are small.
        knees = {"height": voxel_size, "intensity": float(np.median(np.abs(values))) or None}
        knee = knees.get(self.name)
        if knee is not None:
            values = np.arcsinh(values / knee)
        spread = values.std(axis=0)
        offset, scale = values.mean(axis=0), np.where(spread > 1e-9, spread, 1.0)
        return Feature(
            self.name, offset.squeeze().tolist(), scale.squeeze().tolist(), self.width, knee
        )


def field_values(cloud: PointCloud, feature: Feature, where: str) -> np.ndarray:
    """A feature's raw ``(N, width)`` values."""
    name = cloud.find_field(feature.name)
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


def _spelled_out(typed: str, cloud: PointCloud) -> list[str]:
    """The features that a user's word stands for."""
    if typed.lower() in DERIVED:
        return [typed.lower()]
    for names in ((typed,), *_SYNONYMS.get(typed.lower(), ())):
        if all(map(cloud.find_field, names)):
            return [cloud.find_field(name) or name for name in names]
    return [typed]


def range_problem(feature: Feature, values: np.ndarray) -> str | None:
    """Say so if raw ``(N, width)`` values are of another magnitude than those in training."""
    values = values[np.isfinite(values)].astype(np.float64)
    # Without an offset, the feature was not fitted to data.
    if not len(values) or not np.any(feature.offset):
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
