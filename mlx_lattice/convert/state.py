"""Turning another library's state dict into ours."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, get_args

import mlx.core as mx
import mlx.nn

from mlx_lattice._util.checkpoints import Checkpoint, read_checkpoint
from mlx_lattice.convert.kernels import (
    SPCONV_NAMES,
    ConvertedKernel,
    Kernels,
    Source,
    convert_kernel,
    cube_of,
    read_kernels,
)
from mlx_lattice.convert.names import COUNTER, Slot, listed, nesting_prefix, slots_of
from mlx_lattice.convert.spconv_layouts import WeightLayout, layouts_of, reading
from mlx_lattice.engine.checks import require_choice
from mlx_lattice.engine.kernel import KernelSpec

Rename = Callable[[str], str] | Mapping[str, str]
"""Gives a module's name in the model for its name in the checkpoint. A mapping also renames the
modules inside those that it lists."""

SCHEMA_NAME = "lattice-checkpoint-conversion"
_POLICIES = {
    "minkowski": "minkowski_engine_k_i_o_x_fastest",
    "spconv": "spconv_o_xyz_i",
    "torchsparse": "torchsparse_k_i_o_volume_parity",
}
# MinkowskiEngine wraps a PyTorch layer in a module that holds nothing else.
_WRAPPED = ("bn", "linear", "module")


@dataclass(frozen=True, eq=False)
class Conversion:
    """A checkpoint in our layout.

    Attributes:
        source: The library that wrote it.
        weights: Every tensor, by its new name.
        kernels: What was done to each kernel.
        notes: What the checkpoint could not tell, and the reader should check.
    """

    source: Source
    weights: dict[str, mx.array]
    kernels: tuple[ConvertedKernel, ...]
    notes: tuple[str, ...]

    def manifest(self, source_checkpoint: str) -> dict[str, Any]:
        """A record of the conversion, ready for JSON. No loader reads it.

        Args:
            source_checkpoint: The path to record as the origin of the weights.
        """
        used = {kernel.source_layout for kernel in self.kernels}
        older = (SPCONV_NAMES[each] for each in ("RSCK", "RSKC") if SPCONV_NAMES[each] in used)
        return {
            "schema": f"{SCHEMA_NAME}/v2",
            "source_checkpoint": source_checkpoint,
            "source_library": self.source,
            "source_kernel_layout_policy": next(older, _POLICIES[self.source]),
            "target_kernel_layout": "lattice_o_xyz_i_z_fastest",
            "target_artifact_weight_layout": "conv3d_o_xyz_i",
            "tensor_count": len(self.weights),
            "kernels": [asdict(kernel) for kernel in self.kernels],
        }


def _split(key: str) -> tuple[str, str]:
    module, _, leaf = key.rpartition(".")
    return module, leaf


def _joined(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def _renamed(module: str, rename: Rename | None) -> str:
    if not isinstance(rename, Mapping):
        return rename(module) if rename else module
    matches = [old for old in rename if f"{module}.".startswith(f"{old}.")]
    old = max(matches, key=len, default=None)
    return module if old is None else (rename[old] + module[len(old) :]).lstrip(".")


def _target_keys(
    state: Mapping[str, mx.array], source: Source, slots: Mapping[str, Slot], rename: Rename | None
) -> dict[str, str]:
    children = defaultdict(set)
    for key in state:
        parts = key.split(".")
        for depth, part in enumerate(parts):
            children[".".join(parts[:depth])].add(part)
    targets: dict[str, str] = {}
    prefix = "" if rename else nesting_prefix(slots, state)
    for key in state:
        module, leaf = _split(key)
        if source != "spconv" and leaf == "kernel":
            leaf = "weight"
        parent, name = _split(module)
        is_wrapped = source == "minkowski" and name in _WRAPPED and children[parent] == {name}
        target = prefix + _joined(_renamed(module, rename), leaf)
        if is_wrapped and parent and target not in slots:
            target = prefix + _joined(_renamed(parent, rename), leaf)
        if targets.setdefault(target, key) != key:
            raise ValueError(f"{targets[target]} and {key} would both become {target}; rename one.")
    return {key: target for target, key in targets.items()}


def _kernel_keys(state: Mapping[str, mx.array], source: Source) -> list[str]:
    def is_kernel(key: str, library: str) -> bool:
        if library == "spconv":
            return _split(key)[1] == "weight" and state[key].ndim >= 3
        return _split(key)[1] == "kernel"

    keys = [key for key in state if is_kernel(key, source)]
    other = "minkowski" if source == "spconv" else "spconv"
    foreign = [key for key in state if is_kernel(key, other)]
    if foreign and not keys:
        raise ValueError(
            f"The checkpoint has no kernel as {source} stores them, but it has {foreign[0]} of "
            f"shape {state[foreign[0]].shape}. Check the source library; a file that is already "
            f"converted loads with model.load_weights."
        )
    return keys


def _stated(kernels: Kernels | None, keys: list[str], ndim: int) -> dict[str, KernelSpec]:
    names = {name: key for key in keys for name in (key, _split(key)[0], f"module.{key}")}
    stated = {} if kernels is None else read_kernels(kernels, ndim)
    unknown = [name for name in stated if name not in names]
    if unknown:
        raise ValueError(
            f"The kernel sizes list {listed(unknown)}, which the checkpoint has no kernel for; "
            f"its kernels are {listed(keys, 12)}."
        )
    return {names[name]: spec for name, spec in stated.items()}


def _spec_in(slot: Slot | None, ndim: int) -> KernelSpec | None:
    if slot is not None and isinstance(slot.owner, mlx.nn.Linear):
        return KernelSpec(1, ndim=ndim)
    spec = getattr(slot.owner, "spec", None) if slot else None
    return spec if isinstance(spec, KernelSpec) else None


def _spconv_shape(slot: Slot | None, ndim: int) -> tuple[int, ...] | None:
    """The shape that spconv 2.2 would give the weight of the model's layer."""
    spec = _spec_in(slot, ndim)
    if slot is None or spec is None or slot.value.dtype == mx.uint32:
        return None
    return (slot.value.shape[0], *spec.size, slot.value.shape[-1])


