"""LAS and LAZ, through laspy, a chunk at a time."""

import copy
import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.names import AXES, CHANNELS
from mlx_lattice.io.table import Columns, Layout, Table, holds, require_bytes, require_numbers
from mlx_lattice.io.units import declared_units

_CHUNK = 500_000
_VLR_BYTES, _EVLR_BYTES = 54, 60
# Prefix of an extra dimension that stands in for a standard one too narrow for its values.
_OVERFLOW = "exact_"


def _laspy() -> ModuleType:
    return require("laspy", extra="io")


def _check_record_counts(path: Path) -> None:
    """laspy trusts the numbers of variable-length records while it reads the header."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(247)
        if head[:4] != b"LASF":
            raise ValueError("it does not start with 'LASF', as LAS and LAZ files do")
        head = head.ljust(247, b"\0")
        data_start, vlrs = struct.unpack_from("<II", head, 96)
        position, evlrs = struct.unpack_from("<QI", head, 235) if head[25] >= 4 else (0, 0)
        complete = size >= 227 and vlrs * _VLR_BYTES <= data_start <= size
        while complete and evlrs:
            file.seek(min(position + 20, size))
            position += _EVLR_BYTES + int.from_bytes(file.read(8), "little")
            complete, evlrs = position <= size, evlrs - 1
    if not complete:
        raise ValueError("it is truncated: its header lists records past the end of the file")


def _check_chunk_table(path: Path, header: Any) -> None:
    lazrs = require("lazrs", extra="io")
    size, start = path.stat().st_size, header.offset_to_point_data
    vlr = lazrs.LazVlr(header.vlrs.get("LasZipVlr")[0].record_data)
    with path.open("rb") as file:
        file.seek(start)
        table_start = int.from_bytes(file.read(8), "little", signed=True)
        if table_start == -1:  # A writer that cannot seek puts the offset last.
            file.seek(size - 8)
            table_start = int.from_bytes(file.read(8), "little", signed=True)
        if not start <= table_start <= size - 8:
            raise ValueError("it is truncated: its table of compressed chunks is missing")
        file.seek(table_start + 4)
        chunk_count = int.from_bytes(file.read(4), "little")
        require_bytes(table_start - start, chunk_count, header.point_count)
        file.seek(start)
        chunks = lazrs.read_chunk_table(file, vlr)
    require_bytes(size - start, sum(length for _, length in chunks), header.point_count)
    capacity = sum(points for points, _ in chunks)
    if header.point_count > capacity:
        raise ValueError(
            f"its header claims {header.point_count} points, but it holds at most {capacity}"
        )


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    _check_record_counts(path)
    with _laspy().open(path) as reader:
        header = reader.header
        if not header.are_points_compressed:
            end = header.start_of_first_evlr if header.evlrs else path.stat().st_size
            needed = header.point_count * header.point_format.size
            require_bytes(end - header.offset_to_point_data, needed, header.point_count)
        elif header.point_count:
            _check_chunk_table(path, header)
        yield reader


@functools.lru_cache(maxsize=16)
def _colour_peak(path: Path, *_identity: int) -> float:
    """Many writers put 8-bit colour in the 16-bit fields; only a pass over the values tells."""
    with _open(path) as reader:
        if "red" in reader.header.point_format.dimension_names:
            for points in reader.chunk_iterator(_CHUNK):
                if any(points[name].max() > 255 for name in CHANNELS):
                    return 65535
    return 255


def read_chunks(path: Path, size: int) -> Iterator[Table]:
    """Tables of at most ``size`` rows; an empty file gives one with none."""
    status = path.stat()
    peak = _colour_peak(path.resolve(), status.st_ino, status.st_size, status.st_ctime_ns)
    with _open(path) as reader:
        header = reader.header
        layout = Layout("las", header, colour_peak=peak, units=declared_units(header))
        names = [*AXES, *list(header.point_format.dimension_names)[3:]]
        for _ in range(0, max(header.point_count, 1), size):
            points = reader.read_points(size)
            columns = {name: np.asarray(points[name]) for name in names}
            for name in header.point_format.standard_dimension_names:
                if _OVERFLOW + name in columns:
                    columns[name] = columns.pop(_OVERFLOW + name)
            yield Table(columns, layout)


def read(path: Path) -> Table:
    # Memory grows with the points that do decode, whatever the header claims.
    chunks = list(read_chunks(path, _CHUNK))
    columns = {k: np.concatenate([c.columns[k] for c in chunks]) for k in chunks[0].columns}
    return Table(columns, chunks[0].layout)


def _writable(header: Any) -> Any:
    """A copy without the index of a cloud-optimised file, which rewriting would make stale."""
    header = copy.copy(header)
    header.vlrs = [vlr for vlr in header.vlrs if vlr.user_id != "copc"]
    if header.evlrs:
        header.evlrs = type(header.evlrs)(v for v in header.evlrs if v.user_id != "copc")
    return copy.deepcopy(header)


def _new_header(columns: Columns) -> Any:
    header = _laspy().LasHeader(version="1.4", point_format=7 if "red" in columns else 6)
    header.global_encoding.wkt = True
    if len(columns["x"]):
        low = np.floor([float(columns[axis].min()) for axis in AXES])
        span = np.array([float(columns[axis].max()) for axis in AXES]) - low
        # The finest power of ten at which the cloud fits in 32 bits.
        header.offsets = low
        header.scales = 10.0 ** np.ceil(np.log10(np.maximum(span, 1) / 2e9))
    return header


def _fits(dimension: Any, values: np.ndarray) -> bool:
    if dimension.kind.name == "FloatingPoint" or dimension.is_scaled:
        return True
    if dimension.kind.name != "BitField":
        return holds(dimension.dtype.base, values)
    whole = (values >= dimension.min) & (values <= dimension.max) & (values == np.round(values))
    return bool(whole.all())


def _add_dimension(header: Any, name: str, values: np.ndarray) -> None:
    require_numbers({name: values}, "LAS")
    if values.shape[1:] > (3,) or len(name.encode()) > 32:
        raise ValueError(f"LAS cannot hold field '{name}': at most 3 columns and 32 letters")
    kind = "f4" if values.dtype == np.float16 else values.dtype.str[1:]
    columns = values.shape[1] if values.shape[1:] > (1,) else ""
    header.add_extra_dim(_laspy().ExtraBytesParams(name, f"{columns}{kind}"))


def write(path: Path, table: Table) -> None:
    laspy, layout, columns = _laspy(), table.layout, dict(table.columns)
    header = _writable(layout.details) if layout.format == "las" else _new_header(columns)
    for name in set(CHANNELS) & columns.keys():
        if columns[name].dtype == np.uint8 and not (layout.format == "las" and _is_8_bit(table)):
            columns[name] = columns[name].astype(np.uint16) * 257
    for name in [name for name in columns if name not in AXES]:
        if name not in header.point_format.dimension_names:
            _add_dimension(header, name, columns[name])
        elif name == "classification":
            _require_fit(header, name, columns[name])
        elif _OVERFLOW + name in header.point_format.dimension_names or not _fits(
            header.point_format.dimension_by_name(name), columns[name]
        ):
            # A float intensity, say: keep it whole, and let the reader give the name back.
            columns[_OVERFLOW + name] = columns.pop(name)
            if _OVERFLOW + name not in header.point_format.dimension_names:
                _add_dimension(header, _OVERFLOW + name, columns[_OVERFLOW + name])
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(table), header=header))
    for name, values in columns.items() if len(table) else ():
        if name in AXES:
            data[name] = values.astype(np.float64)
        else:
            _assign(data.points, name, values)
    data.write(path)


def _is_8_bit(table: Table) -> bool:
    """Whether the source file kept 8-bit colour in the 16-bit fields."""
    had_colour = "red" in table.layout.details.point_format.dimension_names
    return had_colour and table.layout.colour_peak == 255


def _assign(points: Any, name: str, values: np.ndarray) -> None:
    is_bits = points.point_format.dimension_by_name(name).kind.name == "BitField"
    values = values.reshape(-1) if values.shape[1:] == (1,) else values
    points[name] = values.astype(np.uint8) if is_bits else values


def _require_fit(header: Any, name: str, values: np.ndarray) -> None:
    dimension = header.point_format.dimension_by_name(name)
    if not _fits(dimension, values):
        worst = values.min() if values.min() < dimension.min else values.max()
        raise ValueError(
            f"'{name}' in LAS point format {header.point_format.id} holds whole numbers from "
            f"{dimension.min} to {dimension.max}, not class {worst}; store the classes in another "
            "field (--out-field prediction) or another format, such as .ply"
        )


def check_classes(source: Path | None, field: str, classes: np.ndarray) -> None:
    """Refuse classes that ``field`` cannot hold in a copy of ``source``, or in a new file."""
    if source is None:
        header = _laspy().LasHeader(version="1.4", point_format=6)
    else:
        with _open(source) as reader:
            header = reader.header
    if field in header.point_format.dimension_names:
        _require_fit(header, field, classes)


def copy_with_field(source: Path, path: Path, field: str, values: np.ndarray) -> None:
    """Copy a file's records bit for bit, apart from one field."""
    laspy = _laspy()
    with _open(source) as reader:
        header = _writable(reader.header)
        if len(values) != header.point_count:
            raise ValueError(f"there are {len(values)} labels for {header.point_count} points")
        is_new = field not in header.point_format.dimension_names
        if is_new:
            _add_dimension(header, field, values[:0].astype(np.int32))
        compress = path.suffix.lower() == ".laz"
        with laspy.open(path, "w", header=header, do_compress=compress) as writer:
            for index, points in enumerate(reader.chunk_iterator(_CHUNK)):
                if is_new:
                    wider = laspy.ScaleAwarePointRecord.zeros(len(points), header=header)
                    for name in points.array.dtype.names:
                        wider.array[name] = points.array[name]
                    points = wider
                _assign(points, field, values[index * _CHUNK : (index + 1) * _CHUNK])
                writer.write_points(points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
