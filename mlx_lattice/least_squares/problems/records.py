"""The records of g2o's and TORO's text formats, and the reader that sorts a file into them."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import hypot, inf
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_lattice.least_squares.errors import FileError
from mlx_lattice.least_squares.problems.text import Line, integer, joined, numbers, quoted

POSE, LANDMARK, OFFSET = "pose", "landmark", "offset"


class Form(NamedTuple):
    """What follows a tag: ids, a value and, for an edge, the upper triangle of its information.

    Attributes:
        dimension: 2 or 3.
        ids: What each id names. A vertex or an offset defines its own.
        value: The names of the value's numbers.
        error: For an edge, the name of its function in `edge_errors`.
    """

    dimension: int
    ids: tuple[str, ...]
    value: str
    error: str | None = None

    @property
    def width(self) -> int:
        return self.value.count(" ") + 1

    @property
    def freedom(self) -> int:
        """The width of an edge's error."""
        return min(self.width, 6) if self.error else 0


_XY, _XYZ, _PLANAR = "x y", "x y z", "x y θ"
_QUATERNION, _EULER = "x y z qx qy qz qw", "x y z roll pitch yaw"
_G2O = {
    "VERTEX_SE2": Form(2, (POSE,), _PLANAR),
    "VERTEX_XY": Form(2, (LANDMARK,), _XY),
    "PARAMS_SE2OFFSET": Form(2, (OFFSET,), _PLANAR),
    "EDGE_SE2": Form(2, (POSE, POSE), _PLANAR, "motion"),
    "EDGE_SE2_OFFSET": Form(2, (POSE, POSE, OFFSET, OFFSET), _PLANAR, "motion"),
    "EDGE_SE2_XY": Form(2, (POSE, LANDMARK), _XY, "sighting"),
    "EDGE_SE2_POINTXY_OFFSET": Form(2, (POSE, LANDMARK, OFFSET), _XY, "sighting"),
    "EDGE_BEARING_SE2_XY": Form(2, (POSE, LANDMARK), "angle", "bearing"),
    "EDGE_POINTXY": Form(2, (LANDMARK, LANDMARK), _XY, "displacement"),
    "EDGE_PRIOR_SE2": Form(2, (POSE,), _PLANAR, "prior"),
    "EDGE_PRIOR_SE2_XY": Form(2, (POSE,), _XY, "position"),
    "EDGE_PRIOR_XY": Form(2, (LANDMARK,), _XY, "position"),
    "VERTEX_SE3:QUAT": Form(3, (POSE,), _QUATERNION),
    "VERTEX_TRACKXYZ": Form(3, (LANDMARK,), _XYZ),
    "PARAMS_SE3OFFSET": Form(3, (OFFSET,), _QUATERNION),
    "EDGE_SE3:QUAT": Form(3, (POSE, POSE), _QUATERNION, "motion"),
    "EDGE_SE3_OFFSET": Form(3, (POSE, POSE, OFFSET, OFFSET), _QUATERNION, "motion"),
    "EDGE_SE3_TRACKXYZ": Form(3, (POSE, LANDMARK, OFFSET), _XYZ, "sighting"),
    "EDGE_POINTXYZ": Form(3, (LANDMARK, LANDMARK), _XYZ, "displacement"),
    "EDGE_SE3_PRIOR": Form(3, (POSE, OFFSET), _QUATERNION, "prior"),
    "EDGE_SE3_XYZ_PRIOR": Form(3, (POSE, OFFSET), _XYZ, "position"),
    "EDGE_POINTXYZ_PRIOR": Form(3, (LANDMARK,), _XYZ, "position"),
}
TORO = {
    "VERTEX2": _G2O["VERTEX_SE2"],
    "VERTEX": _G2O["VERTEX_SE2"],
    "EDGE2": _G2O["EDGE_SE2"],
    "EDGE": _G2O["EDGE_SE2"],
    "VERTEX3": Form(3, (POSE,), _EULER),
    "EDGE3": Form(3, (POSE, POSE), _EULER, "motion"),
}
FORMS = _G2O | TORO
# These add nothing to the cost. TORO merges equivalent poses only when it is asked to.
_CARRIED = {"EQUIV", "ROBOTLASER1", "VERTEX_TAG", "VERTEX_ELLIPSE"}
_CARRIED |= {"PARAMS_CAMERACALIB", "PARAMS_STEREOCAMERACALIB", "PARAMS_CAMERAPARAMETERS"}
# g2o asks these for an offset, and then measures from the pose itself.
_OFFSET_UNUSED = ("EDGE_SE2_POINTXY_OFFSET", "EDGE_SE3_XYZ_PRIOR")
# TORO lists xx xy yy θθ xθ yθ.
_TORO_PLANAR = ([0, 0, 1, 2, 0, 1], [0, 1, 1, 2, 2, 2])
_UNIT_TRIANGLE = np.eye(6)[np.triu_indices(6)].tolist()


