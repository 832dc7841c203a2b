"""What the three libraries' convolution modules share: a weight in their layout, or packed."""

from collections.abc import Iterable
from typing import Any, Self

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import shallow_copy
from mlx_lattice.compat.nn.module import Module
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.quantized import AnyWeight, QuantizedWeight, quantize_weight, require_affine
from mlx_lattice.engine.kernel import Family, KernelSpec
from mlx_lattice.ops.conv import convolve


def uniform(shape: tuple[int, ...], fan: int) -> mx.array:
    return mx.random.uniform(-(fan**-0.5), fan**-0.5, shape)


def convolved(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    family: Family,
    **options: Any,
) -> SparseTensor:
    """The native convolution, with a bias of any shape."""
    vector = bias if bias is None or bias.ndim == 1 else bias.reshape(-1)
    return convolve(x, weight, vector, spec, family, **options)


class Packable(Module):
    """A layer whose weight ``mlx.nn.quantize`` can pack. It keeps its class and its names."""

    _fuses = True
    _weight_name = "weight"
    _packing: tuple[Any, ...] | None = None

    def always_frozen(self) -> Iterable[str]:
        """The buffers, and packed codes, which a step of an optimiser would corrupt."""
        return self._buffers if self._packing is None else {*self._buffers, self._weight_name}

    def _float_weight(self) -> mx.array:
        """The weight as a view that native operations take."""
        return self[self._weight_name]

    def _packable_weight(self) -> mx.array:
        return self._float_weight()

    def _weight(self) -> AnyWeight:
        if self._packing is None:
            return self._float_weight()
        return QuantizedWeight(self[self._weight_name], self.scales, self.biases, *self._packing)

    def to_quantized(
        self,
        group_size: int | None = None,
        bits: int | None = None,
        *,
        mode: str = "affine",
        quantize_input: bool = False,
    ) -> Self:
        """A frozen copy with a packed weight, of 4 bits by default, for ``mlx.nn.quantize``."""
        require_affine(mode, quantize_input)
        if self._packing is not None:
            return self
        packed = quantize_weight(self._packable_weight(), group_size=group_size, bits=bits or 4)
        layer = shallow_copy(self)
        layer[self._weight_name] = packed.weight
        layer.scales, layer.biases = packed.scales, packed.biases
        sizes = (packed.in_channels, packed.out_channels, packed.kernel_size, packed.layout)
        layer._configure(
            group_size=packed.group_size,
            bits=packed.bits,
            _packing=(packed.group_size, packed.bits, *sizes),
        )
        layer.freeze()
        return layer
