"""One module for each file format. To add a format, write its module and list its suffixes here.

A module has ``read(path)``, which gives :class:`Pieces`, and mostly ``write(path, pieces)``. One
whose files may leave their columns unnamed takes ``read(path, headings)``. Both raise
``ValueError`` with the cause alone; the caller adds the file's name, and makes the write atomic.

A writer decides and refuses by ``pieces.sample`` alone, so that writing those few rows shows
whether all can be written.
"""

from pathlib import Path
from types import ModuleType

from mlx_lattice.io.formats import e57, las, npy, npz, pcd, ply, ptx, s3dis, sweep, text

FORMATS: dict[str, ModuleType] = {
    ".las": las,
    ".laz": las,
    ".ply": ply,
    ".pcd": pcd,
    ".e57": e57,
    ".ptx": ptx,
    ".bin": sweep,
    ".npy": npy,
    ".npz": npz,
    **dict.fromkeys([".xyz", ".txt", ".csv", ".tsv", ".asc", ".pts"], text),
}
WITHOUT_NAMES = (sweep, npy, text)
COPC = ".copc.laz"


def format_of(path: Path) -> ModuleType:
    """The module that reads this file."""
    if s3dis.is_annotations(path):
        return s3dis
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"{path} has no known point-cloud suffix; use one of {', '.join(FORMATS)}."
        )
    return FORMATS[path.suffix.lower()]


def is_writable(path: Path) -> bool:
    """Whether we write the format that this file is in."""
    return hasattr(format_of(path), "write")


def writer_of(path: Path) -> ModuleType:
    """The module that writes files with this suffix."""
    if path.name.lower().endswith(COPC):
        raise ValueError(
            f"Cannot write {path}: programs would expect the index of a COPC file, which we do not "
            "write; drop '.copc' from the name."
        )
    if not is_writable(path):
        raise ValueError(f"Cannot write {path}: that format is only read; write .laz or .ply.")
    return format_of(path)
