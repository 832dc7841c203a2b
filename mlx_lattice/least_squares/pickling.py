"""How least-squares objects are pickled: in full precision, by a public path, with a version."""

import copyreg
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.backend.mlx_internals import CallableArray
from mlx_lattice.core import pickling
from mlx_lattice.least_squares.arrays import alias, to_mlx

__all__ = ["restore"]

_KINDS: dict[str, Any] = {"array": lambda numbers: alias(to_mlx(numbers), CallableArray)}


def restore(version: int, kind: str | type, *parts: Any) -> Any:
    """Rebuild a pickled object of `least_squares`. Pickles call this, and programs have no need to.

    Args:
        version: The version of the pickle's format.
        kind: The name of one of our classes, or a user's subclass of one.
        parts: What it is made from; without any, the pickle fills it in afterwards.
    """
    pickling.require_known(version)
    make: Any = _KINDS[kind] if isinstance(kind, str) else kind
    return make(*parts) if parts else make.__new__(make)


def reduced(kind: type | str, *parts: Any) -> tuple[Any, ...]:
    """What ``__reduce__`` returns for an object that `restore` rebuilds."""
    return restore, (pickling.VERSION, _name_of(kind) or kind, *parts)


def _name_of(value: Any) -> str | None:
    """The name of one of our classes; None for anything else."""
    is_ours = isinstance(value, type) and _KINDS.get(value.__name__) is value
    return value.__name__ if is_ours else None


copyreg.pickle(CallableArray, lambda array: reduced("array", np.array(array)))


class Pickled:
    """A base for all that can be pickled. A pickle holds the class's name, so never change that."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}."):
            _KINDS[cls.__name__] = cls

    def _attributes(self) -> dict[str, Any]:
        """What to store."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        plain, encoded = self._attributes(), dict[str, Any]()
        for name, value in list(plain.items()):
            # MLX would open a pickled float64 array as float32.
            if type(value) is mx.array and value.dtype == mx.float64:
                encoded[name] = np.array(plain.pop(name))
            elif _name_of(value):
                encoded[name] = _name_of(plain.pop(name))
        return *reduced(type(self)), (plain, encoded)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self._set_version_1(state)
            return
        plain, encoded = state
        vars(self).update(plain)
        for name, value in encoded.items():
            vars(self)[name] = _KINDS[value] if isinstance(value, str) else to_mlx(value)

    def _set_version_1(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
