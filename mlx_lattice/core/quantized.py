"""Weights packed to 4 or 8 bits."""

from dataclasses import dataclass
from math import prod
from numbers import Integral
from typing import Literal, get_args

import mlx.core as mx

from mlx_lattice.backend import PackedWeight
from mlx_lattice.backend.structures import Weight
from mlx_lattice.core.types import Triple
from mlx_lattice.engine.checks import first_true, per_axis, require_array
from mlx_lattice.engine.kernel import KernelSpec
from mlx_lattice.engine.products import by_taps, require_size

__all__ = ["QuantizedWeight", "QuantizedWeightLayout", "dequantize_weight", "quantize_weight"]


QuantizedWeightLayout = Literal["linear", "kernel_major", "dense_5d"]

_FLOATS = (mx.float32, mx.float16, mx.bfloat16)


def _check_packing(group_size: int, bits: int) -> None:
    if not isinstance(bits, Integral) or bits not in (4, 8):
        raise ValueError(f"bits is {bits!r}; it must be 4 or 8.")
    if not isinstance(group_size, Integral) or group_size not in (32, 64, 128):
        raise ValueError(f"group_size is {group_size!r}; it must be 32, 64 or 128.")


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight packed to 4 or 8 bits, which convolutions and `linear` read as it is.

    `quantize_weight` makes one. Each value is ``scale · code + bias``, with one scale and bias for
    each group of input channels. The input channels are padded to ``S``, a whole number of groups,
    so that they take ``P = S · bits / 32`` words and ``G = S / group_size`` groups.

    Args:
        weight: The uint32 codes, ``(1, C_out, P)`` for one tap and ``(K, P, C_out)`` for ``K``
            taps. The lowest channel is in the lowest bits.
        scales: Floats of shape ``(1, C_out, G)`` for one tap, and otherwise ``(K, G, C_out)``.
        biases: Floats of the same shape and dtype as ``scales``.
        group_size: How many input channels share a scale: 32, 64 or 128.
        bits: Bits for each weight, 4 or 8.
        in_channels: The number of input channels before padding, ``C_in``.
        out_channels: The number of output channels, ``C_out``.
        kernel_size: Three sizes whose product is ``K``.
        layout: The shape that the weight came from: ``"linear"`` for ``(C_out, C_in)``,
            ``"kernel_major"`` for ``(K, C_in, C_out)`` and ``"dense_5d"`` for
            ``(C_out, kx, ky, kz, C_in)``.
    """

    weight: mx.array
    scales: mx.array
    biases: mx.array
    group_size: int
    bits: int
    in_channels: int
    out_channels: int
    kernel_size: Triple
    layout: QuantizedWeightLayout

    def __post_init__(self) -> None:
        _check_packing(self.group_size, self.bits)
        vars(self)["kernel_size"] = per_axis(self.kernel_size, 3, name="kernel_size", minimum=1)
        if self.in_channels < 1 or self.out_channels < 1:
            raise ValueError(
                f"in_channels and out_channels must be positive, got {self.in_channels} and "
                f"{self.out_channels}."
            )
        layouts, volume = get_args(QuantizedWeightLayout), prod(self.kernel_size)
        if self.layout not in layouts:
            raise ValueError(f"layout is {self.layout!r}; it must be one of {layouts}.")
        fitting = {"linear": (1, 1, 1), "kernel_major": (volume, 1, 1)}.get(self.layout)
        if fitting not in (None, self.kernel_size):
            raise ValueError(
                f"kernel_size is {self.kernel_size}; the {self.layout} layout needs {fitting}."
            )
        stored = self.storage_in_channels
        groups = stored // self.group_size
        for name, length in {
            "weight": stored * self.bits // 32,
            "scales": groups,
            "biases": groups,
        }.items():
            part = getattr(self, name)
            require_array(part, name)
            shape = (
                (1, self.out_channels, length)
                if volume == 1
                else (volume, length, self.out_channels)
            )
            if part.shape != shape:
                raise ValueError(
                    f"packed {name} has shape {part.shape}; {self.in_channels} → "
                    f"{self.out_channels} channels with kernel_size {self.kernel_size}, "
                    f"{self.bits} bits and groups of {self.group_size} need shape {shape}."
                )
        if self.weight.dtype != mx.uint32:
            raise ValueError(f"packed weight must be uint32, got {self.weight.dtype}.")
        if self.scales.dtype not in _FLOATS or self.biases.dtype != self.scales.dtype:
            raise ValueError(
                f"scales and biases must share a dtype, float32, float16 or bfloat16; got "
                f"{self.scales.dtype} and {self.biases.dtype}."
            )

    @property
    def storage_in_channels(self) -> int:
        """``in_channels`` rounded up to whole groups."""
        return -(-self.in_channels // self.group_size) * self.group_size

    @property
    def is_pointwise(self) -> bool:
        """Whether it has one tap."""
        return prod(self.kernel_size) == 1

    @property
    def nbytes(self) -> int:
        """The size of the three arrays together."""
        return self.weight.nbytes + self.scales.nbytes + self.biases.nbytes


AnyWeight = mx.array | QuantizedWeight


def packed(weight: QuantizedWeight) -> PackedWeight:
    """The backend's view of it."""
    return PackedWeight(
        weight.weight,
        weight.scales,
        weight.biases,
        weight.group_size,
        weight.bits,
        weight.in_channels,
        weight.out_channels,
    )


