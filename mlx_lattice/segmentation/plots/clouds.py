"""Pictures of labelled clouds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike
from mlx_lattice.segmentation.data.scene import within
from mlx_lattice.segmentation.plots.colours import ERROR_COLOURS, as_rgb, class_colours
from mlx_lattice.segmentation.plots.figures import class_title, literal, new_figure, save_figure
from mlx_lattice.segmentation.plots.render import VIEWS, render
from mlx_lattice.segmentation.scores import ground_class

_DRAWN_POINTS = 300_000
_BULK = (0.001, 0.999)
# In multiples of the distance between points.
_PROFILE_LENGTH, _PROFILE_WIDTH = 500, 6
_PROFILE_ASPECT = 0.42
_TICKS = {"labelsize": 8, "colors": "#777777", "length": 0}


class Labelled(NamedTuple):
    """Some points, with their predicted classes and their true ones, or -1."""

    xyz: np.ndarray
    predicted: np.ndarray
    truth: np.ndarray

    def select(self, rows: np.ndarray | slice) -> "Labelled":
        return Labelled(*(part[rows].copy() for part in self))


def _thinned(pieces: Iterable[Labelled]) -> tuple[Labelled, int]:
    """Every n-th point, few enough to draw, and the number of all."""
    kept, every, count = Labelled(np.empty((0, 3)), np.empty(0, int), np.empty(0, int)), 1, 0
    for piece in pieces:
        taken = piece.select(slice(-count % every, None, every))
        kept = Labelled(*map(np.concatenate, zip(kept, taken, strict=True)))
        count += len(piece.xyz)
        while len(kept.xyz) > _DRAWN_POINTS:
            kept, every = kept.select(slice(None, None, 2)), 2 * every
    return kept, count


def _without_strays(points: Labelled) -> Labelled:
    """All but the few points that lie so far off that the rest would shrink to a dot."""
    if not len(points.xyz):
        return points
    low, high = np.quantile(points.xyz, _BULK, axis=0)
    margin = (high - low).max() or np.inf
    return points.select(((points.xyz >= low - margin) & (points.xyz <= high + margin)).all(axis=1))


def _profile_box(xyz: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The corners of a narrow strip through the middle of a cloud, and the axis that it follows."""
    xy = xyz[:, :2] if len(xyz) else np.zeros((1, 2))
    low, high = np.quantile(xy, _BULK, axis=0)
    axis = int(high[1] - low[1] > 1.05 * (high[0] - low[0]))
    spacing = np.sqrt(np.prod(high - low) / max(count, 1)) or (high - low).max() or 1.0
    centre = xy[np.argmin(np.hypot(*(xy - np.median(xy, axis=0)).T))]
    half = spacing / 2 * np.roll([_PROFILE_LENGTH, _PROFILE_WIDTH], axis)
    return (
        np.maximum(centre - half, xy.min(axis=0)),
        np.minimum(centre + half, xy.max(axis=0)),
        axis,
    )


def _slots(points: Labelled, column: str, classes: list[int], ground: int | None) -> np.ndarray:
    """Each point's place in its column's palette."""
    if column != "Errors":
        labels = points.truth if column == "Truth" else points.predicted
        return np.where(labels < 0, -1, np.searchsorted(classes, labels))
    _, predicted, truth = points
    cases = [truth < 0, truth == predicted, truth == ground, predicted == ground]
    return np.select(cases, [-1, 0, 2, 3], 1)


def _draw_view(axes: Any, image: tuple, colours: np.ndarray) -> None:
    shown, light, extent = image
    # The row past the last point is for the pixels that show none.
    pixels = np.vstack([255 * colours, [255] * 3], dtype=np.float32).take(shown, axis=0)
    pixels *= np.where(shown < 0, 1, light)[..., None]
    axes.imshow(pixels.clip(0, 255).astype(np.uint8), origin="lower", extent=extent)


def _draw_errors(
    axes: Any, xyz: np.ndarray, slots: np.ndarray, colours: np.ndarray, light: np.ndarray
) -> None:
    """The top view, with the wrong points lifted so that those under a tree or a roof show too."""
    shown, _, extent = render(xyz + np.outer(slots > 0, [0, 0, np.ptp(xyz[:, 2])]), "top")
    _draw_view(axes, (shown, np.where(slots[shown] > 0, 1, light), extent), colours)


def _draw_profile(axes: Any, points: np.ndarray, colours: np.ndarray, order: Any) -> None:
    axes.scatter(*points[order].T, s=5, c=colours[order] * 0.9, lw=0, rasterized=True)


def _style(axes: Any, title: str, view: str) -> None:
    axes.set_title(title, fontsize=11)
    axes.tick_params(**_TICKS)
    axes.spines[:].set_visible(False)
    if view == "oblique":
        axes.set_axis_off()


