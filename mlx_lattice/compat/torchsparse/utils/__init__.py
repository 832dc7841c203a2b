"""Voxelising and batching."""

from mlx_lattice.compat.torchsparse.utils import collate, quantize
from mlx_lattice.compat.torchsparse.utils.collate import sparse_collate, sparse_collate_fn
from mlx_lattice.compat.torchsparse.utils.quantize import sparse_quantize
from mlx_lattice.engine.checks import PerAxis, per_axis

__all__ = [
    "collate",
    "make_ntuple",
    "quantize",
    "sparse_collate",
    "sparse_collate_fn",
    "sparse_quantize",
]


def make_ntuple(x: PerAxis, ndim: int) -> tuple[int, ...]:
    """Turn one int, or several, into a tuple with one for each axis.

    Args:
        x: One int for all axes, or one for each.
        ndim: The number of axes.
    """
    return per_axis(x, ndim, name="x")
