"""Labelling and scoring files, with every input and output checked before any work."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike, check_outputs
from mlx_lattice.io import check_predictions, find_point_files
from mlx_lattice.io.companions import parts_of
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.formats import FORMATS, format_of, las
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.io.predictions import written_files
from mlx_lattice.segmentation.data.sources import (
    Source,
    expand,
    name_of,
)
from mlx_lattice.segmentation.distributed import (
    Group,
    failing_together,
    rank_and_size,
)
from mlx_lattice.segmentation.inference.labeller import Job, Labeller
from mlx_lattice.segmentation.inference.outputs import (
    check_pictures,
    destinations,
    finish_scoring,
    picture_paths,
    pictures_beside,
)
from mlx_lattice.segmentation.inference.tiles import Tiling
from mlx_lattice.segmentation.model import SegmentationModel
from mlx_lattice.segmentation.scores import summed


def segment_files(
    model: SegmentationModel,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    field: str | None = None,
    keep: Collection[int] = (),
    only: Collection[int] = (),
    class_map: Mapping[int, int] | None = None,
    class_names: Mapping[int, str] | None = None,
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
        class_names: Names for the report and the pictures, in place of the model's.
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
        true classes, the entries of :meth:`ConfusionMatrix.summary`, the errors for the ``ground``
        and the ``unknown_classes`` that the model cannot give; and under ``files`` the counts and
        scores of each file, with its ``warnings`` and the number of points that ``kept`` their
        class. Scores are of the predictions, kept or not.
    """
    files = find_point_files(inputs, columns=columns)
    if not files:
        raise ValueError("inputs is empty; name at least one file.")
    labeller = Labeller(
        model,
        class_map,
        class_names,
        tiling,
        convert_units,
        keep=keep,
        only=only,
        confidence=confidence,
    )
    outs = destinations(files, out)
    plots = pictures_beside(outs) if plot is True else picture_paths(files, plot or None)
    jobs = []
    # No process may write before all have looked.
    with failing_together(group):
        written = [each for pair in zip(files, outs, strict=True) for each in written_files(*pair)]
        read = [part for file in files for part in parts_of(file)]
        check_outputs([*written, *plots], overwrite=overwrite, inputs=read)
        check_pictures(plots, overwrite=overwrite)
        for file, path, picture in zip(files, outs, plots, strict=True):
            sample = labeller.check(file)
            becomes_las = FORMATS.get(path.suffix.lower()) is las and format_of(file) is not las
            named = model.labels.find(sample) if model.labels.field and not becomes_las else None
            target = named if field is None else sample.find_field(field) or field
            extra = {} if confidence is None else {confidence: np.array([0, 0.5, 1], np.float32)}
            check_predictions(file, path, labeller.classes, field=target, fields=extra)
            jobs.append(Job(file, picture, path, target))
    return labeller.run(jobs, group, progress)


def evaluate(
    model: SegmentationModel,
    inputs: Source | Iterable[Source],
    *,
    class_map: Mapping[int, int] | None = None,
    class_names: Mapping[int, str] | None = None,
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
        class_names: Names for the report and the pictures, in place of the model's.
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
    labeller = Labeller(model, class_map, class_names, tiling, convert_units)
    maps = picture_paths(list(map(name_of, sources)), error_maps)
    with failing_together(group):
        check_pictures([plot, *maps], overwrite=overwrite)
        for source in sources:
            model.labels.require(labeller.check(source), name_of(source))
    report = labeller.run(list(map(Job, sources, maps)), group, progress)
    finish_scoring(summed([report]), labeller.names, plot if rank_and_size(group)[0] == 0 else None)
    return report
