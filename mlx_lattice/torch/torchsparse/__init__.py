"""TorchSparse 2.1 for PyTorch. After `mlx_lattice.torch.install`, this is ``torchsparse``."""

from mlx_lattice.compat.torchsparse import __version__
from mlx_lattice.torch.torchsparse.settings import tune
from mlx_lattice.torch.torchsparse.tensor import SparseTensor, cat, generative_add

__all__ = ["SparseTensor", "__version__", "cat", "generative_add", "tune"]
