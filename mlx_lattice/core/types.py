"""Per-axis values."""

from mlx_lattice.engine.checks import PerAxis, per_axis

__all__ = ["PerAxis", "Triple", "triple"]


Triple = tuple[int, int, int]


def triple(value: PerAxis, *, name: str) -> Triple:
    """``value`` as three ints in x, y, z order; ``name`` is the argument that an error blames."""
    x, y, z = per_axis(value, 3, name=name)
    return x, y, z
