"""Vectorised reverse-mode derivatives of a recorded function, and a test that it is row-wise."""

import mlx.core as mx
import numpy as np

from mlx_lattice.least_squares.arrays import cast, stream_for, to_host, widest
from mlx_lattice.least_squares.errors import TracingError, mixes_factors
from mlx_lattice.least_squares.tracking.graph import Map, Node

_POWERS = 2.0 ** np.arange(-12, 13)
_SCALES = np.concatenate([_POWERS, -_POWERS])


def identity_seed(node: Node) -> mx.array:
    """An identity matrix for each row, as (width, width, rows)."""
    dtype = widest(node.value.dtype)
    with stream_for(dtype):
        eye = mx.array(np.eye(node.width), dtype)
        return mx.contiguous(mx.broadcast_to(eye[:, :, None], (*eye.shape, node.rows)))


def pull_back(
    node: Map, positions: list[int], cotangents: mx.array, check_rows: bool
) -> list[mx.array]:
    """Carry cotangents of shape (width, k, rows) to the inputs at ``positions``.

    One reverse pass serves all rows at once, which is right only if rows do not mix. The check
    scales a random cotangent by a different power of two in each row: the gradient of a row-wise
    function scales with it, without rounding.
    """
    cotangents = cast(cotangents, node.value.dtype)
    if check_rows:
        _require_repeatable(node)
    if not check_rows or node.rows < 2:
        return _reverse_passes(node, positions, cotangents)
    random = np.random.default_rng(0)
    # Neighbours differ, and no period lets a shift of the rows go unseen.
    rounds = np.tile(_SCALES, (-(-node.rows // len(_SCALES)), 1))
    scales = random.permuted(rounds, axis=1).ravel()[: node.rows]
    probe = random.uniform(0.5, 1.5, (node.width, 1, node.rows))
    probes = mx.array(np.concatenate([probe, probe * scales], axis=1), cotangents.dtype)
    pulled = _reverse_passes(node, positions, mx.concatenate([cotangents, probes], axis=1))
    mx.eval(pulled)
    _require_scaling(node, np.concatenate([np.asarray(x)[:, -2:] for x in pulled]), scales)
    return [gradient[:, :-2] for gradient in pulled]


def _reverse_passes(node: Map, positions: list[int], cotangents: mx.array) -> list[mx.array]:
    values = [source.value for source in node.inputs]

    def function(*chosen: mx.array) -> mx.array:
        replaced = dict(zip(positions, chosen, strict=True))
        return node.function(*(replaced.get(i, value) for i, value in enumerate(values)))

    def one_pass(cotangent: mx.array) -> list[mx.array]:
        primals = [values[position] for position in positions]
        return mx.vjp(function, primals, [cotangent.reshape(node.value.shape)])[1]

    passes = cotangents.transpose(1, 2, 0)
    try:
        gradients = mx.vmap(one_pass)(passes)
    except (ValueError, RuntimeError):
        # Some of MLX's gradients have no vmap rule. A real fault is raised again here.
        gradients = [mx.stack(list(each)) for each in zip(*map(one_pass, passes), strict=True)]
    return [each.reshape(len(passes), node.rows, -1).transpose(2, 0, 1) for each in gradients]


def _require_repeatable(node: Map) -> None:
    """The derivative is that of the function as it is now, which must be as it was."""
    again = node.function(*(source.value for source in node.inputs))
    before, now = (to_host(cast(each, widest(each.dtype))) for each in (node.value, again))
    epsilon = mx.finfo(widest(again.dtype)).eps
    rounding = 100 * epsilon * np.abs(before[np.isfinite(before)]).max(initial=0)
    if before.shape != now.shape or not np.allclose(before, now, 0, rounding, equal_nan=True):
        raise TracingError(
            f"{node.name} gave another result when it ran again for its derivative. It draws "
            "random numbers, or reads a variable that has changed since: pass that as an argument."
        )


def _require_scaling(node: Map, probed: np.ndarray, scales: np.ndarray) -> None:
    epsilon = float(np.finfo(probed.dtype).eps)
    plain, scaled = to_host(probed[:, 0]), to_host(probed[:, 1])
    size = np.abs(plain).max(axis=0, initial=0)
    # Kernels may round two cotangents differently, so allow for that.
    typical = np.median(np.nan_to_num(size))
    with np.errstate(invalid="ignore"):
        error = np.abs(scaled / scales - plain).max(axis=0, initial=0)
        mixed = np.flatnonzero(error > epsilon**0.5 * (size + typical) + 100 * epsilon)
    if mixed.size:
        raise mixes_factors(node.name, f"row {mixed[0]} of an argument reaches other rows")
