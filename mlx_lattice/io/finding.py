"""Finding the point clouds in a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlx_lattice._util.files import PathLike
from mlx_lattice.io.formats import FORMATS, text
from mlx_lattice.io.formats.label import label_file

# Rows of numbers that data sets keep beside their scans.
_NOT_CLOUDS = {"calib.txt", "poses.txt", "readme.txt", "license.txt", "metrics.csv"}


def _is_cloud(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in FORMATS or path.name.lower() in _NOT_CLOUDS:
        return False
    return suffix not in (".txt", ".csv") or text.is_table(path)


def _clouds_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike ``rglob``, this enters linked folders, and reports one that it cannot list."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield from filter(_is_cloud, [path])
        elif path.resolve() not in seen:
            yield from _clouds_under(path, seen)


def find_point_files(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    """List the point clouds in some files and folders, each once.

    Args:
        paths: Files are kept as they are. Folders are searched at any depth, in sorted order and
            through links, leaving out hidden files, label files and text files without a table.
    """
    found: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if not path.is_dir():
            found.append(path)
            continue
        inside = list(_clouds_under(path, set()))
        if not inside:
            raise ValueError(f"{path} holds no point clouds ({', '.join(FORMATS)}).")
        found += inside
    labels = {label.resolve() for label in map(label_file, found) if label}
    unique = {file.resolve(): file for file in found}
    return [file for resolved, file in unique.items() if resolved not in labels]
