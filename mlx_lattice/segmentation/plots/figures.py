"""What every picture needs. Matplotlib is imported at first use, and needs no display."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import PathLike, atomic_path, check_writable

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")


def check_picture_path(path: PathLike) -> None:
    """Raise now if a picture could not be drawn at ``path`` later."""
    require("matplotlib", extra="plot")
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path} is not the name of a picture; end it in {', '.join(_SUFFIXES)}.")
    check_writable(path)


def new_figure(width: float, height: float) -> Any:
    """An empty Matplotlib figure of this size in inches."""
    return require("matplotlib.figure", extra="plot").Figure((width, height), layout="constrained")


def save_figure(figure: Any, path: PathLike) -> None:
    """Write a figure atomically, in the format that the suffix names, with its title as a tag."""
    title = figure.get_suptitle().encode("ascii", "replace")
    is_jpeg = Path(path).suffix.lower() in (".jpg", ".jpeg")
    tag = {"pil_kwargs": {"comment": title}} if is_jpeg else {"metadata": {"Title": title.decode()}}
    with atomic_path(path) as scratch:
        figure.savefig(scratch, dpi=110, **tag if Path(path).suffix.lower() in _SUFFIXES else {})


def has_title(path: PathLike, title: str) -> bool:
    """Whether ``path`` is a picture that :func:`save_figure` wrote with this in its title."""
    return Path(path).is_file() and title.encode() in Path(path).read_bytes()


def literal(text: str) -> str:
    """Keep Matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def class_title(value: int, names: Mapping[int, str] | None) -> str:
    """A class's number, and its name if it has one."""
    return literal(f"{value} {(names or {}).get(value, '')}".strip())
