"""Per-channel primitives and their gradients: the epilogue, moments and batch normalisation."""

# The rules are defined anew at each call, and their annotations would be evaluated each time.
from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice.backend import reference
from mlx_lattice.backend.mlx_internals import in_transform, snapshot
from mlx_lattice.backend.primitives import recompute
from mlx_lattice.backend.primitives.autodiff import Operands, defined_by, differentiable, jvp_of
from mlx_lattice.backend.primitives.shortcuts import by_shortcut, summed
from mlx_lattice.backend.route import Route, current_route
from mlx_lattice.backend.structures import Activation, Epilogue, accumulator


def widened(vector: mx.array | None, dtype: mx.Dtype) -> mx.array | None:
    """A per-channel vector in the dtype that kernels want beside features of ``dtype``."""
    return None if vector is None else vector.astype(accumulator(dtype))


def rounded(values: mx.array, dtype: mx.Dtype) -> mx.array:
    """A parameter rounded to ``dtype`` and `widened` again.

    Its gradient is a sum over all rows, which need not fit ``dtype``, and so is not rounded.
    """
    wide = accumulator(dtype)
    if dtype in (wide, values.dtype):
        return values.astype(wide)
    return defined_by(
        lambda o: [o[0].astype(wide)], lambda o: [o[0].astype(dtype).astype(wide)], [values]
    )[0]


def channel_sums(
    cotangent: mx.array,
    gate: mx.array | None = None,
    values: mx.array | None = None,
    center: mx.array | None = None,
) -> Sequence[mx.array]:
    """Differentiable `Route.channel_sums`."""
    route = current_route(cotangent.dtype) if cotangent.size else reference.ROUTE
    return defined_by(
        lambda operands: reference.ROUTE.channel_sums(*operands),
        lambda operands: route.channel_sums(*operands),
        (cotangent, gate, values, center),
    )


def _gated(cotangent: mx.array, gate: mx.array | None, scale: mx.array | None = None) -> mx.array:
    if not cotangent.size or (gate is None and scale is None):
        return cotangent
    route = current_route(cotangent.dtype)
    unused = (None, None, None, None)
    return defined_by(
        lambda o: [reference.ROUTE.channel_combine(o[0], o[1], o[2], *unused)],
        lambda o: [route.channel_combine(o[0], o[1], o[2], *unused)],
        (cotangent, gate, scale),
    )[0]


def _through_activation(
    cotangent: mx.array,
    activation: Activation | None,
    output: mx.array,
    before: Callable[[], mx.array],
) -> tuple[mx.array, mx.array | None]:
    """The cotangent, and the gate that completes its way back through the activation."""
    if activation != "silu":
        return summed(cotangent, output if activation == "relu" else None)

    def silu(values: mx.array) -> mx.array:
        return reference.ROUTE.channel_affine(values, Epilogue(activation="silu"))

    _, (gradient,) = mx.vjp(
        lambda values: by_shortcut("curve", silu, [values], "gated", 1.0), [before()], [cotangent]
    )
    return gradient, None


def epilogue_vjp(
    cotangent: mx.array, output: mx.array, epilogue: Epilogue, values: Callable[[], mx.array]
) -> tuple[mx.array, list[mx.array | None]]:
    """The gradient of the epilogue's input, and those of its `Epilogue.arrays`.

    ``values`` gives that input. It is called only for a scale, a variance or SiLU, so a
    convolution's is otherwise neither stored nor computed again.
    """
    cotangent, gate = _through_activation(
        cotangent,
        epilogue.activation,
        output,
        lambda: channel_affine(values(), epilogue._replace(activation=None)),
    )
    residual, *vectors = epilogue.arrays()
    if not epilogue.has_vectors:
        gated = _gated(cotangent, gate)
        return gated, [None if residual is None else gated, *vectors]
    bias, center, variance, scale, _ = (widened(vector, output.dtype) for vector in vectors)
    total = channel_sums(cotangent, gate)[0]
    if variance is None and scale is None:
        gated = _gated(cotangent, gate)
        return gated, [gated, total, None if center is None else -total, None, None, total]
    if bias is not None:
        center = -bias if center is None else center - bias
    spread = channel_sums(cotangent, gate, values(), center)[1]
    gain: Any = scale
    of_variance = None
    if variance is not None and epilogue.eps is not None:
        inverse = mx.rsqrt(variance + epilogue.eps)
        gain = inverse if scale is None else scale * inverse
        spread = spread * inverse
        of_variance = -0.5 * spread * gain * inverse
    of_residual = None if residual is None else _gated(cotangent, gate)
    of_bias = total * gain
    gradients = [of_residual, of_bias, -of_bias, of_variance, spread, total]
    return _gated(cotangent, gate, gain), gradients