def _add_legend(figure: Any, colours: Mapping[str, str], side: str, width: int) -> None:
    patch = require("matplotlib.patches", extra="plot").Patch
    if handles := [patch(color=colour, label=label) for label, colour in colours.items()]:
        figure.legend(handles=handles, loc=f"outside lower {side}", ncols=width, frameon=False)


def draw_cloud(
    path: PathLike,
    read: Callable[[], Iterator[Labelled]],
    columns: Sequence[str],
    views: Sequence[str],
    names: Mapping[int, str],
    title: str,
) -> None:
    """Draw a cloud of any size, which ``read`` gives in pieces as often as it is called."""
    points, count = _thinned(read())
    points = _without_strays(points)
    origin = np.append(points.xyz.min(axis=0)[:2], 0) if count else np.zeros(3)
    low, high, axis = _profile_box(points.xyz, count)
    strip = points.select(slice(0))
    if "profile" in views:
        inside = (p.select(within(p.xyz, low, np.nextafter(high, np.inf))) for p in read())
        strip = _without_strays(_thinned(inside)[0])
    drawn = [part[1 : 2 + ("Truth" in columns)] for part in (points, strip)]
    classes = [c for c in np.unique(np.concatenate([*drawn[0], *drawn[1]])).tolist() if c >= 0]
    colours, ground = class_colours(classes, names), ground_class(names)
    xyz = points.xyz - origin
    images = {view: render(xyz, view) for view in views if view in VIEWS}
    shapes = {view: shown.shape[0] / shown.shape[1] for view, (shown, _, _) in images.items()}
    heights = [min(shapes.get(view, _PROFILE_ASPECT), 1.4) for view in views]
    figure = new_figure(6 * len(columns), 5.6 * sum(heights) + 0.6 * len(views) + 0.8)
    grid = figure.subplots(len(views), len(columns), squeeze=False, height_ratios=heights)
    for column, stack in zip(columns, grid.T, strict=True):
        palette = as_rgb(list(ERROR_COLOURS.values()) if column == "Errors" else colours)
        for view, axes in zip(views, stack, strict=True):
            slots = _slots(strip if view == "profile" else points, column, classes, ground)
            if view == "profile":
                order = np.argsort(slots, kind="stable") if column == "Errors" else slice(None)
                _draw_profile(axes, (strip.xyz - origin)[:, [axis, 2]], palette[slots], order)
            elif view == "top" and column == "Errors" and count:
                _draw_errors(axes, xyz, slots, palette[slots], images[view][1])
            else:
                _draw_view(axes, images[view], palette[slots])
            if view == "top" and "profile" in views:
                (x0, y0), (x1, y1) = low - origin[:2], high - origin[:2]
                axes.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], "k", lw=0.7)
            what = {"profile": "profile along the marked strip"}.get(view, f"{view} view")
            _style(axes, column if len(views) == 1 else f"{column}, {what}", view)
    legend = dict(zip((class_title(c, names) for c in classes), colours, strict=True))
    if "Errors" in columns:
        errors = dict(list(ERROR_COLOURS.items())[: 2 if ground is None else None])
        _add_legend(figure, legend, "left", 6)
        _add_legend(figure, errors, "right", 2)
    else:
        _add_legend(figure, legend, "center", 3 * len(columns))
    figure.suptitle(literal(title), fontsize=13)
    save_figure(figure, path)


def plot_segmentation(
    path: PathLike,
    xyz: np.ndarray,
    predicted: np.ndarray,
    truth: np.ndarray | None = None,
    *,
    names: Mapping[int, str] | None = None,
    title: str = "",
    views: Sequence[str] = ("top", "side"),
    errors: bool = False,
) -> None:
    """Draw views of a cloud's classes, beside the truth where it is given.

    Args:
        path: The picture to write.
        xyz: ``(N, 3)`` coordinates. A large cloud is thinned, and far-off strays are left out.
        predicted: Each point's class.
        truth: Each point's true class, negative where unknown.
        names: Names of classes, for the legend. A usual name, such as ``ground``, sets the colour.
        title: Text above the picture.
        views: A row for each: ``top``, ``side``, ``oblique``, or ``profile`` for a narrow strip.
        errors: Add a column that marks the points whose class is wrong. It needs ``truth``.
    """
    if not views or not set(views) <= {*VIEWS, "profile"}:
        raise ValueError(f"views is {views!r}; list one or more of {', '.join(VIEWS)}, profile.")
    if any(len(labels) != len(xyz) for labels in (predicted, truth) if labels is not None):
        raise ValueError(f"predicted and truth need one class for each of the {len(xyz)} points.")
    if errors and truth is None:
        raise ValueError("errors is true, but truth is None; pass the true classes.")
    columns = ["Predicted", *["Truth"] * (truth is not None), *["Errors"] * errors]
    cloud = Labelled(*map(np.asarray, (xyz, predicted, predicted if truth is None else truth)))
    draw_cloud(path, lambda: iter([cloud]), columns, views, names or {}, title)
