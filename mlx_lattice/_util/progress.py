"""Progress bars, always on stderr so that stdout stays parseable."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def progress_bar(*, enabled: bool = True) -> "Progress":
    """A bar with a count, an ETA and a free-text ``status`` field, which each task must set."""
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console.Console(stderr=True),
        disable=not enabled,
        redirect_stdout=False,
    )
