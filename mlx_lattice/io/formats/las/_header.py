"""All of a LAS file but its points, kept as the bytes that it is.

laspy writes a header anew from what it understood of it. That fails on text outside ASCII and on
LAS 1.0, and changes or drops records, so here only the numbers that must change are touched.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from mlx_lattice.io.pieces import Span

# The place and the struct format of each number in the header block that we read or set.
_FIELDS = {
    "encoding": (6, "H"),
    "minor_version": (25, "B"),
    "block_size": (94, "H"),
    "points_start": (96, "I"),
    "record_count": (100, "I"),
    "format": (104, "B"),
    "point_size": (105, "H"),
    "legacy_count": (107, "I"),
    "legacy_returns": (111, "5I"),
    "scales": (131, "3d"),
    "offsets": (155, "3d"),
    "bounds": (179, "6d"),
    "waveforms_start": (227, "Q"),
    "late_start": (235, "Q"),
    "late_count": (243, "I"),
    "count": (247, "Q"),
    "returns": (255, "15Q"),
}
_BLOCK_SIZES = (227, 227, 227, 235, 375)
_EARLY, _LATE = struct.Struct("<2s16sHH32s"), struct.Struct("<2s16sHQ32s")
_HELD_BYTES = 1 << 20
_WAVEFORM_FORMATS = (4, 5, 9, 10)
_WAVEFORMS_BESIDE = 4

Key = tuple[bytes, int]
LASZIP: Key = (b"laszip encoded", 22204)
COMPRESSED = 0x80
FIRST_NEW_FORMAT = 6


@dataclass(frozen=True)
class Record:
    """A variable-length record, or an extended one."""

    user: bytes
    number: int
    data: bytes | Span
    description: bytes = b""
    reserved: bytes = b""

    @property
    def key(self) -> Key:
        """What kind of record this is."""
        return self.user.partition(b"\0")[0], self.number

    def head(self, *, late: bool) -> bytes:
        """The bytes before its data."""
        parts = (self.reserved, self.user, self.number, len(self.data), self.description)
        return (_LATE if late else _EARLY).pack(*parts)


@dataclass(frozen=True)
class Header:
    """A file's header block and records.

    Attributes:
        block: The public header block.
        records: The records before the points.
        padding: Whatever lies between those and the points.
        late_records: The extended records, after the points.
        waveforms: The index of the late record that holds waveforms. Before LAS 1.4 they are in
            no list of records, and this is their bytes.
        waveform_files: The .wdp or .wdz files that hold waveforms instead, by suffix.
    """

    block: bytes
    records: tuple[Record, ...] = ()
    padding: bytes = b""
    late_records: tuple[Record, ...] = ()
    waveforms: int | Span | None = None
    waveform_files: tuple[tuple[str, Span], ...] = ()

    def _has(self, name: str) -> bool:
        place, kind = _FIELDS[name]
        size = min(len(self.block), _BLOCK_SIZES[min(self.block[25], 4)])
        return place + struct.calcsize(f"<{kind}") <= size

    def __getitem__(self, name: str) -> Any:
        """A number of the block, or several. One that this version lacks is 0."""
        place, kind = _FIELDS[name]
        values = struct.unpack_from(f"<{kind}", self.block, place) if self._has(name) else (0,)
        return values if len(values) > 1 else values[0]

    def with_numbers(self, **numbers: Any) -> "Header":
        """A copy with these numbers in its block, as far as its version has them."""
        block = bytearray(self.block)
        for name in filter(self._has, numbers):
            place, kind = _FIELDS[name]
            values = numbers[name] if kind[0].isdigit() else [numbers[name]]
            struct.pack_into(f"<{kind}", block, place, *values)
        return replace(self, block=bytes(block))

    @property
    def point_format(self) -> int:
        """The format's number, without the bits that mark compression."""
        return self["format"] & 0x3F

    @property
    def counts(self) -> set[int]:
        """The numbers of points that it claims. LAS 1.4 has two, and either may be stale."""
        return {self["count"], self["legacy_count"]} - {0} or {0}

    def find(self, key: Key) -> list[bytes]:
        """The data of each record of one kind."""
        records = (record for record in (*self.records, *self.late_records) if record.key == key)
        return [r.data if isinstance(r.data, bytes) else b"".join(r.data.blocks()) for r in records]

    def without(self, user: bytes, number: int | None = None) -> "Header":
        """A copy without the records of one kind, or of one user."""

        def is_kept(record: Record) -> bool:
            return record.key[0] != user or number not in (None, record.number)

        waveforms = self.waveforms
        if isinstance(waveforms, int):
            waveforms = sum(map(is_kept, self.late_records[:waveforms]))
        return replace(
            self,
            records=tuple(filter(is_kept, self.records)),
            late_records=tuple(filter(is_kept, self.late_records)),
            waveforms=waveforms,
        )

    def encoded(self) -> bytes:
        """Everything before the points."""
        rest = b""
        for record in self.records:
            assert isinstance(record.data, bytes)
            if len(record.data) >= 1 << 16:
                raise ValueError("LAS cannot describe this many fields; write .ply or .npz")
            rest += record.head(late=False) + record.data
        start = len(self.block) + len(rest) + len(self.padding)
        header = self.with_numbers(points_start=start, record_count=len(self.records))
        return header.block + rest + self.padding