def epilogue_jvp(steps: Epilogue, operands: Operands, tangents: Operands) -> Any:
    """The tangent of `channel_affine` over the values and the `Epilogue.arrays` of ``steps``."""

    def definition(o: Operands) -> list[mx.array]:
        return [reference.ROUTE.channel_affine(o[0], steps.rebuilt(o[1:]))]

    return jvp_of(definition, operands, tangents)


def channel_affine(values: mx.array, epilogue: Epilogue) -> mx.array:
    """``epilogue(values)`` for ``(N, C)`` float values, in one pass."""
    if epilogue.is_identity:
        return values
    route = current_route(values.dtype) if values.size else reference.ROUTE
    if not in_transform():
        return route.channel_affine(values, epilogue)
    steps = Epilogue(activation=epilogue.activation, eps=epilogue.eps)

    def vjp(_: None, o: Operands, cotangents: Operands, outputs: Operands) -> Operands:
        tail = steps.rebuilt(o[1:])
        gradient, others = epilogue_vjp(cotangents[0], outputs[0], tail, lambda: o[0])
        return [gradient, *others]

    return differentiable(
        lambda _, o: [route.channel_affine(o[0], steps.rebuilt(o[1:]))],
        (values, *epilogue.arrays()),
        vjp=vjp,
        jvp=lambda _, operands, tangents: epilogue_jvp(steps, operands, tangents),
    )[0]


def _moments(_: None, operands: Operands) -> Sequence[mx.array]:
    (values,) = operands
    if not values.size:
        return [mx.zeros(values.shape[1:], accumulator(values.dtype)) for _ in range(2)]
    return current_route(values.dtype).channel_moments(values)


def _moments_vjp(_: None, operands: Operands, cotangents: Operands, outputs: Operands) -> Operands:
    rows = max(operands[0].shape[0], 1)
    line = Epilogue(2 * cotangents[1] / rows, cotangents[0] / rows, center=outputs[0])
    return [channel_affine(operands[0], line)]


def _moments_jvp(_: None, operands: Operands, tangents: Operands) -> Sequence[mx.array]:
    rows, mean = max(operands[0].shape[0], 1), channel_moments(operands[0])[0]
    total, spread = channel_sums(tangents[0], None, operands[0], mean)
    return [total / rows, 2 * spread / rows]


def channel_moments(values: mx.array) -> tuple[mx.array, mx.array]:
    """The mean and biased variance of each channel, in float32; zeros if there are no rows."""
    mean, variance = differentiable(_moments, (values,), vjp=_moments_vjp, jvp=_moments_jvp)
    return mean, variance


def standardize(
    values: mx.array, moments: Sequence[mx.array], eps: float, epilogue: Epilogue
) -> mx.array:
    """``epilogue((values - mean) / sqrt(variance + eps))`` for given moments."""
    scale, shift, residual, activation = epilogue[:4]
    whole = Epilogue(scale, shift, residual, activation, moments[0], moments[1], None, float(eps))
    return channel_affine(values, whole)


