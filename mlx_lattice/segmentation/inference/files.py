"""Labelling and scoring many files, on one process or several."""

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike, check_outputs
from mlx_lattice._util.progress import log_line, passing_bar, say
from mlx_lattice.io import PointCloud, check_predictions, find_point_files, write_predictions
from mlx_lattice.io.companions import parts_of
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.formats import FORMATS, format_of, las
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.io.predictions import written_files
from mlx_lattice.segmentation.data.labels import UNLABELLED, set_aside, standard_class_names
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import (
    Source,
    check_input,
    chunks_of,
    expand,
    first_points,
    name_of,
)
from mlx_lattice.segmentation.distributed import (
    Group,
    failing_together,
    gather,
    rank_and_size,
    shard,
)
from mlx_lattice.segmentation.inference.keeping import Keeping
from mlx_lattice.segmentation.inference.outputs import destinations, draw_result
from mlx_lattice.segmentation.inference.prediction import label_scene, scored_labels
from mlx_lattice.segmentation.inference.tiles import Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.plots.charts import plot_confusion
from mlx_lattice.segmentation.plots.clouds import Labelled
from mlx_lattice.segmentation.plots.figures import check_picture_path
from mlx_lattice.segmentation.scores import ConfusionMatrix, report_of, summed

_COUNTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class _Job:
    source: Source
    plot: Path | None = None
    out: Path | None = None
    field: str | None = None


