"""Other libraries' names on MLX, for models that were written for them.

Import `minkowski`, `spconv` or `torchsparse` in place of that library, and `nn` in place of
``torch.nn``.
"""

__all__: list[str] = []