def batch_normalize(
    values: mx.array, moments: Sequence[mx.array], eps: float, epilogue: Epilogue
) -> mx.array:
    """`standardize` by the values' own `channel_moments`, with a two-pass gradient.

    The caller passes the moments because it also needs them, for running statistics.
    """
    if not values.size:
        return standardize(values, moments, eps, epilogue)
    if not recompute.is_worth_dropping(values):
        return _batch_normalize(values, moments, eps, epilogue)
    residual = epilogue.residual
    added = None if residual is None else recompute.recipe_of(residual)
    passes = 1 + added.passes if added else 1
    if passes > recompute.MOST_PASSES or (residual is not None and added is None):
        result = _batch_normalize(values, moments, eps, epilogue)
        kept = snapshot(result)
        recompute.offer(result, lambda: kept, 0)
        return result
    recall_residual = added.compute if added else None
    # Copies, since writing to an array rebinds the caller's object.
    own, mean, variance = map(snapshot, (values, *moments))
    scale, shift = snapshot(epilogue.scale), snapshot(epilogue.shift)
    activation = epilogue.activation

    @functools.cache
    def again() -> mx.array:
        tail = Epilogue(scale, shift, recall_residual() if recall_residual else None, activation)
        return _batch_normalize(own, (mean, variance), eps, tail)

    def output_of(primal: mx.array, output: mx.array) -> mx.array:
        return again() if recompute.is_same_node(primal, own) else output

    result = _batch_normalize(values, moments, eps, epilogue, output_of)
    recompute.offer(result, again, passes)
    return result


def _batch_normalize(
    values: mx.array,
    moments: Sequence[mx.array],
    eps: float,
    epilogue: Epilogue,
    output_of: Callable[[mx.array, mx.array], mx.array] = lambda _, output: output,
) -> mx.array:
    dtype, activation = values.dtype, epilogue.activation

    def forward(_: None, o: Operands) -> list[mx.array]:
        whole = Epilogue(o[3], o[4], o[5], activation, o[1], o[2], None, float(eps))
        return [current_route(dtype).channel_affine(o[0], whole)]

    def definition(o: Operands, activation: Activation | None = activation) -> list[mx.array]:
        tail = Epilogue(o[3], o[4], o[5], activation)
        return [standardize(o[0], channel_moments(o[0]), eps, tail)]

    def vjp(_: None, o: Operands, cotangents: Operands, outputs: Operands) -> Operands:
        output = output_of(o[0], outputs[0])
        cotangent, gate = _through_activation(
            cotangents[0], activation, output, lambda: definition(o, None)[0]
        )
        if o[5] is not None:
            # The residual needs the gated cotangent anyway, and the gate is then free to go.
            cotangent, gate = _gated(cotangent, gate), None
        of_values, of_scale, of_shift = _batch_normalize_vjp((cotangent, gate, *o[:5]), eps)
        return [of_values, None, None, of_scale, of_shift, cotangent]

    vectors = [widened(vector, dtype) for vector in (epilogue.scale, epilogue.shift)]
    return differentiable(
        forward,
        (values, *map(mx.stop_gradient, moments), *vectors, epilogue.residual),
        vjp=vjp,
        jvp=lambda _, operands, tangents: jvp_of(definition, operands, tangents),
    )[0]


def _batch_normalize_vjp(operands: Operands, eps: float) -> list[mx.array]:
    """Differentiable `Route.batch_norm_gradient`, with the norm's four vectors as operands."""

    def gradients(route: Route, o: Operands, moments: Sequence[mx.array]) -> Sequence[mx.array]:
        norm = Epilogue(o[5], o[6], center=moments[0], variance=moments[1], eps=float(eps))
        return route.batch_norm_gradient(o[0], o[1], o[2], norm)

    route = current_route(operands[0].dtype)
    return defined_by(
        lambda o: gradients(reference.ROUTE, o, channel_moments(o[2])),
        lambda o: gradients(route, o, o[3:5]),
        operands,
    )
