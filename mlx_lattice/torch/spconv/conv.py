"""Convolutions."""

import functools
import os
from typing import Any

from mlx_lattice.compat import spconv as compat
from mlx_lattice.convert.spconv_layouts import LAYOUTS, as_krsc
from mlx_lattice.engine.checks import per_axis, require_choice
from mlx_lattice.torch.adapter import Operand, call
from mlx_lattice.torch.layers import Lifted, lift
from mlx_lattice.torch.spconv.core import SparseConvTensor
from mlx_lattice.torch.spconv.modules import SparseModule

__all__ = [
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose1d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvTranspose4d",
    "SparseConvolution",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseInverseConv4d",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
]

LAYOUT_VARIABLE = "SPCONV_SAVED_WEIGHT_LAYOUT"


class Activation:
    """The activation that a pickled layer of spconv has fused in. Only its int8 tools set one."""

    def __setstate__(self, kind: Any) -> None:
        if kind:
            raise ValueError("This layer has a fused activation; load the model from before that.")


def _counterpart(ndim: int, subm: bool, transposed: bool, inverse: bool) -> Any:
    kinds = {"SparseInverseConv": inverse, "SubMConv": subm, "SparseConvTranspose": transposed}
    require_choice(str(ndim), ("1", "2", "3", "4"), "ndim")
    return getattr(compat, f"{next((k for k, v in kinds.items() if v), 'SparseConv')}{ndim}d")


class SparseConvolution(Lifted, SparseModule):
    """The base of the convolutions, which `mlx_lattice.compat.spconv.SparseConv3d` describes."""

    parameter_names, is_product = ("weight", "bias"), True

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Any = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: Any = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if any(per_axis(output_padding, ndim, name="output_padding")):
            raise ValueError(f"output_padding is {output_padding}; only 0 is supported.")
        window = () if inverse else (stride, padding, dilation, groups)
        kind = _counterpart(ndim, subm, transposed, inverse)
        options = {"bias": bias, "indice_key": indice_key, "name": name}
        self.take_after(kind(in_channels, out_channels, kernel_size, *window, **options))
        self.to(device=device, dtype=dtype)

    def take_after(self, layer: Any) -> None:
        self.ndim, self.subm = layer.ndim, layer.subm
        self.transposed, self.inverse = layer.transposed, layer.inverse
        self.output_padding, self.algo = [0] * layer.ndim, compat.ConvAlgo.Native
        super().take_after(layer)
        self.register_load_state_dict_pre_hook(SparseConvolution._load_weight_different_layout)

    def _kind(self) -> type:
        return _counterpart(self.ndim, self.subm, self.transposed, self.inverse)

    # Layers that spconv has pickled name this hook.
    def _load_weight_different_layout(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        key, errors = f"{prefix}weight", rest[-1]
        layout: Any = os.environ.get(LAYOUT_VARIABLE)
        if key not in state:
            return
        if layout:
            require_choice(layout, LAYOUTS, LAYOUT_VARIABLE)
            convert = functools.partial(as_krsc, layout=layout, is_matrix=self.conv1x1)
            state[key] = call(convert, [Operand(state[key])])
        shape, own = tuple(state[key].shape), tuple(self.weight.shape)
        if not layout and shape != own and shape[:-2] == own[1:-1]:
            errors.append(
                f"{key} is stored as an older spconv stored it. Set the environment variable "
                f"{LAYOUT_VARIABLE} to RSCK for spconv 1, or to RSKC for 2.0 and 2.1."
            )

    def forward(self, input: SparseConvTensor, add_input: Any = None) -> SparseConvTensor:
        earlier = getattr(input, "indice_dict", {}).get(self.indice_key)
        # spconv 1 would run the earlier layer's kernel shape, and its weights were trained so.
        if self.subm and not self.conv1x1 and earlier is not None and earlier.is_subm:
            size = list(earlier.ported.spec.size)
            if size != list(self.kernel_size):
                raise ValueError(
                    f"Submanifold layers of the sizes {size} and {self.kernel_size} share the "
                    f"indice_key {self.indice_key!r}, which spconv 2 refuses; give each its own."
                )
        result = super().forward(input)
        return result if add_input is None else result + add_input


SparseConv1d = lift(compat.SparseConv1d, SparseConvolution)
SparseConv2d = lift(compat.SparseConv2d, SparseConvolution)
SparseConv3d = lift(compat.SparseConv3d, SparseConvolution)
SparseConv4d = lift(compat.SparseConv4d, SparseConvolution)
SparseConvTranspose1d = lift(compat.SparseConvTranspose1d, SparseConvolution)
SparseConvTranspose2d = lift(compat.SparseConvTranspose2d, SparseConvolution)
SparseConvTranspose3d = lift(compat.SparseConvTranspose3d, SparseConvolution)
SparseConvTranspose4d = lift(compat.SparseConvTranspose4d, SparseConvolution)
SparseInverseConv1d = lift(compat.SparseInverseConv1d, SparseConvolution)
SparseInverseConv2d = lift(compat.SparseInverseConv2d, SparseConvolution)
SparseInverseConv3d = lift(compat.SparseInverseConv3d, SparseConvolution)
SparseInverseConv4d = lift(compat.SparseInverseConv4d, SparseConvolution)
SubMConv1d = lift(compat.SubMConv1d, SparseConvolution)
SubMConv2d = lift(compat.SubMConv2d, SparseConvolution)
SubMConv3d = lift(compat.SubMConv3d, SparseConvolution)
SubMConv4d = lift(compat.SubMConv4d, SparseConvolution)
