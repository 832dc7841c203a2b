"""Charts of a training run and of a model's scores."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike
from mlx_lattice.segmentation.plots.figures import class_title, new_figure, save_figure
from mlx_lattice.segmentation.scores import ConfusionMatrix


def plot_curves(path: PathLike, history: Sequence[Mapping[str, Any]]) -> None:
    """Draw the loss and the scores of a training run against the step.

    Args:
        path: The picture to write.
        history: ``TrainResult.history``, or the records of ``metrics.jsonl``.
    """
    figure = new_figure(10, 3.8)
    loss_axes, score_axes = figure.subplots(1, 2)
    curves = (
        (loss_axes, "loss", "training loss"),
        (score_axes, "train_accuracy", "accuracy on training crops"),
        (score_axes, "val_accuracy", "validation accuracy"),
        (score_axes, "val_miou", "validation mIoU"),
    )
    for axes, key, label in curves:
        if points := [(record["step"], record[key]) for record in history if key in record]:
            marker = "o" if key.startswith("val") or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), label=label, marker=marker, lw=1.2, ms=4)
            axes.legend(frameon=False)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    save_figure(figure, path)


def plot_confusion(
    path: PathLike, scores: ConfusionMatrix, *, names: Mapping[int, str] | None = None
) -> None:
    """Draw what share of each true class went to each predicted one.

    Args:
        path: The picture to write.
        scores: The counts to draw.
        names: Names of classes, for the axes.
    """
    titles = [class_title(value, names) for value in scores.classes]
    shares = scores.matrix / np.maximum(scores.matrix.sum(axis=1, keepdims=True), 1)
    side = min(3.5 + 0.4 * len(titles), 20)
    figure = new_figure(side, side)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(titles)), titles, rotation=45, ha="right")
    axes.set_yticks(range(len(titles)), titles)
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(f"accuracy {scores.accuracy:.3f}, mIoU {scores.miou:.3f}")
    for row, column in np.argwhere(shares >= 0.005):
        share = shares[row, column]
        colour = "white" if share > 0.5 else "black"
        axes.text(column, row, f"{share:.2f}", ha="center", va="center", color=colour, size=8)
    save_figure(figure, path)
