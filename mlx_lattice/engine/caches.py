"""What has been derived from a coordinate set, and how many sets may hold that at once.

On a Mac every array is a Metal buffer, and a process may have only about 499,000. The kernel maps
of one cloud under a U-Net take dozens, and many times the memory of the cloud itself. So a data set
of tensors must not hold them all: only the sets that have filled their caches last do.
"""

import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import mlx.core as mx

from mlx_lattice.backend import RowIndex

MOST_FILLED = 512
"""Under MinkUNet18, with its five levels, these are the sets of about a hundred clouds."""

_filled: "weakref.WeakKeyDictionary[Caches, None]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class Contents:
    """All that has been derived from a set's rows, and could be derived again.

    Attributes:
        index: The rows, with what the routes have cached about them.
        values: Whatever depends on this set alone.
        children: The sets derived from it, each with its `Caches`.
        by_target: What it shares with each other set, while that lives.
    """

    def __init__(self, index: RowIndex) -> None:
        self.index = index
        self.values: dict[Hashable, Any] = {}
        self.children: dict[Hashable, tuple[Any, Caches]] = {}
        self.by_target: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]
        self.by_target = weakref.WeakKeyDictionary()


class Caches:
    """Keeps the `Contents` of a set, until `MOST_FILLED` living sets have filled theirs since.

    ``index`` is that of the rows, if one has been made already.
    """

    def __init__(self, rows: mx.array, count: mx.array | None, index: RowIndex | None) -> None:
        self._rows, self._count, self._first_index = rows, count, index

    @functools.cached_property
    def contents(self) -> Contents:
        index, self._first_index = self._first_index, None
        contents = Contents(RowIndex(self._rows, self._count) if index is None else index)
        if not contents.index.traced:
            with _lock:
                _filled[self] = None
                if len(_filled) > MOST_FILLED:
                    oldest = next(iter(_filled))
                    del _filled[oldest]
                    vars(oldest).pop("contents", None)
        return contents
