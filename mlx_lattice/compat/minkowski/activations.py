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
    """`mlx_lattice.compat.nn.AlphaDropout` of the features, with the same arguments."""

    MODULE = nn.AlphaDropout


class MinkowskiCELU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.CELU` of the features, with the same arguments."""

    MODULE = nn.CELU


class MinkowskiDropout(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Dropout` of the features, with the same arguments."""

    MODULE = nn.Dropout


class MinkowskiELU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.ELU` of the features, with the same arguments."""

    MODULE = nn.ELU


class MinkowskiGELU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.GELU` of the features, with the same arguments."""

    MODULE = nn.GELU


class MinkowskiHardshrink(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Hardshrink` of the features, with the same arguments."""

    MODULE = nn.Hardshrink


class MinkowskiHardsigmoid(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Hardsigmoid` of the features, with the same arguments."""

    MODULE = nn.Hardsigmoid


class MinkowskiHardswish(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Hardswish` of the features, with the same arguments."""

    MODULE = nn.Hardswish


class MinkowskiHardtanh(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Hardtanh` of the features, with the same arguments."""

    MODULE = nn.Hardtanh


class MinkowskiLeakyReLU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.LeakyReLU` of the features, with the same arguments."""

    MODULE = nn.LeakyReLU


class MinkowskiLogSigmoid(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.LogSigmoid` of the features, with the same arguments."""

    MODULE = nn.LogSigmoid


class MinkowskiLogSoftmax(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.LogSoftmax` of the features, with the same arguments."""

    MODULE = nn.LogSoftmax


class MinkowskiPReLU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.PReLU` of the features, with the same arguments."""

    MODULE = nn.PReLU


class MinkowskiRReLU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.RReLU` of the features, with the same arguments."""

    MODULE = nn.RReLU


class MinkowskiReLU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.ReLU` of the features, with the same arguments."""

    MODULE = nn.ReLU


class MinkowskiReLU6(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.ReLU6` of the features, with the same arguments."""

    MODULE = nn.ReLU6


class MinkowskiSELU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.SELU` of the features, with the same arguments."""

    MODULE = nn.SELU


class MinkowskiSiLU(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.SiLU` of the features, with the same arguments."""

    MODULE = nn.SiLU


class MinkowskiSigmoid(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Sigmoid` of the features, with the same arguments."""

    MODULE = nn.Sigmoid


class MinkowskiSoftmax(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Softmax` of the features, with the same arguments."""

    MODULE = nn.Softmax


class MinkowskiSoftmin(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Softmin` of the features, with the same arguments."""

    MODULE = nn.Softmin


class MinkowskiSoftplus(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Softplus` of the features, with the same arguments."""

    MODULE = nn.Softplus


class MinkowskiSoftshrink(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Softshrink` of the features, with the same arguments."""

    MODULE = nn.Softshrink


class MinkowskiSoftsign(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Softsign` of the features, with the same arguments."""

    MODULE = nn.Softsign


class MinkowskiTanh(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Tanh` of the features, with the same arguments."""

    MODULE = nn.Tanh


class MinkowskiTanhshrink(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Tanhshrink` of the features, with the same arguments."""

    MODULE = nn.Tanhshrink


class MinkowskiThreshold(MinkowskiNonlinearityBase):
    """`mlx_lattice.compat.nn.Threshold` of the features, with the same arguments."""

    MODULE = nn.Threshold
