"""Vectorised reverse-mode derivatives of a recorded function, and tests that they are right."""

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import is_pending
from mlx_lattice.least_squares.arrays import (
    Working,
    call_in,
    cast,
    contiguous,
    dtype_of,
    library_of,
    stream_for,
    to_host,
    to_mlx,
    widest,
    working,
)
from mlx_lattice.least_squares.errors import TracingError, mixes_factors
from mlx_lattice.least_squares.tracking.graph import Map, Node, dtype_among

_POWERS = 2.0 ** np.arange(-12, 13)
_SCALES = np.concatenate([_POWERS, -_POWERS])


def identity_seed(node: Node, dtype: mx.Dtype) -> Working:
    """An identity matrix for each row, as (width, width, rows)."""
    eye = working(np.eye(node.width)[:, :, None], dtype)
    return library_of(eye).broadcast_to(eye, (node.width, node.width, node.rows))


def pull_back(
    node: Map, positions: list[int], cotangents: Working, check_rows: bool
) -> list[Working]:
    """Carry cotangents of shape (width, k, rows) to the inputs at ``positions``.

    One reverse pass serves all rows at once, which is right only if rows do not mix. The check
    scales a random cotangent by a different power of two in each row: the gradient of a row-wise
    function scales with it, without rounding.
    """
    if not check_rows:
        return _reverse_passes(node, positions, cotangents)[0]
    _require_repeatable(node)
    random = np.random.default_rng(0)
    # Neighbours differ, and no period lets a shift of the rows go unseen.
    rounds = np.tile(_SCALES, (-(-node.rows // len(_SCALES)), 1))
    scales = random.permuted(rounds, axis=1).ravel()[: node.rows]
    probe = random.uniform(0.5, 1.5, (node.width, 1, node.rows))
    probes = working(np.concatenate([probe, probe * scales], axis=1), dtype_of(cotangents))
    joined = library_of(probes).concatenate([cotangents, probes], axis=1)
    pulled, was_read = _reverse_passes(node, positions, joined, watch=True)
    if was_read:
        slopes = {i: np.asarray(x)[:, -2] for i, x in zip(positions, pulled, strict=True)}
        _require_whole_derivative(node, probe[:, 0], slopes)
    if node.rows > 1:
        _require_scaling(node, np.concatenate([np.asarray(x)[:, -2:] for x in pulled]), scales)
    return [gradient[:, :-2] for gradient in pulled]


def _reverse_passes(
    node: Map, positions: list[int], cotangents: Working, *, watch: bool = False
) -> tuple[list[Working], bool]:
    """The gradients, and with ``watch`` whether the function read the numbers of its arguments."""
    values = [source.value for source in node.inputs]
    dtype = dtype_among([node, *node.inputs])
    stream, was_read = stream_for(dtype), False

    def function(*chosen: mx.array) -> mx.array:
        replaced = dict(zip(positions, chosen, strict=True))
        return node.function(*(replaced.get(i, value) for i, value in enumerate(values)))

    def one_pass(cotangent: mx.array) -> list[mx.array]:
        nonlocal was_read
        # mx.vjp copies a primal on the stream of its pending operation, or else on the default one.
        primals = [mx.stop_gradient(values[position], stream=stream) for position in positions]
        seed = cotangent.reshape(node.value.shape, stream=stream)
        gradients = mx.vjp(function, primals, [seed])[1]
        was_read = watch and not all(map(is_pending, primals))
        return gradients

    def all_passes() -> list[mx.array]:
        try:
            return mx.vmap(one_pass)(passes)
        except (ValueError, RuntimeError):
            # Some of MLX's gradients have no vmap rule. A real fault is raised again here.
            single = map(one_pass, mx.split(passes, len(passes), stream=stream))
            return [mx.stack(list(each), stream=stream) for each in zip(*single, strict=True)]

    seeds = cast(to_mlx(contiguous(cotangents)), node.value.dtype)
    passes = seeds.transpose(1, 2, 0, stream=stream)
    gradients = [working(each, dtype_of(cotangents)) for each in call_in(dtype, all_passes)]
    return [x.reshape(len(passes), node.rows, -1).transpose(2, 0, 1) for x in gradients], was_read


@np.errstate(all="ignore")
def _require_whole_derivative(node: Map, probe: np.ndarray, slopes: dict[int, np.ndarray]) -> None:
    """What passes through NumPy or Python has no derivative, which a finite difference shows."""
    random, epsilon = np.random.default_rng(0), _epsilon(node)
    ends, expected = [[source.value for source in node.inputs] for _ in range(2)], 0.0
    for position, slope in slopes.items():
        value = node.inputs[position].value
        middle = to_host(value)
        nudge = epsilon**0.5 * (np.abs(middle) + 1) * random.uniform(0.5, 1, middle.shape)
        high, low = (mx.array(middle + sign * nudge, value.dtype) for sign in (1, -1))
        ends[0][position], ends[1][position] = high, low
        expected += (slope * (to_host(high) - to_host(low)).reshape(node.rows, -1).T).sum(axis=0)
    above, below = (probe * _run(node, each).reshape(node.rows, -1).T for each in ends)
    found = (above - below).sum(axis=0)
    allowed = 0.01 * np.abs(found) + 100 * epsilon * np.abs(above).sum(axis=0)
    # A few rows may lie at a kink.
    if np.mean(np.abs(found - expected) > allowed) > 0.5:
        raise TracingError(
            f"{node.name} reads a tracked argument through NumPy or .item(), which loses part of "
            "its derivative. Use MLX operations, or pass x.detach() where you mean a constant."
        )


def _run(node: Map, values: list[mx.array]) -> np.ndarray:
    result = call_in(dtype_among(node.inputs), lambda: node.function(*values))
    return to_host(cast(result, widest(result.dtype)))


def _epsilon(node: Map) -> float:
    return max(mx.finfo(widest(each.value.dtype)).eps for each in (node, *node.inputs))


def _require_repeatable(node: Map) -> None:
    """The derivative is that of the function as it is now, which must be as it was."""
    before = to_host(cast(node.value, widest(node.value.dtype)))
    now = _run(node, [source.value for source in node.inputs])
    rounding = 100 * _epsilon(node) * np.abs(before[np.isfinite(before)]).max(initial=0)
    if before.shape != now.shape or not np.allclose(before, now, 0, rounding, equal_nan=True):
        raise TracingError(
            f"{node.name} gave another result when it ran again for its derivative. It draws "
            "random numbers, or reads a variable that has changed since: pass that as an argument."
        )


def _require_scaling(node: Map, probed: np.ndarray, scales: np.ndarray) -> None:
    epsilon = _epsilon(node)
    plain, scaled = to_host(probed[:, 0]), to_host(probed[:, 1])
    size = np.abs(plain).max(axis=0, initial=0)
    # Kernels may round two cotangents differently, so allow for that.
    typical = np.median(np.nan_to_num(size))
    with np.errstate(invalid="ignore"):
        error = np.abs(scaled / scales - plain).max(axis=0, initial=0)
        mixed = np.flatnonzero(error > epsilon**0.5 * (size + typical) + 100 * epsilon)
    if mixed.size:
        raise mixes_factors(node.name, f"row {mixed[0]} of an argument reaches other rows")
