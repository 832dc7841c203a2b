"""Products over a kernel map, and their gradients: gather-GEMM and its depthwise form."""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import in_transform
from mlx_lattice.backend.primitives import recompute
from mlx_lattice.backend.primitives.autodiff import (
    Operands,
    bilinear_jvp,
    differentiable,
    jvp_of,
    vjp_of,
)
from mlx_lattice.backend.primitives.channels import (
    channel_affine,
    channel_sums,
    epilogue_jvp,
    epilogue_vjp,
    widened,
)
from mlx_lattice.backend.route import current_route
from mlx_lattice.backend.structures import (
    NO_EPILOGUE,
    Epilogue,
    KernelMap,
    PackedWeight,
    Weight,
    accumulator,
)

_NO_ARRAY = mx.array([])
_size_of = attrgetter("size")


def _input_gradients(
    cotangent: mx.array, weight: Weight, kernel_map: KernelMap | None, widths: Sequence[int]
) -> list[mx.array]:
    backward = kernel_map and kernel_map.T
    ends = list(accumulate(widths))
    columns = [slice(end - width, end) for end, width in zip(ends, widths, strict=True)]
    if isinstance(weight, PackedWeight):
        swapped = dataclasses.replace(weight, transposed=not weight.transposed)
        whole = gather_gemm([cotangent], swapped, backward)
        return [whole[:, part] for part in columns]
    return [gather_gemm([cotangent], weight.transpose(2, 1, 0)[part], backward) for part in columns]


