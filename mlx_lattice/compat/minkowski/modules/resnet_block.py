"""The two residual blocks of ResNet."""

from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski.activations import MinkowskiReLU
from mlx_lattice.compat.minkowski.convolution import MinkowskiConvolution
from mlx_lattice.compat.minkowski.normalization import MinkowskiBatchNorm
from mlx_lattice.compat.minkowski.tensors import SparseTensor, as_sparse
from mlx_lattice.ops import fused

__all__ = ["BasicBlock", "Bottleneck"]

Stage = tuple[int, int, int, int, int]


class _Residual(nn.Module):
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: int = 1,
        dilation: int = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        stages = self.stages(inplanes, planes, stride, dilation)
        for number, (reads, writes, size, step, spacing) in enumerate(stages, start=1):
            conv = MinkowskiConvolution(reads, writes, size, step, spacing, dimension=dimension)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"norm{number}", MinkowskiBatchNorm(writes, momentum=bn_momentum))
        self._depth, self.relu, self.downsample = len(stages), MinkowskiReLU(), downsample

    @classmethod
    def stages(cls, inplanes: int, planes: int, stride: int, dilation: int) -> list[Stage]:
        """Each convolution's input and output channels, size, stride and dilation."""
        raise NotImplementedError

    def _branch(self, x: SparseTensor) -> SparseTensor:
        for number in range(1, self._depth + 1):
            x = self[f"norm{number}"](self[f"conv{number}"](x if number == 1 else self.relu(x)))
        return x

    def forward(self, x: SparseTensor) -> SparseTensor:
        x = as_sparse(x)
        return self._finish(x, x if self.downsample is None else self.downsample(x))

    @fused
    def _finish(self, x: SparseTensor, shortcut: SparseTensor) -> SparseTensor:
        total = self._branch(x)
        total += shortcut
        return self.relu(total)


class BasicBlock(_Residual):
    """ResNet's basic block: two convolutions of size 3 with norms, added to a shortcut.

    Its layers run fused.

    Args:
        inplanes: The number of input channels.
        planes: The number of output channels.
        stride: The stride of the first convolution of size 3.
        dilation: The dilation of the convolutions of size 3.
        downsample: The module that makes the shortcut. The default is the input itself.
        bn_momentum: The momentum of the batch norms.
        dimension: The number of spatial axes, ``D``.
    """

    expansion = 1

    @classmethod
    def stages(cls, inplanes: int, planes: int, stride: int, dilation: int) -> list[Stage]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]


class Bottleneck(_Residual):
    """ResNet's bottleneck block: convolutions of size 1, 3 and 1 with norms, added to a shortcut.

    Its layers run fused.

    Args:
        inplanes: The number of input channels.
        planes: The width inside the block. The output has ``4 * planes`` channels.
        stride: The stride of the first convolution of size 3.
        dilation: The dilation of the convolutions of size 3.
        downsample: The module that makes the shortcut. The default is the input itself.
        bn_momentum: The momentum of the batch norms.
        dimension: The number of spatial axes, ``D``.
    """

    expansion = 4

    @classmethod
    def stages(cls, inplanes: int, planes: int, stride: int, dilation: int) -> list[Stage]:
        wide = planes * cls.expansion
        return [
            (inplanes, planes, 1, 1, 1),
            (planes, planes, 3, stride, dilation),
            (planes, wide, 1, 1, 1),
        ]
