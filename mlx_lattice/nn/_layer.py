"""What float and quantised convolution modules share."""

import math
from typing import Any

import mlx.core as mx

from mlx_lattice.core.quantized import AnyWeight
from mlx_lattice.core.tensor import SparseTensor, Target
from mlx_lattice.engine.checks import require_channels, require_eps, require_sizes
from mlx_lattice.engine.kernel import Family, KernelSpec, require_centered, window_of
from mlx_lattice.nn.module import Module
from mlx_lattice.ops.conv import convolve


class Layer(Module):
    """A convolution's geometry and options; subclasses hold the weight.

    Attributes:
        spec: The `KernelSpec`.
        eps: Set for a normalised convolution.
    """

    _family: Family

    def _configure(
        self,
        in_channels: int,
        out_channels: int,
        spec: KernelSpec,
        *,
        groups: int = 1,
        expand: bool = False,
        eps: float | None = None,
    ) -> None:
        Module.__init__(self)
        require_channels(in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups is {groups}; it must divide in_channels {in_channels} and out_channels "
                f"{out_channels}."
            )
        if self._family == "submanifold":
            require_centered(spec)
        if eps is not None:
            require_eps(eps)
        window_of(spec).check_volume()
        self.in_channels, self.out_channels = int(in_channels), int(out_channels)
        self.spec, self.groups, self.expand, self.eps = spec, int(groups), expand, eps

    def _initialize(self, bias: bool) -> None:
        """Uniform weights in ``±1/sqrt(fan in)``, and a zero bias."""
        spec, reads = self.spec, self.in_channels // self.groups
        shape = (self.out_channels, *spec.size, reads)
        if spec.region != "cube":
            shape = (spec.volume, reads, self.out_channels)
        require_sizes(spec.volume, in_channels=reads, out_channels=self.out_channels)
        bound = 1 / math.sqrt(reads * spec.volume)
        self.weight = mx.random.uniform(-bound, bound, shape)
        if bias:
            self.bias = mx.zeros((self.out_channels,))

    def _kernel(self) -> AnyWeight:
        return self["weight"]

    def _convolve(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        return convolve(
            x,
            self._kernel(),
            self.get("bias"),
            self.spec,
            self._family,
            coordinates=coordinates,
            expand=self.expand,
            groups=self.groups,
            eps=self.eps,
        )

    def extra_repr(self) -> str:
        shown: dict[str, Any] = {"kernel_size": self.spec.size, "stride": self.spec.stride}
        shown |= {"bias": "bias" in self} | ({"groups": self.groups} if self.groups > 1 else {})
        options = ", ".join(f"{name}={value}" for name, value in shown.items())
        return f"{self.in_channels}, {self.out_channels}, {options}"


class Forward(Layer):
    _family = "forward"

    def __call__(self, x: SparseTensor, *, coordinates: Target | None = None) -> SparseTensor:
        """Convolve.

        Args:
            x: A sparse tensor with ``in_channels`` channels.
            coordinates: The output voxels, if you want to choose them: a tensor, a key or a
                coordinate array, at the output's stride.
        """
        return self._convolve(x, coordinates)


class Submanifold(Layer):
    _family = "submanifold"

    def __call__(self, x: SparseTensor) -> SparseTensor:
        return self._convolve(x)


class Transposed(Layer):
    _family = "transposed"

    def __call__(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        """Upsample.

        Args:
            x: A sparse tensor with ``in_channels`` channels.
            coordinates: The output voxels, if you want to choose them: a tensor, a key or a
                coordinate array, at the output's stride.
        """
        return self._convolve(x, coordinates)


class Generative(Layer):
    _family = "generative"

    def __call__(self, x: SparseTensor, coordinates: Target | None = None) -> SparseTensor:
        """Upsample.

        Args:
            x: A sparse tensor with ``in_channels`` channels.
            coordinates: The output voxels, if you want to choose them: a tensor, a key or a
                coordinate array, at the output's stride.
        """
        return self._convolve(x, coordinates)
