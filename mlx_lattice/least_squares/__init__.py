"""Sparse Jacobians and Levenberg–Marquardt, for bundle adjustment and pose graphs.

Write a residual as batched MLX code over `Parameter` tables. `jacobian` gives its block-sparse
derivative, and `LM` and `solve` minimise it. The names follow the PyTorch libraries BAE and PyPose.
"""

from mlx_lattice.least_squares.bsr import BSR
from mlx_lattice.least_squares.differentiation import jacobian
from mlx_lattice.least_squares.errors import TracingError
from mlx_lattice.least_squares.lie.groups import SE2, SE3, SO3, se2, se3, so3
from mlx_lattice.least_squares.parameter import Parameter, parameter_update_shape
from mlx_lattice.least_squares.problems.bal import BundleAdjustment
from mlx_lattice.least_squares.problems.files import read_problem
from mlx_lattice.least_squares.problems.g2o import PoseGraph
from mlx_lattice.least_squares.solvers.cg import PCG
from mlx_lattice.least_squares.solvers.damping import Nielsen, TrustRegion
from mlx_lattice.least_squares.solvers.direct import Cholesky, SchurComplement
from mlx_lattice.least_squares.solvers.lm import LM, Schur
from mlx_lattice.least_squares.solvers.loop import Summary, solve
from mlx_lattice.least_squares.solvers.losses import Cauchy, Huber
from mlx_lattice.least_squares.tracking.functions import cat, psjac
from mlx_lattice.least_squares.tracking.tracked import Tracked

__all__ = [
    "BSR",
    "LM",
    "PCG",
    "SE2",
    "SE3",
    "SO3",
    "BundleAdjustment",
    "Cauchy",
    "Cholesky",
    "Huber",
    "Nielsen",
    "Parameter",
    "PoseGraph",
    "Schur",
    "SchurComplement",
    "Summary",
    "TracingError",
    "Tracked",
    "TrustRegion",
    "cat",
    "jacobian",
    "parameter_update_shape",
    "psjac",
    "read_problem",
    "se2",
    "se3",
    "so3",
    "solve",
]
