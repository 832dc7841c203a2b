"""Scores of predicted classes, per point."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mlx_lattice.segmentation.data.voxels import unique_rows


class ConfusionMatrix:
    """Counts of points by true and predicted class, added up over any number of clouds.

    A class takes part in the mean IoU if it is true or predicted for at least one point.

    Attributes:
        counts: The number of points for each pair ``(true, predicted)``.
    """

    def __init__(self) -> None:
        self.counts: Counter[tuple[int, int]] = Counter()

    def update(self, truth: np.ndarray, predicted: np.ndarray) -> "ConfusionMatrix":
        """Count ``(N,)`` true and predicted classes, but for points whose true one is negative."""
        truth, predicted = np.asarray(truth), np.asarray(predicted)
        if truth.shape != predicted.shape or truth.ndim != 1:
            raise ValueError(
                f"truth has shape {truth.shape} and predicted {predicted.shape}; "
                "pass one class for each point in both."
            )
        scored = truth >= 0
        pairs, inverse = unique_rows(np.stack([truth[scored], predicted[scored]], 1).astype(int))
        for (true, guess), count in zip(pairs.tolist(), np.bincount(inverse).tolist(), strict=True):
            self.counts[true, guess] += count
        return self

    @property
    def classes(self) -> list[int]:
        """The classes of the matrix's rows and columns."""
        return sorted({value for pair in self.counts for value in pair})

    @property
    def true_classes(self) -> list[int]:
        """Those that some point truly has."""
        return sorted({true for true, _ in self.counts})

    @property
    def matrix(self) -> np.ndarray:
        """A row for each true class and a column for each predicted one."""
        place = {value: index for index, value in enumerate(self.classes)}
        matrix = np.zeros((len(place), len(place)), np.int64)
        for (true, guess), count in self.counts.items():
            matrix[place[true], place[guess]] = count
        return matrix

    @property
    def accuracy(self) -> float:
        """The share of points that are right; NaN if there are none."""
        return float(np.trace(self.matrix) / self.counts.total()) if self.counts else float("nan")

    @property
    def iou(self) -> dict[int, float]:
        """Intersection over union, by class."""
        matrix = self.matrix
        union = matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()
        return dict(zip(self.classes, (matrix.diagonal() / union).tolist(), strict=True))

    @property
    def precision(self) -> dict[int, float | None]:
        """By class, the share of its predictions that are right; ``None`` if it has none."""
        return self._shares(self.matrix.sum(axis=0))

    @property
    def recall(self) -> dict[int, float | None]:
        """By class, the share of its true points that were found; ``None`` if it has none."""
        return self._shares(self.matrix.sum(axis=1))

    def _shares(self, totals: np.ndarray) -> dict[int, float | None]:
        pairs = zip(self.classes, totals.tolist(), strict=True)
        return {c: _share(self.counts[c, c], total) for c, total in pairs}

    def ground_errors(self, ground: int = 2) -> dict[str, float | None]:
        """The errors of a ground filter, as Sithole and Vosselman (2004) define them.

        Returns:
            ``type_1``, the share of the ground that is missed; ``type_2``, the share of the other
            points that are taken for ground; and ``total``, the share of all that are either.
        """
        counts: Counter[tuple[bool, bool]] = Counter()
        for (true, guess), count in self.counts.items():
            counts[true == ground, guess == ground] += count
        missed, taken = counts[True, False], counts[False, True]
        return {
            "type_1": _share(missed, missed + counts[True, True]),
            "type_2": _share(taken, taken + counts[False, False]),
            "total": _share(missed + taken, counts.total()),
        }

    @property
    def miou(self) -> float:
        """The mean of :attr:`iou`; NaN if there are no points."""
        return float(np.mean(list(self.iou.values()))) if self.counts else float("nan")

    def summary(self) -> dict[str, Any]:
        """Every score, ready for JSON; empty if no point was counted."""
        if not self.counts:
            return {}
        return {
            "accuracy": self.accuracy,
            "miou": self.miou,
            "iou": {str(value): iou for value, iou in self.iou.items()},
            "precision": {str(value): share for value, share in self.precision.items()},
            "recall": {str(value): share for value, share in self.recall.items()},
            "scored_points": self.counts.total(),
            "confusion": {"classes": self.classes, "matrix": self.matrix.tolist()},
        }

    def add_summary(self, summary: dict[str, Any]) -> "ConfusionMatrix":
        """Count the points behind another matrix's :meth:`summary`."""
        confusion = summary.get("confusion", {"classes": [], "matrix": []})
        for true, row in zip(confusion["classes"], confusion["matrix"], strict=True):
            pairs = zip(confusion["classes"], row, strict=True)
            self.counts.update({(true, guess): count for guess, count in pairs if count})
        return self


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def ground_class(names: Mapping[int, str]) -> int | None:
    """The class that is called ground, if one is."""
    return next((value for value, name in names.items() if name.lower() == "ground"), None)


def report_of(scores: ConfusionMatrix, names: Mapping[int, str]) -> dict[str, Any]:
    """The summary, with the errors for the ground if that is one of the classes."""
    ground = ground_class(names)
    if ground is None or ground not in scores.classes:
        return scores.summary()
    return scores.summary() | {"ground": {"class": ground, **scores.ground_errors(ground)}}


def summed(summaries: Iterable[dict[str, Any]]) -> ConfusionMatrix:
    """The counts behind several summaries, such as those of files or of processes."""
    return functools.reduce(ConfusionMatrix.add_summary, summaries, ConfusionMatrix())
