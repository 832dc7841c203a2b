"""Checking a coordinate array."""

from mlx_lattice.engine.checks import validate_coords

__all__ = ["validate_coords"]
