"""Finding a plan's weights, and checking their shapes against the operations that use them."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_lattice.artifact.format.dialect import LAYOUTS, PACKED_BITS, PACKED_PARTS
from mlx_lattice.artifact.plan import PlanOperation, RuntimePlan
from mlx_lattice.core import QuantizedWeight

Shape = tuple[int | None, ...]

_SCALE_DTYPES = {"f16": mx.float16, "f32": mx.float32}
_GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Weight:
    """One dense array, or the three parts of a packed weight, under the key that names it."""

    key: str
    arrays: tuple[mx.array, ...]
    bits: int = 0
    group_size: int = 0

    def out_channels(self, family: str) -> int | None:
        """The width of what this weight produces, if its rank is plausible."""
        shape = self.arrays[0].shape
        if self.bits:
            return (shape[1] if shape[0] == 1 else shape[2]) if len(shape) == 3 else None
        if family == "embedding" or (family == "conv3d" and len(shape) == 3):
            return shape[-1] if shape else None
        return shape[0] if shape else None

    def bound(self, op: PlanOperation, in_channels: int) -> mx.array | QuantizedWeight:
        """The checked weight as ``op`` takes it. Packed words do not record ``in_channels``."""
        if not self.bits:
            return self.arrays[0]
        words, scales, biases = self.arrays
        out_channels = self.out_channels("conv3d")
        assert out_channels is not None
        return QuantizedWeight(
            words,
            scales,
            biases,
            self.group_size,
            self.bits,
            in_channels,
            out_channels,
            _kernel(op),
            "dense_5d" if op.definition.is_convolution else "linear",
        )


def _kernel(op: PlanOperation) -> tuple[int, int, int]:
    return op.attrs.get("kernel_size", (1, 1, 1))


def _shown(shape: Shape) -> str:
    return str(shape).replace("None", "?")


def _dense_shapes(op: PlanOperation, family: str, cin: int | None, cout: int | None) -> list[Shape]:
    """The shapes that ``op`` accepts for a weight of ``family``, the canonical one first."""
    if family == "conv3d":
        volume = math.prod(_kernel(op))
        return [(cout, *_kernel(op), cin), (volume, cin, cout)] + [(cout, cin)] * (volume == 1)
    return [{"linear": (cout, cin), "embedding": (None, cout)}.get(family, (cout,))]


def _packed_shapes(
    op: PlanOperation, bits: int, group_size: int, cin: int | None, cout: int | None
) -> list[Shape]:
    """The shape of each part."""
    volume = math.prod(_kernel(op))
    groups = None if cin is None else -(-cin // group_size)
    words = None if groups is None else groups * group_size * bits // 32
    return [(1, cout, n) if volume == 1 else (volume, n, cout) for n in (words, groups, groups)]


def _fits(shape: Sequence[int], pattern: Shape) -> bool:
    return len(shape) == len(pattern) and all(
        want is None or want == size for size, want in zip(shape, pattern, strict=True)
    )


def shape_faults(
    op: PlanOperation, operands: Sequence[object], cin: int | None, cout: int | None = None
) -> Iterator[str]:
    """How the weights among ``operands`` fail to fit ``op`` and its channel counts."""
    context = op.name if cin is None else f"{op.name} on {cin} input channels"
    for family, weight in zip(op.definition.operands, operands, strict=False):
        if family == "channel":
            cout = cin
        if not isinstance(weight, Weight):
            continue
        sets_width = cout is None and family in ("conv3d", "linear", "embedding")
        if sets_width:
            cout = weight.out_channels(family)
        if weight.bits:
            keys = [f"{weight.key}.{part}" for part in PACKED_PARTS]
            accepted = [[s] for s in _packed_shapes(op, weight.bits, weight.group_size, cin, cout)]
        else:
            keys, accepted = [weight.key], [_dense_shapes(op, family, cin, cout)]
        for key, array, shapes in zip(keys, weight.arrays, accepted, strict=True):
            if not any(_fits(array.shape, shape) for shape in shapes):
                yield (
                    f"artifact weight {key!r} has shape {array.shape}, but {context} needs shape "
                    f"{_shown(shapes[0])}."
                )
        if sets_width:
            context += f", with weight {weight.key!r} of shape {weight.arrays[0].shape},"


def _declared_channels(plan: RuntimePlan) -> Callable[[str], int | None]:
    """Looks up a value's channel count, where some tensor type in the plan implies it."""
    source: dict[str, str] = {}
    declared: dict[str, int] = {}

    def declare(label: str, type_: str) -> None:
        if match := re.fullmatch(r"tensor<[?\d]+x(\d+)x\w+>", type_):
            declared.setdefault(source.get(label, label), int(match[1]))

    for argument in plan.args:
        declare(argument.name, argument.type)
    for op in plan.ops:
        name, kinds = op.definition.name, op.definition.operands
        result = op.results[1 if name == "sparse.decompose" else 0]
        if kinds and name != "sparse.cat" and not {"conv3d", "linear", "embedding"} & set(kinds):
            from_second = name in ("sparse.make", "sparse.with_features", "voxelize", "devoxelize")
            operand = op.operands[from_second]
            source[result] = source.get(operand, operand)
        if op.result_types:
            declare(result, op.result_types[op.results.index(result)])
    return lambda label: declared.get(source.get(label, label))


