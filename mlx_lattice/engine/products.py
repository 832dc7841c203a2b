"""The weights of convolutions, and the products that are more than one kernel."""

import dataclasses
from math import prod
from typing import Any

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import Epilogue, KernelMap, PackedWeight
from mlx_lattice.backend.primitives.channels import rounded
from mlx_lattice.backend.structures import Weight
from mlx_lattice.engine.checks import FLOATS, require_array, require_float
from mlx_lattice.engine.kernel import KernelSpec


def channel_vector(vector: Any, channels: int, name: str, dtype: mx.Dtype) -> Any:
    """A checked ``(C,)`` argument, `rounded` if it is not of ``dtype``; None stays None."""
    if vector is None:
        return None
    require_array(vector, name)
    if vector.shape != (channels,):
        raise ValueError(
            f"{name} must have shape ({channels},), one value a channel; got {vector.shape}."
        )
    return vector if vector.dtype == dtype else rounded(vector, dtype)


def require_size(size: tuple[int, ...], spec: KernelSpec) -> None:
    """Refuse a weight whose taps are as many as those of a cube, but lie along other axes."""
    if spec.region == "cube" and size != spec.size and prod(size) == spec.volume:
        raise ValueError(
            f"weight has a kernel of size {size}, but kernel_size is {spec.size}; pass the "
            f"weight's own kernel_size, which is never inferred."
        )


def by_taps(weight: mx.array, spec: KernelSpec) -> mx.array:
    """A float weight of any accepted shape as ``(C_out, K, C_in)``, with no copy."""
    if not (isinstance(weight, mx.array) and weight.dtype in FLOATS):
        require_array(weight, "weight")
        require_float(weight, "weight")
    shape = weight.shape
    if len(shape) == spec.ndim + 2 and (spec.ndim > 1 or spec.region == "cube"):
        if shape[1:-1] != spec.size:
            require_size(shape[1:-1], spec)
        return weight.reshape(shape[0], prod(shape[1:-1]), shape[-1])
    if len(shape) == 3:
        return weight.transpose(2, 0, 1)
    if len(shape) == 2:
        return weight[:, None]
    raise ValueError(
        f"weight has shape {shape}; pass (C_out, {', '.join(map(str, spec.size))}, C_in), "
        f"({spec.volume}, C_in, C_out) or, for one tap, (C_out, C_in)."
    )


def check_weight(taps: Weight, spec: KernelSpec, channels: int, groups: int) -> None:
    out_channels, volume, in_channels = taps.shape
    if volume != spec.volume:
        raise ValueError(
            f"weight has a kernel volume of {volume}, but kernel_size {spec.size} has "
            f"{spec.volume} taps; pass the weight's own kernel_size, which is never inferred."
        )
    if not isinstance(groups, int) or groups < 1 or channels % groups or out_channels % groups:
        raise ValueError(
            f"groups is {groups!r}; it must divide the {channels} input and {out_channels} "
            f"output channels."
        )
    if in_channels * groups != channels:
        each = f" in each of {groups} groups" if groups > 1 else ""
        raise ValueError(
            f"weight takes {in_channels} input channels{each}, but the features have {channels} "
            f"channels; they must match."
        )


def _dense(taps: Weight) -> mx.array:
    return taps.unpack() if isinstance(taps, PackedWeight) else taps


def _outputs_of(taps: Weight, channels: slice) -> Weight:
    if not isinstance(taps, PackedWeight):
        return taps[channels]
    where = (slice(None), channels) if taps.shape[1] == 1 else (Ellipsis, channels)
    return dataclasses.replace(
        taps,
        words=taps.words[where],
        scales=taps.scales[where],
        biases=taps.biases[where],
        out_channels=channels.stop - channels.start,
    )


def grouped(
    feats: mx.array, taps: Weight, kernel_map: KernelMap | None, bias: mx.array | None, groups: int
) -> mx.array:
    """One product for each group of channels, or a single depthwise kernel."""
    reads, writes = taps.shape[2], taps.shape[0] // groups
    if reads == 1 and groups > 1:
        weight = _dense(taps)[:, :, 0].T
        feats = feats if writes == 1 else mx.repeat(feats, writes, axis=1)
        if kernel_map is None:
            return backend.channel_affine(feats, Epilogue(rounded(weight[0], feats.dtype), bias))
        return backend.depthwise(feats, weight, kernel_map, bias)
    results = []
    for group in range(groups):
        outputs = slice(group * writes, (group + 1) * writes)
        inputs = feats[:, group * reads : (group + 1) * reads]
        tail = Epilogue(bias=None if bias is None else bias[outputs])
        results.append(backend.gather_gemm([inputs], _outputs_of(taps, outputs), kernel_map, tail))
    return backend.concatenate(results)


def normalized(
    feats: mx.array,
    taps: Weight,
    kernel_map: KernelMap | None,
    bias: mx.array | None,
    groups: int,
    eps: float,
) -> mx.array:
    """A product whose outputs are divided by the norm of the weights that reached them."""
    wide = backend.accumulator(feats.dtype)
    weight = rounded(_dense(taps), feats.dtype)
    total = grouped(
        feats.astype(wide), taps if wide == feats.dtype else weight, kernel_map, None, groups
    )
    energy = mx.square(weight).sum(axis=2, keepdims=True)
    seen = backend.gather_gemm([mx.ones((feats.shape[0], 1), wide)], energy, kernel_map)
    result = total / mx.sqrt(seen + eps)
    return (result if bias is None else result + bias).astype(feats.dtype)
