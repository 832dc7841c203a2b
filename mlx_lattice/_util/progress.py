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


def passing_bar(*, enabled: bool) -> "Progress":
    """A bar that leaves nothing behind, so that a mistake found under it is the only line."""
    bar = progress_bar(enabled=enabled)
    bar.live.transient = True
    bar.disable = bar.disable or not bar.console.is_terminal
    return bar


def say(bar: "Progress", text: str) -> None:
    """Print a line above the bar."""
    bar.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)


def log_line(bar: "Progress", text: str) -> None:
    """Tell a log file, where no bar moves, how far the work is."""
    if not bar.console.is_terminal:
        say(bar, text)
