"""Optional dependencies, imported at first use."""

import importlib
from types import ModuleType


class MissingExtraError(ImportError):
    """An optional dependency is not installed."""


def require(module: str, *, extra: str) -> ModuleType:
    """Import ``module``, or say which extra brings it and how to install that."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, from the '{extra}' extra. In your mlx-lattice checkout, run: "
            f'pip install ".[{extra}]"'
        ) from error
