"""A linear layer with a packed weight."""

from typing import Any, Self

import mlx.nn

from mlx_lattice.backend.mlx_internals import PartlyFrozen
from mlx_lattice.core.quantized import QuantizedWeight, quantize_weight, require_affine
from mlx_lattice.engine.checks import require_sizes
from mlx_lattice.nn.module import Module
from mlx_lattice.ops.feature.dense import project

__all__ = ["QuantizedLinear"]


class QuantizedLinear(PartlyFrozen, Module):
    """A `Linear` whose weight is packed to 4 or 8 bits, for any number of input channels.

    The packed parameters are ``weight``, ``scales`` and ``biases``, as in `QuantizedWeight`. All
    parameters are frozen, and gradients still reach the features. A new layer has random weights;
    for trained ones, use ``mlx.nn.quantize`` or `from_linear`.

    Args:
        input_dims: The number of input channels, ``C_in``.
        output_dims: The number of output channels, ``C_out``.
        bias: Whether to add a learned ``(C_out,)`` bias.
        group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or 32
            if there are fewer than 64 input channels.
        bits: Bits for each weight, 4 or 8.
        mode: It must be ``"affine"``.
    """

    def __init__(
        self,
        input_dims: int,
        output_dims: int,
        bias: bool = True,
        group_size: int | None = None,
        bits: int = 4,
        mode: str = "affine",
    ) -> None:
        require_sizes(input_dims=input_dims, output_dims=output_dims)
        self._pack(mlx.nn.Linear(input_dims, output_dims, bias), group_size, bits, mode)

    @classmethod
    def from_linear(
        cls,
        linear: mlx.nn.Linear,
        group_size: int | None = None,
        bits: int = 4,
        mode: str = "affine",
    ) -> Self:
        """Quantise a float layer.

        Args:
            linear: A `Linear`, or one of ``mlx.nn``.
            group_size: How many input channels share a scale: 32, 64 or 128. The default is 64, or
                32 if there are fewer than 64 input channels.
            bits: Bits for each weight, 4 or 8.
            mode: It must be ``"affine"``.
        """
        layer = cls.__new__(cls)
        layer._pack(linear, group_size, bits, mode)
        return layer

    def _pack(self, linear: mlx.nn.Linear, group_size: int | None, bits: int, mode: str) -> None:
        Module.__init__(self)
        require_affine(mode)
        packed = quantize_weight(linear.weight, group_size=group_size, bits=bits)
        self.weight, self.scales, self.biases = packed.weight, packed.scales, packed.biases
        self.group_size, self.bits = packed.group_size, packed.bits
        self.input_dims, self.output_dims = packed.in_channels, packed.out_channels
        if "bias" in linear:
            self.bias = linear.bias
        self.freeze()

    def always_frozen(self) -> tuple[str, ...]:
        """The packed codes, which a step of an optimiser would corrupt."""
        return ("weight",)

    def __call__(self, x: Any) -> Any:
        packing = (self.group_size, self.bits, self.input_dims, self.output_dims)
        weight = QuantizedWeight(
            self.weight, self.scales, self.biases, *packing, (1, 1, 1), "linear"
        )
        return project(x, weight, self.get("bias"))

    def extra_repr(self) -> str:
        return (
            f"input_dims={self.input_dims}, output_dims={self.output_dims}, bias={'bias' in self}, "
            f"group_size={self.group_size}, bits={self.bits}"
        )
