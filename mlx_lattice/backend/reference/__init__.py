"""The reference route: plain MLX operations, short enough to be the specification."""

from mlx_lattice.backend.reference.route import ROUTE as ROUTE, as_oracle as as_oracle
