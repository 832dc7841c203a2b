"""One module for each file format. To add a format, write its module and list its suffixes here."""

from pathlib import Path
from typing import Protocol

from mlx_lattice.io.formats import las, npy, npz, pcd, ply, sweep, text
from mlx_lattice.io.table import Table


class Format(Protocol):
    """What a format's module defines: reading a file into a table, and the reverse.

    Either raises ``ValueError`` with the cause alone. The caller adds the file's name, and makes
    the write atomic.
    """

    def read(self, path: Path) -> Table: ...
    def write(self, path: Path, table: Table) -> None: ...


FORMATS: dict[str, Format] = {
    ".las": las,
    ".laz": las,
    ".ply": ply,
    ".pcd": pcd,
    ".bin": sweep,
    ".npy": npy,
    ".npz": npz,
    **dict.fromkeys([".xyz", ".txt", ".csv", ".pts"], text),
}


def format_of(path: Path) -> Format:
    """The module that reads and writes files with this suffix."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file.")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"{path} has no known point-cloud suffix; use one of {', '.join(FORMATS)}."
        )
    return FORMATS[path.suffix.lower()]
