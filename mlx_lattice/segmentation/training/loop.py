"""Training from files into a model folder, with its checkpoints, log and pictures."""

import json
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike, check_outputs, check_writable, write_text
from mlx_lattice._util.folders import CONFIG, WEIGHTS, check_model_folder, locked
from mlx_lattice._util.progress import log_line, progress_bar, say
from mlx_lattice._util.signals import Stopped, stops_deferred
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.segmentation.data.scene import Scene
from mlx_lattice.segmentation.data.sources import Source, expand
from mlx_lattice.segmentation.distributed import Group, failing_together, gather, rank_and_size
from mlx_lattice.segmentation.inference.prediction import predict_scene
from mlx_lattice.segmentation.inference.tiles import Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.model_folder import (
    CHECKPOINT,
    model_from_config,
    write_model,
)
from mlx_lattice.segmentation.plots.charts import plot_confusion, plot_curves
from mlx_lattice.segmentation.scores import ConfusionMatrix
from mlx_lattice.segmentation.training.batches import prefetch
from mlx_lattice.segmentation.training.checkpoint import Checkpoint
from mlx_lattice.segmentation.training.preparation import prepare
from mlx_lattice.segmentation.training.run import Run
from mlx_lattice.segmentation.training.settings import TrainSettings

_LOG, _CURVES, _CONFUSION = "metrics.jsonl", "curves.png", "confusion.png"
_SHOWN_WARNINGS, _CHECKED_FILES = 5, 200
# Without validation files, the final table scores about this many training voxels.
_REPORT_VOXELS = 1_000_000


@dataclass(frozen=True, eq=False)
class TrainResult:
    """A finished run.

    Attributes:
        model: The one that was saved: the best on the validation files, or else the last.
        steps: How many steps the run had.
        best_step: The step that ``model`` is from.
        scores: Of ``model`` on the validation files, or else on (some of) the training files.
        history: The records of ``metrics.jsonl``.
        seconds: The time that this call took.
    """

    model: SegmentationModel
    steps: int
    best_step: int
    scores: ConfusionMatrix
    history: list[dict[str, Any]]
    seconds: float


