"""PCD, through pypcd4."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.lines import KEEP_BYTES, read_blocks, typed_rows, with_wide_axes
from mlx_lattice.io.names import CHANNELS
from mlx_lattice.io.pieces import Pieces, read_records, require_no_more
from mlx_lattice.io.table import (
    Columns,
    Layout,
    Table,
    group_components,
    require_bytes,
    require_distinct,
    require_numbers,
)

_HEADER_LIMIT = 1 << 20
# An LZF back-reference of 3 bytes copies at most 264.
_LZF_MAX_RATIO = 88
_PADDING = "_"
_FIELD_DEFAULTS = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}


def _header_entries(file: BinaryIO) -> dict[str, list[str]]:
    """The words after each keyword. The file is left at its first point."""
    entries: dict[str, list[str]] = {}
    lines = io.TextIOWrapper(file, "utf-8", KEEP_BYTES, newline="")
    size = 0
    while "DATA" not in entries:
        line = lines.readline(_HEADER_LIMIT)
        size += len(line.encode(errors=KEEP_BYTES))
        if not line or size > _HEADER_LIMIT:
            raise ValueError("it has no PCD header that ends in a DATA line")
        words = line.lstrip("\ufeff").split()
        if words and not words[0].startswith("#"):
            entries[words[0].upper()] = words[1:]
    lines.detach().seek(size)
    return entries


def _read_header(file: BinaryIO) -> tuple[Any, list[str]]:
    """The header as version 0.7, and its fields, which it calls f0, f1 and so on.

    Earlier versions omit entries, which get PCL's defaults. pypcd4 would cut a name short at its
    first unusual character.
    """
    entries = _header_entries(file)
    if not (names := entries.get("FIELDS", entries.get("COLUMNS"))):
        raise ValueError("its header has no FIELDS line")
    for key, default in _FIELD_DEFAULTS.items():
        if len(entries.setdefault(key, [default] * len(names))) != len(names):
            raise ValueError(f"its header lacks a {key} for each of its FIELDS")
    # A field with a COUNT of 0 takes no room, and PCL passes over it.
    kept = [index for index, count in enumerate(entries["COUNT"]) if int(count)]
    entries.update({key: [entries[key][index] for index in kept] for key in _FIELD_DEFAULTS})
    names = [names[index] for index in kept]
    require_distinct([name for name in names if name != _PADDING])
    entries.update(VERSION=["0.7"], FIELDS=[f"f{index}" for index in range(len(names))])
    entries.setdefault("WIDTH", entries.get("POINTS", ["0"]))
    height = int(entries.setdefault("HEIGHT", ["1"])[0])
    entries.setdefault("POINTS", [str(int(entries["WIDTH"][0]) * height)])
    if sum(map(int, entries["COUNT"])) > 9999:
        raise ValueError("its header claims more than 9999 values a point")
    text = [f"{key} {' '.join(values)}" for key, values in entries.items()]
    return require("pypcd4", extra="io").MetaData.parse_header(text), names


def _decompressed(header: Any, dtype: np.dtype, body: bytes) -> np.ndarray:
    points = header.points
    packed, unpacked = struct.unpack("<II", body[:8].ljust(8, b"\0"))
    require_bytes(len(body) - 8, max(packed, points * dtype.itemsize // _LZF_MAX_RATIO), points)
    if unpacked != points * dtype.itemsize:
        raise ValueError(
            f"its header claims {points} points, but it holds {unpacked // dtype.itemsize}"
        )
    stream = io.BytesIO(header.compose_header().encode() + body)
    flat = require("pypcd4", extra="io").PointCloud.from_fileobj(stream).pc_data
    records = flat.view(dtype)
    for field, count in zip(dtype.names or (), header.count, strict=True):
        if count > 1:  # Such a field is stored point by point, and pypcd4 cuts it in columns.
            records[field] = records[field].T.reshape(-1, count).copy()
    return records


def _text_records(path: Path, start: int, dtype: np.dtype, count: int) -> Iterator[np.ndarray]:
    """pypcd4 takes only single spaces between values."""
    found = 0
    yield np.empty(0, dtype)
    for block in read_blocks(path, start):
        yield (records := typed_rows(block, dtype))
        found += len(records)
    if found != count:
        raise ValueError(
            f"it is truncated or its header is wrong: {found} points follow a header that claims "
            f"{count}"
        )


def read(path: Path) -> Pieces:
    with path.open("rb") as file:
        header, names = _read_header(file)
        start, count = file.tell(), header.points
        body = b"" if header.data in ("ascii", "binary") else file.read()
    # Padding may come more than once, so it gets a name that no field can have.
    names = [f"{_PADDING} {i}" if name == _PADDING else name for i, name in enumerate(names)]
    fields = zip(names, header.type, header.size, header.count, strict=True)
    types = {k: np.dtype((f"<{t.lower()}{size}", (n,) * (n > 1))) for k, t, size, n in fields}
    dtype, layout = np.dtype(list(types.items())), Layout("pcd", header)

    def table(records: np.ndarray) -> Table:
        return Table({name: records[name] for name in names if " " not in name}, layout)

    def text_tables(types: dict[str, np.dtype]) -> Iterator[Table]:
        return map(table, _text_records(path, start, np.dtype(list(types.items())), count))

    if header.data == "ascii":
        require_bytes(path.stat().st_size - start + 1, 2 * count * sum(header.count), count)
        types = with_wide_axes(types, text_tables)
        return Pieces(lambda: text_tables(types), layout)
    if header.data == "binary":
        require_bytes(path.stat().st_size - start, count * dtype.itemsize, count)
        require_no_more(path, start + count * dtype.itemsize, dtype.itemsize, count)
        return Pieces(lambda: map(table, read_records(path, start, dtype, count)), layout, count)
    is_empty = not count and not body.strip(b"\0\r\n")
    return Pieces.of(table(np.empty(0, dtype) if is_empty else _decompressed(header, dtype, body)))


def _stored_columns(table: Table) -> Columns:
    columns = group_components(table.columns)
    if all(name in columns and columns[name].dtype == np.uint8 for name in CHANNELS):
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in CHANNELS)
        packed = red << 16 | green << 8 | blue
        if "alpha" in columns and columns["alpha"].dtype == np.uint8:
            columns["rgba"] = packed | columns.pop("alpha").astype(np.uint32) << 24
        else:
            columns["rgb"] = packed.view(np.float32)
    return {k: v.astype(np.float32) if v.dtype == np.float16 else v for k, v in columns.items()}


def write(path: Path, pieces: Pieces) -> None:
    pypcd4 = require("pypcd4", extra="io")
    require_numbers(pieces.sample.columns, "PCD")
    columns = _stored_columns(pieces.sample.rows(slice(0)))
    for name in columns:
        if name.split() != [name] or name == _PADDING:
            raise ValueError(f"PCD cannot hold the field name '{name}'; rename it, or write .npz")
    shape: dict[str, Any] = {"width": pieces.count}
    if pieces.layout.format == "pcd":
        source = pieces.layout.details
        shape["viewpoint"] = source.viewpoint
        if source.width * source.height == pieces.count:
            shape.update(width=source.width, height=source.height)
    header = pypcd4.MetaData(
        fields=("names",),
        size=tuple(values.dtype.itemsize for values in columns.values()),
        type=tuple(values.dtype.kind.upper() for values in columns.values()),
        count=tuple(values.shape[1] if values.ndim > 1 else 1 for values in columns.values()),
        points=pieces.count,
        data=pypcd4.Encoding.BINARY,
        **shape,
    )
    text = header.compose_header().replace("names", " ".join(columns), 1)
    with path.open("wb") as file:
        file.write(text.encode(errors=KEEP_BYTES))
        for table in pieces:
            file.write(Table(_stored_columns(table)).records().tobytes())
