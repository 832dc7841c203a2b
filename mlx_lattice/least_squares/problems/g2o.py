"""Pose graphs, 2-D and 3-D, in the text formats of g2o and TORO."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_lattice._util.extras import require
from mlx_lattice.least_squares.arrays import to_host
from mlx_lattice.least_squares.parameter import Parameter
from mlx_lattice.least_squares.pickling import Pickled
from mlx_lattice.least_squares.problems.edge_errors import GROUPS, constants_of, edge_error
from mlx_lattice.least_squares.problems.problem import Problem, far_origin, widest_plane
from mlx_lattice.least_squares.problems.records import (
    FORMS,
    LANDMARK,
    OFFSET,
    POSE,
    TORO,
    Measurements,
    Records,
    written,
)
from mlx_lattice.least_squares.problems.start import fill_in_vertices
from mlx_lattice.least_squares.problems.text import Line, joined
from mlx_lattice.least_squares.solvers.damping import Nielsen
from mlx_lattice.least_squares.tracking.functions import cat
from mlx_lattice.least_squares.tracking.tracked import combine


class _Vertices(Pickled):
    """The poses or the landmarks of a graph, of which some are held.

    Attributes:
        records: The tag of each, and its line; 0 if the file has no record of it.
        exact: The values at the start, in float64 and in the file's frame.
        free: The others, relative to the origin.
    """

    def __init__(
        self, records: Records, kind: str, held: set[int], origin: np.ndarray, dtype: mx.Dtype
    ) -> None:
        chosen = {number: each for number, each in records.vertices.items() if each.kind == kind}
        group, new = GROUPS[records.dimension], (records.tag_of(kind), 0)
        width = group._width if kind == POSE else records.dimension
        self.ids = list(chosen)
        self.records = [(x.tag, x.line) if x.tag else new for x in chosen.values()]
        self.exact = np.array([each.value for each in chosen.values()]).reshape(-1, width)
        self._shift = np.pad(origin, (0, width - len(origin)))
        self._is_free = np.array([number not in held for number in chosen], bool)
        self._held = (self.exact - self._shift)[~self._is_free]
        start = mx.array((self.exact - self._shift)[self._is_free], dtype)
        self.free = Parameter(group(start) if kind == POSE else start)
        self._start = self.free.numpy()
        self._places = np.argsort(np.argsort(self._is_free, kind="stable"))

    def table(self) -> Any:
        """All of them, tracked, in the order of `places`."""
        return cat([self._held, self.free.tensor()])

    def places(self, rows: np.ndarray) -> np.ndarray:
        return self._places[rows]

    def now(self) -> np.ndarray:
        """Like ``exact``, at present. One that has not moved is not rounded."""
        values, current = self.exact.copy(), self.free.numpy()
        moved = (current != self._start).any(axis=1)
        values[np.flatnonzero(self._is_free)[moved]] = to_host(current[moved]) + self._shift
        return values


class _Edges(Pickled):
    """The edges with one tag.

    Attributes:
        ends: For each vertex of an edge, its kind, and its row at each edge.
    """

    def __init__(
        self, records: Records, edges: Measurements, row_of: dict[int, int], origin: np.ndarray
    ) -> None:
        self.tag, self.lines = edges.tag, np.array(edges.lines)
        self.ends = [
            (kind, np.array([row_of[ids[column]] for ids in edges.ids]))
            for column, kind in enumerate(edges.form.ids)
            if kind != OFFSET
        ]
        self.constants = constants_of(edges.tag, edges.values(), records.offsets(edges), origin)


class PoseGraph(Problem):
    """The poses and landmarks of a g2o or TORO file, as `read_problem` returns them.

    Calling it gives the errors of the edges, of shape ``(edges, 3)`` between 2-D poses and
    ``(edges, 6)`` between 3-D ones. If the file has several kinds of edge, that is a tuple, and
    ``weight`` a list. The vertices in ``FIX`` records are held; without those or a prior, the pose
    with the lowest id is.

    Attributes:
        convention: Whose errors these are, ``"g2o"`` or ``"gtsam"``.
        ids: The id of each pose, in the file's order.
        free: A `Parameter` of the poses that are not held, relative to ``origin``.
        landmark_ids: The id of each landmark, in the file's order.
        free_landmarks: A `Parameter` of the landmarks that are not held, relative to ``origin``.
    """

    def __init__(
        self, path: Path, lines: Iterable[Line], dtype: mx.Dtype, convention: str = "g2o"
    ) -> None:
        records = Records(path, lines, mx.finfo(dtype).max)
        fill_in_vertices(records)
        self.format, self.convention = "toro" if records.is_toro else "g2o", convention
        self._text, self._dimension = records.text, records.dimension
        touched = _touched(records)
        held = set(records.fixed) or _gauge(records, touched)
        if held >= touched:
            raise ValueError(f"{path} has no free vertex to solve for; remove a FIX record.")

        places = np.array([records.vertices[number].value[: self._dimension] for number in touched])
        # Poses turn about their own positions, so float64 is accurate anywhere on Earth.
        self.origin = far_origin(places) if dtype == mx.float32 else np.zeros(self._dimension)
        self._vertices = {
            kind: _Vertices(records, kind, held, self.origin, dtype) for kind in (POSE, LANDMARK)
        }
        poses, landmarks = self._vertices.values()
        self.ids, self.landmark_ids = poses.ids, landmarks.ids
        self.free, self.free_landmarks = poses.free, landmarks.free

        row_of = {number: row for x in (poses, landmarks) for row, number in enumerate(x.ids)}
        self._edges = [_Edges(records, x, row_of, self.origin) for x in records.edges.values()]
        weights = [edges.information() for edges in records.edges.values()]
        self.weight = weights if len(weights) > 1 else weights[0]
        self.counts = {"poses": len(poses.ids)}
        self.counts |= {"landmarks": len(landmarks.ids)} if landmarks.ids else {}
        self.counts["edges"] = sum(map(len, weights))
        unused = [number for number in records.vertices if number not in touched]
        self.untouched = {"vertices": unused} if unused else {}
        # g2o wants a vertex before any record that names it.
        starts = (edges.lines[0] for edges in records.edges.values())
        self._new_vertex_line = min(*starts, *records.fixed.values(), len(self._text))
        super().__init__(path)

    @property
    def poses(self) -> Any:
        """Every pose in the file's frame, as float64 `SE2` or `SE3`, in the order of ``ids``."""
        return GROUPS[self._dimension](self._vertices[POSE].now())

    @property
    def landmarks(self) -> np.ndarray:
        """Every landmark in the file's frame, in float64, in the order of ``landmark_ids``."""
        return self._vertices[LANDMARK].now()

    def __call__(self) -> Any:
        tables = {kind: each.table() for kind, each in self._vertices.items() if each.ids}
        errors = tuple(
            combine(
                partial(edge_error, edges.tag, self.convention),
                f"The error of {edges.tag}",
                *(tables[kind][self._vertices[kind].places(rows)] for kind, rows in edges.ends),
                *edges.constants,
            )
            for edges in self._edges
        )
        return errors if len(errors) > 1 else errors[0]

    def _solver_defaults(self) -> dict[str, Any]:
        # A long trajectory bends at almost no cost, and ordinary damping would stiffen it.
        return {"strategy": Nielsen(damping=1e-6, down=0.01)}

    def _locate(self, residual: int, factor: int) -> tuple[int, str]:
        edges = self._edges[residual]
        ends = [str(self._vertices[kind].ids[rows[factor]]) for kind, rows in edges.ends]
        name = "the edge from vertex" if len(ends) == 2 else "the prior on vertex"
        is_planar_toro = edges.tag in TORO and self._dimension == 2
        order = " (TORO lists the information as xx xy yy θθ xθ yθ)" if is_planar_toro else ""
        return edges.lines[factor], f"{name} {' to '.join(ends)}{order}"

    def _lines(self) -> Iterator[str]:
        text, new = list(self._text), []
        for each in self._vertices.values():
            for number, (tag, line), value, start in zip(
                each.ids, each.records, each.now(), each.exact, strict=True
            ):
                if not line:
                    new.append(joined([tag, number, *written(tag, value)]))
                elif (value != start).any():
                    text[line - 1] = joined([tag, number, *written(tag, value)], text[line - 1])
        yield from text[: self._new_vertex_line - 1] + new + text[self._new_vertex_line - 1 :]

    def _positions(self) -> np.ndarray:
        return np.vstack([each.now()[:, : self._dimension] for each in self._vertices.values()])

    def _draw(self, axes: Any, positions: np.ndarray) -> None:
        plane = widest_plane(self._initial_positions)
        poses, landmarks = np.split(positions[:, plane], [len(self.ids)])
        collections = require("matplotlib.collections", extra="plot")
        for edges in self._edges:
            if FORMS[edges.tag].error == "motion":
                segments = np.stack([poses[rows] for _, rows in edges.ends], axis=1)
                axes.add_collection(collections.LineCollection(segments, linewidths=0.5))
        axes.plot(*poses.T, ".", markersize=0.7, color="tab:blue")
        axes.plot(*landmarks.T, "+", markersize=3, color="tab:red")
        axes.set(xlabel="xyz"[plane[0]], ylabel="xyz"[plane[1]])

    def _set_version_1(self, attributes: dict[str, Any]) -> None:
        """It held tables and no text, and had GTSAM's errors."""
        ids, (vertex, edge, *_) = attributes["ids"], attributes["_dialect"]
        poses = cat([attributes["_held"], attributes["free"]])[attributes["_rows"]]
        rows = [[vertex, number, *pose] for number, pose in zip(ids, poses.tolist(), strict=True)]
        rows += [["FIX", ids[row]] for row in attributes["_fixed"]]
        for ends, values in zip(attributes["_edges"], attributes["_edge_values"], strict=True):
            rows.append([edge, *(ids[row] for row in ends), *values.tolist()])
        lines = ((number, text.split(), text) for number, text in enumerate(map(joined, rows), 1))
        PoseGraph.__init__(self, attributes["_path"], lines, attributes["free"].dtype, "gtsam")
        # The pickle may hold the parameter elsewhere too.
        attributes["free"].data = self.free
        self.free = self._vertices[POSE].free = attributes["free"]
        vars(self).update({name: attributes[name] for name in ("weight", "_initial_positions")})


class _Dialect(NamedTuple):
    """Only pickles of version 1 name this."""

    vertex: str
    edge: str
    group: Any
    between: Any


def _touched(records: Records) -> set[int]:
    return {
        ids[column]
        for edges in records.edges.values()
        for column, kind in enumerate(edges.form.ids)
        if kind != OFFSET
        for ids in edges.ids
    }


def _gauge(records: Records, touched: set[int]) -> set[int]:
    """The vertex to hold where no FIX record names one, unless a prior ties the graph down."""
    if any(edges.form.error in ("prior", "position") for edges in records.edges.values()):
        return set()
    return {min(touched, key=lambda number: (records.vertices[number].kind != POSE, number))}