def _training_scores(model: SegmentationModel, scenes: Sequence[Scene]) -> ConfusionMatrix:
    scores, voxels = ConfusionMatrix(), 0
    for scene in scenes:
        tiles = Tiling().plan(model, scene)
        every = -(-scene.voxels // _REPORT_VOXELS) or 1
        scores.counts += predict_scene(model, scene, tiles[::every])[1].counts
        voxels += scene.voxels
        if voxels >= _REPORT_VOXELS and scores.counts:
            break
    return scores


def stored_settings(out: PathLike, group: Group = None) -> TrainSettings | None:
    """The settings of the run whose checkpoint is in ``out``, if there is one."""
    checkpoint = Checkpoint.load(Path(out, CHECKPOINT), group)
    return TrainSettings.from_dict(checkpoint.state["settings"]) if checkpoint else None


def _check_same_run(checkpoint: Checkpoint, settings: TrainSettings, out: Path) -> None:
    stored = TrainSettings.from_dict(checkpoint.state["settings"]).to_dict()
    for name, value in settings.to_dict().items():
        if value != stored[name]:
            raise ValueError(
                f"Cannot resume {out} with {name} {value}: the run has {stored[name]}. "
                "To go on with other settings, start a new run with --init."
            )


def _claim_folder(
    out: Path, stack: ExitStack, *, resume: bool, overwrite: bool, plots: bool
) -> None:
    """Lock the folder until ``stack`` closes, and refuse to replace what is not this run's."""
    check_model_folder(out)
    check_writable(out / CONFIG)
    stack.enter_context(locked(out))
    if (out / CHECKPOINT).exists():
        if not (resume or overwrite):
            raise ValueError(f"{out} already holds a run; pass --resume or --overwrite.")
        overwrite = True
    elif (out / CONFIG).exists() and not overwrite:
        raise ValueError(f"{out} already holds a model, and no checkpoint; pass --overwrite.")
    names = (CONFIG, WEIGHTS, CHECKPOINT, _LOG, *[_CURVES, _CONFUSION] * plots)
    check_outputs([out / name for name in names], overwrite=overwrite)


def _check_same_data(run: Run, stored: Checkpoint | None, out: Path) -> None:
    data = run.identity["data"]
    if any(other != data for other in gather(data, run.group)):
        raise ValueError("The processes read different data; give each the same files.")
    if stored and any(stored.state[key] != run.identity[key] for key in ("data", "processes")):
        raise ValueError(
            f"Cannot resume {out}: its run had other files, or another number of processes "
            f"({stored.state['processes']}). To go on with these, start a new run with --init."
        )


def _split(files: list[Source], val: list[Source]) -> list[Source]:
    """The training sources: a folder of validation files may lie inside one of training files."""
    if not files:
        raise ValueError("files is empty; name at least one labelled file.")
    held_out = {source.resolve() for source in val if isinstance(source, Path)}
    return [s for s in files if not isinstance(s, Path) or s.resolve() not in held_out] or files


def _start(
    files: list[Source],
    val: list[Source],
    settings: TrainSettings | None,
    stored: Checkpoint | None,
    out: Path,
    group: Group,
    progress: bool,
) -> Run:
    """A new run, or the stored one at the step where it stopped."""
    if stored:
        settings = settings or TrainSettings.from_dict(stored.state["settings"])
        _check_same_run(stored, settings, out)
    settings = settings or TrainSettings()
    resumed = model_from_config(stored.state["model"]) if stored else None
    model, scenes, val_scenes = prepare(files, val, settings, resumed=resumed, progress=progress)
    run = Run(model, scenes, val_scenes, settings, group)
    _check_same_data(run, stored, out)
    if stored:
        run.restore(stored)
    return run


def _introduction(run: Run) -> str:
    model, scenes = run.model, [*run.sampler.scenes, *run.val_scenes]
    warnings = [w for scene in scenes[:_CHECKED_FILES] for w in scene.warnings]
    lines = [f"Warning: {warning}" for warning in warnings[:_SHOWN_WARNINGS]]
    if warnings[_SHOWN_WARNINGS:]:
        lines.append(f"There are {len(warnings) - _SHOWN_WARNINGS} more such warnings.")
    if left_out := sum(scene.rows - scene.points for scene in scenes):
        noise = " or ".join(map(str, sorted(model.noise_classes)))
        also = f", or noise of class {noise} (see --noise-classes)" if model.noise and noise else ""
        lines.append(f"Left out {left_out:,} points that are withheld{also}.")
    lines.append(
        f"{f'Resuming after step {run.step}' if run.step else 'A new run'}: voxel size "
        f"{model.voxel_size:g} ({model.unit}); features "
        f"{', '.join(feature.name for feature in model.features)}; "
        f"classes {', '.join(map(str, model.classes))}."
    )
    return "\n".join(lines)


def _steps(run: Run, progress: bool) -> Generator[dict[str, Any], None, None]:
    """Take the remaining steps under a progress bar."""
    with progress_bar(enabled=progress) as bar:
        if progress:
            say(bar, _introduction(run))
        task = bar.add_task("Training", total=run.steps, completed=run.step, status="")
        smooth_loss = None
        for batch in prefetch(run.sampler, range(run.step, run.steps)):
            record = run.advance(batch)
            smooth_loss = 0.9 * (smooth_loss or record["loss"]) + 0.1 * record["loss"]
            best = f", best mIoU {run.best['miou']:.3f}" if run.best else ""
            status = f"loss {smooth_loss:.3f}{best}"
            bar.update(task, advance=1, status=status)
            if progress and run.step % -(-run.steps // 10) == 0:
                left = bar.tasks[0].time_remaining or 0
                log_line(bar, f"step {run.step}/{run.steps}: {status}, ETA {left:.0f} s")
            yield record


def _record_steps(
    run: Run, steps: Iterator[dict[str, Any]], out: Path, checkpoint_every: int
) -> None:
    """Keep the folder up to date as the steps are taken."""
    checkpoint = out / CHECKPOINT
    with stops_deferred() as signals:
        # The pictures of a run that this one replaces, and what a killed write left behind.
        is_replacing = checkpoint.exists() and not run.step
        run.checkpoint().save(checkpoint)
        leftovers = [out / _CURVES, out / _CONFUSION] * is_replacing
        for path in (checkpoint, out / WEIGHTS, out / CONFIG):
            leftovers += path.parent.glob(f".{'[0-9a-f]' * 8}.{path.name}")
        for leftover in leftovers:
            if not leftover.is_symlink():
                leftover.unlink(missing_ok=True)
        write_text(out / _LOG, "".join(json.dumps(record) + "\n" for record in run.history))
        with (out / _LOG).open("a", buffering=1) as log:
            for record in steps:
                if run.history and run.history[-1] is record:
                    log.write(json.dumps(record) + "\n")
                if run.best and run.best["step"] == run.step:
                    write_model(run.kept_model(), out)
                must_stop = bool(signals)
                if must_stop or run.step % checkpoint_every == 0 or run.step == run.steps:
                    run.checkpoint().save(checkpoint)
                if must_stop:
                    raise Stopped(signals[0], f"Step {run.step} is saved; add --resume to go on.")
        write_model(run.kept_model(), out)
        if signals:
            raise Stopped(signals[0], f"The model is saved in {out}.")


def train(
    files: Source | Iterable[Source],
    out: PathLike,
    settings: TrainSettings | None = None,
    *,
    val: Source | Iterable[Source] = (),
    resume: bool = False,
    overwrite: bool = False,
    checkpoint_every: int = 25,
    plots: bool = True,
    group: Group = None,
    progress: bool = False,
    columns: ColumnNames = None,
) -> TrainResult:
    """Train a model, and write it into a folder with its checkpoint, log and pictures.

    Args:
        files: Labelled files, folders or clouds.
        out: The model folder.
        settings: By default ``TrainSettings()``, or when resuming those of the run.
        val: Labelled files on which the best weights are chosen.
        resume: Go on from the checkpoint in ``out``, if there is one. The result is that of an
            unbroken run.
        overwrite: Replace a model, or other files of the same names, in ``out``.
        checkpoint_every: Steps between checkpoints. One is also written on Ctrl-C or SIGTERM.
        plots: Draw ``curves.png`` and ``confusion.png``.
        group: Processes to train on. Each needs the files; only the first writes.
        progress: Show bars on stderr.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.
    """
    started, out, is_writer = time.perf_counter(), Path(out), rank_and_size(group)[0] == 0
    if checkpoint_every < 1:
        raise ValueError(f"checkpoint_every is {checkpoint_every}; it must be at least 1.")
    if plots:
        require("matplotlib", extra="plot")
    val = expand(val)
    sources = _split(expand(files), val)
    named = with_columns([*sources, *val], columns)
    sources, val = named[: len(sources)], named[len(sources) :]
    with ExitStack() as stack:
        with failing_together(group):
            if is_writer:
                _claim_folder(out, stack, resume=resume, overwrite=overwrite, plots=plots)
        stored = Checkpoint.load(out / CHECKPOINT, group) if resume else None
        progress = progress and is_writer
        run = _start(sources, val, settings, stored, out, group, progress)
        with closing(_steps(run, progress)) as steps:
            if is_writer:
                _record_steps(run, steps, out, checkpoint_every)
            else:
                deque(steps, maxlen=0)
        model = run.kept_model()
        if run.best:
            scores = ConfusionMatrix().add_summary(run.best)
        else:
            scores = _training_scores(model, run.sampler.scenes)
        if is_writer and plots:
            plot_curves(out / _CURVES, run.history)
            plot_confusion(out / _CONFUSION, scores, names=model.names)
    best_step = run.best["step"] if run.best else run.steps
    seconds = time.perf_counter() - started
    return TrainResult(model, run.steps, best_step, scores, run.history, seconds)
