"""Checking a coordinate array."""

from mlx_lattice.core._checks import validate_coords

__all__ = ["validate_coords"]
