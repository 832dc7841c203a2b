"""The operations and attributes of IR version 2. The verifier, plans and the exporter read this."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any

from mlx_lattice.artifact.format.syntax import brief

IR_VERSION = 2
SCHEMA_DIGEST = "1380f1e819fc0eb1af587202ecec3c14ec2c981d249333c5061f0263f82072ad"
ENTRY = "forward"
PREFIX = "lattice."

SPARSE_ROLES = ("sparse_coords", "sparse_features", "sparse_active")
SPARSE_PARTS = ("coords", "features", "active")
INPUT_ROLES = ("tensor", *SPARSE_ROLES)
OUTPUT_ROLES = ("tensor", "sparse_tensor")

LAYOUTS = {
    "conv3d": "conv3d_o_xyz_i",
    "linear": "linear_o_i",
    "embedding": "embedding_n_c",
    "channel": "channel_c",
    "bias": "bias_c",
}
PACKED_BITS = {"int4": 4, "int8": 8}
PACKED_PARTS = ("weight", "scales", "biases")

HOW_TO_CONVERT = (
    "The kernel order of older artifacts is not recorded reliably, and is never guessed. To "
    "convert, re-export the source model as IR version 2 with a current torch-lattice; or convert "
    "its checkpoint with 'mlx-lattice convert', load it and call export_lattice_artifact."
)
FOREIGN_OPERATION = "the entry function may contain only lattice operations and func.return"

_INT32_LIMIT = 2**31


@dataclass(frozen=True)
class Attribute:
    """How an attribute is written, and which values it takes."""

    form: str
    requirement: str
    accepts: Callable[[Any], bool]


def _is_int(value: Any, least: int) -> bool:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    return is_integer and least <= value < _INT32_LIMIT


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _is_finite(value: Any) -> bool:
    return _is_real(value) and math.isfinite(value)


def _triple(form: str, entries: str, accepts: Callable[[Any], bool]) -> Attribute:
    return Attribute(
        f"array<{form}>",
        f"exactly 3 {entries}",
        lambda value: isinstance(value, tuple) and len(value) == 3 and all(map(accepts, value)),
    )


def _choice(form: str, *choices: object) -> Attribute:
    listed = ", ".join(map(str, choices))
    return Attribute(form, f"one of {listed}" if choices[1:] else listed, choices.__contains__)


def _is_packing(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if value.get("kind") == "dense":
        return len(value) == 1
    return (
        value.get("kind") in tuple(PACKED_BITS)
        and _is_int(value.get("group_size"), 1)
        and value.get("scale_dtype") in ("f16", "f32")
        and value.get("mode") == "affine"
    )


_SIZES = _triple("i64", "positive integers below 2^31", lambda entry: _is_int(entry, 1))
_FLOAT = Attribute("f32", "a number", _is_real)
_POSITIVE = Attribute("f32", "positive and finite", lambda value: _is_finite(value) and value > 0)

_K = {"kernel_size": _SIZES}
_ODD_K = {
    "kernel_size": _triple("i64", "positive odd integers", lambda k: _is_int(k, 1) and k % 2 == 1)
}
_STRIDE = {"stride": _SIZES}
_PADDING = {"padding": _triple("i64", "non-negative integers below 2^31", lambda p: _is_int(p, 0))}
_DILATION = {"dilation": _SIZES}
_WINDOW = _K | _STRIDE | _PADDING | _DILATION
_EPS = {"eps": _POSITIVE}
_ACC = {"accumulation": _choice("string", "canonical_f32")}
_JOIN = {"join": _choice("#lattice.join", "inner", "left", "right", "outer")}
_MODE = {"mode": _choice("#lattice.pool_mode", "sum", "max", "avg")}
_GRID = {
    "voxel_size": _triple("f64", "positive numbers", lambda size: _is_finite(size) and size > 0),
    "origin": _triple("f64", "finite numbers", _is_finite),
}
_WEIGHT = {
    "storage_key": Attribute(
        "string", "a non-empty string", lambda k: isinstance(k, str) and k > ""
    ),
    "layout": _choice("#lattice.weight_layout", *LAYOUTS.values()),
    "packing": Attribute(
        "#lattice.packing",
        "dense, or int4 or int8 with a positive group_size, scale_dtype f16 or f32 and mode affine",
        _is_packing,
    ),
}
_BINARY = {
    "op": _choice("#lattice.binary_op", "add", "sub", "mul", "maximum", "minimum"),
    **_JOIN,
    "lhs_fill": _FLOAT,
    "rhs_fill": _FLOAT,
}
_ACTIVATION = {
    "kind": _choice(
        "#lattice.activation", "relu", "sigmoid", "gelu", "silu", "leaky_relu", "tanh", "softplus"
    ),
    "approximate": _choice("#lattice.gelu_approx", "none", "precise", "tanh", "fast"),
    "alpha": Attribute("f32", "non-negative and finite", lambda a: _is_finite(a) and a >= 0),
    "beta": _POSITIVE,
    "threshold": _FLOAT,
}
_COORD_ORDER = {"coord_order": _choice("#lattice.coord", "batch_x_y_z")}
_BATCH_SIZE = {"batch_size": Attribute("i64", "-1 or from 0 to 2^31-1", lambda b: _is_int(b, -1))}
_REDUCTION = {"reduction": _choice("#lattice.voxel_reduction", "sum", "mean")}
_INTERPOLATION = {"interpolation": _choice("#lattice.point_interpolation", "nearest", "linear")}


@dataclass(frozen=True)
class OpDefinition:
    """One operation. Operands and results are ``sparse``, ``tensor`` or a weight family."""

    name: str
    operands: tuple[str, ...] = field(repr=False)
    required_operands: int = field(repr=False)
    results: tuple[str, ...] = field(repr=False)
    attributes: Mapping[str, Attribute] = field(repr=False, compare=False)

    @property
    def is_convolution(self) -> bool:
        return "conv3d" in self.operands

    def operand_fault(self, count: int) -> str | None:
        """What is wrong with having ``count`` operands, if anything."""
        if self.required_operands <= count <= len(self.operands):
            return None
        expected = " or ".join(map(str, sorted({self.required_operands, len(self.operands)})))
        return f"takes {expected} SSA operands ({', '.join(self.operands)}), got {count}"

    def name_faults(self, given: Mapping[str, Any]) -> list[str]:
        """The attributes that ``given`` lacks, and those it should not have."""
        faults = []
        if missing := [name for name in self.attributes if name not in given]:
            faults.append(f"is missing required attrs: {', '.join(missing)}")
        if unknown := [str(name) for name in given if name not in self.attributes]:
            faults.append(f"has unknown attrs: {brief(', '.join(unknown))}")
        return faults

    def value_fault(self, name: str, value: Any) -> str | None:
        """What is wrong with the value of a known attribute, if anything."""
        attribute = self.attributes[name]
        if attribute.accepts(value):
            return None
        shown = dict(value) if isinstance(value, Mapping) else value
        fault = f"{name} must be {attribute.requirement}, got {brief(repr(shown))}"
        if value == "conv3d_o_zyx_i":
            return f"{fault}, a legacy layout. {HOW_TO_CONVERT.removesuffix('.')}"
        return fault


def _define(name: str, signature: str, attributes: dict[str, Attribute]) -> OpDefinition:
    operands, results = (side.split() for side in signature.split("->"))
    return OpDefinition(
        name,
        tuple(operand.rstrip("?") for operand in operands),
        sum(not operand.endswith("?") for operand in operands),
        tuple(results),
        MappingProxyType(attributes),
    )


_CONV = "sparse conv3d bias? -> sparse"
_TARGET_CONV = f"sparse {_CONV}"

DEFINITIONS = {
    PREFIX + name: _define(name, signature, attributes)
    for name, signature, attributes in [
        ("weight", "-> weight", _WEIGHT),
        ("sparse.make", "tensor tensor tensor -> sparse", _STRIDE | _COORD_ORDER),
        ("sparse.decompose", "sparse -> tensor tensor tensor", {}),
        ("sparse.with_features", "sparse tensor -> sparse", {}),
        ("sparse.reindex", "sparse sparse -> sparse", {"fill": _FLOAT}),
        ("sparse.binary", "sparse sparse -> sparse", _BINARY),
        ("sparse.cat", "sparse sparse -> sparse", _JOIN),
        ("conv3d", _CONV, _WINDOW | _ACC),
        ("target_conv3d", _TARGET_CONV, _WINDOW | _ACC),
        ("subm_conv3d", _CONV, _ODD_K | _DILATION | _ACC),
        ("normalized_subm_conv3d", _CONV, _ODD_K | _DILATION | _EPS | _ACC),
        ("conv_transpose3d", _CONV, _WINDOW | _ACC),
        ("target_conv_transpose3d", _TARGET_CONV, _WINDOW | _ACC),
        ("normalized_conv_transpose3d", _CONV, _WINDOW | _EPS | _ACC),
        ("target_normalized_conv_transpose3d", _TARGET_CONV, _WINDOW | _EPS | _ACC),
        ("generative_conv_transpose3d", _CONV, _K | _STRIDE | _ACC),
        ("normalized_generative_conv_transpose3d", _CONV, _K | _STRIDE | _EPS | _ACC),
        ("pool3d", "sparse -> sparse", _MODE | _WINDOW),
        ("pool_transpose3d", "sparse sparse? -> sparse", _WINDOW),
        ("trilinear_upsample3d", "sparse sparse? -> sparse", _STRIDE),
        ("global_pool", "sparse -> tensor", _MODE | _BATCH_SIZE),
        ("voxelize", "tensor tensor tensor tensor -> sparse", _GRID | _REDUCTION | _STRIDE),
        ("devoxelize", "tensor sparse tensor tensor -> tensor", _GRID | _INTERPOLATION),
        ("linear", "tensor linear bias? -> tensor", {}),
        ("activation", "tensor -> tensor", _ACTIVATION),
        ("batch_norm", "tensor channel bias channel channel -> tensor", _EPS),
        ("layer_norm", "tensor channel bias -> tensor", _EPS),
        ("rms_norm", "tensor channel -> tensor", _EPS),
        ("embedding_lookup", "tensor embedding -> tensor", {}),
        ("elementwise", "tensor -> tensor", {"kind": _choice("string", "exp", "round")}),
        ("softmax", "tensor -> tensor", {"axis": _choice("i64", -1, 1)}),
    ]
}


def version_fault(found: object) -> str:
    """Why an IR version other than ours is refused, and what to do."""
    newer = isinstance(found, int) and found > IR_VERSION
    advice = "It is newer; upgrade mlx-lattice." if newer else HOW_TO_CONVERT
    return (
        f"unsupported lattice.ir_version {brief(repr(found))}; this release reads IR version "
        f"{IR_VERSION}. {advice}"
    )