def parse_header(data: bytes) -> Header:
    """The header in the bytes before the points. Some writers count records that are not there."""
    header = Header(data[:227])
    records: list[Record] = []
    place = max(header["block_size"], 227)
    block = data[:place]
    while len(records) < header["record_count"] and place + _EARLY.size <= len(data):
        reserved, user, number, size, description = _EARLY.unpack_from(data, place)
        place += _EARLY.size + size
        records.append(Record(user, number, data[place - size : place], description, reserved))
    return Header(block, tuple(records), data[place:])


def _late_records(file: BinaryIO, path: Path, header: Header) -> Iterator[tuple[int, Record]]:
    """Each extended record, and where it starts."""
    place, size = header["late_start"], path.stat().st_size
    for _ in range(header["late_count"]):
        file.seek(min(place, size))
        head = file.read(_LATE.size).ljust(_LATE.size, b"\0")
        reserved, user, number, length, description = _LATE.unpack(head)
        start = place + _LATE.size
        if place < header["points_start"] or start + length > size:
            raise ValueError("it is truncated: its header lists records past the end of the file")
        data = file.read(length) if length < _HELD_BYTES else Span.of(path, start, start + length)
        yield place, Record(user, number, data, description, reserved)
        place = start + length


def _waveform_files(path: Path, header: Header) -> tuple[tuple[str, Span], ...]:
    if not header["encoding"] & _WAVEFORMS_BESIDE:
        return ()
    spellings = ([path.with_suffix(s) for s in (k, k.upper())] for k in (".wdp", ".wdz"))
    found = (next(filter(Path.is_file, files), None) for files in spellings)
    return tuple((file.suffix, Span.of(file)) for file in found if file)


def read_header(path: Path) -> tuple[Header, int]:
    """A file's header, and where its points must end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(227)
        if start[:4] != b"LASF":
            raise ValueError("it does not start with 'LASF', as LAS and LAZ files do")
        fixed = Header(start.ljust(227, b"\0"))
        if not max(227, fixed["block_size"]) <= fixed["points_start"] <= size:
            raise ValueError("it is truncated: its header lists records past the end of the file")
        header = parse_header(start + file.read(fixed["points_start"] - 227))
        late = dict(_late_records(file, path, header))
    pointer, end = header["waveforms_start"], min([size, *late])
    waveforms: int | Span | None = list(late).index(pointer) if pointer in late else None
    first_possible = header["points_start"]
    if not header["format"] & COMPRESSED:
        first_possible += min(header.counts) * header["point_size"]
    is_pointer = header.point_format in _WAVEFORM_FORMATS and first_possible <= pointer < size
    if waveforms is None and is_pointer:
        stop = min([size, *(place for place in late if place > pointer)])
        waveforms, end = Span.of(path, pointer, stop), min(end, pointer)
    header = replace(header, late_records=tuple(late.values()), waveforms=waveforms)
    return replace(header, waveform_files=_waveform_files(path, header)), end
