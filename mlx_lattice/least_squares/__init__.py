"""Sparse Jacobians and Levenberg–Marquardt, for bundle adjustment and pose graphs.

Write a residual as batched MLX code over `Parameter` tables. `jacobian` gives its block-sparse
derivative, and `LM` and `solve` minimise it. The names follow the PyTorch libraries BAE and PyPose.
"""

from mlx_lattice.least_squares._bal import BundleAdjustment
from mlx_lattice.least_squares._bsr import BSR
from mlx_lattice.least_squares._cg import PCG
from mlx_lattice.least_squares._damping import Nielsen, TrustRegion
from mlx_lattice.least_squares._direct import Cholesky, SchurComplement
from mlx_lattice.least_squares._files import read_problem
from mlx_lattice.least_squares._functions import cat, psjac
from mlx_lattice.least_squares._g2o import PoseGraph
from mlx_lattice.least_squares._jacobian import jacobian
from mlx_lattice.least_squares._lie import SE2, SE3, SO3, se2, se3, so3
from mlx_lattice.least_squares._lm import LM, Schur
from mlx_lattice.least_squares._losses import Cauchy, Huber
from mlx_lattice.least_squares._parameter import Parameter, parameter_update_shape
from mlx_lattice.least_squares._refusals import TracingError
from mlx_lattice.least_squares._solve import Summary, solve
from mlx_lattice.least_squares._tracked import Tracked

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
