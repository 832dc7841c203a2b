"""Writing a LAS or LAZ file from point records, with a header that is true of them."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlx_lattice.io.formats.las._extra_bytes import with_extras
from mlx_lattice.io.formats.las._fields import Fields
from mlx_lattice.io.formats.las._header import COMPRESSED, FIRST_NEW_FORMAT, LASZIP, Header, Record
from mlx_lattice.io.formats.las._points import compressor
from mlx_lattice.io.pieces import Span, write_bytes

CHANNELS_AND_WAVEFORMS = (9, 10)
_PACKET = (
    "wavepacket_index", "wavepacket_offset", "wavepacket_size", "return_point_wave_location",
    "x_t", "y_t", "z_t",
)  # fmt: skip


class _Tally:
    """What a header says of the points, gathered as they pass."""

    def __init__(self, fields: Fields) -> None:
        self._fields, self._count, self._returns = fields, 0, np.zeros(16, np.int64)
        self._corners: list[list[int]] = []
        self._extremes = {name: np.empty(0, extra.dtype) for name, extra in fields.extras.items()}

    def watch(self, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for records in filter(len, pieces):
            self._count += len(records)
            returns = np.asarray(self._fields.points(records)["return_number"])
            self._returns += np.bincount(returns, minlength=16)
            self._corners += [[end(records[axis]) for axis in "XYZ"] for end in (np.min, np.max)]
            for name, extra in self._fields.extras.items():
                found = extra.extremes(records[Fields.slot(name)])
                self._extremes[name] = extra.extremes(np.concatenate([self._extremes[name], found]))
            yield records

    def described(self, header: Header, changed: Collection[str]) -> Header:
        """``header`` with the counts, the bounds and the extra fields' ranges."""
        corners = np.reshape(self._corners, (-1, 3)) * header["scales"] + header["offsets"]
        corners = corners if self._count else np.zeros((1, 3))
        is_legacy = header.point_format < FIRST_NEW_FORMAT and self._count < 1 << 32
        is_legacy = is_legacy or header["minor_version"] < 4
        header = header.with_numbers(
            count=self._count,
            returns=self._returns[1:],
            legacy_count=self._count * is_legacy,
            legacy_returns=self._returns[1:6] * is_legacy,
            bounds=np.stack([corners.max(axis=0), corners.min(axis=0)], axis=1).ravel(),
        )
        extras = [
            self._fields.extras[name].with_range(self._extremes[name], is_changed=name in changed)
            for name in self._fields.described
        ]
        return with_extras(header, extras)


def _write_late_records(file: BinaryIO, header: Header) -> Header:
    """Write all that follows the points, and give the header that points to it."""
    waveforms_start, starts = 0, []
    if isinstance(header.waveforms, Span):
        waveforms_start = file.tell()
        write_bytes(file, header.waveforms)
    for record in header.late_records:
        starts.append(file.tell())
        file.write(record.head(late=True))
        write_bytes(file, record.data)
    if isinstance(header.waveforms, int):
        waveforms_start = starts[header.waveforms]
    return header.with_numbers(
        waveforms_start=waveforms_start, late_start=min(starts, default=0), late_count=len(starts)
    )


def compressible(fields: Fields, pieces: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same records, but for those that lazrs 0.8 would corrupt as it compressed them."""
    channels: set[int] = set()
    has_packets = False
    for records in pieces:
        if fields.header.point_format in CHANNELS_AND_WAVEFORMS:
            channels.update(np.unique(fields.points(records)["scanner_channel"]).tolist())
            has_packets = has_packets or any(records[name].any() for name in _PACKET)
        if has_packets and len(channels) > 1:
            raise ValueError(
                "LAZ compression would damage the waveform packets of several scanner channels; "
                "write .las"
            )
        yield records


def _write_plain(file: BinaryIO, pieces: Iterable[np.ndarray]) -> None:
    file.writelines(records.tobytes() for records in pieces)


def write_file(
    path: Path, fields: Fields, pieces: Iterable[np.ndarray], changed: Collection[str]
) -> None:
    """Write records of these fields, of which those in ``changed`` are not the source's."""
    if fields.dtype.itemsize >= 1 << 16:
        raise ValueError("LAS cannot hold this many fields; write .ply or .npz")
    # The index of a cloud-optimised file would be stale.
    header = fields.header.without(*LASZIP).without(b"copc")
    header = header.with_numbers(format=header.point_format, point_size=fields.dtype.itemsize)
    tally = _Tally(fields)
    header = tally.described(header, ())
    write_points: Any = _write_plain
    if path.suffix.lower() == ".laz":
        settings, write_points = compressor(header.point_format, fields.extra_bytes)
        pieces = compressible(fields, pieces)
        header = header.with_numbers(format=header.point_format | COMPRESSED)
        header = replace(header, records=(*header.records, Record(*LASZIP, settings)))
    with path.open("wb") as file:
        file.write(header.encoded())
        write_points(file, tally.watch(pieces))
        file.seek(0, 2)
        header = _write_late_records(file, tally.described(header, changed))
        file.seek(0)
        file.write(header.encoded())
