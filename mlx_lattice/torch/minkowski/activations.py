"""Activations and dropout, each around PyTorch's layer of the same name."""

from typing import Any, ClassVar

from torch import nn

from mlx_lattice.torch.minkowski.dense import MinkowskiModuleBase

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
    "MinkowskiNonlinearityBase",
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

    MODULE: ClassVar[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.MODULE(*args, **kwargs)

    def forward(self, input: Any) -> Any:
        return input.replace_feature(self.module(input.F))


def _around(module: type[nn.Module]) -> Any:
    members = {"MODULE": module, "__doc__": f"``torch.nn.{module.__name__}`` of the features."}
    return type(f"Minkowski{module.__name__}", (MinkowskiNonlinearityBase,), members)


MinkowskiAlphaDropout = _around(nn.AlphaDropout)
MinkowskiCELU = _around(nn.CELU)
MinkowskiDropout = _around(nn.Dropout)
MinkowskiELU = _around(nn.ELU)
MinkowskiGELU = _around(nn.GELU)
MinkowskiHardshrink = _around(nn.Hardshrink)
MinkowskiHardsigmoid = _around(nn.Hardsigmoid)
MinkowskiHardswish = _around(nn.Hardswish)
MinkowskiHardtanh = _around(nn.Hardtanh)
MinkowskiLeakyReLU = _around(nn.LeakyReLU)
MinkowskiLogSigmoid = _around(nn.LogSigmoid)
MinkowskiLogSoftmax = _around(nn.LogSoftmax)
MinkowskiPReLU = _around(nn.PReLU)
MinkowskiRReLU = _around(nn.RReLU)
MinkowskiReLU = _around(nn.ReLU)
MinkowskiReLU6 = _around(nn.ReLU6)
MinkowskiSELU = _around(nn.SELU)
MinkowskiSiLU = _around(nn.SiLU)
MinkowskiSigmoid = _around(nn.Sigmoid)
MinkowskiSoftmax = _around(nn.Softmax)
MinkowskiSoftmin = _around(nn.Softmin)
MinkowskiSoftplus = _around(nn.Softplus)
MinkowskiSoftshrink = _around(nn.Softshrink)
MinkowskiSoftsign = _around(nn.Softsign)
MinkowskiTanh = _around(nn.Tanh)
MinkowskiTanhshrink = _around(nn.Tanhshrink)
MinkowskiThreshold = _around(nn.Threshold)
