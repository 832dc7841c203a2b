"""Products over a kernel map, and their gradients: gather-GEMM and its depthwise form."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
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
    if len(widths) == 1 and not isinstance(weight, PackedWeight):
        return [gather_gemm([cotangent], weight.transpose(2, 1, 0), backward)]
    ends = list(accumulate(widths))
    columns = [slice(end - width, end) for end, width in zip(ends, widths, strict=True)]
    if isinstance(weight, PackedWeight):
        swapped = replace(weight, transposed=not weight.transposed)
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
    is_filled = (
        all(map(_size_of, parts)) and weight.shape[0] and (not kernel_map or kernel_map.n_out)
    )
    if is_filled and not in_transform():
        return current_route(parts[0].dtype).gather_gemm(parts, weight, kernel_map, epilogue)
    rules = _Product(parts, weight, kernel_map, epilogue)
    stored: Operands = (weight, None, None)
    if isinstance(weight, PackedWeight):
        stored = (weight.words, weight.scales, weight.biases)
    operands = (*parts, *stored, *epilogue.arrays())
    return differentiable(rules.forward, operands, kernel_map, vjp=rules.vjp, jvp=rules.jvp)[0]


class _Product:
    """The rules of one `gather_gemm`.

    Its operands are the parts, three arrays for the weight, and then those of the epilogue.
    """

    def __init__(
        self, parts: Sequence[mx.array], weight: Weight, over: KernelMap | None, epilogue: Epilogue
    ) -> None:
        self.count, self.dtype = len(parts), parts[0].dtype
        self.shape = (parts[0].shape[0] if over is None else over.n_out, weight.shape[0])
        self.activation, self.eps = epilogue.activation, epilogue.eps
        self.recipes = list(map(recompute.recipe_of, parts))
        self.packing, self.learns_first = None, False
        if isinstance(weight, PackedWeight):
            self.packing = replace(weight, words=_NO_ARRAY, scales=_NO_ARRAY, biases=_NO_ARRAY)
        elif any(self.recipes):
            self.learns_first = recompute.is_being_learned(weight)

    def _split(self, o: Operands) -> tuple[Operands, Weight, Epilogue]:
        stored, scales, biases, residual, bias, center, variance, scale, shift = o[self.count :]
        if self.packing is not None:
            stored = replace(self.packing, words=stored, scales=scales, biases=biases)
        tail = Epilogue(scale, shift, residual, self.activation, center, variance, bias, self.eps)
        return o[: self.count], stored, tail

    def forward(self, over: KernelMap | None, o: Operands) -> list[mx.array]:
        parts, weight, epilogue = self._split(o)
        filled = list(filter(_size_of, parts))
        if not filled or 0 in self.shape:
            return [channel_affine(mx.zeros(self.shape, self.dtype), epilogue)]
        return [current_route(self.dtype).gather_gemm(filled, weight, over, epilogue)]

    def vjp(
        self, over: KernelMap | None, o: Operands, cotangents: Operands, outputs: Operands
    ) -> Operands:
        parts, weight, epilogue = self._split(o)
        inputs = list(map(recompute.recalled, parts, self.recipes))
        cotangent, others = epilogue_vjp(
            cotangents[0], outputs[0], epilogue, partial(gather_gemm, inputs, weight, over)
        )
        pieces = [weight_gradient(part, cotangent, over, weight.shape[1]) for part in inputs]
        learned = pieces[0] if self.count == 1 else mx.concatenate(pieces, axis=2)
        of_stored: Operands = (learned, None, None)
        if isinstance(weight, PackedWeight):
            line = [part.astype(learned.dtype) for part in (weight.scales, weight.biases)]
            of_stored = (None, *vjp_of(partial(_unpacked, weight), line, [learned]))
        of_inputs = recompute.after(cotangent, learned) if self.learns_first else cotangent
        widths = [part.shape[1] for part in parts]
        return [*_input_gradients(of_inputs, weight, over, widths), *of_stored, *others]

    def jvp(self, over: KernelMap | None, o: Operands, tangents: Operands) -> Sequence[mx.array]:
        (inputs, weight, epilogue), count = self._split(o), self.count
        tangent = mx.zeros(self.shape, self.dtype)
        if any(moved is not None for moved in tangents[:count]):
            pairs = zip(inputs, tangents, strict=False)
            moved = [mx.zeros_like(part) if step is None else step for part, step in pairs]
            tangent = gather_gemm(moved, weight, over)
        of_weight = tangents[count] if self.packing is None else None
        line, tail = slice(count + 1, count + 3), slice(count + 3, None)
        if any(step is not None for step in tangents[line]):
            (of_weight,) = jvp_of(partial(_unpacked, weight), o[line], tangents[line])
        if of_weight is not None:
            tangent = gather_gemm(inputs, of_weight, over, Epilogue(residual=tangent))
        raw = gather_gemm(inputs, weight, over)
        return epilogue_jvp(epilogue, (raw, *o[tail]), (tangent, *tangents[tail]))


def _unpacked(weight: Any, line: Operands) -> list[mx.array]:
    """The float weight as a function of a packed one's scales and biases."""
    return [replace(weight, scales=line[0], biases=line[1]).unpack()]


def weight_gradient(
    feats: mx.array, cotangent: mx.array, kernel_map: KernelMap | None, volume: int
) -> mx.array:
    """Differentiable `Route.weight_gradient`."""
    forward, jvp = _rules_of_weight_gradient(volume)
    operands = (feats, cotangent)
    return differentiable(forward, operands, kernel_map, vjp=_weight_gradient_vjp, jvp=jvp)[0]


@lru_cache(maxsize=64)
def _rules_of_weight_gradient(volume: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def forward(over: KernelMap | None, o: Operands) -> list[mx.array]:
        if not (o[0].size and o[1].size):
            return [mx.zeros((o[1].shape[1], volume, o[0].shape[1]), accumulator(o[0].dtype))]
        return [current_route(o[0].dtype).weight_gradient(o[0], o[1], over)]

    return forward, bilinear_jvp(lambda over, a, b: weight_gradient(a, b, over, volume))


def _weight_gradient_vjp(
    over: KernelMap | None, o: Operands, cotangents: Operands, _: Operands
) -> Operands:
    (of_feats,) = _input_gradients(o[1], cotangents[0], over, [o[0].shape[1]])
    return [of_feats, gather_gemm([o[0]], cotangents[0], over)]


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