def declared_shape_faults(plan: RuntimePlan, weights: Mapping[str, Weight]) -> list[str]:
    """`shape_faults` for the whole plan, with the channel counts that its types declare."""
    channels = _declared_channels(plan)
    return [
        fault
        for op in plan.ops
        if set(op.definition.operands) & set(LAYOUTS)
        for fault in shape_faults(
            op,
            [weights.get(label) for label in op.operands],
            channels(op.operands[0]),
            channels(op.results[0]),
        )
    ]


def _needed_shapes(plan: RuntimePlan, weight_op: PlanOperation) -> list[str]:
    """For each part of a missing weight, a clause that says what its first user needs."""
    channels, packing = _declared_channels(plan), weight_op.attrs["packing"]
    for op in plan.ops:
        for family, label in zip(op.definition.operands, op.operands, strict=False):
            if label != weight_op.results[0]:
                continue
            cin, cout = channels(op.operands[0]), channels(op.results[0])
            if packing["kind"] == "dense":
                shapes = _dense_shapes(op, family, cin, cout)
            else:
                bits = PACKED_BITS[packing["kind"]]
                shapes = _packed_shapes(op, bits, packing["group_size"], cin, cout)
            return [f", where {op.name} needs shape {_shown(shape)}" for shape in shapes]
    return [""] * len(PACKED_PARTS)


def resolve_weights(plan: RuntimePlan, tensors: Mapping[str, mx.array]) -> dict[str, Weight]:
    """The value of each ``lattice.weight`` by label. Every key is read from ``tensors`` once."""

    @functools.cache
    def read(key: str) -> mx.array | None:
        try:
            array = tensors[key]
        except KeyError:
            return None
        if not isinstance(array, mx.array):
            raise ValueError(f"artifact weight {key!r} is a {type(array).__name__}, not mx.array.")
        return array

    return {
        op.results[0]: (_dense if op.attrs["packing"]["kind"] == "dense" else _packed)(
            plan, op, read
        )
        for op in plan.ops
        if op.definition.name == "weight"
    }


def _dense(plan: RuntimePlan, op: PlanOperation, read: Callable[[str], mx.array | None]) -> Weight:
    key = op.attrs["storage_key"]
    array = read(key)
    if array is None:
        raise ValueError(
            f"artifact weight not found: {key!r} has no tensor in {plan.weight_file}"
            f"{_needed_shapes(plan, op)[0]}."
        )
    if not mx.issubdtype(array.dtype, mx.floating):
        raise ValueError(f"artifact weight {key!r} is {array.dtype}; a dense weight holds floats.")
    return Weight(key, (array,))


def _packed(plan: RuntimePlan, op: PlanOperation, read: Callable[[str], mx.array | None]) -> Weight:
    key, packing = op.attrs["storage_key"], op.attrs["packing"]
    parts = []
    for index, part in enumerate(PACKED_PARTS):
        array = read(f"{key}.{part}")
        if array is None:
            raise ValueError(
                f"quantized artifact weight requires '{key}.{part}', which has no tensor in "
                f"{plan.weight_file}{_needed_shapes(plan, op)[index]}."
            )
        parts.append(array)
    words, scales, biases = parts
    scale_dtype = _SCALE_DTYPES[packing["scale_dtype"]]
    for part, array, dtype in (
        ("scales", scales, scale_dtype),
        ("biases", biases, scale_dtype),
        ("weight", words, mx.uint32),
    ):
        if array.dtype != dtype:
            raise ValueError(
                f"quantized artifact weight {part} dtype mismatch: '{key}.{part}' is "
                f"{array.dtype}, but its packing declares {dtype}."
            )
    if packing["group_size"] not in _GROUP_SIZES:
        raise ValueError(
            f"artifact weight {key!r} has group_size {packing['group_size']}; only "
            f"{_GROUP_SIZES} can be run."
        )
    return Weight(key, tuple(parts), PACKED_BITS[packing["kind"]], packing["group_size"])
