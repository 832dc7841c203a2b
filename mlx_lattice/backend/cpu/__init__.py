"""The CPU route: C++ kernels, bound as lazy MLX primitives.

Importing it raises ``ImportError`` if the extension is missing, or was built for another MLX.
"""

from mlx_lattice.backend.cpu.route import ROUTE as ROUTE

__all__: list[str] = []
