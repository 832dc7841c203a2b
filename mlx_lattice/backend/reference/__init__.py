"""The reference route: plain MLX operations, short enough to be the specification."""

from mlx_lattice.backend.reference.oracle import as_oracle as as_oracle
from mlx_lattice.backend.reference.route import ROUTE as ROUTE
