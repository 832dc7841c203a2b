"""Starting values for the vertices that a pose graph mentions only in its edges."""

from collections import deque

import numpy as np

from mlx_lattice.least_squares.errors import FileError
from mlx_lattice.least_squares.problems.edge_errors import GROUPS
from mlx_lattice.least_squares.problems.records import LANDMARK, POSE, Records

_WORLD = -1


class _Links:
    """Every way in which one measurement places a vertex, given another vertex or the world."""

    def __init__(self, records: Records, row_of: dict[int, int]) -> None:
        self.group = GROUPS[records.dimension]
        self.identity = self.group.Exp(np.zeros((1, self.group._tangent_width))).numpy()
        self.motions: list[np.ndarray] = []
        self.leaving: dict[int, list[tuple[int, int]]] = {row: [] for row in range(-1, len(row_of))}
        self.positions: dict[int, np.ndarray] = {}
        for edges in records.edges.values():
            error = edges.form.error
            if error in ("bearing", "displacement"):
                continue
            values = edges.values()
            # A point is placed as a pose that does not turn.
            rest = self.identity[:, values.shape[1] :].repeat(len(values), axis=0)
            motion, offsets = self.group(np.hstack([values, rest])), records.offsets(edges)
            starts = [row_of[ids[0]] for ids in edges.ids]
            if error in ("motion", "sighting") and offsets:
                motion = self.group(offsets.pop(0)) @ motion
            if offsets:
                motion = motion @ self.group(offsets[0]).Inv()
            if error == "position":
                self.positions = dict(zip(starts, motion.numpy(), strict=True)) | self.positions
            elif error == "prior":
                self._add([_WORLD] * len(starts), starts, motion.numpy())
            else:
                ends = [row_of[ids[1]] for ids in edges.ids]
                self._add(starts, ends, motion.numpy())
                if error == "motion":
                    self._add(ends, starts, motion.Inv().numpy())

    def _add(self, starts: list[int], ends: list[int], motions: np.ndarray) -> None:
        for link, (start, end) in enumerate(zip(starts, ends, strict=True), len(self.motions)):
            self.leaving[start].append((end, link))
        self.motions.extend(motions)


def fill_in_vertices(records: Records) -> None:
    """Give each vertex without a record the value that a breadth-first spanning tree leads to."""
    numbers, vertices = list(records.vertices), list(records.vertices.values())
    if all(vertex.tag for vertex in vertices):
        return
    links = _Links(records, {number: row for row, number in enumerate(numbers)})
    # The last row is the world. Each other is placed relative to its parent.
    placed = links.identity.repeat(len(vertices) + 1, axis=0)
    parents = np.full(len(placed), _WORLD)
    reached = {row for row, vertex in enumerate(vertices) if vertex.tag}
    for row in reached:
        placed[row, : len(vertices[row].value)] = vertices[row].value

    def spread(queue: deque[int]) -> None:
        while queue:
            start = queue.popleft()
            for end, link in links.leaving[start]:
                if end in reached:
                    continue
                if numbers[end] in records.fixed:
                    fault = f"vertex {numbers[end]} is fixed, but no record gives its value."
                    raise FileError(records.path, records.fixed[numbers[end]], fault)
                parents[end], placed[end] = start, links.motions[link]
                reached.add(end)
                queue.append(end)

    def precedence(row: int) -> tuple[bool, bool, int]:
        return numbers[row] not in records.fixed, row not in links.positions, numbers[row]

    spread(deque([*sorted(reached), _WORLD]))
    for kind in (POSE, LANDMARK):
        rows = (row for row, vertex in enumerate(vertices) if vertex.kind == kind)
        for row in sorted(rows, key=precedence):
            if row in reached:
                continue
            if kind == LANDMARK and row not in links.positions:
                fault = f"no edge says where landmark {numbers[row]} is; give each a record."
                raise FileError(records.path, vertices[row].line, fault)
            placed[row] = links.positions.get(row, links.identity[0])
            reached.add(row)
            spread(deque([row]))

    # Each round halves every path to the world.
    while (parents != _WORLD).any():
        placed = (links.group(placed[parents]) @ links.group(placed)).numpy()
        parents = parents[parents]
    for vertex, value in zip(vertices, placed.tolist(), strict=False):
        if not vertex.tag:
            vertex.value = value if vertex.kind == POSE else value[: records.dimension]
