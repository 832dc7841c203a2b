"""Pose graphs in g2o's text format, 2-D and 3-D."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.least_squares.arrays import cast, to_host
from mlx_lattice.least_squares.lie.components import Components, stack, unstack
from mlx_lattice.least_squares.lie.formulas import se2_between, se3_between
from mlx_lattice.least_squares.lie.groups import SE2, SE3
from mlx_lattice.least_squares.parameter import Parameter
from mlx_lattice.least_squares.problems.problem import Problem, absent, widest_plane
from mlx_lattice.least_squares.problems.text import FileError, Line, integer, numbers, quoted
from mlx_lattice.least_squares.solvers.damping import Nielsen
from mlx_lattice.least_squares.tracking.functions import cat
from mlx_lattice.least_squares.tracking.tracked import combine


class _Dialect(NamedTuple):
    vertex: str
    edge: str
    group: Any
    between: Callable[[Components, Components], Components]


_DIALECTS = (
    _Dialect("VERTEX_SE2", "EDGE_SE2", SE2, se2_between),
    _Dialect("VERTEX_SE3:QUAT", "EDGE_SE3:QUAT", SE3, se3_between),
)
_DIALECT_OF_TAG = {tag: dialect for dialect in _DIALECTS for tag in dialect[:2]}


def _edge_error(dialect: _Dialect, a: mx.array, b: mx.array, undo: mx.array) -> mx.array:
    """``Log(Z⁻¹ a⁻¹ b)``, where ``undo`` is the inverse of the measurement ``Z``."""
    relative = dialect.between(unstack(a), unstack(b))
    return stack(dialect.group._log(dialect.group._compose(unstack(undo), relative)))


class PoseGraph(Problem):
    """The poses of a g2o file, as `read_problem` returns them.

    Calling it gives the errors of the edges, of shape ``(edges, 3)`` in 2-D and ``(edges, 6)`` in
    3-D. The poses in ``FIX`` records are held; without any, the one with the lowest id is.

    Attributes:
        ids: The id of each vertex, in the file's order.
        free: A `Parameter` of the poses that are not held.
    """

    format = "g2o"

    def __init__(self, path: Path, lines: Iterable[Line], dtype: mx.Dtype) -> None:
        records = _Records(path, lines, dtype)
        self._dialect = records.dialect
        group = self._dialect.group
        self.ids = list(records.vertex_lines)
        self._edges, self._fixed = records.edges(), records.fixed()
        held = np.zeros(len(self.ids), bool)
        held[self._fixed or [self.ids.index(min(self.ids))]] = True
        if held.all():
            raise ValueError(f"{path} has no free vertex to solve for; remove a FIX record.")

        poses = np.array(records.vertex_values).reshape(-1, group._width)
        self._held = group(mx.array(poses[held], dtype))
        self.free = Parameter(group(mx.array(poses[~held], dtype)))
        self._rows = np.argsort(np.argsort(~held, kind="stable"))

        self._edge_values = np.array(records.edge_values).reshape(len(self._edges), -1)
        measured, triangles = np.hsplit(self._edge_values, [group._width])
        self._undo = cast(group(measured).Inv().tensor(), dtype)
        mx.eval(self._undo)
        width = group._tangent_width
        rows, cols = np.triu_indices(width)
        self.weight = np.zeros((len(measured), width, width))
        self.weight[:, rows, cols] = self.weight[:, cols, rows] = triangles

        self.counts = {"poses": len(self.ids), "edges": len(self._edges)}
        unused = [self.ids[row] for row in absent(self._edges, len(self.ids))]
        self.untouched = {"vertices": unused} if unused else {}
        super().__init__(path, np.array(records.edge_lines))

    @property
    def poses(self) -> Any:
        """Every pose, as untracked `SE2` or `SE3`, in the order of ``ids``."""
        return cat([self._held, self.free.detach()])[self._rows]

    def __call__(self) -> Any:
        table, rows = cat([self._held, self.free]), self._rows[self._edges]
        error = partial(_edge_error, self._dialect)
        return combine(error, "The edge error", table[rows[:, 0]], table[rows[:, 1]], self._undo)

    def _solver_defaults(self) -> dict[str, Any]:
        # A long trajectory bends at almost no cost, and ordinary damping would stiffen it.
        return {"strategy": Nielsen(damping=1e-6, down=0.01)}

    def _describe(self, factor: int) -> str:
        start, end = (self.ids[row] for row in self._edges[factor])
        return f"the edge from vertex {start} to {end}"

    def _lines(self) -> Iterator[Sequence[Any]]:
        for vertex, pose in zip(self.ids, self.poses.tolist(), strict=True):
            yield self._dialect.vertex, vertex, *pose
        for row in self._fixed:
            yield "FIX", self.ids[row]
        for (start, end), values in zip(self._edges.tolist(), self._edge_values, strict=True):
            yield self._dialect.edge, self.ids[start], self.ids[end], *values.tolist()

    def _positions(self) -> np.ndarray:
        return to_host(self.poses)[:, : self._dialect.group._point_width]

    def _draw(self, axes: Any, positions: np.ndarray) -> None:
        plane = widest_plane(self._initial_positions)
        segments = positions[:, plane][self._edges]
        collections = require("matplotlib.collections", extra="plot")
        axes.add_collection(collections.LineCollection(segments, linewidths=0.5))
        axes.autoscale()
        axes.set(xlabel="xyz"[plane[0]], ylabel="xyz"[plane[1]])


class _Records:
    """The records of a file, which may come in any order."""

    def __init__(self, path: Path, lines: Iterable[Line], dtype: mx.Dtype) -> None:
        self._path, self._largest = path, mx.finfo(dtype).max
        self._first: tuple[_Dialect, int] | None = None
        self._ends: list[int] = []
        self._fix_lines: dict[int, int] = {}
        self.vertex_lines: dict[int, int] = {}
        self.vertex_values, self.edge_values, self.edge_lines = array("d"), array("d"), array("q")
        for line, (tag, *fields) in lines:
            if tag.upper() == "FIX":
                self._add_fix(line, fields)
            else:
                self._add(line, tag, fields)
        if self._first is None or not self.edge_lines:
            raise ValueError(f"{path} has no edges, so there is nothing to solve.")
        self.dialect: _Dialect = self._first[0]
        self._row_of: dict[int, int] = {vertex: row for row, vertex in enumerate(self.vertex_lines)}

    def edges(self) -> np.ndarray:
        """The rows, among the vertices, of both ends of each edge."""
        rows = [self._row(end, self.edge_lines[i // 2]) for i, end in enumerate(self._ends)]
        return np.array(rows).reshape(-1, 2)

    def fixed(self) -> list[int]:
        """The rows of the vertices in FIX records."""
        return [self._row(vertex, line) for vertex, line in self._fix_lines.items()]

    def _row(self, vertex: int, line: int) -> int:
        if vertex not in self._row_of:
            fault = f"missing vertex {vertex}: no {self.dialect.vertex} record has that id."
            raise FileError(self._path, line, fault)
        return self._row_of[vertex]

    def _ids(self, line: int, fields: Sequence[str]) -> list[int]:
        return [integer(self._path, line, field, "a vertex id") for field in fields]

    def _add_fix(self, line: int, fields: list[str]) -> None:
        if not fields:
            raise FileError(self._path, line, "FIX needs a vertex id.")
        self._fix_lines |= dict.fromkeys(self._ids(line, fields), line)

    def _add(self, line: int, tag: str, fields: list[str]) -> None:
        dialect = self._dialect(line, tag)
        group, is_edge = dialect.group, tag.upper() == dialect.edge
        triangle = group._tangent_width * (group._tangent_width + 1) // 2
        id_count, expected = (2, 2 + group._width + triangle) if is_edge else (1, 1 + group._width)
        if len(fields) != expected:
            information = f" and {triangle} information entries" if is_edge else ""
            raise FileError(
                self._path,
                line,
                f"{tag} needs {expected} values ({'two ids' if is_edge else 'an id'}, "
                f"{group._layout}{information}), but the line has {len(fields)}.",
            )
        ids = self._ids(line, fields[:id_count])
        values = numbers(self._path, line, fields[id_count:], self._largest)
        if group._quaternion is not None:
            norm = math.hypot(*values[group._quaternion])
            if not 1e-6 < norm < math.inf:
                raise FileError(self._path, line, f"the quaternion has length {norm:g}, not 1.")
            values[group._quaternion] = [x / norm for x in values[group._quaternion]]
        if is_edge:
            self._ends += ids
            self.edge_values.extend(values)
            self.edge_lines.append(line)
        elif (earlier := self.vertex_lines.setdefault(ids[0], line)) != line:
            fault = f"duplicate vertex {ids[0]}, already defined on line {earlier}."
            raise FileError(self._path, line, fault)
        else:
            self.vertex_values.extend(values)

    def _dialect(self, line: int, tag: str) -> _Dialect:
        dialect = _DIALECT_OF_TAG.get(tag.upper())
        if dialect is None:
            raise FileError(
                self._path,
                line,
                f"unknown record {quoted(tag)}. A g2o file may hold {', '.join(_DIALECT_OF_TAG)} "
                "and FIX, with fields separated by spaces; start a comment with #.",
            )
        self._first = self._first or (dialect, line)
        if dialect is not self._first[0]:
            fault = f"{tag} mixes 2-D and 3-D records; see line {self._first[1]}."
            raise FileError(self._path, line, fault)
        return dialect
