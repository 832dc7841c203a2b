"""SO(3), SE(3) and SE(2), written over separate components.

A quaternion is ``(x, y, z, w)``, a 3-D pose ``(t, q)`` and a 2-D pose ``(x, y, θ)``. Tangents
put translation first. Below `_SMALL` a ratio that would cancel is replaced by its Taylor series,
and its closed form gets a harmless argument, since a NaN in an unused branch still reaches the
derivative.
"""

import math
from collections.abc import Callable, Sequence

from mlx_lattice.least_squares.lie import components as op
from mlx_lattice.least_squares.lie.components import Component, Components

# Squared half angle under which the series are used; their first dropped term is below 1e-16.
_SMALL = 2.5e-3
_SINC = (1.0, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880)
_COS = (1.0, -1 / 2, 1 / 24, -1 / 720, 1 / 40320)
_ARCTAN_RATIO = (1.0, -1 / 3, 1 / 5, -1 / 7, 1 / 9, -1 / 11, 1 / 13)
_COT_DEFECT = (1 / 3, 1 / 45, 2 / 945, 1 / 4725, 2 / 93555)
_SIN_DEFECT = (2 / 3, -2 / 15, 4 / 315, -2 / 2835, 4 / 155925)


def _even(
    square: Component, series: Sequence[float], closed_form: Callable[[Component], Component]
) -> Component:
    """An even function of ``h``, given ``h²``: its series near zero, else ``closed_form(h)``."""
    small = square < _SMALL
    near = _polynomial(square * small, series)
    return op.where(small, near, closed_form(op.sqrt(square + small)))


def _polynomial(x: Component, coefficients: Sequence[float]) -> Component:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total = (total + coefficient) * x
    return total + coefficients[0]


def _sinc(square: Component) -> Component:
    return _even(square, _SINC, lambda h: op.sin(h) / h)


def _cot_defect(square: Component) -> Component:
    """``(1 - h cot h) / h²``."""
    return _even(square, _COT_DEFECT, lambda h: (1 - h * op.cos(h) / op.sin(h)) / (h * h))


def dot(a: Components, b: Components) -> Component:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Components, b: Components) -> Components:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def _squared_norm(a: Components) -> Component:
    return op.square(a[0]) + op.square(a[1]) + op.square(a[2])


def _bend(
    v: Components, axis: Components, first: Component | float, second: Component
) -> Components:
    """``v + first · axis × v + second · axis × (axis × v)``."""
    once = cross(axis, v)
    twice = cross(axis, once)
    return [x + first * a + second * b for x, a, b in zip(v, once, twice, strict=True)]


def so3_inverse(q: Components) -> Components:
    return -q[0], -q[1], -q[2], q[3]


def so3_compose(p: Components, q: Components) -> Components:
    vector = [p[3] * q[i] + q[3] * p[i] + turn for i, turn in enumerate(cross(p, q))]
    return *vector, p[3] * q[3] - dot(p, q)


def so3_act(q: Components, point: Components) -> Components:
    once = cross([2 * x for x in q[:3]], point)
    return [x + q[3] * a + b for x, a, b in zip(point, once, cross(q, once), strict=True)]


def so3_exp(w: Components) -> Components:
    square = 0.25 * _squared_norm(w)
    scale = 0.5 * _sinc(square)
    return *(scale * x for x in w), _even(square, _COS, op.cos)


def so3_log(q: Components) -> Components:
    # q and -q are one rotation; the one with w >= 0 has its angle in [0, π].
    sign = q[3].sign()
    sine_squared, cosine = _squared_norm(q), sign * q[3]
    small = sine_squared < _SMALL * op.square(cosine)
    secant = small / (cosine + ~small)
    near = secant * _polynomial(sine_squared * op.square(secant), _ARCTAN_RATIO)
    sine = op.sqrt(sine_squared + small)
    scale = 2 * sign * op.where(small, near, op.arctan2(sine, cosine) / sine)
    return [scale * x for x in q[:3]]


def se3_inverse(a: Components) -> Components:
    q = so3_inverse(a[3:])
    return *so3_act(q, [-x for x in a[:3]]), *q


def se3_compose(a: Components, b: Components) -> Components:
    return *se3_act(a, b[:3]), *so3_compose(a[3:], b[3:])