def _evident_spec(
    source: Source, kernel: mx.array, stored_as: WeightLayout, ndim: int, cubic: bool
) -> KernelSpec | None:
    """The shape where the tensor leaves no choice."""
    if source == "spconv":
        return KernelSpec(reading(kernel.shape, stored_as).size, ndim=kernel.ndim - 2)
    volume = kernel.shape[0] if kernel.ndim > 2 else 1
    return cube_of(volume, ndim) if cubic or volume == 1 else None


def _doubt(source: Source, key: str, kernel: mx.array, spec: KernelSpec) -> str | None:
    """A channelwise kernel looks like a 1×1 one. A model refuses the wrong reading by its shape."""
    rows = kernel.shape[0]
    if source == "minkowski" and kernel.ndim == 2 and rows in (k**spec.ndim for k in (3, 5, 7)):
        return (
            f"{key} was read as a 1×1 layer with {rows} input channels. If it is channelwise, "
            f"list its size in the kernel sizes."
        )
    return None


# A 1×1 layer with a stride drops most voxels, so it is the shortcut of a block that downsamples.
_MAY_DOWNSAMPLE = re.compile("down|pool|stride|short|skip", re.IGNORECASE)


def _depends_on_stride(weight: mx.array, layout: WeightLayout) -> bool:
    """spconv 2 reads a 1×1 kernel as (in, out) at stride 1, and else as (out, in)."""
    writes, reads = weight.shape[0], weight.shape[-1]
    return layout != "RSCK" and weight.size == writes * reads and min(writes, reads) > 1


def _require_shapes(keys: list[str], cubic: bool, ndim: int) -> None:
    if keys:
        hint = (
            f"They are not cubes of {ndim} axes (--ndim)"
            if cubic
            else "If all are cubes, pass --cubic"
        )
        raise ValueError(
            f"These kernels need a shape, which their tensors do not tell: {listed(keys)}. "
            f'{hint}; list sizes with --kernels FILE.json, as in {{"{keys[0]}": [3, 3, 3]}}. '
            f"In Python, pass cubic=, kernels= or model=."
        )


def _stride_advice(key: str) -> str:
    return (
        f"List any that has a stride with --kernels FILE.json, as in "
        f'{{"{key}": {{"kernel_size": 1, "stride": 2}}}}.'
    )


def _require_strides(keys: list[str]) -> None:
    if keys:
        raise ValueError(
            f"spconv stores a 1×1 kernel transposed unless its layer has a stride, which these "
            f"tensors do not tell: {listed(keys)}. If none has one, pass --unstrided. "
            f"{_stride_advice(keys[0])} In Python, pass unstrided=, kernels= or model=."
        )


def _source_doubts(state: Mapping[str, mx.array], source: Source, keys: list[str]) -> list[str]:
    """MinkowskiEngine and TorchSparse store kernels alike, but order even ones differently."""
    if not keys:
        return [f"The checkpoint has no {source} kernel, so nothing was permuted."]
    biases = [key for key in (_joined(_split(key)[0], "bias") for key in keys) if key in state]
    other, rank = ("MinkowskiEngine", 2) if source == "torchsparse" else ("TorchSparse", 1)
    signs = [key for key in biases if state[key].ndim == rank]
    if source == "spconv" or not signs:
        return []
    return [f"{signs[0]} is stored as {other} would store it. Check the source library."]