class _Labeller:
    """A model, and all that is the same for each file that it labels."""

    def __init__(
        self,
        model: SegmentationModel,
        class_map: Mapping[int, int] | None,
        tiling: Tiling | None,
        convert_units: bool,
        *,
        keep: Collection[int] = (),
        only: Collection[int] = (),
        confidence: str | None = None,
    ) -> None:
        more = model.labels.still_to_map(class_map or {})
        self.classes = [more.get(value, value) for value in model.classes]
        if min(self.classes) < min(0, *model.classes):
            raise ValueError("A negative class means no label; map predictions to 0 or more.")
        self.names = {v: name for v, name in model.names.items() if v not in more}
        noise = model.noise_classes.difference(only)
        self.keeping = Keeping(model.labels, noise, keep, only)
        self.model = replace(model, labels=model.labels.followed_by(more))
        self.tiling, self.convert_units = tiling or Tiling(), convert_units
        self.confidence = confidence

    def check(self, source: Source) -> PointCloud:
        """Refuse a source that cannot be labelled, and return its first points."""
        sample, where, model = first_points(source), name_of(source), self.model
        check_input(sample, where, model.features, model.unit, convert_units=self.convert_units)
        model.labels.read(sample, where)
        # The usual names also cover true classes that the model does not know.
        usual = standard_class_names(model.labels.find(sample), model.labels.class_map)
        self.names |= {v: name for v, name in usual.items() if v not in self.names}
        return sample

    def run(self, jobs: Sequence[_Job], group: Group, progress: bool) -> dict[str, Any]:
        """Do the jobs, and report on each and on all."""
        rank, size = rank_and_size(group)
        # With enough files each process takes whole ones; otherwise they share each file's tiles.
        file_group, tile_group = (group, None) if len(jobs) >= size else (None, group)
        own, reports = shard(list(enumerate(jobs)), file_group), []
        with passing_bar(enabled=progress and rank == 0) as bar:
            task = bar.add_task("Labelling", total=len(own), status="")
            for index, job in own:
                bar.update(task, status=Path(name_of(job.source)).name)
                heading = f"file {index + 1}/{len(jobs)}" if progress else ""
                if report := self._do(job, tile_group, bar, heading):
                    reports.append((index, report))
                bar.advance(task)
        files = [report for _, report in sorted(r for part in gather(reports, group) for r in part)]
        total = summed(files)
        counts = sum((Counter(report["class_counts"]) for report in files), Counter())
        met = sorted({*total.classes, *map(int, counts), *self.classes})
        return {
            **report_of(total, self.names),
            **{key: sum(report[key] for report in files) for key in ("points", "dropped", "tiles")},
            "class_counts": {key: counts[key] for key in sorted(counts, key=int)},
            "class_names": {str(value): self.names[value] for value in met if value in self.names},
            "files": files,
        }

    def _do(self, job: _Job, group: Group, bar: Any, heading: str) -> dict[str, Any] | None:
        model, (rank, size) = self.model, rank_and_size(group)
        scene = model.scene(job.source, convert_units=self.convert_units, noise=self.keeping.noise)
        tiles, warnings = self.tiling.plan(model, scene, at_least=size), model.warnings(scene)
        if heading and rank == 0:
            amount = f"{scene.rows:,} points" + f" in {len(tiles)} tiles" * (len(tiles) > 1)
            log_line(bar, f"{heading}: {scene.name}, {amount}")
            for warning in warnings:
                say(bar, f"Warning: {warning}")
        task = bar.add_task("Tiles", total=len(shard(tiles, group)), status="")
        classes, confidence, scores = label_scene(
            model,
            scene,
            tiles,
            self.classes,
            with_confidence=self.confidence is not None,
            group=group,
            on_tile=functools.partial(bar.advance, task),
        )
        bar.remove_task(task)
        if rank:
            return None
        kept, memory = 0, self.tiling.tile_memory(model, scene)
        if scene.set_aside or self.keeping.keep or self.keeping.only:
            classes, kept = self.keeping.restore(job.source, classes, confidence)
        # Many raw surveys hold "unclassified" throughout, which is no truth to score against.
        if job.out and scene.label_field == "classification" and set(scene.class_counts) == {1}:
            scores = ConfusionMatrix()
        report = {
            "input": scene.name,
            "points": scene.rows,
            "dropped": scene.dropped,
            "kept": kept,
            "class_counts": _class_counts(classes),
            "tiles": len(tiles),
            "warnings": warnings,
            "within_memory": all(tile.memory <= memory for tile in tiles),
            **report_of(scores, self.names),
        }
        if job.out:
            extra = {} if confidence is None else {str(self.confidence): confidence}
            assert isinstance(job.source, Path)
            field = write_predictions(job.source, job.out, classes, field=job.field, fields=extra)
            report.update(output=str(job.out), field=field)
        if job.plot:
            read = functools.partial(self._pieces, job.source, scene, classes)
            draw_result(job.plot, read, report, self.names)
            report.update(plot=str(job.plot))
        return report

    def _pieces(self, source: Source, scene: Scene, classes: np.ndarray) -> Iterator[Labelled]:
        first = 0
        for chunk in chunks_of(source):
            truth = scored_labels(self.classes, scene, self.model.labels.read(chunk))
            truth[set_aside(chunk, self.keeping.noise)] = UNLABELLED
            yield Labelled(chunk.xyz, classes[first : first + len(chunk)], truth)
            first += len(chunk)


def _class_counts(classes: np.ndarray) -> dict[str, int]:
    counts: Counter[int] = Counter()
    for start in range(0, len(classes), _COUNTED_AT_ONCE):
        values, found = np.unique(classes[start : start + _COUNTED_AT_ONCE], return_counts=True)
        counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
    return {str(value): counts[value] for value in sorted(counts)}


