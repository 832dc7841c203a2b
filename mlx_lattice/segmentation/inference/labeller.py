"""Running a model over many files, on one process or several, and reporting on each."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.progress import log_line, passing_bar, say
from mlx_lattice.io import PointCloud, write_predictions
from mlx_lattice.segmentation.data.labels import UNLABELLED, set_aside, standard_class_names
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import (
    Source,
    check_input,
    chunks_of,
    first_points,
    name_of,
)
from mlx_lattice.segmentation.distributed import (
    Group,
    gather,
    rank_and_size,
    shard,
)
from mlx_lattice.segmentation.inference.keeping import Keeping
from mlx_lattice.segmentation.inference.outputs import draw_result
from mlx_lattice.segmentation.inference.prediction import label_scene, scored_labels
from mlx_lattice.segmentation.inference.tiles import Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.plots.clouds import Labelled
from mlx_lattice.segmentation.scores import ConfusionMatrix, report_of, summed

_COUNTED_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Job:
    """One source, and where its picture and its labelled copy go, if anywhere."""

    source: Source
    plot: Path | None = None
    out: Path | None = None
    field: str | None = None


class Labeller:
    """A model, and all that is the same for each file that it labels."""

    def __init__(
        self,
        model: SegmentationModel,
        class_map: Mapping[int, int] | None,
        class_names: Mapping[int, str] | None,
        tiling: Tiling | None,
        convert_units: bool,
        *,
        keep: Collection[int] = (),
        only: Collection[int] = (),
        confidence: str | None = None,
    ) -> None:
        if both := sorted(set(keep) & set(only)):
            raise ValueError(f"--keep and --only both have class {both[0]}; drop it from one.")
        more = model.labels.still_to_map(class_map or {})
        self.classes = [more.get(value, value) for value in model.classes]
        if min(self.classes) < min(0, *model.classes):
            raise ValueError("A negative class means no label; map predictions to 0 or more.")
        self.names = {v: name for v, name in model.names.items() if v not in more}
        self.names |= class_names or {}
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
        if self.keeping.keep or self.keeping.only:
            self.keeping.old_classes(sample, where)
        # An earlier run's confidence may be replaced, but no measurement.
        taken = self.confidence and sample.find_field(self.confidence)
        if taken and not _holds_probabilities(sample.fields[taken]):
            raise ValueError(
                f"{where} has other values in its field '{taken}'; give --confidence a new name."
            )
        # The usual names also cover true classes that the model does not know.
        usual = standard_class_names(model.labels.find(sample), model.labels.class_map)
        self.names |= {v: name for v, name in usual.items() if v not in self.names}
        return sample

    def run(self, jobs: Sequence[Job], group: Group, progress: bool) -> dict[str, Any]:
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
            "unknown_classes": [c for c in total.true_classes if c not in self.classes],
            "files": files,
        }

    def _do(self, job: Job, group: Group, bar: Any, heading: str) -> dict[str, Any] | None:
        model, (rank, size) = self.model, rank_and_size(group)
        scene = model.scene(job.source, convert_units=self.convert_units, noise=self.keeping.noise)
        tiles, warnings = self.tiling.plan(model, scene, at_least=size), model.warnings(scene)
        if heading and rank == 0:
            amount = f"{scene.rows:,} points" + f" in {len(tiles)} tiles" * (len(tiles) > 1)
            log_line(bar, f"{heading}: {scene.name}, {amount}")
            for warning in warnings:
                say(bar, f"Warning: {warning}")
        task = bar.add_task("Tiles", total=len(shard(tiles, group)), status="")
        classes, confidence, scores, needed = label_scene(
            model,
            scene,
            tiles,
            self.classes,
            tiling=self.tiling,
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
        if job.out and scene.label_field == "classification" and scores.true_classes == [1]:
            scores = ConfusionMatrix()
        report = {
            "input": scene.name,
            "points": scene.rows,
            "dropped": scene.dropped,
            "kept": kept,
            "class_counts": _class_counts(classes),
            "tiles": len(needed),
            "warnings": warnings,
            "within_memory": max(needed, default=0) <= memory,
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


def _holds_probabilities(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and values.ndim == 1 and not (np.abs(values - 0.5) > 0.5).any()


def _class_counts(classes: np.ndarray) -> dict[str, int]:
    counts: Counter[int] = Counter()
    for start in range(0, len(classes), _COUNTED_AT_ONCE):
        values, found = np.unique(classes[start : start + _COUNTED_AT_ONCE], return_counts=True)
        counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
    return {str(value): counts[value] for value in sorted(counts)}
