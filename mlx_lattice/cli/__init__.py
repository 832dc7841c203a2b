"""The ``mlx-lattice`` command."""

from mlx_lattice.cli._main import build_parser as build_parser, main

__all__ = ["main"]
