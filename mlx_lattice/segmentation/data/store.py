"""Records in a temporary file, read and written by runs of neighbouring points."""

import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator

import numpy as np

# A run is the points of one column that came in one chunk of the file.
RUN = np.dtype(
    [
        ("column", "i4", 2),
        ("offset", "i8"),
        ("points", "i4"),
        ("voxels", "i4"),
        ("labelled", "i4"),
        ("ground", "f4", 4),
    ]
)


class Store:
    """A nameless temporary file, which the system frees however the process ends."""

    def __init__(self) -> None:
        self._file, self._size = tempfile.TemporaryFile(buffering=0), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, records: np.ndarray) -> int:
        """Write records at the end, and return their offset."""
        offset, self._size = self._size, self._size + records.nbytes
        self._write(records, offset)
        return offset

    def read(self, runs: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The records of ``runs``, which must be in stored order."""
        records = np.empty(runs["points"].sum(), dtype)
        for part, offset in _stretches(runs, records):
            self._read_into(part, offset)
        return records

    def rewrite(self, runs: np.ndarray, records: np.ndarray) -> None:
        """Put back what :meth:`read` gave."""
        for part, offset in _stretches(runs, records):
            self._write(part, offset)

    def index(self, offset: int, count: int) -> np.ndarray:
        """Runs that were appended. Those of a whole data set would take gigabytes of memory."""
        return _cached_index(weakref.ref(self), offset, count)

    def _write(self, records: np.ndarray, offset: int) -> None:
        buffer = records.view(np.uint8).data
        try:
            while len(buffer):
                count = os.pwrite(self._file.fileno(), buffer[: 1 << 30], offset)
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise OSError(
                f"Cannot keep a temporary copy of the points in {tempfile.gettempdir()}: "
                f"{error.strerror}. Set TMPDIR to a folder with more room."
            ) from error

    def _read_into(self, records: np.ndarray, offset: int) -> None:
        buffer = records.view(np.uint8).data
        while len(buffer):
            count = os.preadv(self._file.fileno(), [buffer[: 1 << 30]], offset)
            if not count:
                raise OSError("The temporary copy of the points ended early.")
            buffer, offset = buffer[count:], offset + count


def _stretches(runs: np.ndarray, records: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """The parts of ``records`` that lie in one piece in the file, each with its offset."""
    places = np.append(0, np.cumsum(runs["points"]))
    ends = runs["offset"] + runs["points"].astype(np.int64) * records.itemsize
    breaks = np.flatnonzero(np.append(-1, ends) != np.append(runs["offset"], -2)).tolist()
    for first, last in itertools.pairwise(breaks):
        yield records[places[first] : places[last]], int(runs["offset"][first])


@functools.lru_cache(maxsize=2)
def _cached_index(store: "weakref.ref[Store]", offset: int, count: int) -> np.ndarray:
    runs, owner = np.empty(count, RUN), store()
    assert owner is not None
    owner._read_into(runs, offset)
    return runs


def in_batches(runs: np.ndarray, points: int) -> list[np.ndarray]:
    """Split runs into parts of about this many points."""
    parts = np.cumsum(runs["points"], dtype=np.int64) // points
    return np.split(runs, np.flatnonzero(np.diff(parts)) + 1)
