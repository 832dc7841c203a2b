"""Initialising a ``(K, C_in, C_out)`` kernel."""

import mlx.core as mx

from mlx_lattice.compat.nn import init

__all__ = ["kaiming_normal_"]


def kaiming_std_of(shape: tuple[int, ...], a: float, mode: str, nonlinearity: str) -> float:
    if len(shape) < 2:
        raise ValueError(f"tensor has shape {shape}; a fan needs at least two axes.")
    volume, reads, writes = shape[:3] if len(shape) > 2 else (1, *shape[::-1])
    return init.kaiming_std((volume * reads, volume * writes), a, mode, nonlinearity)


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
    return init.normal_(tensor, std=kaiming_std_of(tensor.shape, a, mode, nonlinearity))
