"""E57, through pye57's binding of libE57Format: all scans, each moved by its pose."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.io.names import AXES, CHANNELS, NORMALS
from mlx_lattice.io.pieces import PIECE, Pieces
from mlx_lattice.io.table import Columns, Layout, Table

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_COLOURS = dict(zip(CHANNELS, ("colorRed", "colorGreen", "colorBlue"), strict=True))
_NAMES = {
    **{theirs: ours for ours, theirs in _COLOURS.items()},
    **dict(zip(("normalX", "normalY", "normalZ"), NORMALS, strict=True)),
    "rowIndex": "row_index",
    "columnIndex": "column_index",
    "returnIndex": "return_index",
    "returnCount": "number_of_returns",
    "timeStamp": "time_stamp",
}
# The field that says where each of these has no meaning.
_FLAGS = {
    **dict.fromkeys(CHANNELS, "isColorInvalid"),
    "intensity": "isIntensityInvalid",
    "time_stamp": "isTimeStampInvalid",
}
_NOT_FIELDS = {
    *_CARTESIAN, *_SPHERICAL, *_FLAGS.values(), "cartesianInvalidState", "sphericalInvalidState"
}  # fmt: skip
_FULL_DEPTH = 255 * 256


def _library() -> ModuleType:
    return require("pye57.libe57", extra="e57")


def _number(parent: Any, path: str, default: float) -> float:
    """The value at ``path`` under a node, in whichever of the three types it is stored."""
    for name in path.split("/"):
        if not parent.isDefined(name):
            return default
        parent = parent[name]
    return parent.scaledValue() if hasattr(parent, "scaledValue") else parent.value()


def _pose(scan: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rotation matrix and the translation, by name: files list the parts in any order."""
    w, x, y, z = (_number(scan, f"pose/rotation/{part}", 0) for part in "wxyz")
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    rotation = np.eye(3) + 2 * (w * cross + cross @ cross) / (w * w + x * x + y * y + z * z or 1)
    return rotation, np.array([_number(scan, f"pose/translation/{axis}", 0) for axis in AXES])


class _Scan:
    """One scan's description, and its points."""

    def __init__(self, image: Any, node: Any) -> None:
        library = _library()
        self._image, self._node, self.count = image, node, node["points"].childCount()
        prototype = library.StructureNode(node["points"].prototype())
        names = (prototype.get(index).elementName() for index in range(prototype.childCount()))
        numbers = library.FloatNode | library.IntegerNode | library.ScaledIntegerNode
        self._stored = {k: prototype[k] for k in names if isinstance(prototype[k], numbers)}
        self.fields: dict[str, str] = {}
        for name in (name for name in self._stored if name not in _NOT_FIELDS):
            bare = name.rpartition(":")[2]
            ours = _NAMES.get(bare, bare)
            self.fields[name if ours in (*self.fields, *AXES) else ours] = name

    def is_whole(self, field: str) -> bool:
        """Whether every point has an integer for this field."""
        stored = self._stored.get(self.fields.get(field, ""))
        return isinstance(stored, _library().IntegerNode) and _FLAGS.get(field) not in self._stored

    def colour_limits(self, channel: str) -> tuple[float, float] | None:
        """The values of black and of full brightness, if the scan has them for this channel."""
        if (node := self._stored.get(self.fields.get(channel, ""))) is None:
            return None
        if hasattr(node, "scaledMinimum"):
            stored = node.scaledMinimum(), node.scaledMaximum()
        else:
            stored = node.minimum(), node.maximum()
        stated = (
            _number(self._node, f"colorLimits/{_COLOURS[channel]}Minimum", stored[0]),
            _number(self._node, f"colorLimits/{_COLOURS[channel]}Maximum", stored[1]),
        )
        return next(((low, high) for low, high in (stated, stored) if 0 < high - low < 2**32), None)

    def _positions(self, raw: Columns) -> np.ndarray:
        if set(_CARTESIAN) <= raw.keys():
            xyz, state = np.stack([raw[name] for name in _CARTESIAN], 1), "cartesianInvalidState"
        elif set(_SPHERICAL) <= raw.keys():
            distance, azimuth, elevation = (raw[name] for name in _SPHERICAL)
            flat = np.cos(elevation)
            directions = [flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)]
            xyz, state = np.stack(directions, 1) * distance[:, None], "sphericalInvalidState"
        else:
            raise ValueError("a scan has neither Cartesian nor spherical coordinates")
        if state in raw:
            xyz[raw[state] != 0] = np.nan
        return xyz

    def pieces(self) -> Iterator[Columns]:
        """The points in the file's frame. Values that are marked invalid are NaN."""
        library, (rotation, translation) = _library(), _pose(self._node)
        # pye57 takes NumPy's usual code for int64, "l", to mean 32 bits.
        arrays = {
            name: np.empty(PIECE, "q" if isinstance(node, library.IntegerNode) else "d")
            for name, node in self._stored.items()
        }
        buffers = library.VectorSourceDestBuffer()
        for name, array in arrays.items():
            buffers.append(library.SourceDestBuffer(self._image, name, array, PIECE, True, True))
        left = self.count
        with closing(self._node["points"].reader(buffers)) as reader:
            while left:
                if not (count := min(reader.read(), left)):
                    raise ValueError(f"it is truncated: a scan lacks {left} of its points")
                raw, left = {k: array[:count].copy() for k, array in arrays.items()}, left - count
                xyz = self._positions(raw) @ rotation.T + translation
                columns = dict(zip(AXES, xyz.T, strict=True))
                for field, name in self.fields.items():
                    flag = raw.get(_FLAGS.get(field, ""))
                    columns[field] = (
                        raw[name] if flag is None else np.where(flag, np.nan, raw[name])
                    )
                if set(NORMALS) <= columns.keys():
                    turned = rotation @ [columns[name] for name in NORMALS]
                    columns.update(zip(NORMALS, turned, strict=True))
                yield columns