def taps_of(weight: AnyWeight, spec: KernelSpec) -> Weight:
    """Any weight that a convolution accepts as ``(C_out, K, C_in)``, with no copy."""
    if not isinstance(weight, QuantizedWeight):
        return by_taps(weight, spec)
    if spec.ndim == 1 and spec.region == "cube" and weight.layout == "kernel_major":
        raise ValueError(
            "weight was quantised as (K, C_in, C_out), but a 1-D weight is (C_out, k, C_in); "
            "quantise it with the shape (C_out, k, 1, 1, C_in)."
        )
    if spec.ndim == 3 and weight.layout == "dense_5d":
        require_size(weight.kernel_size, spec)
    return packed(weight)


def quantize_weight(
    weight: mx.array, *, group_size: int | None = None, bits: int = 4
) -> QuantizedWeight:
    """Pack a float weight to 4 or 8 bits, as ``mx.quantize`` does in its affine mode.

    Args:
        weight: Finite floats of shape ``(C_out, C_in)``, ``(K, C_in, C_out)`` or
            ``(C_out, kx, ky, kz, C_in)``. Any number of channels will do.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
    """
    require_array(weight, "weight")
    if weight.dtype not in _FLOATS:
        raise ValueError(f"weight must be float32, float16 or bfloat16, got {weight.dtype}.")
    if weight.ndim not in (2, 3, 5) or not weight.size:
        raise ValueError(
            f"weight has shape {weight.shape}; pass a non-empty (C_out, C_in), (K, C_in, C_out) "
            f"or (C_out, kx, ky, kz, C_in)."
        )
    # mx.quantize would turn a NaN into a plausible number. The extremes keep one, and are cheap.
    if first_true(~mx.isfinite(mx.stack([weight.min(), weight.max()]))) is not None:
        raise ValueError(
            f"weight of shape {weight.shape} holds NaN or infinity, which cannot be quantised; "
            "its training may have diverged."
        )
    layout: QuantizedWeightLayout
    if weight.ndim == 3:
        layout, kernel_size = "kernel_major", (weight.shape[0], 1, 1)
        vectors = weight.transpose(0, 2, 1)
    else:
        layout = "linear" if weight.ndim == 2 else "dense_5d"
        kernel_size = weight.shape[1:-1] or (1, 1, 1)  # type: ignore[assignment]
        vectors = weight.reshape(weight.shape[0], -1, weight.shape[-1]).transpose(1, 0, 2)
    volume, out_channels, in_channels = vectors.shape
    if group_size is None:
        group_size = 64 if in_channels >= 64 else 32
    _check_packing(group_size, bits)
    vectors = mx.pad(vectors, [(0, 0), (0, 0), (0, -in_channels % group_size)])
    words, scales, biases = (
        part if volume == 1 else mx.contiguous(part.transpose(0, 2, 1))
        for part in mx.quantize(vectors, group_size=group_size, bits=bits, mode="affine")
    )
    return QuantizedWeight(
        words, scales, biases, group_size, bits, in_channels, out_channels, kernel_size, layout
    )


def dequantize_weight(weight: QuantizedWeight) -> mx.array:
    """Unpack a quantised weight into the float weight that it acts as.

    Args:
        weight: The packed weight.

    Returns:
        An array with the shape that was quantised, and the dtype of the scales.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ValueError(f"weight is a {type(weight).__name__}; pass a QuantizedWeight.")
    dense = packed(weight).unpack()
    if weight.layout == "kernel_major":
        return dense.transpose(1, 2, 0)
    kernel = () if weight.layout == "linear" else weight.kernel_size
    return dense.reshape(weight.out_channels, *kernel, weight.in_channels)


def require_affine(mode: str, quantize_input: bool = False) -> None:
    if mode != "affine":
        raise ValueError(f"mode is {mode!r}; sparse layers take only mode='affine'.")
    if quantize_input:
        raise ValueError("quantize_input is set, but activations always stay float; leave it out.")
