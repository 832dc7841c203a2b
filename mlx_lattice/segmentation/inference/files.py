"""Labelling and scoring many files, on one process or several."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike, check_writable
from mlx_lattice._util.progress import log_line, passing_bar, say
from mlx_lattice.io import check_predictions, find_point_files, write_predictions
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.formats import FORMATS, format_of, las
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.io.predictions import copy_name
from mlx_lattice.segmentation.data.sources import (
    Source,
    check_input,
    chunks_of,
    expand,
    first_points,
    name_of,
)
from mlx_lattice.segmentation.distributed import Group, gather, rank_and_size, shard
from mlx_lattice.segmentation.inference.prediction import predict_scene
from mlx_lattice.segmentation.inference.tiles import Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.plots.charts import plot_confusion
from mlx_lattice.segmentation.plots.clouds import MAX_DRAWN_POINTS, plot_segmentation
from mlx_lattice.segmentation.plots.figures import check_picture_path
from mlx_lattice.segmentation.scores import summed


@dataclass(frozen=True)
class _Job:
    source: Source
    out: Path | None = None
    field: str | None = None
    plot: Path | None = None


def _names_a_file(path: PathLike) -> bool:
    return bool(Path(path).suffix) and not Path(path).is_dir() and not str(path).endswith(os.sep)


def _destinations(files: list[Path], target: PathLike, added_suffix: str = "") -> list[Path]:
    """``target`` itself, or a path under it for each file that mirrors the files' own folders."""
    if _names_a_file(target):
        if len(files) > 1:
            raise ValueError(f"{target} is one file, for {len(files)} inputs; name a folder.")
        return [Path(target)]
    if Path(target).is_file():
        raise ValueError(f"{target} is a file without a suffix; name a folder, or add a suffix.")
    paths = [Path(os.path.abspath(file)).with_name(copy_name(file)) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return [Path(target, f"{path.relative_to(root)}{added_suffix}") for path in paths]


def _draw(
    model: SegmentationModel, source: Source, path: Path, predicted: np.ndarray, scores: dict
) -> None:
    every, first_row, xyz, truth = len(predicted) // MAX_DRAWN_POINTS + 1, 0, [], []
    for chunk in chunks_of(source):
        thin = slice(-first_row % every, None, every)
        xyz.append(chunk.xyz[thin].copy())
        truth.append(model.labels.read(chunk)[thin].copy())
        first_row += len(chunk)
    title = Path(name_of(source)).name
    if scores:
        title += f": accuracy {scores['accuracy']:.3f}, mIoU {scores['miou']:.3f}"
    plot_segmentation(
        path,
        np.concatenate(xyz),
        predicted[::every],
        np.concatenate(truth) if scores else None,
        names=model.names,
        title=title,
    )


def _write(
    model: SegmentationModel, job: _Job, predicted: np.ndarray, scores: dict[str, Any]
) -> dict[str, str]:
    """Write what a job asks for, and say where it went."""
    written: dict[str, str] = {}
    if job.out:
        assert isinstance(job.source, Path)
        field = write_predictions(job.source, job.out, predicted, field=job.field)
        written.update(output=str(job.out), field=field)
    if job.plot:
        _draw(model, job.source, job.plot, predicted, scores)
        written.update(plot=str(job.plot))
    return written


def _run(
    model: SegmentationModel,
    jobs: Sequence[_Job],
    tiling: Tiling,
    convert_units: bool,
    group: Group,
    progress: bool,
) -> dict[str, Any]:
    rank, size = rank_and_size(group)
    # With enough files each process takes whole ones; otherwise they share each file's tiles.
    file_group, tile_group = (group, None) if len(jobs) >= size else (None, group)
    tile_rank, tile_processes = rank_and_size(tile_group)
    own, reports = shard(list(enumerate(jobs)), file_group), []
    with passing_bar(enabled=progress and rank == 0) as bar:
        task = bar.add_task("Labelling", total=len(own), status="")
        for index, job in own:
            bar.update(task, status=Path(name_of(job.source)).name)
            scene = model.scene(job.source, convert_units=convert_units)
            tiles = tiling.plan(model, scene, at_least=tile_processes)
            if progress and tile_rank == 0:
                amount = f"{scene.points:,} points" + f" in {len(tiles)} tiles" * (len(tiles) > 1)
                log_line(bar, f"file {index + 1}/{len(jobs)}: {scene.name}, {amount}")
                for warning in scene.warnings:
                    say(bar, f"Warning: {warning}")
            tile_task = bar.add_task("Tiles", total=len(shard(tiles, tile_group)), status="")
            advance = functools.partial(bar.advance, tile_task)
            predicted, scores = predict_scene(
                model, scene, tiles, group=tile_group, on_tile=advance
            )
            bar.remove_task(tile_task)
            if tile_rank == 0:
                report = {
                    "input": scene.name,
                    **_write(model, job, predicted, scores.summary()),
                    "points": scene.points,
                    "dropped": scene.dropped,
                    "tiles": len(tiles),
                    "warnings": scene.warnings,
                    "within_memory": all(
                        t.memory <= tiling.tile_memory(model, scene) for t in tiles
                    ),
                }
                reports.append((index, report | scores.summary()))
            bar.advance(task)
    files = [report for _, report in sorted(r for part in gather(reports, group) for r in part)]
    counts = {key: sum(report[key] for report in files) for key in ("points", "dropped", "tiles")}
    return {**summed(files).summary(), **counts, "files": files}


def segment_files(
    model: SegmentationModel,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    field: str | None = None,
    plot: PathLike | bool = False,
    tiling: Tiling | None = None,
    convert_units: bool = False,
    group: Group = None,
    progress: bool = False,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """Write a labelled copy of each file. Every input and output is checked before any work.

    Args:
        model: The model.
        inputs: Files and folders.
        out: A file, for one input, or a folder.
        field: Where the classes go. By default where the model's training labels were.
        plot: A picture, for one input, or a folder of them. ``True`` puts each beside its output.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        group: Processes that share the files, or the tiles if there are fewer files than processes.
        progress: Show a bar on stderr.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        ``points``, ``dropped`` and ``tiles``; where there are true classes, the entries of
        :meth:`ConfusionMatrix.summary`; and under ``files`` the same for each file, with its
        ``warnings``.
    """
    files = find_point_files(inputs, columns=columns)
    if not files:
        raise ValueError("inputs is empty; name at least one file.")
    outs = _destinations(files, out)
    plots = [path.with_suffix(".png") if plot else None for path in outs]
    if plot and len(set(plots)) < len(plots):
        plots = [Path(f"{path}.png") for path in outs]
    if not isinstance(plot, bool):
        plots = [*_destinations(files, plot, ".png")]
    sources, jobs = {file.resolve() for file in files}, []
    for file, path, picture in zip(files, outs, plots, strict=True):
        sample = first_points(file)
        check_input(sample, str(file), model.features, model.unit, convert_units=convert_units)
        model.labels.read(sample, str(file))
        if path.resolve() in sources:
            raise ValueError(f"Writing {path} would overwrite an input; name another place.")
        check_writable(path)
        if picture:
            check_picture_path(picture)
        becomes_las = FORMATS.get(path.suffix.lower()) is las and format_of(file) is not las
        trained_on = model.labels.find(sample) if model.labels.field and not becomes_las else None
        target = trained_on if field is None else sample.find_field(field) or field
        check_predictions(file, path, model.classes, field=target)
        jobs.append(_Job(file, path, target, picture))
    return _run(model, jobs, tiling or Tiling(), convert_units, group, progress)


def evaluate(
    model: SegmentationModel,
    inputs: Source | Iterable[Source],
    *,
    plot: PathLike | None = None,
    tiling: Tiling | None = None,
    convert_units: bool = False,
    group: Group = None,
    progress: bool = False,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """Score a model against the true classes, per point and over all the inputs together.

    Args:
        model: The model. Its ``labels`` say how the true classes are read.
        inputs: Labelled files, folders or clouds.
        plot: Where to draw the confusion matrix.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        group: Processes that share the work.
        progress: Show a bar on stderr.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        The report that :func:`segment_files` gives.
    """
    if plot and rank_and_size(group)[0] == 0:
        check_picture_path(plot)
    sources = with_columns(expand(inputs), columns)
    for source in sources:
        sample, where = first_points(source), name_of(source)
        model.labels.require(sample, where)
        model.labels.read(sample, where)
        check_input(sample, where, model.features, model.unit, convert_units=convert_units)
    report = _run(
        model, list(map(_Job, sources)), tiling or Tiling(), convert_units, group, progress
    )
    if "accuracy" not in report:
        raise ValueError("No point has a label to score; check --label-field and --ignore-label.")
    if plot and rank_and_size(group)[0] == 0:
        plot_confusion(plot, summed([report]), names=model.names)
    return report
