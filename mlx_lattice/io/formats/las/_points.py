"""The bytes of a LAS file's points: how many there are, and LAZ's compression through lazrs.

lazrs runs on one thread here. Its parallel coders share a pool of threads, which a forked process
does not inherit and then waits on for ever.
"""

import io
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.formats.las._header import COMPRESSED, LASZIP, Header, read_header
from mlx_lattice.io.pieces import read_records, remembered, spans
from mlx_lattice.io.table import require_bytes

# LASzip's kinds of compressor: its first, which has no chunks, and that for LAS 1.4's formats.
_UNCHUNKED, _LAYERED = 1, 3
# A point takes at least a byte in this many, however well it is compressed.
_MOST_POINTS_A_BYTE = 1 << 16
_SPARE_POINTS = 16


def _lazrs() -> ModuleType:
    return require("lazrs", extra="io")


class _Window(io.RawIOBase):
    """A file that ends at ``end``, so that a false count cannot turn other bytes into points."""

    def __init__(self, file: BinaryIO, end: int) -> None:
        self._file, self.end = file, end

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(max(min(len(buffer), self.end - self._file.tell()), 0))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)


def _as_one_chunk(settings: bytes) -> bytes:
    """LASzip's record for a bare stream. lazrs takes LASzip 1's chunk size of 0 to mean varying."""
    return struct.pack("<H", _UNCHUNKED) + settings[2:12] + b"\xfe\xff\xff\xff" + settings[16:]


def _settings(header: Header) -> bytes:
    if not (found := header.find(LASZIP)):
        raise ValueError("its points are marked as compressed, but it has no LASzip record")
    size = _lazrs().LazVlr(found[0]).item_size()
    if size != header["point_size"]:
        raise ValueError(f"its points have {header['point_size']} bytes, and {size} once unpacked")
    return _as_one_chunk(found[0]) if found[0][0] == _UNCHUNKED else found[0]


def _chunks(file: BinaryIO, header: Header, end: int) -> list[tuple[int, int]]:
    """The most points, and the bytes, of each compressed chunk. lazrs trusts their number."""
    start = header["points_start"]
    file.seek(start)
    table_start = int.from_bytes(file.read(8), "little", signed=True)
    if table_start == -1:  # A writer that cannot seek puts the offset last.
        file.seek(-8, io.SEEK_END)
        table_start = int.from_bytes(file.read(8), "little", signed=True)
    if not start + 8 <= table_start <= end - 8:
        raise ValueError(
            "it is truncated, or its writer did not finish: its table of compressed chunks is "
            "missing"
        )
    file.seek(table_start + 4)
    count = min(header.counts)
    require_bytes(table_start - start, int.from_bytes(file.read(4), "little"), count)
    file.seek(start)
    chunks = _lazrs().read_chunk_table(file, _lazrs().LazVlr(_settings(header)))
    require_bytes(table_start - start - 8, sum(size for _, size in chunks), count)
    return chunks


def _count_by_decoding(chunk: bytes, settings: bytes, most: int) -> int | None:
    """The number of points that compress to exactly these bytes, if only one does."""
    lazrs, points = _lazrs(), bytearray()
    vlr = lazrs.LazVlr(settings)
    reader = lazrs.LasZipDecompressor(io.BytesIO(chunk), _as_one_chunk(settings))
    point = bytearray(vlr.item_size())
    try:
        for _ in range(min(most, len(chunk) * _MOST_POINTS_A_BYTE)):
            reader.decompress_many(point)
            points += point
    except lazrs.LazrsError:
        pass
    decoded = len(points) // len(point)
    counts = [
        count
        for count in range(max(decoded - _SPARE_POINTS, 1), decoded + 1)
        if lazrs.compress_points(vlr, points[: count * len(point)], False)[8:].startswith(chunk)
    ]
    return counts[0] if len(counts) == 1 else None


def _holds_more(chunk: bytes, settings: bytes, count: int) -> bool:
    """Whether more than ``count`` points are in these bytes: the last one needs the last byte."""
    lazrs = _lazrs()
    size = lazrs.LazVlr(settings).item_size()
    try:
        reader = lazrs.LasZipDecompressor(io.BytesIO(chunk[:-1]), _as_one_chunk(settings))
        for rows in spans(count):
            reader.decompress_many(bytearray((rows.stop - rows.start) * size))
    except lazrs.LazrsError:
        return False
    return True


