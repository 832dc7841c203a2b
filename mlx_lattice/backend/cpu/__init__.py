"""The CPU route: C++ kernels, bound as lazy MLX primitives.

Importing its modules raises ``ImportError`` if the extension is missing, or was built for another
MLX.
"""
