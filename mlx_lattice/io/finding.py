"""Finding the point clouds in a folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from mlx_lattice._util.files import PathLike
from mlx_lattice.io.companions import parts_of
from mlx_lattice.io.formats import FORMATS, WITHOUT_NAMES, pointcept, s3dis, text
from mlx_lattice.io.headings import ColumnNames, given_headings
from mlx_lattice.io.reading import PointFile

T = TypeVar("T")

# Rows of numbers that data sets keep beside their scans.
_NOT_CLOUDS = {"calib.txt", "poses.txt", "readme.txt", "license.txt", "metrics.csv"}


def _is_cloud(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix not in FORMATS or path.name.lower() in _NOT_CLOUDS or pointcept.is_in_scene(path):
        return False
    return suffix not in (".txt", ".csv", ".tsv", ".asc") or text.is_table(path)


def _clouds_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Unlike ``rglob``, this enters linked folders, and reports one that it cannot list."""
    seen.add(folder.resolve())
    if s3dis.is_annotations(folder):
        yield folder
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield from filter(_is_cloud, [path])
        elif path.resolve() not in seen:
            yield from _clouds_under(path, seen)


def with_columns(sources: Sequence[T], columns: ColumnNames) -> list[T]:
    """Have each path to a .bin file, a .npy array or a table carry these names of its columns."""
    headings, named = given_headings(columns), list(sources)
    for index, source in enumerate(sources) if headings else ():
        if isinstance(source, Path) and FORMATS.get(source.suffix.lower()) in WITHOUT_NAMES:
            file: Any = PointFile(source)
            file.headings, named[index] = headings, file
    if headings and not any(isinstance(source, PointFile) for source in named):
        raise ValueError("--columns is for .bin files, .npy arrays and tables; no input is one.")
    return named


def find_point_files(
    paths: PathLike | Iterable[PathLike], *, columns: ColumnNames = None
) -> list[Path]:
    """List the point clouds in some files and folders, each once.

    Args:
        paths: Files are kept as they are. Folders are searched at any depth, in sorted order and
            through links, leaving out hidden files, label files and text files without a table.
            A Pointcept scene is listed as its ``coord.npy``, and an S3DIS room as its table.
        columns: As in :func:`read_points`, for the ``.bin`` files, ``.npy`` arrays and tables among
            them. Their paths carry the names to every function that reads clouds.
    """
    found: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = given if isinstance(given, Path) else Path(given)
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        if not path.is_dir():
            found.append(path)
            continue
        inside = list(_clouds_under(path, set()))
        if not inside:
            raise ValueError(f"{path} holds no point clouds ({', '.join(FORMATS)}).")
        found += inside
    parts = {part.resolve() for file in found for part in parts_of(file)[1:]}
    parts |= {f.with_name("pose.npy").resolve() for f in found if f.name == pointcept.POSITIONS}
    unique = {file.resolve(): file for file in found}
    files = [file for resolved, file in unique.items() if resolved not in parts]
    return with_columns(files, columns)