def is_tag(word: str) -> bool:
    """Whether a line that starts with this word belongs to a pose graph."""
    return word.upper().startswith(("VERTEX", "EDGE", "PARAMS", "FIX", *_CARRIED))


@dataclass
class Definition:
    """A vertex or an offset. One that only edges mention has no tag and no value."""

    kind: str
    line: int
    tag: str | None = None
    value: Sequence[float] = ()


@dataclass
class Measurements:
    """All the edges that have one tag."""

    tag: str
    ids: list[list[int]] = field(default_factory=list)
    numbers: "array[float]" = field(default_factory=lambda: array("d"))
    lines: list[int] = field(default_factory=list)

    @property
    def form(self) -> Form:
        return FORMS[self.tag]

    def values(self) -> np.ndarray:
        """The measurements, with any 3-D rotation as a quaternion."""
        return stored(self._table()[:, : self.form.width])

    def information(self) -> np.ndarray:
        size = self.form.freedom
        rows, cols = _TORO_PLANAR if self.tag in TORO and size == 3 else np.triu_indices(size)
        matrices = np.zeros((len(self.lines), size, size))
        matrices[:, rows, cols] = matrices[:, cols, rows] = self._table()[:, self.form.width :]
        return matrices

    def _table(self) -> np.ndarray:
        return np.frombuffer(self.numbers).reshape(len(self.lines), -1)


