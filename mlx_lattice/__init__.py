"""Sparse convolution for MLX: point-cloud and voxel networks.

```python
import mlx.core as mx
from mlx_lattice import nn, ops

x = ops.voxelize(mx.random.uniform(0, 10, (1000, 3)), mx.ones((1000, 4)), voxel_size=0.5)
y = nn.SubmConv3d(4, 16)(x)
```

`SparseTensor` holds the voxels and their features. `ops` has the functions on it, `nn` the modules,
and `models` whole networks. `compat` has the names of MinkowskiEngine, spconv and TorchSparse, for
models that were written for them.
"""

from mlx_lattice import artifact, core, models, nn, ops
from mlx_lattice._util.version import __version__
from mlx_lattice.backend import backend_info
from mlx_lattice.core import (
    QuantizedWeight,
    SparseTensor,
    SparseTensorComponents,
    TensorField,
    dequantize_weight,
    quantize_weight,
)
from mlx_lattice.ops import checkpoint, fused

__all__ = [
    "QuantizedWeight",
    "SparseTensor",
    "SparseTensorComponents",
    "TensorField",
    "__version__",
    "artifact",
    "backend_info",
    "checkpoint",
    "core",
    "dequantize_weight",
    "fused",
    "models",
    "nn",
    "ops",
    "quantize_weight",
]
