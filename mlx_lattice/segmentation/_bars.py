"""Progress that suits both a terminal and a log file."""

from typing import TYPE_CHECKING

from mlx_lattice._util.progress import progress_bar

if TYPE_CHECKING:
    from rich.progress import Progress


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
