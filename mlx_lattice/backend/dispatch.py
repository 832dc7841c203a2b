"""Choosing the route: by MLX's device, unless ``MLX_LATTICE_BACKEND`` names one."""

import functools
import importlib
import os
import sys
import warnings
from typing import Any

import mlx.core as mx

from mlx_lattice._support.version import __version__
from mlx_lattice.backend import reference
from mlx_lattice.backend.forking import require_unforked
from mlx_lattice.backend.metal.launch import metal_available
from mlx_lattice.backend.route import Route

ROUTE_VARIABLE = "MLX_LATTICE_BACKEND"
ROUTE_NAMES = ("cpu", "metal", "reference")


@functools.cache
def _cpu_route() -> Route:
    try:
        return importlib.import_module("mlx_lattice.backend.cpu").ROUTE
    except ImportError as error:
        warnings.warn(
            f"mlx-lattice cannot load its C++ extension, so work on the CPU takes the slow "
            f"reference route: {error}. To mend it, run in your mlx-lattice checkout: "
            f"pip install --force-reinstall .",
            RuntimeWarning,
            stacklevel=2,
        )
        return reference.ROUTE


@functools.cache
def _metal_route() -> Route:
    return importlib.import_module("mlx_lattice.backend.metal.route").ROUTE


def current_route(dtype: mx.Dtype = mx.int32) -> Route:
    """The route that computes on values of ``dtype`` at this moment."""
    require_unforked()
    if dtype == mx.float64:
        return reference.ROUTE
    name = os.environ.get(ROUTE_VARIABLE, "").strip().lower()
    if not name:
        on_gpu = "metal" if sys.platform == "darwin" else "reference"
        name = "cpu" if mx.default_device() == mx.cpu else on_gpu
    if name == "cpu":
        return _cpu_route()
    if name == "reference":
        return reference.ROUTE
    if name != "metal":
        raise ValueError(
            f"{ROUTE_VARIABLE} is {name!r}; unset it, or use one of {', '.join(ROUTE_NAMES)}."
        )
    if not metal_available():
        raise ValueError(
            f"{ROUTE_VARIABLE} is 'metal', but this machine has no Metal GPU; unset it."
        )
    return _metal_route()


def backend_info() -> dict[str, Any]:
    """The version, what this machine can do, and the route in use.

    Returns:
        ``version``, ``capabilities`` (``cpu``, ``metal`` and ``mlir``, which says that artifacts
        run), ``route``, ``device``, ``mlx_version``, and the route's own facts, such as ``isa``
        and ``threads`` on the CPU.
    """
    route = current_route()
    return {
        "version": __version__,
        "capabilities": {"cpu": True, "metal": metal_available(), "mlir": True},
        "route": route.name,
        "device": mx.default_device().type.name,
        "mlx_version": mx.__version__,  # type: ignore[attr-defined]
        **route.describe(),
    }