def _compressed_extent(file: BinaryIO, header: Header, end: int) -> tuple[int, int]:
    settings, start, claimed = _settings(header), header["points_start"], min(header.counts)
    if not claimed and end - start <= 8:
        return 0, start
    count: int | None = claimed or None
    if settings[0] != _UNCHUNKED:
        chunks = _chunks(file, header, end)
        end = start + 8 + sum(size for _, size in chunks)
        # Some writers close with a chunk that has no points.
        chunks = chunks[:-1] if chunks and chunks[-1][1] < header["point_size"] else chunks
        most, size = chunks[-1] if chunks else (0, 0)
        before = sum(points for points, _ in chunks[:-1])
        file.seek(start + 8 + sum(size for _, size in chunks[:-1]))
        if not chunks or _lazrs().LazVlr(settings).uses_variable_size_chunks():
            count = before + most
        elif settings[0] == _LAYERED:
            count = before + int.from_bytes(file.read(header["point_size"] + 4)[-4:], "little")
        elif claimed >= before + most:
            count = before + most
        else:
            chunk = file.read(size)
            if claimed <= before or _holds_more(chunk, settings, claimed - before):
                last = _count_by_decoding(chunk, settings, most)
                count = last and before + last
    if count is None:
        raise ValueError(
            f"its header counts {claimed} points, and its compressed data hold more; correct the "
            "count with 'lasinfo -repair'"
        )
    if claimed > count:
        raise ValueError(f"its header claims {claimed} points, but it holds at most {count}")
    return count, end


def _is_point(record: bytes, header: Header) -> bool:
    """Whether these bytes could be one of the file's points, rather than padding or other data."""
    xyz = np.frombuffer(record, "<i4", 3) * np.array(header["scales"]) + header["offsets"]
    high, low = np.reshape(header["bounds"], (3, 2)).T
    reach = 10 * (high - low).max() + 1000 * max(header["scales"])
    return any(record) and bool(((low - reach <= xyz) & (xyz <= high + reach)).all())


def _plain_extent(file: BinaryIO, header: Header, end: int) -> tuple[int, int]:
    start, size = header["points_start"], header["point_size"]
    fitting = (count for count in header.counts if count * size <= end - start)
    claimed = max(fitting, default=min(header.counts))
    require_bytes(end - start, claimed * size, claimed)
    present, rest = divmod(end - start, size)
    file.seek(start + claimed * size)
    following = file.read(size) if present > claimed else b""
    if not claimed and (any(following) or (present > 1 and any(file.read(1 << 16)))):
        if rest:
            raise ValueError("it is truncated: its header counts no points, and the last is cut")
        return present, end
    is_undercounted = following and not rest and _is_point(following, header)
    return present if is_undercounted else claimed, end


@remembered
def point_extent(path: Path) -> tuple[int, int]:
    """How many points a file has, and where they end. A writer that stops early counts too few."""
    header, end = read_header(path)
    extent = _compressed_extent if header["format"] & COMPRESSED else _plain_extent
    with path.open("rb") as file:
        return extent(file, header, end)


def read_points(
    path: Path, header: Header, dtype: np.dtype, count: int, end: int
) -> Iterator[np.ndarray]:
    """The point records, a piece at a time."""
    if not header["format"] & COMPRESSED or not count:
        yield from read_records(path, header["points_start"], dtype, count)
        return
    with path.open("rb") as file:
        file.seek(header["points_start"])
        settings = _settings(header)
        window = _Window(file, end if settings[0] == _UNCHUNKED else path.stat().st_size)
        reader = _lazrs().LasZipDecompressor(window, settings)
        window.end = end
        for rows in spans(count):
            records = np.empty(rows.stop - rows.start, dtype)
            reader.decompress_many(records.view(np.uint8))
            yield records


def compressor(
    point_format: int, extra_bytes: int
) -> tuple[bytes, Callable[[BinaryIO, Iterable[np.ndarray]], None]]:
    """The data of the LASzip record for such points, and a function that writes them."""
    vlr = _lazrs().LazVlr.new_for_compression(point_format, extra_bytes)

    def write(file: BinaryIO, pieces: Iterable[np.ndarray]) -> None:
        writer = _lazrs().LasZipCompressor(file, vlr)
        for records in pieces:
            writer.compress_many(records.view(np.uint8))
        writer.done()

    return bytes(vlr.record_data()), write