def _plain(key: str, state: Mapping[str, mx.array], source: Source) -> mx.array:
    """MinkowskiEngine keeps biases, and an instance norm's weight, as ``(1, C)``."""
    value, (module, leaf) = state[key], _split(key)
    bias = state.get(_joined(module, "bias"))
    is_row = (
        bias is not None and bias.ndim == 2 and bias.shape[0] == 1 and bias.shape == value.shape
    )
    return value[0] if source == "minkowski" and leaf in ("weight", "bias") and is_row else value


def convert_state_dict(
    checkpoint: Checkpoint,
    source: Source,
    *,
    model: mlx.nn.Module | None = None,
    kernels: Kernels | None = None,
    cubic: bool = False,
    ndim: int = 3,
    rename: Rename | None = None,
    weight_layout: WeightLayout | None = None,
    unstrided: bool = False,
) -> Conversion:
    """Convert a checkpoint in memory.

    Each kernel becomes ``<module>.weight``, of shape ``(C_out, kx, ky, kz, C_in)``. The ``.bn`` and
    ``.linear`` that MinkowskiEngine adds to names are removed, as is ``num_batches_tracked``.

    Args:
        checkpoint: A file or a state dict, as for `read_checkpoint`.
        source: ``minkowski``, ``spconv`` or ``torchsparse``. It is never guessed.
        model: The native model that the weights are for, which gives each kernel's shape.
        kernels: Sizes by key, or a JSON file of them. An entry may also be an object with
            ``kernel_size`` and ``stride`` or ``region``.
        cubic: States that every other kernel is a cube.
        ndim: The number of spatial axes, where no size tells it.
        rename: Maps the checkpoint's module names to the model's.
        weight_layout: How spconv stored its kernels, for when their shapes do not tell: ``KRSC``
            (2.2 and later), ``RSCK`` (spconv 1) or ``RSKC`` (2.0 and 2.1).
        unstrided: States that every 1×1 layer of spconv that is not in ``kernels`` has stride 1.

    Raises:
        ValueError: Some kernel's shape or stride is unknown. The message lists the keys.
    """
    require_choice(source, get_args(Source), "source")
    state = {k: v for k, v in read_checkpoint(checkpoint).items() if _split(k)[1] != COUNTER}
    slots = {} if model is None else slots_of(model)
    targets, keys = _target_keys(state, source, slots, rename), _kernel_keys(state, source)
    stated = _stated(kernels, keys, ndim)
    # With cubes, 64 rows would turn from 4×4×4 into 8×8 because of another layer's entry.
    if not cubic and len(dimensions := {spec.ndim for spec in stated.values()}) == 1:
        (ndim,) = dimensions
    weights = {targets[key]: _plain(key, state, source) for key in state}
    records, notes, no_shape, no_stride = [], _source_doubts(state, source, keys), [], []
    keys = [k for k in keys if not (targets[k] in slots and slots[targets[k]].is_dense_kernel)]
    layouts: dict[str, WeightLayout] = dict.fromkeys(keys, "KRSC")
    if source == "spconv":
        shapes = {key: _spconv_shape(slots.get(targets[key]), state[key].ndim - 2) for key in keys}
        layouts = layouts_of(state, shapes, weight_layout, {k: v.size for k, v in stated.items()})
    elif weight_layout is not None:
        raise ValueError(f"weight_layout is for spconv, and the source is {source}; leave it out.")
    for key in keys:
        kernel, slot = state[key], slots.get(targets[key])
        known = _spec_in(slot, kernel.ndim - 2 if source == "spconv" else ndim)
        if known and key in stated and stated[key].size != known.size:
            raise ValueError(
                f"{key} is listed with size {stated[key].size}, but the model's layer has "
                f"{known.size}; correct one of them."
            )
        known = known or stated.get(key)
        spec = known or _evident_spec(source, kernel, layouts[key], ndim, cubic)
        # A kernel that the model lacks is only an unexpected key, whatever its shape.
        is_needed = model is None or slot is not None
        if spec is None:
            if is_needed:
                no_shape.append(key)
            else:
                weights[key] = weights.pop(targets[key])
            continue
        weight, layout, order = convert_kernel(source, key, kernel, spec, layouts[key])
        is_linear = slot is not None and isinstance(slot.owner, mlx.nn.Linear)
        weights[targets[key]] = weight.flatten(1) if is_linear else weight
        records.append(ConvertedKernel(key, targets[key], spec.size, layout, tuple(order)))
        if not known and (doubt := _doubt(source, key, kernel, spec)):
            notes.append(doubt)
        is_open = source == "spconv" and is_needed and not (known or unstrided)
        if is_open and _depends_on_stride(weight, layouts[key]):
            if _MAY_DOWNSAMPLE.search(key):
                no_stride.append(key)
            else:
                notes.append(f"{key} was read as a 1×1 layer of stride 1. {_stride_advice(key)}")
    _require_shapes(no_shape, cubic, ndim)
    _require_strides(no_stride)
    return Conversion(source, weights, tuple(records), tuple(notes))
