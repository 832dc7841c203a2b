"""The names of TorchSparse 2.1, on MLX: ``from mlx_lattice.compat import torchsparse``."""

from mlx_lattice.compat.nn import Module, ModuleDict, ModuleList, Sequential
from mlx_lattice.compat.torchsparse import nn, utils
from mlx_lattice.compat.torchsparse.operators import cat, generative_add
from mlx_lattice.compat.torchsparse.tensor import SparseTensor
from mlx_lattice.compat.torchsparse.utils import sparse_collate, sparse_collate_fn, sparse_quantize

__all__ = [
    "Module",
    "ModuleDict",
    "ModuleList",
    "Sequential",
    "SparseTensor",
    "cat",
    "generative_add",
    "nn",
    "sparse_collate",
    "sparse_collate_fn",
    "sparse_quantize",
    "utils",
]

__version__ = "2.1.0"
"""The release whose conventions these names follow, for code that checks it."""
