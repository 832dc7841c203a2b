"""Where the results for many files go, and the pictures among them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlx_lattice._util.files import PathLike, check_outputs
from mlx_lattice.io.predictions import copy_name
from mlx_lattice.segmentation.plots.charts import plot_confusion
from mlx_lattice.segmentation.plots.clouds import Labelled, draw_cloud
from mlx_lattice.segmentation.plots.figures import check_picture_path
from mlx_lattice.segmentation.scores import ConfusionMatrix


def _names_a_file(path: PathLike) -> bool:
    return bool(Path(path).suffix) and not Path(path).is_dir() and not str(path).endswith(os.sep)


def relative_names(files: Sequence[PathLike]) -> list[Path]:
    """Each file's path from the deepest folder that holds them all."""
    paths = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root) for path in paths]


def copy_names(files: Sequence[PathLike]) -> list[Path]:
    """Likewise, with the names that their labelled copies get."""
    return relative_names([Path(os.path.abspath(f)).with_name(copy_name(Path(f))) for f in files])


def destinations(files: Sequence[PathLike], target: PathLike, added_suffix: str = "") -> list[Path]:
    """``target`` itself, or a path under it for each file that mirrors the files' own folders."""
    if _names_a_file(target):
        if len(files) > 1:
            raise ValueError(f"{target} is one file, for {len(files)} inputs; name a folder.")
        return [Path(target)]
    if Path(target).is_file():
        raise ValueError(f"{target} is a file without a suffix; name a folder, or add a suffix.")
    return [Path(target, f"{name}{added_suffix}") for name in copy_names(files)]


def picture_paths(files: Sequence[PathLike], target: PathLike | None) -> Sequence[Path | None]:
    """Where each file's picture goes, if any are wanted."""
    return destinations(files, target, ".png") if target and files else [None] * len(files)


def pictures_beside(outs: Sequence[Path]) -> Sequence[Path | None]:
    """A picture next to each output. Its suffix stays in the name if nothing else differs."""
    short = [path.with_suffix(".png") for path in outs]
    return short if len(set(short)) == len(short) else [Path(f"{path}.png") for path in outs]


def check_pictures(paths: Sequence[PathLike | None], *, overwrite: bool) -> None:
    """Refuse now any picture that could not, or must not, be written after the work."""
    for path in filter(None, paths):
        check_picture_path(path)
    check_outputs(paths, overwrite=overwrite)


def finish_scoring(total: ConfusionMatrix, names: Mapping[int, str], plot: PathLike | None) -> None:
    """Refuse to report on no points at all, and draw the confusion matrix if it is wanted."""
    if not total.counts:
        raise ValueError("No point has a label to score; check --label-field and --ignore-label.")
    if plot:
        plot_confusion(plot, total, names=names)


def draw_result(
    path: Path,
    read: Callable[[], Iterator[Labelled]],
    report: Mapping[str, Any],
    names: Mapping[int, str],
) -> None:
    """Draw a file from above and in profile, with its errors if its report has scores."""
    title, is_scored = Path(report["input"]).name, "accuracy" in report
    if is_scored:
        title += f": accuracy {report['accuracy']:.3f}, mIoU {report['miou']:.3f}"
    columns = ("Predicted", "Truth", "Errors") if is_scored else ("Predicted",)
    draw_cloud(path, read, columns, ("top", "profile"), names, title)
