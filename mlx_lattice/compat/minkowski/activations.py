"""Activations and dropout, each around the dense layer of the same name."""

from typing import Any, ClassVar

from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski.network import MinkowskiModuleBase
from mlx_lattice.compat.nn.rows import call_dense

__all__ = [
    "MinkowskiAlphaDropout",
    "MinkowskiCELU",
    "MinkowskiDropout",
    "MinkowskiELU",
    "MinkowskiGELU",
    "MinkowskiHardshrink",
    "MinkowskiHardsigmoid",
    "MinkowskiHardswish",
    "MinkowskiHardtanh",
    "MinkowskiLeakyReLU",
    "MinkowskiLogSigmoid",
    "MinkowskiLogSoftmax",
    "MinkowskiPReLU",
    "MinkowskiRReLU",
    "MinkowskiReLU",
    "MinkowskiReLU6",
    "MinkowskiSELU",
    "MinkowskiSiLU",
    "MinkowskiSigmoid",
    "MinkowskiSoftmax",
    "MinkowskiSoftmin",
    "MinkowskiSoftplus",
    "MinkowskiSoftshrink",
    "MinkowskiSoftsign",
    "MinkowskiTanh",
    "MinkowskiTanhshrink",
    "MinkowskiThreshold",
]


class MinkowskiNonlinearityBase(MinkowskiModuleBase):
    """Applies ``MODULE(*args, **kwargs)`` to the features."""

    _fuses = True

    MODULE: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        return call_dense(self.module, input)


class MinkowskiAlphaDropout(MinkowskiNonlinearityBase):
    """`nn.AlphaDropout` of the features."""

    MODULE = nn.AlphaDropout


class MinkowskiCELU(MinkowskiNonlinearityBase):
    """`nn.CELU` of the features."""

    MODULE = nn.CELU


class MinkowskiDropout(MinkowskiNonlinearityBase):
    """`nn.Dropout` of the features."""

    MODULE = nn.Dropout


class MinkowskiELU(MinkowskiNonlinearityBase):
    """`nn.ELU` of the features."""

    MODULE = nn.ELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    """`nn.GELU` of the features."""

    MODULE = nn.GELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    """`nn.Hardshrink` of the features."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    """`nn.Hardsigmoid` of the features."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    """`nn.Hardswish` of the features."""

    MODULE = nn.Hardswish


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    """`nn.Hardtanh` of the features."""

    MODULE = nn.Hardtanh


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    """`nn.LeakyReLU` of the features."""

    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    """`nn.LogSigmoid` of the features."""

    MODULE = nn.LogSigmoid


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    """`nn.LogSoftmax` of the features."""

    MODULE = nn.LogSoftmax


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    """`nn.PReLU` of the features."""

    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    """`nn.RReLU` of the features."""

    MODULE = nn.RReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    """`nn.ReLU` of the features."""

    MODULE = nn.ReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    """`nn.ReLU6` of the features."""

    MODULE = nn.ReLU6


class MinkowskiSELU(MinkowskiNonlinearityBase):
    """`nn.SELU` of the features."""

    MODULE = nn.SELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    """`nn.SiLU` of the features."""

    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    """`nn.Sigmoid` of the features."""

    MODULE = nn.Sigmoid


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    """`nn.Softmax` of the features."""

    MODULE = nn.Softmax


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    """`nn.Softmin` of the features."""

    MODULE = nn.Softmin


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    """`nn.Softplus` of the features."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    """`nn.Softshrink` of the features."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    """`nn.Softsign` of the features."""

    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    """`nn.Tanh` of the features."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    """`nn.Tanhshrink` of the features."""

    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    """`nn.Threshold` of the features."""

    MODULE = nn.Threshold