class Records:
    """The records of a file, which may come in any order.

    Attributes:
        text: Every line.
        vertices: By id: those with a record in the file's order, and then those without.
        edges: By tag.
        fixed: The line of each id in a FIX record.
    """

    def __init__(self, path: Path, lines: Iterable[Line], largest: float) -> None:
        self.path, self._largest = path, largest
        self.text: list[str] = []
        self.vertices: dict[int, Definition] = {}
        self.edges: dict[str, Measurements] = {}
        self.fixed: dict[int, int] = {}
        self._offsets: dict[int, Definition] = {}
        self.dimension = self._first_line = 0
        for line, fields, text in lines:
            self.text.append(text)
            tag = fields[0].upper() if fields else None
            if tag == "FIX":
                self._add_fix(line, fields[1:])
            elif tag in FORMS:
                self._add(line, tag, fields[1:])
            elif tag is not None and tag not in _CARRIED:
                raise self._unknown(line, fields[0])
        if not self.edges:
            raise ValueError(f"{path} has no edges, so there is nothing to solve.")
        self._resolve_ids()

    def offsets(self, edges: Measurements) -> list[np.ndarray]:
        """For each offset that these edges use, its pose at each of them."""
        columns = [i for i, kind in enumerate(edges.form.ids) if kind == OFFSET]
        return [
            np.array([self._offsets[ids[column]].value for ids in edges.ids])
            for column in ([] if edges.tag in _OFFSET_UNUSED else columns)
        ]

    def _ids(self, line: int, fields: Sequence[str]) -> list[int]:
        return [integer(self.path, line, each, "a vertex id") for each in fields]

    def _add_fix(self, line: int, fields: list[str]) -> None:
        if not fields:
            raise FileError(self.path, line, "FIX needs a vertex id.")
        self.fixed |= dict.fromkeys(self._ids(line, fields), line)
        if len(fields) > 1:
            # They are saved one to a line, as g2o saves them.
            self.text[-1] = joined(["\n".join(f"FIX {each}" for each in fields)], self.text[-1])

    def _add(self, line: int, tag: str, fields: list[str]) -> None:
        form = FORMS[tag]
        if not self.dimension:
            self.dimension, self._first_line = form.dimension, line
        if form.dimension != self.dimension:
            fault = f"{tag} mixes 2-D and 3-D records; see line {self._first_line}."
            raise FileError(self.path, line, fault)
        count, width, freedom = len(form.ids), form.width, form.freedom
        triangle = freedom * (freedom + 1) // 2
        unweighted = tag == "EDGE3" and len(fields) == count + width
        if len(fields) != count + width + triangle and not unweighted:
            information = f", and {triangle} of the information matrix" if triangle else ""
            raise FileError(
                self.path,
                line,
                f"{tag} needs {count + width + triangle} values ({' '.join(form.ids)} "
                f"{form.value}{information}), but the line has {len(fields)}.",
            )
        ids = self._ids(line, fields[:count])
        values = numbers(self.path, line, fields[count:], self._largest)
        if form.value == _QUATERNION:
            norm = hypot(*values[3:7])
            if not 1e-6 < norm < inf:
                raise FileError(self.path, line, f"the quaternion has length {norm:g}, not 1.")
            values[3:7] = [x / norm for x in values[3:7]]
        if form.error:
            edges = self.edges.get(tag) or self.edges.setdefault(tag, Measurements(tag))
            edges.ids.append(ids)
            edges.numbers.extend(values + _UNIT_TRIANGLE if unweighted else values)
            edges.lines.append(line)
            return
        known, noun = (self._offsets, OFFSET) if OFFSET in form.ids else (self.vertices, "vertex")
        if ids[0] in known:
            fault = f"duplicate {noun} {ids[0]}, already defined on line {known[ids[0]].line}."
            raise FileError(self.path, line, fault)
        value = stored(np.array(values)).tolist() if form.value == _EULER else values
        known[ids[0]] = Definition(form.ids[0], line, tag, value)

    def _unknown(self, line: int, word: str) -> FileError:
        return FileError(
            self.path,
            line,
            f"unknown record {quoted(word)}. Separate fields by spaces, and start a comment with "
            f"#. A pose graph may hold FIX, {', '.join(FORMS)}.",
        )

    def _resolve_ids(self) -> None:
        # Where a file lists the vertices of a kind, a further id is more likely a slip.
        listed = {each.kind for number, each in self.vertices.items() if number not in self.fixed}
        for edges in self.edges.values():
            for line, ids in zip(edges.lines, edges.ids, strict=True):
                for kind, number in zip(edges.form.ids, ids, strict=True):
                    if fault := self._mention(kind, number, line, kind in listed):
                        raise FileError(self.path, line, fault)
        for number, line in self.fixed.items():
            if number not in self.vertices:
                raise FileError(self.path, line, f"missing vertex {number}: no record has that id.")

    def _mention(self, kind: str, number: int, line: int, listed: bool) -> str | None:
        """Note that an edge names this id; return what is wrong with that, if anything."""
        if kind == OFFSET:
            missing = f"missing offset {number}: no {self.tag_of(kind)} record has that id."
            return None if number in self._offsets else missing
        vertex = self.vertices.get(number)
        if vertex is None and listed:
            return (
                f"missing vertex {number}: no {self.tag_of(kind)} record has that id. Give every "
                f"{kind} a record, or none."
            )
        if vertex is None:
            self.vertices[number] = Definition(kind, line)
        elif vertex.kind != kind:
            return f"vertex {number} must be a {kind}, but line {vertex.line} has a {vertex.kind}."
        return None

    @property
    def is_toro(self) -> bool:
        return next(iter(self.edges)) in TORO

    def tag_of(self, kind: str) -> str:
        """The tag that defines a pose, a landmark or an offset in this file's dialect."""
        forms = TORO if self.is_toro and kind == POSE else _G2O
        wanted = self.dimension, (kind,), None
        return next(tag for tag, x in forms.items() if (x.dimension, x.ids, x.error) == wanted)


def stored(values: np.ndarray) -> np.ndarray:
    """Values as the Lie groups store them, with a quaternion for roll, pitch and yaw."""
    if values.shape[-1] != 6:
        return values
    halves = np.moveaxis(values[..., 3:], -1, 0) / 2
    (sr, sp, sy), (cr, cp, cy) = np.sin(halves), np.cos(halves)
    x, y = sr * cp * cy - cr * sp * sy, cr * sp * cy + sr * cp * sy
    z, w = cr * cp * sy - sr * sp * cy, cr * cp * cy + sr * sp * sy
    return np.concatenate([values[..., :3], np.stack([x, y, z, w], axis=-1)], axis=-1)


def written(tag: str, value: np.ndarray) -> list[float]:
    """A vertex's numbers as its record lists them; the inverse of `stored`."""
    if FORMS[tag].value != _EULER:
        return value.tolist()
    x, y, z, w = value[3:]
    # Half the sum and half the difference of yaw and roll stay exact at a pitch of 90°.
    plus, minus = np.arctan2(z + x, w - y), np.arctan2(z - x, w + y)
    pitch = 2 * np.arctan2(hypot(z - x, w + y), hypot(z + x, w - y)) - np.pi / 2
    roll, yaw = np.angle(np.exp(1j * np.array([plus - minus, plus + minus])))
    return np.r_[value[:3], roll, pitch, yaw].tolist()