def segment_files(
    model: SegmentationModel,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    field: str | None = None,
    keep: Collection[int] = (),
    only: Collection[int] = (),
    class_map: Mapping[int, int] | None = None,
    confidence: str | None = None,
    plot: PathLike | bool = False,
    overwrite: bool = True,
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
        keep: Points of these classes keep them, as noise and withheld points do.
        only: Label only the points that now have one of these classes.
        class_map: Classes to replace with others, in the predictions and in the truth.
        confidence: A field for each predicted class's probability; 0 where the old one is kept.
        plot: A picture, for one input, or a folder of them. ``True`` puts each beside its output.
        overwrite: Whether files that exist may be replaced. An input never is.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        group: Processes that share the files, or the tiles if there are fewer files than processes.
        progress: Show a bar on stderr.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        ``points``, ``dropped``, ``tiles``, ``class_counts`` and ``class_names``; where there are
        true classes, the entries of :meth:`ConfusionMatrix.summary`, and the errors for the
        ``ground``; and under ``files`` the same for each file, with its ``warnings`` and the number
        of points that ``kept`` their class. Scores are of the predictions, kept or not.
    """
    files = find_point_files(inputs, columns=columns)
    if not files:
        raise ValueError("inputs is empty; name at least one file.")
    if both := sorted(set(keep) & set(only)):
        raise ValueError(f"--keep and --only both have class {both[0]}; drop it from one.")
    labeller = _Labeller(
        model, class_map, tiling, convert_units, keep=keep, only=only, confidence=confidence
    )
    outs = destinations(files, out)
    plots = [path.with_suffix(".png") if plot else None for path in outs]
    if plot and len(set(plots)) < len(plots):
        plots = [Path(f"{path}.png") for path in outs]
    if not isinstance(plot, bool):
        plots = [*destinations(files, plot, ".png")]
    jobs = []
    # No process may write before all have looked.
    with failing_together(group):
        written = [each for pair in zip(files, outs, strict=True) for each in written_files(*pair)]
        read = [part for file in files for part in parts_of(file)]
        check_outputs([*written, *plots], overwrite=overwrite, inputs=read)
        for file, path, picture in zip(files, outs, plots, strict=True):
            sample = labeller.check(file)
            if keep or only:
                labeller.keeping.old_classes(sample, str(file))
            if picture:
                check_picture_path(picture)
            becomes_las = FORMATS.get(path.suffix.lower()) is las and format_of(file) is not las
            named = model.labels.find(sample) if model.labels.field and not becomes_las else None
            target = named if field is None else sample.find_field(field) or field
            extra = {} if confidence is None else {confidence: np.array([0, 0.5, 1], np.float32)}
            check_predictions(file, path, labeller.classes, field=target, fields=extra)
            jobs.append(_Job(file, picture, path, target))
    return labeller.run(jobs, group, progress)


def evaluate(
    model: SegmentationModel,
    inputs: Source | Iterable[Source],
    *,
    class_map: Mapping[int, int] | None = None,
    plot: PathLike | None = None,
    error_maps: PathLike | None = None,
    overwrite: bool = True,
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
        class_map: Classes to replace with others, in the predictions and in the truth.
        plot: Where to draw the confusion matrix.
        error_maps: Where to draw each input with its errors: a picture, or a folder of them.
        overwrite: Whether pictures may replace files that exist.
        tiling: The memory limit and the halo.
        convert_units: Scale a file that declares another length unit, rather than refuse it.
        group: Processes that share the work.
        progress: Show a bar on stderr.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        The report that :func:`segment_files` gives.
    """
    sources = with_columns(expand(inputs), columns)
    labeller = _Labeller(model, class_map, tiling, convert_units)
    maps: Sequence[Path | None] = [None] * len(sources)
    if error_maps and sources:
        maps = destinations(list(map(name_of, sources)), error_maps, ".png")
    with failing_together(group):
        for picture in filter(None, (plot, *maps)):
            check_picture_path(picture)
        check_outputs([plot, *maps], overwrite=overwrite)
        for source in sources:
            model.labels.require(labeller.check(source), name_of(source))
    report = labeller.run(list(map(_Job, sources, maps)), group, progress)
    if "accuracy" not in report:
        raise ValueError("No point has a label to score; check --label-field and --ignore-label.")
    if plot and rank_and_size(group)[0] == 0:
        plot_confusion(plot, summed([report]), names=labeller.names)
    return report
