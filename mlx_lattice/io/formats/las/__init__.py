"""LAS and LAZ. laspy knows the point formats and lazrs the compression; the rest stays as bytes."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.formats.las._crs import declared_units, local_system
from mlx_lattice.io.formats.las._fields import Fields
from mlx_lattice.io.formats.las._header import Header, Record, parse_header, read_header
from mlx_lattice.io.formats.las._points import point_extent, read_points
from mlx_lattice.io.formats.las._writing import CHANNELS_AND_WAVEFORMS, compressible, write_file
from mlx_lattice.io.names import AXES, CHANNELS
from mlx_lattice.io.pieces import Feed, Pieces, Span, remembered
from mlx_lattice.io.table import Columns, Layout, Table
from mlx_lattice.io.units import units_of_positions


class _Source(NamedTuple):
    path: Path
    fields: Fields
    points: int
    end: int

    @classmethod
    def open(cls, path: Path) -> "_Source":
        return cls(path, Fields(read_header(path)[0]), *point_extent(path))

    def records(self) -> Iterator[np.ndarray]:
        return read_points(self.path, self.fields.header, self.fields.dtype, self.points, self.end)


@remembered
def _survey(path: Path) -> tuple[int, frozenset[str]]:
    """What only a pass over the values tells.

    That is the range of colour, since many writers put 8 bits in the 16-bit fields, and which
    fields of integers have gaps.
    """
    source = _Source.open(path)
    extras, peak, with_gaps = source.fields.extras, 255, set()
    unsure = {k for k, v in extras.items() if v.is_integer and v.option("no_data") is not None}
    channels = [name for name in CHANNELS if name in source.fields.standard]
    for records in source.records() if unsure or channels else ():
        if any(records[name].max(initial=0) > 255 for name in channels):
            peak, channels = 65535, []
        with_gaps |= {k for k in unsure if extras[k].is_missing(records[Fields.slot(k)]).any()}
        if not channels and unsure == with_gaps:
            break
    return peak, frozenset(with_gaps)


def read(path: Path) -> Pieces:
    source, (peak, with_gaps) = _Source.open(path), _survey(path)
    fields, header = source.fields, source.fields.header
    units = declared_units(header) or units_of_positions(*np.reshape(header["bounds"], (3, 2)))
    # Colour in extra fields may have any range, which the caller then finds.
    has_extra_colour = fields.own_name("red") in fields.extras or "rgb" in fields.extras
    layout = Layout("las", header, colour_peak=None if has_extra_colour else peak, units=units)

    def tables() -> Iterator[Table]:
        return (Table(fields.columns(records, with_gaps)) for records in source.records())

    return Pieces(tables, layout, source.points)


def header_from_laspy(header: Any) -> Header:
    """One of laspy's headers as ours."""
    stream = io.BytesIO()
    header.write_to(stream, encoding_errors="ignore")
    late = (
        Record(v.user_id.encode(), v.record_id, v.record_data_bytes()) for v in header.evlrs or ()
    )
    return replace(parse_header(stream.getvalue()), late_records=tuple(late))


def _new_header(sample: Table) -> Header:
    columns = sample.columns
    laspy = require("laspy", extra="io")
    header = laspy.LasHeader(version="1.4", point_format=7 if "red" in columns else 6)
    header.global_encoding.wkt = True
    if len(sample):
        low = np.floor([float(columns[axis].min()) for axis in AXES])
        span = np.array([float(columns[axis].max()) for axis in AXES]) - low
        # The finest power of ten at which the cloud fits in 32 bits.
        header.offsets = low
        header.scales = 10.0 ** np.ceil(np.log10(np.maximum(span, 1) / 2e9))
    return replace(header_from_laspy(header), records=local_system(sample.layout.units))


def _stored_columns(table: Table, fields: Fields) -> Columns:
    """Under the file's names, and with 16-bit colour unless the source kept 8 bits there."""
    columns = {fields.own_name(name): values for name, values in table.columns.items()}
    layout = table.layout
    is_8_bit = layout.format == "las" and (layout.colour_peak or 0) <= 255
    for name in set(CHANNELS) & set(fields.standard) & columns.keys():
        if columns[name].dtype == np.uint8 and not is_8_bit:
            columns[name] = columns[name].astype(np.uint16) * 257
    return columns


def write(path: Path, pieces: Pieces) -> None:
    layout, sample = pieces.layout, pieces.sample
    fields = Fields(layout.details if layout.format == "las" else _new_header(sample))
    for name, values in _stored_columns(sample, fields).items():
        if name == "classification" and name not in fields.extras:
            fields.require_classes(name, values)
        elif name not in AXES:
            fields.make_room(name, values)

    def records() -> Iterator[np.ndarray]:
        for table in pieces:
            records = np.zeros(len(table), fields.dtype)
            # LAS counts returns from 1, and a filter for first returns would drop a 0.
            for name in {"return_number", "number_of_returns"} - fields.extras.keys():
                fields.assign(records, name, np.ones(len(table), np.uint8))
            for name, values in _stored_columns(table, fields).items():
                fields.assign(records, name, values)
            yield records

    write_file(path, fields, records(), fields.extras)


def layout_of(path: Path) -> Layout:
    """A file's header, without a look at its points."""
    return Layout("las", read_header(path)[0])


def waveform_files(layout: Layout, path: Path) -> dict[Path, Span]:
    """The files of waveforms that belong beside ``path``, and the source's bytes for each."""
    is_kept = layout.format == "las" and path.suffix.lower() in (".las", ".laz")
    files = layout.details.waveform_files if is_kept else ()
    return {path.with_suffix(suffix): span for suffix, span in files}


def copy(source: Path, path: Path, changes: Pieces, *, is_trial: bool) -> None:
    """Copy a file's records bit for bit, apart from the columns of ``changes``.

    The first of those has classes, and a field that exists must hold them as it is. A trial
    leaves out what follows the points, and may have any number of rows.
    """
    old = _Source.open(source)
    fields = Fields(old.fields.header)
    if is_trial:
        fields.header = replace(fields.header, late_records=(), waveforms=None)
        if path.suffix.lower() == ".laz" and fields.header.point_format in CHANNELS_AND_WAVEFORMS:
            for _ in compressible(fields, old.records()):
                pass
    elif changes.count != old.points:
        raise ValueError(f"there are {changes.count} labels for {old.points} points")
    names = {name: fields.own_name(name) for name in changes.sample.columns}
    for index, (name, values) in enumerate(changes.sample.columns.items()):
        if not index and names[name] in (*fields.standard, *fields.extras):
            fields.require_classes(names[name], values)
        fields.make_room(names[name], values)
    replaced = {Fields.slot(name) for name in names.values()}
    kept = [name for name in old.fields.dtype.names or () if name not in replaced]

    def records() -> Iterator[np.ndarray]:
        feed = Feed(changes)
        for before in old.records():
            if not len(table := feed.take(len(before))):
                break
            after = np.zeros(len(table), fields.dtype)
            for name in kept:
                after[name] = before[name][: len(table)]
            for name, values in table.columns.items():
                fields.assign(after, names[name], values)
            yield after

    write_file(path, fields, records(), names.values())
