"""Loading the C++ extension, which works only with the MLX that it was built for."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import mlx.core as mx

# The pin in pyproject.toml. An extension that fails to load cannot say what it was built for.
_PINNED_MLX = "0.32.5"


def _load() -> ModuleType:
    installed = mx.__version__  # type: ignore[attr-defined]
    try:
        module = importlib.import_module("mlx_lattice.backend.cpu._native")
    except ImportError as error:
        raise ImportError(
            f"it needs MLX {_PINNED_MLX}, and MLX {installed} is installed ({error})"
        ) from error
    if installed.split(".")[:3] != module.mlx_version.split("."):
        raise ImportError(
            f"it was built for MLX {module.mlx_version}, but MLX {installed} is installed"
        )
    return module


if TYPE_CHECKING:
    from mlx_lattice.backend.cpu import _native as native
else:
    native = _load()

__all__ = ["native"]
