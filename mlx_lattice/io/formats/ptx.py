"""Leica's PTX: for each scan its size, its pose, and a grid of points in the scanner's frame."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mlx_lattice.io.lines import Block, number_rows, read_lines
from mlx_lattice.io.names import AXES, CHANNELS, NORMALS
from mlx_lattice.io.pieces import Pieces, remembered, spans
from mlx_lattice.io.table import Layout, Table

_NAMES = (*AXES, "intensity", *CHANNELS, *NORMALS)
_WIDTHS = (3, 4, 7, 10)


def _scans(path: Path) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each piece as its scan's number, its scan's 4 × 4 pose and its rows."""
    lines = ((number, line) for number, line in read_lines(path) if line.strip(" \t\x1a"))

    def take(count: int, *widths: int) -> np.ndarray:
        taken = list(itertools.islice(lines, count))
        if len(taken) < count:
            raise ValueError("it is truncated: a scan has fewer lines than its header says")
        return number_rows(Block([n for n, _ in taken], [line for _, line in taken]), widths)

    for scan in itertools.count():
        if (first := next(lines, None)) is None:
            break
        columns = number_rows(Block([first[0]], [first[1]]), [1]).item()
        rows = take(1, 1).item()
        if not (min(columns, rows) >= 0 and columns.is_integer() and rows.is_integer()):
            raise ValueError(f"line {first[0]} starts a scan of {columns} by {rows} points")
        take(4, 3)  # The scanner's position and axes, which the matrix repeats.
        pose = take(4, 4)
        if pose[:3, 3].any():
            raise ValueError(
                f"the matrix of the scan on line {first[0]} has its translation in the last "
                "column; PTX has it in the last row"
            )
        for piece in spans(int(columns * rows)):
            yield scan, pose, take(piece.stop - piece.start, *_WIDTHS)


@remembered
def _shape(path: Path) -> tuple[int, int]:
    """The number of scans, and the most values that a point has."""
    shapes = {(scan + 1, rows.shape[1]) for scan, _, rows in _scans(path)}
    if not shapes:
        raise ValueError("it is empty")
    return max(scans for scans, _ in shapes), max(width for _, width in shapes)


def read(path: Path) -> Pieces:
    scans, width = _shape(path)

    def tables() -> Iterator[Table]:
        for scan, pose, rows in _scans(path):
            rows = np.pad(rows, ((0, 0), (0, width - rows.shape[1])))
            # A beam that met nothing is at the scanner's origin.
            rows[~rows[:, :3].any(axis=1), :3] = np.nan
            rows[:, :3] = rows[:, :3] @ pose[:3, :3] + pose[3, :3]
            if width == len(_NAMES):
                rows[:, -3:] = rows[:, -3:] @ pose[:3, :3]
            columns = dict(zip(_NAMES, rows.T, strict=False))
            for name in columns.keys() & set(CHANNELS):
                columns[name] = np.nan_to_num(columns[name]).round().astype(np.int32)
            yield Table(columns | ({"scan": np.full(len(rows), scan, "i4")} if scans > 1 else {}))

    return Pieces(tables, Layout("ptx"))
