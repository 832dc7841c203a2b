"""The names of spconv 2, on MLX: ``import mlx_lattice.compat.spconv as spconv``."""

import sys

from mlx_lattice.compat import nn
from mlx_lattice.compat.nn import (
    BatchNorm1d,
    Identity,
    Linear,
    Module,
    ModuleDict,
    ModuleList,
    ReLU,
    Sequential,
)
from mlx_lattice.compat.spconv import (
    constants,
    conv,
    core,
    functional,
    modules,
    pool,
    tables,
    utils,
    windows,
)
from mlx_lattice.compat.spconv.conv import *
from mlx_lattice.compat.spconv.core import *
from mlx_lattice.compat.spconv.modules import (
    RemoveGrid,
    SparseBatchNorm,
    SparseIdentity,
    SparseModule,
    SparseReLU,
    SparseSequential,
    ToDense,
)
from mlx_lattice.compat.spconv.pool import *
from mlx_lattice.compat.spconv.tables import AddTable, ConcatTable, JoinTable
from mlx_lattice.compat.spconv.windows import *

__all__ = [
    "AddTable",
    "BatchNorm1d",
    "ConcatTable",
    "Identity",
    "JoinTable",
    "Linear",
    "Module",
    "ModuleDict",
    "ModuleList",
    "ReLU",
    "RemoveGrid",
    "Sequential",
    "SparseBatchNorm",
    "SparseIdentity",
    "SparseModule",
    "SparseReLU",
    "SparseSequential",
    "ToDense",
    "constants",
    "conv",
    "functional",
    "modules",
    "nn",
    "pool",
    "tables",
    "utils",
]
__all__ += conv.__all__
__all__ += core.__all__
__all__ += pool.__all__
__all__ += windows.__all__

__version__ = "2.3.8"
"""The release whose conventions these names follow, for code that checks it."""

# There, these names live in the subpackage spconv.pytorch.
pytorch = sys.modules[f"{__name__}.pytorch"] = sys.modules[__name__]
for _module in (constants, conv, core, functional, modules, pool, tables, utils):
    sys.modules[_module.__name__.replace(__name__, f"{__name__}.pytorch")] = _module
