"""The tables that the segmentation commands print."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from mlx_lattice.segmentation.inference.outputs import relative_names


def show_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column of names, and columns of figures."""
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)


def class_title(value: str, report: dict[str, Any]) -> str:
    """A class's number, and its name if it has one."""
    return f"{value} {report['class_names'].get(value, '')}".strip()


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def show_notes(report: dict[str, Any], console: Console) -> None:
    """Say which files lost points, or may have exceeded the memory limit."""
    for file in report["files"]:
        if file.get("dropped"):
            console.print(f"{file['input']}: {file['dropped']:,} points have no finite position.")
        if not file.get("within_memory", True):
            console.print(
                f"{file['input']}: its smallest tiles may have needed more than --memory; "
                "a smaller --halo allows smaller ones."
            )


def show_unknown_classes(report: dict[str, Any], console: Console) -> None:
    """Explain a score that true classes which the model lacks have lowered."""
    if unknown := ",".join(map(str, report.get("unknown_classes", ()))):
        console.print(
            f"The model has no class {unknown}, so those points count as errors. Merge them with "
            f"'--class-map {unknown}=CLASS', or leave them out with '--ignore-label {unknown}'.",
            soft_wrap=True,
        )


def show_counts(file: dict[str, Any], report: dict[str, Any], console: Console) -> None:
    """How many of a file's points each class has."""
    rows = [
        (f"  {class_title(value, report)}", f"{count:,}", f"{count / file['points']:.1%}")
        for value, count in file["class_counts"].items()
    ]
    if rows:
        show_table(console, ("  class", "points", "share"), rows)


def show_scores(
    report: dict[str, Any], console: Console, file: dict[str, Any] | None = None
) -> None:
    """The table of classes, the errors for the ground and the totals: of one file, or of all."""
    scores, keys = file or report, ("precision", "recall", "iou")
    rows = [
        (class_title(c, report), f"{sum(row):,}", *(_figure(scores[k][c], ".3f") for k in keys))
        for c, row in zip(scores["iou"], scores["confusion"]["matrix"], strict=True)
    ]
    show_table(console, ("class", "points", "precision", "recall", "IoU"), rows)
    if ground := scores.get("ground"):
        errors = (_figure(ground[key], ".2%") for key in ("type_1", "type_2", "total"))
        console.print("ground errors: type I {}, type II {}, total {}".format(*errors))
    console.print(f"accuracy {scores['accuracy']:.4f}  miou {scores['miou']:.4f}")


def show_scores_by_file(report: dict[str, Any], console: Console) -> None:
    """The scores of each file, and then of all together."""
    files = report["files"]
    if len(files) > 1:
        for name, file in zip(relative_names([f["input"] for f in files]), files, strict=True):
            console.print(f"{name}:" if "accuracy" in file else f"{name} has no true classes.")
            if "accuracy" in file:
                show_scores(report, console, file)
            console.print()
        console.print(f"All {len(files)} files:")
    show_scores(report, console)
