"""Pictures of labelled clouds."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike
from mlx_lattice.segmentation.plots.colours import class_colours
from mlx_lattice.segmentation.plots.figures import class_title, literal, new_figure, save_figure
from mlx_lattice.segmentation.plots.render import VIEWS, render

MAX_DRAWN_POINTS = 300_000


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
    palette = class_colours(classes, names or {})
    images = [render(xyz, view) for view in views]
    heights = [min(shown.shape[0] / shown.shape[1], 1.4) for shown, _, _ in images]
    figure = new_figure(6 * len(panels), 5.6 * sum(heights) + 0.6 * len(views) + 0.8)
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
    handles = [patch(color=palette[i], label=class_title(c, names)) for i, c in enumerate(classes)]
    if handles:
        columns = min(len(handles), 3 * len(panels))
        figure.legend(handles=handles, loc="outside lower center", ncols=columns, frameon=False)
    figure.suptitle(literal(title), fontsize=13)
    save_figure(figure, path)
