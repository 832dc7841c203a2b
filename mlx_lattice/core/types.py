"""Per-axis values."""

from mlx_lattice.engine.checks import PerAxis, per_axis

__all__ = ["PerAxis", "Triple", "triple"]


Triple = tuple[int, int, int]


def triple(value: PerAxis, *, name: str) -> Triple:
    """Turn one int, or three, into a tuple for the x, y and z axes.

    Args:
        value: One int for all axes, or one for each.
        name: The name by which an error refers to ``value``.
    """
    x, y, z = per_axis(value, 3, name=name)
    return x, y, z
