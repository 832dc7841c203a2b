"""Telling concrete arrays from those that ``mx.compile`` or ``mx.vmap`` is tracing, and caching."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

_Value = TypeVar("_Value")


def settle(*trees: Any) -> bool:
    """Start evaluating the arrays in ``trees``; return False if they are traced and cannot be.

    Whatever is cached must be settled: a lazy array cannot be evaluated by another thread, and it
    keeps its whole graph alive.
    """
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