def se3_into(a: Components, point: Components) -> Components:
    """``a⁻¹ point``. Subtracting first saves a rotation, and keeps the digits of distant poses."""
    # -q⁻¹ is the same rotation as q⁻¹, for one negation in place of three.
    return so3_act((*a[3:6], -a[6]), [point[i] - a[i] for i in range(3)])


def se3_between(a: Components, b: Components) -> Components:
    """``a⁻¹ b``."""
    return *se3_into(a, b), *so3_compose(so3_inverse(a[3:]), b[3:])


def se3_act(a: Components, point: Components) -> Components:
    return [x + t for x, t in zip(so3_act(a[3:], point), a[:3], strict=True)]


def se3_exp(tangent: Components) -> Components:
    v, w = tangent[:3], tangent[3:]
    square = 0.25 * _squared_norm(w)
    defect = _even(square, _SIN_DEFECT, lambda h: (h - 0.5 * op.sin(2 * h)) / (h * h * h))
    return *_bend(v, w, 0.5 * op.square(_sinc(square)), 0.25 * defect), *so3_exp(w)


def se3_log(a: Components) -> Components:
    w = so3_log(a[3:])
    return *_bend(a[:3], w, -0.5, 0.25 * _cot_defect(0.25 * _squared_norm(w))), *w


def wrap(angle: Component) -> Component:
    """The same angle in (-π, π]."""
    turns = op.ceil((op.stop_gradient(angle) - math.pi) / math.tau)
    return angle - math.tau * turns


def _turn(cosine: Component, sine: Component, point: Components) -> Components:
    return cosine * point[0] - sine * point[1], sine * point[0] + cosine * point[1]


def se2_inverse(a: Components) -> Components:
    return *_turn(-op.cos(a[2]), op.sin(a[2]), a), wrap(-a[2])


def se2_compose(a: Components, b: Components) -> Components:
    return *se2_act(a, b), wrap(a[2] + b[2])


def se2_into(a: Components, point: Components) -> Components:
    return _turn(op.cos(a[2]), -op.sin(a[2]), (point[0] - a[0], point[1] - a[1]))


def se2_between(a: Components, b: Components) -> Components:
    return *se2_into(a, b), wrap(b[2] - a[2])


def se2_act(a: Components, point: Components) -> Components:
    x, y = _turn(op.cos(a[2]), op.sin(a[2]), point)
    return x + a[0], y + a[1]


def se2_exp(tangent: Components) -> Components:
    half = 0.5 * tangent[2]
    sinc = _sinc(op.square(half))
    return *_turn(sinc * op.cos(half), sinc * op.sin(half), tangent), wrap(tangent[2])


def se2_log(a: Components) -> Components:
    angle = wrap(a[2])
    half = 0.5 * angle
    square = op.square(half)
    return *_turn(1 - square * _cot_defect(square), -half, a), angle


# A solver moves a pose X to Exp(δ) X. `*_pull` turns a derivative by the stored numbers into one
# by δ, and `*_move` takes the step. In *centred* coordinates the same step turns about the pose's
# own position, not the origin: far from the origin that keeps the normal equations well
# conditioned. The pulls need only operators, so they also take working arrays.


def so3_pull(q: Components, gradient: Components, centred: bool) -> Components:
    turns = cross(q, gradient)
    return [0.5 * (q[3] * gradient[i] + turns[i] - q[i] * gradient[3]) for i in range(3)]


def se3_pull(a: Components, gradient: Components, centred: bool) -> Components:
    rotation = so3_pull(a[3:], gradient[3:], centred)
    if not centred:
        rotation = [x + lever for x, lever in zip(rotation, cross(a, gradient), strict=True)]
    return *gradient[:3], *rotation


def se2_pull(a: Components, gradient: Components, centred: bool) -> Components:
    if centred:
        return gradient
    return *gradient[:2], gradient[2] + a[0] * gradient[1] - a[1] * gradient[0]


def so3_move(q: Components, step: Components) -> Components:
    return _unit(so3_compose(so3_exp(step), q))


def se3_move(a: Components, centred_step: Components) -> Components:
    motion = se3_exp(centred_step)
    return *(a[i] + motion[i] for i in range(3)), *_unit(so3_compose(motion[3:], a[3:]))


def se2_move(a: Components, centred_step: Components) -> Components:
    motion = se2_exp(centred_step)
    return a[0] + motion[0], a[1] + motion[1], wrap(a[2] + motion[2])


def _unit(q: Components) -> Components:
    norm = op.sqrt(_squared_norm(q) + op.square(q[3]))
    return [x / norm for x in q]
