"""Which points keep the class that their file gives them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from mlx_lattice.io import PointCloud
from mlx_lattice.segmentation.data.labels import UNLABELLED, LabelScheme, set_aside, whole_classes
from mlx_lattice.segmentation.data.sources import Source, chunks_of, name_of


@dataclass(frozen=True)
class Keeping:
    """Withheld points always keep their class.

    Attributes:
        labels: Says which field holds the old classes. Its map does not apply to them.
        noise: Values of the field ``classification`` whose points keep their class.
        keep: Classes that stay.
        only: If there are any, every other class stays.
    """

    labels: LabelScheme
    noise: Collection[int]
    keep: Collection[int] = ()
    only: Collection[int] = ()

    def old_classes(self, cloud: PointCloud, where: str) -> np.ndarray:
        """The cloud's classes as they are. They must exist if some are to be kept."""
        name = self.labels.find(cloud) or cloud.label_field
        if name is not None:
            return whole_classes(cloud, name, where)
        if self.keep or self.only:
            raise ValueError(
                f"{where} has no classes for --keep or --only to choose by; name their field with "
                "--label-field."
            )
        return np.full(len(cloud), 0, np.int32)

    def restore(
        self, source: Source, classes: np.ndarray, confidence: np.ndarray | None = None
    ) -> tuple[np.ndarray, int]:
        """The predicted ``classes`` with the old ones put back, and how many of those there are.

        The model has no say in them, so their ``confidence`` is set to 0.
        """
        first, count = 0, 0
        for chunk in chunks_of(source):
            old = self.old_classes(chunk, name_of(source))
            stays = set_aside(chunk, self.noise) | np.isin(old, list(self.keep))
            if self.only:
                stays |= ~np.isin(old, list(self.only))
            rows, old = first + np.flatnonzero(stays), old[stays].clip(min=UNLABELLED)
            if len(rows):
                needed = map(np.min_scalar_type, (old.min(), old.max()))
                classes = classes.astype(np.result_type(classes, *needed), copy=False)
                classes[rows] = old
                if confidence is not None:
                    confidence[rows] = 0
            first, count = first + len(chunk), count + len(rows)
        return classes, count
