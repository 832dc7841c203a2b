"""The rank of a value among all those of a file, which no change of scale affects."""

import numpy as np

_KNOTS = 512
# Rounding to 16 significant bits bounds the table, and keeps any 16-bit intensity exact.
_KEPT_BITS = np.uint32(0xFFFFFF00)


class Ranks:
    """Counts a field's values a chunk at a time. Their order does not matter."""

    def __init__(self) -> None:
        self._values: np.ndarray = np.empty(0, np.float32)
        self._counts: np.ndarray = np.empty(0)

    def add(self, values: np.ndarray) -> None:
        """Count the finite ones of these float32 values."""
        rounded = (values[np.isfinite(values)].view(np.uint32) & _KEPT_BITS).view(np.float32)
        distinct, counts = np.unique(rounded, return_counts=True)
        self._values, inverse = np.unique(np.append(self._values, distinct), return_inverse=True)
        self._counts = np.bincount(inverse, np.append(self._counts, counts))

    def quantiles(self) -> tuple[np.ndarray, np.ndarray]:
        """Some values and their ranks from 0 to 1, between which ``np.interp`` gives the others."""
        if not len(self._values):
            return np.zeros(1), np.full(1, np.nan)
        ends = np.cumsum(self._counts)
        knots = np.unique(np.searchsorted(ends, np.linspace(0, ends[-1], _KNOTS)))
        return self._values[knots], (ends - self._counts / 2)[knots] / ends[-1]
