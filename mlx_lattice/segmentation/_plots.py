"""Pictures of labelled clouds and of training, drawn without a display."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike, atomic_path, check_writable
from mlx_lattice.segmentation._metrics import ConfusionMatrix
from mlx_lattice.segmentation._render import VIEWS, render

MAX_DRAWN_POINTS = 300_000

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_COLOURS = (
    "#d3c4a2", "#d1495b", "#3a9d5d", "#2b7bba", "#f2a007", "#8e5ea2", "#00b3b0", "#e377c2",
    "#7a4b2a", "#a6c939", "#1b2f6b", "#ff9d8a", "#0b5d3b", "#9cc9f0", "#ffe14d", "#5b1a4a",
    "#8de0c0", "#b35900", "#c5b0d5", "#404040",
)  # fmt: skip
_EXPECTED_COLOURS = {"ground": 0, "building": 1, "tree": 2, "high vegetation": 2}
_UNLABELLED_COLOUR = "#e3e3e3"


def check_picture_path(path: PathLike) -> None:
    """Raise now if a picture could not be drawn at ``path`` later."""
    require("matplotlib", extra="plot")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path} is not the name of a picture; end it in {', '.join(_SUFFIXES)}.")
    check_writable(path)


def _figure(width: float, height: float) -> Any:
    return require("matplotlib.figure", extra="plot").Figure((width, height), layout="constrained")


def _save(figure: Any, path: PathLike) -> None:
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def _class_title(value: int, names: Mapping[int, str] | None) -> str:
    return _literal(f"{value} {(names or {}).get(value, '')}".strip())


def _palette(classes: Sequence[int], names: Mapping[int, str]) -> np.ndarray:
    """A colour for each class, and the one that people expect for ground, buildings and trees."""
    slots: dict[int, int] = {}
    for value in classes:
        slot = _EXPECTED_COLOURS.get(names.get(value, ""))
        if slot is not None and slot not in slots.values():
            slots[value] = slot
    free = (slot for slot in range(len(classes) + 3) if slot not in set(slots.values()))
    for value in classes:
        if value not in slots:
            slots[value] = next(free)
    colours = [_COLOURS[slots[value] % len(_COLOURS)] for value in classes]
    to_rgb = require("matplotlib.colors", extra="plot").to_rgb
    return np.array([to_rgb(colour) for colour in [*colours, _UNLABELLED_COLOUR]])


def plot_segmentation(
    path: PathLike,
    xyz: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray | None = None,
    *,
    names: Mapping[int, str] | None = None,
    title: str = "",
    views: Sequence[str] = ("top", "side"),
) -> None:
    """Draw the top and side views of a cloud's classes, beside the truth where it is given.

    Args:
        path: The picture to write.
        xyz: ``(N, 3)`` coordinates. A large cloud is thinned.
        predicted: Each point's class.
        truth: Each point's true class, negative where unknown.
        names: Names of classes, for the legend.
        title: Text above the picture.
        views: A row for each: ``top``, ``side`` or ``oblique``.
    """
    if not views or not set(views) <= VIEWS.keys():
        raise ValueError(f"views is {views!r}; list one or more of {', '.join(VIEWS)}.")
    if any(len(labels) != len(xyz) for labels in (predicted, truth) if labels is not None):
        raise ValueError(f"predicted and truth need one class for each of the {len(xyz)} points.")
    thin = slice(None, None, len(xyz) // MAX_DRAWN_POINTS + 1)
    panels = {"Predicted": np.asarray(predicted)[thin]}
    if truth is not None:
        panels["Truth"] = np.asarray(truth)[thin]
    xyz = xyz[thin] - (xyz.min(axis=0) if len(xyz) else 0)
    classes = [c for c in np.unique(np.concatenate(list(panels.values()))).tolist() if c >= 0]
    palette = _palette(classes, names or {})
    images = [render(xyz, view) for view in views]
    heights = [min(shown.shape[0] / shown.shape[1], 1.4) for shown, _, _ in images]
    figure = _figure(6 * len(panels), 5.6 * sum(heights) + 0.6 * len(views) + 0.8)
    axes = figure.subplots(len(views), len(panels), squeeze=False, height_ratios=heights)
    for column, (heading, labels) in enumerate(panels.items()):
        # The entry past the last point is for the pixels that show none.
        slots = np.append(np.where(labels < 0, -1, np.searchsorted(classes, labels)), -1)
        for ax, view, (shown, light, extent) in zip(axes[:, column], views, images, strict=True):
            shaded = (palette[slots[shown]] * light[..., None]).clip(0, 1)
            ax.imshow(np.where(shown[..., None] < 0, 1, shaded), origin="lower", extent=extent)
            ax.set_title(heading if len(views) == 1 else f"{heading}, {view} view", fontsize=11)
            ax.tick_params(labelsize=8, colors="#777777", length=0)
            ax.spines[:].set_visible(False)
            if view == "oblique":
                ax.set_axis_off()
    patch = require("matplotlib.patches", extra="plot").Patch
    handles = [patch(color=palette[i], label=_class_title(c, names)) for i, c in enumerate(classes)]
    if handles:
        columns = min(len(handles), 3 * len(panels))
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(_literal(title), fontsize=13)
    _save(figure, path)


def plot_curves(path: PathLike, history: Sequence[Mapping[str, Any]]) -> None:
    """Draw the loss and the scores against the step, from the records of a metrics log."""
    figure = _figure(10, 3.8)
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
    _save(figure, path)


def plot_confusion(
    path: PathLike, scores: ConfusionMatrix, *, names: Mapping[int, str] | None = None
) -> None:
    """Draw what share of each true class went to each predicted one."""
    titles = [_class_title(value, names) for value in scores.classes]
    shares = scores.matrix / np.maximum(scores.matrix.sum(axis=1, keepdims=True), 1)
    side = min(3.5 + 0.4 * len(titles), 20)
    figure = _figure(side, side)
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
    _save(figure, path)
