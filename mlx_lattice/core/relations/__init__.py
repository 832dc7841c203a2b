"""Kernel shapes, and the records that show which rows a kernel links."""

from mlx_lattice.core.relations.specs import KernelSpec

__all__ = ["KernelSpec"]
