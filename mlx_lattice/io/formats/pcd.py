"""PCD, through pypcd4."""

import io
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.names import CHANNELS
from mlx_lattice.io.table import (
    Columns,
    Layout,
    Table,
    columns_of,
    group_components,
    require_bytes,
    require_numbers,
)

_HEADER_LIMIT = 1 << 20
# An LZF back-reference of 3 bytes copies at most 264.
_LZF_MAX_RATIO = 88
# pypcd4's name for the padding that PCL calls "_".
_PADDING = "#$%&~~"


def _read_header(file: BinaryIO) -> Any:
    """The header as version 0.7; earlier ones differ only in the entries that they omit."""
    entries: dict[str, list[str]] = {}
    while "DATA" not in entries:
        line = file.readline(_HEADER_LIMIT)
        if not line or file.tell() > _HEADER_LIMIT:
            raise ValueError("it has no PCD header that ends in a DATA line")
        words = line.decode("utf-8-sig", "replace").split()
        if words and not words[0].startswith("#"):
            entries[words[0].upper()] = words[1:]
    if missing := [key for key in ("FIELDS", "SIZE", "TYPE") if key not in entries]:
        raise ValueError(f"its header has no {' or '.join(missing)} line")
    entries["VERSION"] = ["0.7"]
    entries.setdefault("COUNT", ["1"] * len(entries["FIELDS"]))
    entries.setdefault("WIDTH", entries.get("POINTS", ["0"]))
    height = int(entries.setdefault("HEIGHT", ["1"])[0])
    entries.setdefault("POINTS", [str(int(entries["WIDTH"][0]) * height)])
    if sum(map(int, entries["COUNT"])) > 9999:
        raise ValueError("its header claims more than 9999 values a point")
    lines = [f"{key} {' '.join(values)}" for key, values in entries.items()]
    return require("pypcd4", extra="io").MetaData.parse_header(lines)


def _check_size(header: Any, body: bytes) -> None:
    points, dtype = header.points, header.build_dtype()
    if header.data == "ascii":
        require_bytes(len(body) + 1, 2 * points * len(dtype), points)
    elif header.data == "binary":
        require_bytes(len(body), points * dtype.itemsize, points)
    elif points:
        packed, unpacked = struct.unpack("<II", body[:8].ljust(8, b"\0"))
        least = max(packed, points * dtype.itemsize // _LZF_MAX_RATIO)
        require_bytes(len(body) - 8, least, points)
        if unpacked != points * dtype.itemsize:
            raise ValueError(
                f"its header claims {points} points, but it holds {unpacked // dtype.itemsize}"
            )


def _interleave(columns: Columns, header: Any) -> None:
    """A compressed field with COUNT > 1 is stored point by point; pypcd4 cuts it in columns."""
    for field, count in zip(header.fields, header.count, strict=True):
        if count > 1 and not field.startswith(_PADDING):
            names = [f"{field}__{index:04d}" for index in range(count)]
            values = np.concatenate([columns[name] for name in names]).reshape(-1, count)
            columns.update(zip(names, values.T, strict=True))


def read(path: Path) -> Table:
    with path.open("rb") as file:
        header = _read_header(file)
        body = file.read()
    _check_size(header, body)
    if header.data == "ascii" and header.points:
        # pypcd4 takes only single spaces between values.
        records = np.loadtxt(io.BytesIO(body), header.build_dtype(), ndmin=1)
        if len(records) != header.points:
            raise ValueError(
                f"it is truncated or its header is wrong: {len(records)} points follow a header "
                f"that claims {header.points}"
            )
    else:
        stream = io.BytesIO(header.compose_header().encode() + body)
        records = require("pypcd4", extra="io").PointCloud.from_fileobj(stream).pc_data
    columns = {k: v for k, v in columns_of(records).items() if not k.startswith(_PADDING)}
    if header.data not in ("ascii", "binary"):
        _interleave(columns, header)
    return Table(columns, Layout("pcd", header))


def _pack_colour(columns: Columns) -> None:
    if all(name in columns and columns[name].dtype == np.uint8 for name in CHANNELS):
        red, green, blue = (columns.pop(name).astype(np.uint32) for name in CHANNELS)
        packed = red << 16 | green << 8 | blue
        if "alpha" in columns and columns["alpha"].dtype == np.uint8:
            columns["rgba"] = packed | columns.pop("alpha").astype(np.uint32) << 24
        else:
            columns["rgb"] = packed.view(np.float32)


def write(path: Path, table: Table) -> None:
    pypcd4 = require("pypcd4", extra="io")
    require_numbers(table.columns, "PCD")
    columns = group_components(table.columns)
    _pack_colour(columns)
    for name, values in columns.items():
        if not name.replace("_", "").replace("-", "").replace(".", "").isalnum():
            raise ValueError(f"PCD cannot hold the field name '{name}'; rename it, or write .npz")
        columns[name] = values.astype(np.float32) if values.dtype == np.float16 else values
    shape: dict[str, Any] = {"width": len(table)}
    if table.layout.format == "pcd":
        source = table.layout.details
        shape["viewpoint"] = source.viewpoint
        if source.width * source.height == len(table):
            shape.update(width=source.width, height=source.height)
    header = pypcd4.MetaData(
        fields=tuple(columns),
        size=tuple(values.dtype.itemsize for values in columns.values()),
        type=tuple(values.dtype.kind.upper() for values in columns.values()),
        count=tuple(values.shape[1] if values.ndim > 1 else 1 for values in columns.values()),
        points=len(table),
        **shape,
    )
    records = Table(columns).records().view(header.build_dtype())
    pypcd4.PointCloud(header, records).save(path, pypcd4.Encoding.BINARY)
