"""The error of each kind of edge, as g2o or GTSAM defines it.

An error takes the edge's vertices and then the constants that `constants_of` made for it.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.lie import formulas
from mlx_lattice.least_squares.lie.components import Components, arctan2, stack, unstack
from mlx_lattice.least_squares.lie.groups import SE2, SE3
from mlx_lattice.least_squares.problems.records import FORMS

CONVENTIONS = ("g2o", "gtsam")
GROUPS: dict[int, Any] = {2: SE2, 3: SE3}

_Chart = Callable[[Components], Components]
"""Turns the pose that is left over into a vector."""


def _quaternion_part(pose: Components) -> Components:
    """With the sign that makes ``w`` positive. It is about half the rotation vector."""
    sign = pose[6].sign()
    return *pose[:3], *(sign * x for x in pose[3:6])


def _rotation_vector(pose: Components) -> Components:
    return *pose[:3], *formulas.so3_log(pose[3:])


def _rotation_first(pose: Components) -> Components:
    twist = formulas.se3_log(pose)
    return *twist[3:], *twist[:3]


def _chart(tag: str, convention: str) -> _Chart:
    if tag == "EDGE3":
        return _rotation_first if convention == "gtsam" else _rotation_vector
    if convention == "gtsam":
        return GROUPS[FORMS[tag].dimension]._log
    return tuple if FORMS[tag].dimension == 2 else _quaternion_part


def _motion(
    group: Any,
    chart: _Chart,
    start: Components,
    end: Components,
    undo: Components,
    *offset: Components,
) -> Components:
    """``Z⁻¹ (start A)⁻¹ (end B)`` for the offsets ``A`` and ``B``; ``undo`` is ``(A Z)⁻¹``."""
    left = group._compose(undo, group._between(start, end))
    return chart(group._compose(left, *offset) if offset else left)


def _prior(
    group: Any, chart: _Chart, pose: Components, measured: Components, *offset: Components
) -> Components:
    left = group._between(measured, pose)
    return chart(group._compose(left, *offset) if offset else left)


def _sighting(
    group: Any, pose: Components, point: Components, measured: Components, *offset: Components
) -> Components:
    local = group._into(pose, point)
    return _position(group, group._into(*offset, local) if offset else local, measured)


def _bearing(group: Any, pose: Components, point: Components, measured: Components) -> Components:
    x, y = group._into(pose, point)
    return [formulas.wrap(measured[0] - arctan2(y, x))]


def _displacement(_: Any, start: Components, end: Components, measured: Components) -> Components:
    return [b - a - z for a, b, z in zip(start, end, measured, strict=True)]


def _position(_: Any, vertex: Components, measured: Components) -> Components:
    return [x - z for x, z in zip(vertex, measured, strict=False)]


_OF_POSES: dict[Any, Callable[..., Components]] = {"motion": _motion, "prior": _prior}
_OF_POINTS: dict[Any, Callable[..., Components]] = {
    "sighting": _sighting,
    "bearing": _bearing,
    "displacement": _displacement,
    "position": _position,
}


def edge_error(tag: str, convention: str, *arrays: mx.array) -> mx.array:
    """The errors of edges with this tag, one row each."""
    form = FORMS[tag]
    error = _OF_POINTS.get(form.error) or _OF_POSES[form.error]
    chart = [_chart(tag, convention)] if form.error in _OF_POSES else []
    return stack(error(GROUPS[form.dimension], *chart, *map(unstack, arrays)))


def constants_of(
    tag: str, measured: np.ndarray, offsets: list[np.ndarray], origin: np.ndarray
) -> list[np.ndarray]:
    """What `edge_error` takes after the vertices, in float64."""
    form = FORMS[tag]
    if form.error == "motion":
        group = GROUPS[form.dimension]
        seen = group(offsets[0]) @ group(measured) if offsets else group(measured)
        return [seen.Inv().numpy(), *offsets[1:]]
    if form.error in ("prior", "position"):
        measured = measured - np.pad(origin, (0, measured.shape[1] - len(origin)))
    return [np.ascontiguousarray(measured), *offsets]
