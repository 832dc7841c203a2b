"""The choices that make a training run."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from mlx_lattice.segmentation.data.labels import NOISE, LabelScheme
from mlx_lattice.segmentation.networks import MODEL_SIZES
from mlx_lattice.segmentation.training.augmentation import Augmentation
from mlx_lattice.segmentation.training.batches import WEIGHTINGS

DTYPES = ("float32", "float16", "bfloat16")
_CHOICES = {"dtype": DTYPES, "model_size": MODEL_SIZES, "class_weighting": tuple(WEIGHTINGS)}
_POSITIVE = ("voxel_size", "steps", "batch_size", "crop_voxels", "learning_rate", "val_every")


@dataclass(frozen=True)
class TrainSettings:
    """Everything besides the data that decides a run's weights.

    Attributes:
        voxel_size: By default chosen from the spacing of the points.
        features: Names of fields, and ``height``, ``ones``, ``x``, ``y`` or ``z``. By default
            ``ones``, ``height``, and the intensity, returns and colour that all files have.
        label_field: By default ``label``, ``classification`` or the like.
        ignore_labels: Classes that are neither learnt nor scored.
        class_map: Classes to replace with others.
        class_names: Names for tables and legends, by class.
        model_size: One of ``MODEL_SIZES``.
        init: A model folder to fine-tune. It sets the architecture and the features.
        dtype: Of the activations: ``float32``, ``float16`` or ``bfloat16``.
        seed: Of the initial weights, the crops and the augmentation.
        steps: By default more for more voxels, from 300 to 100,000.
        batch_size: Crops in a step, for each process.
        crop_voxels: Voxels in a crop.
        learning_rate: AdamW's peak, after a warm-up and before a cosine decay.
        weight_decay: AdamW's.
        class_weighting: ``rare``, ``sqrt``, ``inverse`` or ``none``, as in :func:`class_weights`.
        augmentation: ``None`` turns it off.
        val_every: Steps between validations. By default there are ten.
        convert_units: Scale files that declare another length unit, rather than refuse them.
        noise_classes: The values of the field ``classification`` that mark noise, which is left
            out. A class that ``class_map`` or ``class_names`` mentions is never noise.
    """

    voxel_size: float | None = None
    features: tuple[str, ...] | None = None
    label_field: str | None = None
    ignore_labels: tuple[int, ...] = ()
    class_map: Mapping[int, int] = field(default_factory=dict)
    class_names: Mapping[int, str] = field(default_factory=dict)
    model_size: str = "small"
    init: str | None = None
    dtype: str = "float32"
    seed: int = 0
    steps: int | None = None
    batch_size: int = 3
    crop_voxels: int = 4000
    learning_rate: float = 0.006
    weight_decay: float = 0.05
    class_weighting: str = "rare"
    augmentation: Augmentation | None = field(default_factory=Augmentation)
    val_every: int | None = None
    convert_units: bool = False
    noise_classes: tuple[int, ...] = NOISE

    def __post_init__(self) -> None:
        for name in _POSITIVE:
            value = getattr(self, name)
            if value is not None and not (value > 0 and math.isfinite(value)):
                raise ValueError(f"The {name.replace('_', ' ')} is {value}; it must be positive.")
        for name in ("seed", "weight_decay"):
            if not 0 <= getattr(self, name) < 2**63:
                raise ValueError(
                    f"The {name.replace('_', ' ')} is {getattr(self, name)}; use 0 or more."
                )
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise ValueError(
                    f"{name} is {getattr(self, name)!r}; use one of {', '.join(allowed)}."
                )
        if self.features is not None and (isinstance(self.features, str) or not self.features):
            raise ValueError(f"features is {self.features!r}; give a list of one or more names.")
        # One spelling of each value, so that stored settings compare equal.
        normal = {
            "features": self.features and tuple(self.features),
            "ignore_labels": self.labels.ignore,
            "class_map": self.labels.class_map,
            "class_names": {int(value): name for value, name in self.class_names.items()},
            "noise_classes": tuple(sorted(map(int, self.noise_classes))),
            "init": self.init and str(self.init),
        }
        for name, value in normal.items():
            object.__setattr__(self, name, value)

    @property
    def labels(self) -> LabelScheme:
        """How these settings read classes."""
        return LabelScheme(self.label_field, self.ignore_labels, self.class_map)

    def to_dict(self) -> dict[str, Any]:
        """The settings, ready for JSON."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "TrainSettings":
        """The inverse of :meth:`to_dict`."""
        augmentation = stored["augmentation"] and Augmentation(**stored["augmentation"])
        return cls(**{**stored, "augmentation": augmentation})
