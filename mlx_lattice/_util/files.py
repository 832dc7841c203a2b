"""Writing files so that a reader, or a crash, never leaves half of one, and none is lost."""

import os
import shutil
import sys
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]

# With the scratch prefix, this many characters fit any file system's 255 bytes.
_SCRATCH_NAME = 60


def _behind_links(path: PathLike) -> Path:
    """The file that writing to ``path`` must replace."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file to write.")
    if os.path.lexists(target) and not target.is_file():
        raise ValueError(f"{path} is a device, a pipe or a loop of links; name an ordinary file.")
    return target


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` if the block succeeds.

    The scratch name ends like the real one, since many writers choose a format by suffix. A
    symbolic link is written through, and a file that is replaced hands on its permissions.
    """
    target = _behind_links(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex[:8]}.{Path(path).name[-_SCRATCH_NAME:]}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        # There may be no such file yet, and some file systems have no permissions.
        with suppress(OSError):
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(path: PathLike) -> None:
    """Refuse now a file that could not be written after the work."""
    folder = next(parent for parent in _behind_links(path).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {path}: {folder} is not a folder that you can write in.")


def _identity(path: PathLike) -> object:
    """Equal for all the names of one file: through links, or in another letter case on a Mac."""
    try:
        status = os.stat(path)
    except OSError:
        name = os.path.realpath(path)
        return unicodedata.normalize("NFD", name).casefold() if sys.platform == "darwin" else name
    return status.st_dev, status.st_ino


def check_outputs(
    outputs: Iterable[PathLike | None], *, overwrite: bool, inputs: Iterable[PathLike | None] = ()
) -> None:
    """Refuse, before any work, the files that a command cannot or must not write.

    Args:
        outputs: Every file that it will write. ``None`` stands for one that was not asked for.
        overwrite: Whether files that exist may be replaced.
        inputs: Files that must survive even then.
    """
    kept = {_identity(path): path for path in filter(None, inputs)}
    taken = set()
    for path in filter(None, outputs):
        check_writable(path)
        if (identity := _identity(path)) in kept:
            raise ValueError(
                f"Writing {path} would overwrite the input {kept[identity]}; name another place."
            )
        if identity in taken:
            raise ValueError(f"Two outputs are both {path}; give each its own file.")
        if not overwrite and os.path.exists(path):
            raise FileExistsError(f"{path} already exists; pass --overwrite to replace it.")
        taken.add(identity)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
