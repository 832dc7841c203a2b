"""Bundle adjustment in the format of *Bundle Adjustment in the Large*."""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import to_host
from mlx_lattice.least_squares.errors import FileError
from mlx_lattice.least_squares.lie.components import square, stack, unstack
from mlx_lattice.least_squares.lie.formulas import se3_act
from mlx_lattice.least_squares.lie.groups import SO3
from mlx_lattice.least_squares.parameter import Parameter
from mlx_lattice.least_squares.problems.problem import Problem, far_origin, widest_plane
from mlx_lattice.least_squares.problems.text import Line, joined, numbers
from mlx_lattice.least_squares.tracking.tracked import combine

_HEADER = "the numbers of cameras, points and observations"
# Beyond this, float64 no longer tells one turn from the next.
_LARGEST_ANGLE = 1e15


def _reprojection_error(camera: mx.array, point: mx.array, pixel: mx.array) -> mx.array:
    *pose, focal, k1, k2 = unstack(camera)
    x, y, z = se3_act(pose, unstack(point))
    # The camera looks along -z.
    inverse_depth = -1 / z
    x, y = x * inverse_depth, y * inverse_depth
    radius = square(x) + square(y)
    scale = focal * (1 + radius * (k1 + radius * k2))
    u, v = unstack(pixel)
    return stack([scale * x - u, scale * y - v])


def _centres(cameras: np.ndarray) -> np.ndarray:
    return to_host(SO3.Exp(-cameras[:, :3]).Act(-cameras[:, 3:6]))


class BundleAdjustment(Problem):
    """The cameras and points of a BAL file, all free, as `read_problem` returns them.

    Calling it gives the reprojection errors, of shape ``(observations, 2)``.

    Attributes:
        cameras: A `Parameter` of shape ``(cameras, 10)``. A row is an `SE3` pose that maps the
            world to the camera, then the focal length and two radial terms.
        points: A `Parameter` of shape ``(points, 3)``. For both, the world is centred on
            ``origin``.
    """

    format = "bal"

    def __init__(self, path: Path, lines: Iterable[Line], dtype: mx.Dtype) -> None:
        reader = _Reader(path, dtype)
        observations, cameras, points, self._factor_lines = reader.read(lines)
        self._links, self._comments = observations[:, :2].astype(np.int64), reader.comments
        self._exact_pixels = observations[:, 2:].copy()
        ends = _centres(cameras)[self._links[:, 0]], points[self._links[:, 1]]
        # A step turns the world about its origin, so a distant one also stalls float64.
        self.origin = far_origin(np.vstack(ends))
        rotations = SO3.Exp(cameras[:, :3])
        translations = cameras[:, 3:6] + to_host(rotations.Act(self.origin))
        stored = np.hstack([translations, rotations.numpy(), cameras[:, 6:]])
        self.cameras = Parameter(mx.array(stored, dtype), trim_SE3_grad=True)
        self.points = Parameter(mx.array(points - self.origin, dtype))
        self._starts = [
            (self.cameras.numpy(), cameras.copy()),
            (self.points.numpy(), points.copy()),
        ]
        self.counts = {
            "cameras": len(cameras),
            "points": len(points),
            "observations": len(observations),
        }
        unused = {
            "cameras": np.setdiff1d(np.arange(len(cameras)), self._links[:, 0]).tolist(),
            "points": np.setdiff1d(np.arange(len(points)), self._links[:, 1]).tolist(),
        }
        self.untouched = {kind: indices for kind, indices in unused.items() if indices}
        super().__init__(path)

    def __call__(self) -> Any:
        cameras, points = self.cameras[self._links[:, 0]], self.points[self._links[:, 1]]
        return combine(_reprojection_error, "The reprojection", cameras, points, self._exact_pixels)

    def _locate(self, residual: int, factor: int) -> tuple[int, str]:
        camera, point = self._links[factor]
        name = f"observation {factor}, of point {point} by camera {camera}"
        return self._factor_lines[factor], name

    def _tables(self) -> list[np.ndarray]:
        """The cameras and points as the file lists them. One that has not moved is not rounded."""
        stored = to_host(self.cameras)
        quaternions = stored[:, 3:7] / np.linalg.norm(stored[:, 3:7], axis=1, keepdims=True)
        rotations = SO3(quaternions)
        translations = stored[:, :3] - to_host(rotations.Act(self.origin))
        cameras = np.hstack([rotations.Log(), translations, stored[:, 7:]])
        tables = [cameras, to_host(self.points) + self.origin]
        parameters = self.cameras, self.points
        for table, parameter, (start, exact) in zip(tables, parameters, self._starts, strict=False):
            unmoved = (parameter.numpy() == start).all(axis=1)
            table[unmoved] = exact[unmoved]
        return tables

    def _rows(self) -> Iterator[list[Any]]:
        yield list(self.counts.values())
        for link, pixel in zip(self._links.tolist(), self._exact_pixels.tolist(), strict=True):
            yield link + pixel
        for table in self._tables():
            yield from table.reshape(-1, 1).tolist()

    def _lines(self) -> Iterator[str]:
        comments, written = deque(self._comments), 0
        for row in self._rows():
            while comments and comments[0][0] <= written:
                yield comments.popleft()[1]
            yield joined(row)
            written += len(row)
        yield from (comment for _, comment in comments)

    def _positions(self) -> np.ndarray:
        cameras, points = self._tables()
        return np.vstack([_centres(cameras), points])

    def _set_version_1(self, attributes: dict[str, Any]) -> None:
        del attributes["_pixels"]
        super()._set_version_1(attributes | {"origin": np.zeros(3), "_comments": [], "_starts": []})

    def _draw(self, axes: Any, positions: np.ndarray) -> None:
        plane = widest_plane(self._initial_positions)
        cameras, points = np.split(positions[:, plane], [len(self.cameras)])
        axes.plot(*points.T, ".", markersize=0.7, color="0.3")
        axes.plot(*cameras.T, "^", markersize=3, color="tab:red")
        # A few points lie almost at infinity.
        bounds = np.vstack([np.percentile(points, [2, 98], axis=0), cameras])
        low, high = bounds.min(axis=0), bounds.max(axis=0)
        middle, reach = (low + high) / 2, 0.55 * (high - low).max() or 1
        axes.set(xlabel="xyz"[plane[0]], xlim=(middle[0] - reach, middle[0] + reach))
        axes.set(ylabel="xyz"[plane[1]], ylim=(middle[1] - reach, middle[1] + reach))


