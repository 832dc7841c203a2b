"""Scores of predicted classes, per point."""

import functools
from collections import Counter
from collections.abc import Iterable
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


def summed(summaries: Iterable[dict[str, Any]]) -> ConfusionMatrix:
    """The counts behind several summaries, such as those of files or of processes."""
    return functools.reduce(ConfusionMatrix.add_summary, summaries, ConfusionMatrix())