def gather_gemm(
    parts: Sequence[mx.array],
    weight: Weight,
    kernel_map: KernelMap | None,
    epilogue: Epilogue = NO_EPILOGUE,
) -> mx.array:
    """Differentiable `Route.gather_gemm`. Of a packed weight, the codes are constants."""
    dtype, count = parts[0].dtype, len(parts)
    is_filled = (
        all(map(_size_of, parts)) and weight.shape[0] and (not kernel_map or kernel_map.n_out)
    )
    if is_filled and not in_transform():
        return current_route(dtype).gather_gemm(parts, weight, kernel_map, epilogue)
    widths = [part.shape[1] for part in parts]
    shape = (parts[0].shape[0] if kernel_map is None else kernel_map.n_out, weight.shape[0])
    is_empty = not (all(shape) and parts[0].shape[0] and sum(widths))
    if isinstance(weight, PackedWeight):
        stored: Operands = (weight.words, weight.scales, weight.biases)
        packing = dataclasses.replace(weight, words=_NO_ARRAY, scales=_NO_ARRAY, biases=_NO_ARRAY)
    else:
        stored, packing = (weight, None, None), None

    recipes = [recompute.recipe_of(part) for part in parts]
    learns_first = packing is None and any(recipes) and recompute.is_being_learned(stored[0])

    def weight_of(o: Operands) -> Weight:
        if packing is None:
            return o[count]
        return dataclasses.replace(
            packing, words=o[count], scales=o[count + 1], biases=o[count + 2]
        )

    def unpacking(o: Operands) -> Callable[[Operands], list[mx.array]]:
        """The float weight as a function of a packed one's scales and biases."""
        packed: Any = weight_of(o)
        return lambda line: [dataclasses.replace(packed, scales=line[0], biases=line[1]).unpack()]

    steps, tail = Epilogue(activation=epilogue.activation, eps=epilogue.eps), slice(count + 3, None)

    def epilogue_of(o: Operands) -> Epilogue:
        return steps.rebuilt(o[tail])

    def forward(over: KernelMap | None, o: Operands) -> list[mx.array]:
        if is_empty:
            return [channel_affine(mx.zeros(shape, dtype), epilogue_of(o))]
        filled = [part for part in o[:count] if part.size]
        return [current_route(dtype).gather_gemm(filled, weight_of(o), over, epilogue_of(o))]

    def vjp(
        over: KernelMap | None, o: Operands, cotangents: Operands, outputs: Operands
    ) -> Operands:
        inputs, matrix = list(map(recompute.recalled, o[:count], recipes)), weight_of(o)
        cotangent, others = epilogue_vjp(
            cotangents[0], outputs[0], epilogue_of(o), lambda: gather_gemm(inputs, matrix, over)
        )
        pieces = [weight_gradient(part, cotangent, over, matrix.shape[1]) for part in inputs]
        learned = pieces[0] if count == 1 else mx.concatenate(pieces, axis=2)
        of_stored: Operands = (learned, None, None)
        if packing is not None:
            line = [part.astype(learned.dtype) for part in o[count + 1 : count + 3]]
            of_stored = (None, *vjp_of(unpacking(o), line, [learned]))
        of_inputs = recompute.after(cotangent, learned) if learns_first else cotangent
        return [*_input_gradients(of_inputs, matrix, over, widths), *of_stored, *others]

    def jvp(over: KernelMap | None, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        inputs, matrix = o[:count], weight_of(o)
        tangent = mx.zeros(shape, dtype)
        if any(moved is not None for moved in tangents[:count]):
            pairs = zip(inputs, tangents, strict=False)
            moved = [mx.zeros_like(part) if step is None else step for part, step in pairs]
            tangent = gather_gemm(moved, matrix, over)
        of_weight = tangents[count] if packing is None else None
        line = slice(count + 1, count + 3)
        if any(step is not None for step in tangents[line]):
            (of_weight,) = jvp_of(unpacking(o), o[line], tangents[line])
        if of_weight is not None:
            tangent = gather_gemm(inputs, of_weight, over, Epilogue(residual=tangent))
        raw = gather_gemm(inputs, matrix, over)
        return epilogue_jvp(steps, (raw, *o[tail]), (tangent, *tangents[tail]))

    operands = (*parts, *stored, *epilogue.arrays())
    return differentiable(forward, operands, kernel_map, vjp=vjp, jvp=jvp)[0]


def weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None, volume: int
) -> mx.array:
    """Differentiable `Route.weight_gradient`."""

    def forward(over: KernelMap | None, o: Operands) -> list[mx.array]:
        if not (o[0].size and o[1].size):
            return [mx.zeros((o[1].shape[1], volume, o[0].shape[1]), accumulator(o[0].dtype))]
        return [current_route(o[0].dtype).weight_gradient(o[0], o[1], over)]

    def vjp(over: KernelMap | None, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        (of_feats,) = _input_gradients(o[1], cotangents[0], over, [o[0].shape[1]])
        return [of_feats, gather_gemm([o[0]], cotangents[0], over)]

    jvp = bilinear_jvp(lambda over, left, right: weight_gradient(left, right, over, volume))
    return differentiable(forward, (feats, cotangent), kernel_map, vjp=vjp, jvp=jvp)[0]


def depthwise(
    feats: mx.array, weight: mx.array, kernel_map: KernelMap, shift: mx.array | None = None
) -> mx.array:
    """Differentiable `Route.depthwise`; the ``(K, C)`` weight is cast to the features' dtype."""
    dtype, shape = feats.dtype, (kernel_map.n_out, feats.shape[1])

    def forward(over: KernelMap, o: Operands) -> list[mx.array]:
        if not (o[0].size and over.n_out):
            return [channel_affine(mx.zeros(shape, dtype), Epilogue(shift=o[2]))]
        return [current_route(dtype).depthwise(o[0], o[1].astype(dtype), over, o[2])]

    def vjp(over: KernelMap, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        return [
            depthwise(cotangents[0], o[1], over.T),
            _depthwise_weight_gradient(o[0], cotangents[0], over),
            None if o[2] is None else channel_sums(cotangents[0])[0],
        ]

    def jvp(over: KernelMap, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        tangent = mx.zeros(shape, dtype)
        if tangents[0] is not None or tangents[1] is not None:
            (tangent,) = bilinear_jvp(lambda m, a, b: depthwise(a, b, m))(over, o, tangents)
        return [channel_affine(tangent, Epilogue(shift=tangents[2]))]

    operands = (feats, weight, widened(shift, dtype))
    return differentiable(forward, operands, kernel_map, vjp=vjp, jvp=jvp)[0]


def _depthwise_weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap
) -> mx.array:
    def forward(over: KernelMap, o: Operands) -> list[mx.array]:
        if not (o[0].size and o[1].size):
            return [mx.zeros((over.volume, o[0].shape[1]), accumulator(o[0].dtype))]
        return [current_route(o[0].dtype).depthwise_weight_gradient(o[0], o[1], over)]

    def vjp(over: KernelMap, o: Operands, cotangents: Operands, _: Operands) -> Operands:
        return [depthwise(o[1], cotangents[0], over.T), depthwise(o[0], cotangents[0], over)]

    jvp = bilinear_jvp(lambda over, left, right: _depthwise_weight_gradient(left, right, over))
    return differentiable(forward, (feats, cotangent), kernel_map, vjp=vjp, jvp=jvp)[0]
