"""Telling concrete arrays from those that ``mx.compile`` or ``mx.vmap`` is tracing, and caching."""

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.forking import require_unforked

_Value = TypeVar("_Value")


@functools.cache
def graph_probe() -> Any:
    """The C++ extension, which sees more of MLX's graph than Python does; None if it is missing."""
    try:
        return importlib.import_module("mlx_lattice.backend.cpu.extension").native
    except ImportError:
        return None


def in_transform() -> bool:
    """Whether one of MLX's transforms may be tracing the caller."""
    probe = graph_probe()
    return probe is None or probe.in_transform()


def settle(*trees: Any) -> bool:
    """Start evaluating the arrays in ``trees``; return False if they are traced and cannot be.

    Whatever is cached must be settled: a lazy array cannot be evaluated by another thread, and it
    keeps its whole graph alive.
    """
    require_unforked()
    try:
        try:
            mx.async_eval(trees)
        except ValueError:
            # Under mx.grad, what depends on a differentiated input evaluates only in this way.
            mx.eval(trees)
    except ValueError as error:
        if "transformation" not in str(error):
            raise
        return False
    except RuntimeError as error:
        if "without a primitive" not in str(error):
            raise
        raise ValueError(
            "These coordinates were traced by mx.compile and have left the compiled function "
            "inside a SparseTensor. Return coords, feats and active_rows from it instead, and "
            "build the tensor outside."
        ) from None
    return True


def read_back(array: mx.array) -> np.ndarray | None:
    """The values of ``array`` on the host, or None if it is traced. This waits for the device."""
    return np.asarray(array) if settle(array) else None


class Cached:
    """Holds what routes derive from an index structure, for as long as that structure lives."""

    traced: bool
    _cache: dict[Hashable, Any]

    def cached(self, build: Callable[..., _Value], *args: Hashable) -> _Value:
        """``build(self, *args)``, computed once and settled.

        Arrays in the result must sit in tuples, lists or dicts, and it must not refer to ``self``:
        a cycle would leave the memory to the cycle collector.
        """
        key = (build, *args)
        if key not in self._cache:
            value = build(self, *args)
            if not self.traced:
                settle(value)
            self._cache[key] = value
        return self._cache[key]