@contextmanager
def _scans(path: Path) -> Iterator[list[_Scan]]:
    library = _library()
    path.stat()
    try:
        with closing(library.ImageFile(os.fsencode(path), "r")) as image:
            nodes = image.root()["data3D"] if image.root().isDefined("data3D") else ()
            yield [_Scan(image, nodes[index]) for index in range(len(nodes))]
    except library.E57Exception as error:
        raise ValueError(f"it is truncated or damaged: {str(error).splitlines()[0]}") from error


def _to_16_bits(values: np.ndarray, limits: tuple[float, float] | None) -> np.ndarray:
    if limits is None or (limits[0] == 0 and _FULL_DEPTH <= limits[1] < 1 << 16):
        return values
    return (values - limits[0]) * (65535 / (limits[1] - limits[0]))


def _field_types(scans: list[_Scan]) -> dict[str, str]:
    """Every field that any scan has. One that may have gaps is a float, so as to hold NaN."""
    fields = dict.fromkeys([*AXES, *(field for scan in scans for field in scan.fields)])
    return {k: "i8" if scans and all(scan.is_whole(k) for scan in scans) else "f8" for k in fields}


def _tables(path: Path) -> Iterator[Table]:
    with _scans(path) as every:
        filled = [scan for scan in every if scan.count]
        types = _field_types(filled or every) | ({"scan": "i4"} if len(every) > 1 else {})
        # Scans may differ in their range of colour, so any but 8 bits brings all to 16.
        ranges = {scan.colour_limits(name) for scan in filled for name in CHANNELS}
        is_deep = not ranges <= {None, (0, 255)}
        yield Table({name: np.empty(0, kind) for name, kind in types.items()})
        for index, scan in enumerate(every):
            for columns in scan.pieces() if scan.count else ():
                count = len(columns["x"])
                columns.setdefault("scan", np.full(count, index))
                for name in columns.keys() & set(CHANNELS) if is_deep else ():
                    columns[name] = np.rint(_to_16_bits(columns[name], scan.colour_limits(name)))
                gaps = np.full(count, np.nan)
                yield Table({k: columns.get(k, gaps).astype(kind) for k, kind in types.items()})


def read(path: Path) -> Pieces:
    # The standard has every length in metres.
    return Pieces(lambda: _tables(path), Layout("e57", units=("metre", "metre")))
