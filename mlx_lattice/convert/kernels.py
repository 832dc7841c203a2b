"""What is known of each kernel's shape, and how its weights get into our layout."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import mlx.core as mx

from mlx_lattice._util.files import PathLike
from mlx_lattice.convert.spconv_layouts import WeightLayout, as_krsc
from mlx_lattice.convert.taps import minkowski_offsets, native_order, torchsparse_cells
from mlx_lattice.engine.kernel import KernelSpec

Source = Literal["minkowski", "spconv", "torchsparse"]
Kernels = PathLike | Mapping[str, Any]
"""A JSON file, or its contents: ``{"<module>.kernel": [kx, ky, kz]}``."""

SPCONV_NAMES = {"KRSC": "spconv_o_xyz_i", "RSCK": "spconv_xyz_i_o", "RSKC": "spconv_xyz_o_i"}
_FILE_LIMIT = 16 << 20
_FIELDS = ("kernel_size", "stride", "region")


@dataclass(frozen=True)
class ConvertedKernel:
    """How one kernel was converted.

    Attributes:
        source_key: Its name in the checkpoint.
        target_key: Its new name.
        kernel_size: Its size along each spatial axis.
        source_layout: The name of the order in which the checkpoint stored its offsets.
        row_permutation: Our offset ``j``, counted with the last axis fastest, was the checkpoint's
            row ``row_permutation[j]``.
    """

    source_key: str
    target_key: str
    kernel_size: tuple[int, ...]
    source_layout: str
    row_permutation: tuple[int, ...]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if entries.setdefault(key, value) != value:
            raise ValueError(f"{key} is listed twice, differently")
    return entries


def _read_json(path: Path) -> Any:
    if path.stat().st_size > _FILE_LIMIT:
        raise ValueError(f"{path} is larger than {_FILE_LIMIT >> 20} MiB; list only the kernels.")
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid JSON list of kernels: {error}.") from None


def _spec_of(entry: Any, ndim: int) -> KernelSpec:
    fields = entry if isinstance(entry, Mapping) else {"kernel_size": entry}
    if "kernel_size" not in fields or set(fields) - set(_FIELDS):
        raise ValueError(f"give kernel_size, and nothing but {', '.join(_FIELDS)}.")
    size = fields["kernel_size"]
    return KernelSpec(
        size,
        fields.get("stride", 1),
        ndim=len(size) if isinstance(size, list | tuple) else ndim,
        region=fields.get("region", "cube"),
    )


def read_kernels(kernels: Kernels, ndim: int) -> dict[str, KernelSpec]:
    """The shapes that a caller states, by key."""
    where = "kernels" if isinstance(kernels, Mapping) else str(kernels)
    entries = kernels if isinstance(kernels, Mapping) else _read_json(Path(kernels))
    if not isinstance(entries, Mapping):
        raise ValueError(f'{where} must map keys to sizes, as in {{"conv1.kernel": [3, 3, 3]}}.')
    specs = {}
    for key, entry in entries.items():
        try:
            specs[key] = _spec_of(entry, ndim)
        except ValueError as error:
            raise ValueError(f"{where} has a bad entry for {key}: {error}") from None
    return specs


def cube_of(volume: int, ndim: int) -> KernelSpec | None:
    """The cubic kernel that has ``volume`` offsets, if there is one."""
    side = round(volume ** (1 / ndim))
    return KernelSpec(side, ndim=ndim) if side > 0 and side**ndim == volume else None


def _source_order(source: Source, spec: KernelSpec) -> tuple[str, list[int]]:
    if not isinstance(spec.region, str):
        return "custom_k_i_o", list(range(spec.volume))
    if source == "minkowski":
        is_cross = spec.region == "cross"
        name = "hypercross_k_i_o" if is_cross else "hypercube_k_i_o_x_fastest"
        return f"minkowski_engine_{name}", native_order(
            minkowski_offsets(spec.size, cross=is_cross)
        )
    fastest = "x" if spec.volume % 2 else "z"
    return f"torchsparse_k_i_o_{fastest}_fastest", native_order(torchsparse_cells(spec.size))


def _from_spconv(
    key: str, stored: mx.array, spec: KernelSpec, layout: WeightLayout
) -> tuple[mx.array, str, list[int]]:
    is_matrix = spec.volume == 1 and set(spec.stride) == {1}
    weight = as_krsc(stored, layout, is_matrix=is_matrix)
    if weight.shape[1:-1] != spec.size:
        raise ValueError(
            f"{key} has shape {stored.shape}, which is not (C_out, {str(spec.size)[1:-1]}, C_in) "
            f"or an older layout of that. Correct the kernel size, or the weight layout."
        )
    if not is_matrix:
        return weight, SPCONV_NAMES[layout], list(range(spec.volume))
    matrix = weight.reshape(weight.shape[-1], weight.shape[0])
    return matrix.T.reshape(weight.shape), "spconv_pointwise_i_o", [0]


def convert_kernel(
    source: Source, key: str, kernel: mx.array, spec: KernelSpec, stored_as: WeightLayout
) -> tuple[mx.array, str, list[int]]:
    """The weight as our modules hold it, the name of its old layout and the permutation."""
    if spec.region != "cube" and source != "minkowski":
        raise ValueError(f"{key} is given a region other than a cube, which {source} lacks.")
    if source == "spconv":
        return _from_spconv(key, kernel, spec, stored_as)
    taps = kernel
    if kernel.ndim == 2:
        is_channelwise = source == "minkowski" and spec.volume > 1
        taps = kernel[:, None] if is_channelwise else kernel[None]
    if taps.ndim != 3 or taps.shape[0] != spec.volume:
        raise ValueError(
            f"{key} has shape {kernel.shape}, but kernel size {list(spec.size)} needs "
            f"({spec.volume}, C_in, C_out); correct the size."
        )
    layout, order = _source_order(source, spec)
    taps = taps[mx.array(order)]
    if spec.region == "cube":
        taps = taps.transpose(2, 0, 1).reshape(taps.shape[2], *spec.size, taps.shape[1])
    return mx.contiguous(taps), layout, order
