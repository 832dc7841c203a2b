"""Model folders and artifacts, which must not overwrite each other or be written twice at once."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlx_lattice._util.files import PathLike

CONFIG = "config.json"
"""Only a model folder has this file."""

GRAPH = "graph.mlir"
"""Only an artifact has this file."""

WEIGHTS = "weights.safetensors"
"""Both have this file."""


def check_model_folder(folder: PathLike) -> None:
    """Refuse a place where no model may be written, whatever the caller may overwrite."""
    if Path(folder).exists() and not Path(folder).is_dir():
        raise ValueError(f"{folder} is a file; name a folder for the model.")
    if Path(folder, GRAPH).exists():
        raise ValueError(f"Writing {folder} would overwrite an artifact; name another folder.")


def check_artifact_folder(folder: PathLike) -> None:
    """Refuse a place where no artifact may be written, whatever the caller may overwrite."""
    if Path(folder).is_file():
        raise ValueError(f"{folder} is a file; an artifact is a directory.")
    is_model = all(Path(folder, name).exists() for name in (CONFIG, WEIGHTS))
    if is_model and not Path(folder, GRAPH).exists():
        raise ValueError(
            f"{folder} is a model folder, whose weights this would overwrite; name another."
        )


@contextmanager
def locked(folder: PathLike) -> Iterator[None]:
    """Be the only writer of a folder, which is created if need be and removed if it stays empty.

    The system releases the lock however the process ends.
    """
    path = Path(os.path.realpath(folder))
    created = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ValueError(
            f"Another run is writing {folder}; wait for it to end, or name another folder."
        ) from None
    except OSError:
        pass  # Some network file systems have no locks.
    try:
        yield
    finally:
        with suppress(OSError):
            for each in created:
                each.rmdir()
        os.close(descriptor)
