"""Scoring files that are labelled already, by us or by another program, against the truth."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mlx_lattice._util.files import PathLike
from mlx_lattice.io import PointCloud, find_point_files
from mlx_lattice.io.finding import with_columns
from mlx_lattice.io.headings import ColumnNames
from mlx_lattice.segmentation.data.labels import (
    NOISE,
    UNLABELLED,
    LabelScheme,
    set_aside,
    standard_class_names,
)
from mlx_lattice.segmentation.data.sources import chunks_of, first_points
from mlx_lattice.segmentation.inference.outputs import (
    check_pictures,
    copy_names,
    draw_result,
    finish_scoring,
    picture_paths,
)
from mlx_lattice.segmentation.plots.clouds import Labelled
from mlx_lattice.segmentation.scores import ConfusionMatrix, report_of, summed

# Other programs round positions, to a centimetre or to float32.
_ROUNDED_BY, _ROUNDED_SHARE = 0.011, 2e-7


def _partners(files: list[Path], truths: list[Path]) -> list[Path]:
    """The true file for each labelled one: by its folder and name, or else by its name alone."""
    if len(files) == len(truths) == 1:
        return truths
    by_path: dict[Path, list[Path]] = {}
    by_name: dict[str, list[Path]] = {}
    for name, truth in zip(copy_names(truths), truths, strict=True):
        by_path.setdefault(name.with_suffix(""), []).append(truth)
        by_name.setdefault(name.stem, []).append(truth)
    partners = []
    for name, file in zip(copy_names(files), files, strict=True):
        found = by_path.get(name.with_suffix("")) or by_name.get(name.stem, [])
        found = [truth for truth in found if truth.suffix == file.suffix] or found
        if len(found) != 1:
            raise ValueError(
                f"--truth has {len(found)} files named like {file}; give each labelled file one "
                "true file of its name, or score a single pair."
            )
        partners.append(found[0])
    return partners


def _side_by_side(file: Path, truth: Path) -> Iterator[tuple[PointCloud, PointCloud]]:
    """The same points of both files, a piece at a time."""
    if file == truth:
        yield from ((chunk, chunk) for chunk in chunks_of(file))
        return
    readers = [filter(len, chunks_of(path)) for path in (file, truth)]
    ours, theirs = (next(reader, None) for reader in readers)
    while ours and theirs:
        count = min(len(ours), len(theirs))
        if not np.allclose(ours.xyz[:count], theirs.xyz[:count], _ROUNDED_SHARE, _ROUNDED_BY):
            break
        yield ours.select(slice(count)), theirs.select(slice(count))
        ours = ours.select(slice(count, None)) or next(readers[0], None)
        theirs = theirs.select(slice(count, None)) or next(readers[1], None)
    if ours or theirs:
        raise ValueError(
            f"{file} and {truth} do not hold the same points in the same order, so their classes "
            "cannot be compared."
        )


def _pieces(file: Path, truth: Path, guessed: LabelScheme, true: LabelScheme) -> Iterator[Labelled]:
    for ours, theirs in _side_by_side(file, truth):
        labels = true.read(theirs, str(truth))
        labels[set_aside(theirs, set(NOISE).difference(true.class_map))] = UNLABELLED
        yield Labelled(ours.xyz, guessed.read(ours, str(file)), labels)


def _predicted_field(file: Path, truth: Path) -> str | None:
    """The field of predictions, if it is not the one that usually holds classes.

    A LAS copy gets them in ``classification``, and keeps the true ``label`` of its source too.
    """
    ours, theirs = next(_side_by_side(file, truth), None) or (first_points(file),) * 2
    usual = ours.label_field
    if named := ours.find_field("prediction"):
        return named
    if file.samefile(truth) or usual is None or "classification" not in ours.fields:
        return None
    is_kept = np.array_equal(ours.fields[usual], theirs.fields.get(usual, ()))
    is_filled = (chunk.fields["classification"].any() for chunk in chunks_of(file))
    return "classification" if is_kept and any(is_filled) else None


def compare_files(
    labelled: PathLike | Iterable[PathLike],
    truth: PathLike | Iterable[PathLike] | None = None,
    *,
    field: str | None = None,
    labels: LabelScheme | None = None,
    class_map: Mapping[int, int] | None = None,
    class_names: Mapping[int, str] | None = None,
    plot: PathLike | None = None,
    error_maps: PathLike | None = None,
    overwrite: bool = True,
    columns: ColumnNames = None,
) -> dict[str, Any]:
    """Score files that are labelled already, with no model.

    Args:
        labelled: Files and folders.
        truth: Files and folders with the same points in the same order, matched by name. Without
            them, the true classes are in another field of the labelled files.
        field: The field of predicted classes. By default ``prediction`` if there is one, and
            otherwise ``label``, ``classification`` or the like.
        labels: How to read the true classes. Noise and withheld points are not scored.
        class_map: Classes to replace with others, in the predictions and in the truth.
        class_names: Names beside or in place of those of LAS. The one called ``ground`` gets the
            errors of type I and II.
        plot: Where to draw the confusion matrix.
        error_maps: A picture, for one file, or a folder of them.
        overwrite: Whether pictures may replace files that exist.
        columns: The columns of .bin files, .npy arrays and tables, as in ``io.read_points``.

    Returns:
        The scores and counts of :func:`evaluate`'s report.
    """
    files = find_point_files(labelled)
    if not files:
        raise ValueError("labelled is empty; name at least one file.")
    truths = files if truth is None else _partners(files, find_point_files(truth))
    named = with_columns([*files, *truths], columns)
    files, truths = named[: len(files)], named[len(files) :]
    true = (labels or LabelScheme()).followed_by(class_map or {})
    maps = picture_paths(files, error_maps)
    check_pictures([plot, *maps], overwrite=overwrite)
    readers = []
    names: dict[int, str] = {}
    for file, partner in zip(files, truths, strict=True):
        sample = first_points(file)
        guessed = LabelScheme(field or _predicted_field(file, partner), (), class_map or {})
        own_field = guessed.require(sample, str(file), "--prediction-field")
        true_field = true.require(first_points(partner), str(partner))
        if own_field == true_field and file.samefile(partner):
            raise ValueError(
                f"'{own_field}' of {file} would be compared with itself; give the true classes "
                "with --truth, or name the predicted ones with --prediction-field."
            )
        names |= standard_class_names(true_field, true.class_map)
        readers.append(functools.partial(_pieces, file, partner, guessed, true))
    names |= class_names or {}
    reports = []
    for file, partner, read, picture in zip(files, truths, readers, maps, strict=True):
        scores, points = ConfusionMatrix(), 0
        for piece in read():
            scores.update(piece.truth, piece.predicted)
            points += len(piece.xyz)
        # As for a model, class 0 stands for "not labelled" unless it is predicted too.
        if not any(guess == 0 for _, guess in scores.counts):
            scores.counts = Counter({pair: n for pair, n in scores.counts.items() if pair[0]})
        report = {"input": str(file), "truth": str(partner), "points": points}
        reports.append(report | report_of(scores, names))
        if picture:
            draw_result(picture, read, reports[-1], names)
            reports[-1]["plot"] = str(picture)
    total = summed(reports)
    finish_scoring(total, names, plot)
    return {
        **report_of(total, names),
        "points": sum(report["points"] for report in reports),
        "class_names": {str(value): names[value] for value in total.classes if value in names},
        "files": reports,
    }
