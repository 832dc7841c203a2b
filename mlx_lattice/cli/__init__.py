"""The ``mlx-lattice`` command."""

from mlx_lattice.cli._main import main

__all__ = ["main"]