class _Reader:
    """The file is a stream of numbers, so its lines matter only for pointing at a fault.

    Attributes:
        comments: Each comment, after how many numbers its line began.
    """

    def __init__(self, path: Path, dtype: mx.Dtype) -> None:
        self._path, self._largest = path, mx.finfo(dtype).max
        self._values = array("d")
        self.comments: list[tuple[int, str]] = []
        self._line_numbers, self._line_ends = array("q"), array("q")

    def read(self, lines: Iterable[Line]) -> tuple[np.ndarray, ...]:
        """The observations, cameras and points, and the line of each observation."""
        sizes = None
        for number, fields, text in lines:
            if "#" in text:
                self.comments.append((len(self._values), text[text.index("#") :]))
            if not fields:
                continue
            self._values.extend(numbers(self._path, number, fields, self._largest))
            self._line_numbers.append(number)
            self._line_ends.append(len(self._values))
            if sizes is None and len(self._values) >= 3:
                cameras, points, observations = self._header()
                sizes = [3, 4 * observations, 9 * cameras, 3 * points]
                expected = sum(sizes)
            if sizes is not None and len(self._values) > expected:
                break
        if sizes is None:
            raise self._error(0, f"a BAL file starts with {_HEADER}.")
        if len(self._values) != expected:
            raise self._miscount(sizes)
        _, seen, camera_rows, point_rows = np.split(np.array(self._values), np.cumsum(sizes[:-1]))
        table = seen.reshape(-1, 4)
        links = table[:, :2]
        wrong = np.argwhere((links < 0) | (links >= [cameras, points]) | (links % 1 != 0))
        if wrong.size:
            row, column = wrong[0]
            kind, count = (("camera", cameras), ("point", points))[column]
            raise self._error(
                3 + 4 * row + column,
                f"observation {row} refers to the missing {kind} {links[row, column]:.15g}; the "
                f"file has {kind}s 0 to {count - 1}.",
            )
        camera_rows = camera_rows.reshape(-1, 9)
        for row, column in np.argwhere(np.abs(camera_rows[:, :3]) > _LARGEST_ANGLE):
            fault = f"camera {row} turns by {camera_rows[row, column]:g}; give radians."
            raise self._error(sum(sizes[:2]) + 9 * row + column, fault)
        starts = np.searchsorted(self._line_ends, 3 + 4 * np.arange(observations), side="right")
        factor_lines = np.array(self._line_numbers)[starts]
        return table, camera_rows, point_rows.reshape(-1, 3), factor_lines

    def _header(self) -> list[int]:
        counts = self._values[:3]
        if not all(count.is_integer() and 0 < count < 2**31 for count in counts):
            found = " ".join(f"{count:.15g}" for count in counts)
            raise self._error(
                0, f"a BAL file starts with {_HEADER}, each from 1 to 2^31 - 1, not '{found}'."
            )
        return [int(count) for count in counts]

    def _miscount(self, sizes: list[int]) -> FileError:
        ends = np.array(self._line_ends)
        counts = np.diff(ends, prepend=0)
        observations, expected = sizes[1] // 4, sum(sizes)
        if counts[0] != 3 and len(counts) > 1:
            return self._error(0, f"expected 3 numbers, {_HEADER}, but found {counts[0]}.")
        odd = np.flatnonzero(counts[1 : observations + 1] != 4)
        if odd.size:
            return self._error(
                ends[odd[0]],
                f"observation {odd[0]} of {observations} needs 4 numbers, 'camera point u v', but "
                f"the line has {counts[odd[0] + 1]}.",
            )
        fault = "ends early" if ends[-1] < expected else "goes on after its last point"
        return self._error(
            min(ends[-1] - 1, expected),
            f"the file {fault}: its header calls for {expected} numbers, with 4 for each "
            "observation, 9 for each camera and 3 for each point.",
        )

    def _error(self, position: int, fault: str) -> FileError:
        line = self._line_numbers[bisect_right(self._line_ends, position)]
        return FileError(self._path, line, fault)
