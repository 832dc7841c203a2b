"""Loading the C++ extension, which works only with the MLX that it was built for."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import mlx.core as mx


def _load() -> ModuleType:
    installed = mx.__version__  # type: ignore[attr-defined]
    try:
        module = importlib.import_module("mlx_lattice.backend.cpu._native")
    except ImportError as error:
        raise ImportError(f"it does not load with MLX {installed} ({error})") from error
    if installed.split(".")[:3] != module.mlx_version.split("."):
        raise ImportError(
            f"it was built for MLX {module.mlx_version}, but MLX {installed} is installed"
        )
    try:
        module.is_tracer(mx.array(0))
    except TypeError:
        raise ImportError(f"it was built with another nanobind than MLX {installed}") from None
    return module


if TYPE_CHECKING:
    from mlx_lattice.backend.cpu import _native as native
else:
    native = _load()

__all__ = ["native"]
