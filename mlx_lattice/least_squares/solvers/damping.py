"""Rules that adapt the damping to how well each step's decrease was predicted."""

import math
from collections.abc import Generator
from dataclasses import dataclass

from mlx_lattice.least_squares.pickling import Pickled

Schedule = Generator[float, float, None]
"""Yields a damping, and is sent the step's quality: its actual over its predicted decrease."""

# Below this the damping no longer reaches the last digit of the diagonal.
_LEAST_DAMPING = 1e-15
_MOST_DAMPING = 1e16


@dataclass(frozen=True)
class Nielsen(Pickled):
    """The default rule: scale the damping smoothly with the quality of an accepted step.

    After a step of quality ``q`` the damping is multiplied by ``max(down, 1 - (2q - 1)³)``. After
    rejections in a row it is multiplied by 4, 16, 64 and so on.

    Args:
        damping: The first damping, relative to the diagonal of ``JᵀJ``.
        down: The factor after a step that was predicted exactly.
    """

    damping: float = 1e-4
    down: float = 0.1

    def __post_init__(self) -> None:
        if not (0 < self.damping < math.inf and 0 < self.down < 1):
            raise ValueError(f"Nielsen needs damping > 0 and 0 < down < 1, but got {self}.")

    def _schedule(self) -> Schedule:
        damping, up = self.damping, 1.0
        while True:
            quality = yield damping
            if quality > 0:
                up = 1.0
                damping *= max(self.down, 1 - (2 * min(quality, 1) - 1) ** 3)
            else:
                up = min(4 * up, _MOST_DAMPING)
                damping *= up
            damping = min(max(damping, _LEAST_DAMPING), _MOST_DAMPING)


@dataclass(frozen=True)
class TrustRegion(Pickled):
    """PyPose's rule, on a radius that is the inverse of the damping.

    Args:
        radius: The first radius.
        high: Above this quality the radius is multiplied by ``up``.
        low: At or below this quality the radius is multiplied by ``down``.
        up: See ``high``.
        down: See ``low``.
        factor: Multiplies ``down`` for each further poor step in a row.
        min: The least radius.
        max: The greatest radius.
    """

    radius: float = 1e6
    high: float = 0.5
    low: float = 1e-3
    up: float = 2.0
    down: float = 0.5
    factor: float = 0.5
    min: float = 1e-6
    max: float = 1e16

    def __post_init__(self) -> None:
        positive = self.radius > 0 and 0 < self.min <= self.max and 0 < self.low <= self.high
        if not (positive and self.up > 1 and 0 < self.down < 1 and 0 < self.factor <= 1):
            raise ValueError(
                "TrustRegion needs radius > 0, 0 < min <= max, 0 < low <= high, up > 1, "
                f"0 < down < 1 and 0 < factor <= 1, but got {self}."
            )

    def _schedule(self) -> Schedule:
        radius, down = self.radius, self.down
        while True:
            quality = yield 1 / radius
            if quality > self.low:
                radius, down = radius * (self.up if quality > self.high else 1), self.down
            else:
                radius, down = radius * down, down * self.factor
            radius = min(max(radius, self.min), self.max)
