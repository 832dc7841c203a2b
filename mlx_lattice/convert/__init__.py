"""Checkpoints of MinkowskiEngine, spconv and TorchSparse, in the layout of our own modules."""

from mlx_lattice._util.checkpoints import read_checkpoint
from mlx_lattice.convert.kernels import ConvertedKernel
from mlx_lattice.convert.loading import load_checkpoint
from mlx_lattice.convert.minkunet import ARCHITECTURES
from mlx_lattice.convert.names import LoadReport
from mlx_lattice.convert.state import Conversion, convert_state_dict
from mlx_lattice.convert.writing import convert_checkpoint, convert_minkunet

__all__ = [
    "ARCHITECTURES",
    "Conversion",
    "ConvertedKernel",
    "LoadReport",
    "convert_checkpoint",
    "convert_minkunet",
    "convert_state_dict",
    "load_checkpoint",
    "read_checkpoint",
]
