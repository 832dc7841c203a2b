"""PyTorch models that were written for spconv, MinkowskiEngine or TorchSparse, run unmodified.

```python
import mlx_lattice.torch

mlx_lattice.torch.install()
import spconv.pytorch as spconv
```

``python -m mlx_lattice.torch script.py`` does the same with no edit.
"""

from mlx_lattice.torch.importing import install

__all__ = ["install"]
