"""The base of our modules."""

import mlx.nn

from mlx_lattice.backend.mlx_internals import Described
from mlx_lattice.core.pickling import Versioned


class Module(Versioned, Described, mlx.nn.Module):
    """An ``mlx.nn.Module`` whose pickles carry a version."""
