"""The shape of a kernel, as a caller states it."""

from mlx_lattice.engine.kernel import KernelSpec, Region

__all__ = ["KernelSpec", "Region"]
