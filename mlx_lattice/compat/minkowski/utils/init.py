"""Initialising a ``(K, C_in, C_out)`` kernel."""

import mlx.core as mx

from mlx_lattice.compat.nn import init

__all__ = ["kaiming_normal_"]


def kaiming_normal_(
    tensor: mx.array, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> mx.array:
    """Fill a kernel in place by He's initialisation, from a normal distribution, and return it.

    Args:
        tensor: A ``(K, C_in, C_out)`` kernel. A matrix is read as ``(out, in)``, as in
            MinkowskiEngine.
        a: The slope of the leaky ReLU that follows.
        mode: ``"fan_in"`` keeps the variance of the forward pass, and ``"fan_out"`` that of the
            gradient.
        nonlinearity: The activation that follows, such as ``"relu"``.
    """
    if tensor.ndim < 3:
        return init.kaiming_normal_(tensor, a, mode, nonlinearity)
    volume, reads, writes = tensor.shape[:3]
    std = init.kaiming_std((volume * reads, volume * writes), a, mode, nonlinearity)
    return init.normal_(tensor, std=std)
