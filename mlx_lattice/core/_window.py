"""The one index equation: ``fine = coarse * stride + offsets[tap]``.

A forward kernel reads the fine side and a transposed one writes it. Both reduce to a `Window`, so
a transposed layer finds the relation that its forward layer built.
"""

import functools
from dataclasses import dataclass
from math import prod

import numpy as np

from mlx_lattice.core.relations.specs import KernelSpec, Offsets
from mlx_lattice.core.types import INT32_MAX, INT32_MIN

MAX_TAPS = 1 << 20


@dataclass(frozen=True)
class Window:
    """Taps at ``start + step * cell``, where the cells are ``cells``, or else fill ``size``."""

    stride: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    step: tuple[int, ...]
    cells: Offsets | None

    @functools.cached_property
    def volume(self) -> int:
        return prod(self.size) if self.cells is None else len(self.cells)

    @functools.cached_property
    def end(self) -> tuple[int, ...]:
        """The largest offset on each axis."""
        axes = zip(self.start, self.size, self.step, strict=True)
        return tuple(start + (size - 1) * step for start, size, step in axes)

    @property
    def fills_cell(self) -> bool:
        """Whether the windows cover space exactly once, with taps in the usual order."""
        return self.cells is None and self.size == self.stride and set(self.step) == {1}

    @property
    def is_disjoint(self) -> bool:
        """Whether no two windows overlap, so that a fine cell has at most one link."""
        return all(b - a < s for a, b, s in zip(self.start, self.end, self.stride, strict=True))

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        """``(K, D)`` int64, in tap order."""
        self.check_volume()
        cells = (
            np.indices(self.size).reshape(len(self.size), -1).T
            if self.cells is None
            else self.cells
        )
        return np.asarray(cells, np.int64) * self.step + self.start

    def check_volume(self) -> None:
        if self.volume > MAX_TAPS:
            raise ValueError(
                f"kernel_size {self.size} is too large: it has {self.volume:,} taps, whose offsets "
                f"alone take {self.volume * len(self.size) * 4 / 2**30:,.2f} GiB, and the limit is "
                f"{MAX_TAPS:,} taps; use region='cross' or a smaller kernel."
            )


def require_centered(spec: KernelSpec) -> None:
    if isinstance(spec.region, str) and not spec.is_centered_submanifold:
        raise ValueError(
            f"A submanifold kernel needs an odd kernel_size on every axis, got {spec.size}."
        )


def _cells(spec: KernelSpec) -> Offsets | None:
    """The taps as cells of their bounding box; None if they are all of it, in order."""
    if spec.region == "cube":
        return None
    if spec.region == "cross":
        centre = tuple(size // 2 for size in spec.size)
        arms = {
            (*centre[:axis], cell, *centre[axis + 1 :])
            for axis, size in enumerate(spec.size)
            for cell in range(size)
        }
        cells = tuple(sorted(arms))
    else:
        cells = tuple(map(tuple, (spec.region - np.min(spec.region, axis=0)).tolist()))
    return None if len(cells) == prod(spec.size) and list(cells) == sorted(cells) else cells


@functools.lru_cache(maxsize=256)
def window_of(spec: KernelSpec, *, transposed: bool = False) -> Window:
    """Forward kernels are centred on each odd axis; transposed ones and custom offsets never."""
    if isinstance(spec.region, str):
        first = [0 if transposed or size % 2 == 0 else -(size // 2) for size in spec.size]
    else:
        first = [min(axis) for axis in zip(*spec.region, strict=True)]
    window = Window(
        stride=spec.stride,
        start=tuple(f * d - p for f, d, p in zip(first, spec.dilation, spec.padding, strict=True)),
        size=spec.size,
        step=tuple(d if size > 1 else 1 for d, size in zip(spec.dilation, spec.size, strict=True)),
        cells=_cells(spec),
    )
    if min(window.start) < INT32_MIN or max(window.end) > INT32_MAX:
        raise ValueError(
            f"kernel_size {spec.size} with dilation {spec.dilation} and padding {spec.padding} "
            f"reaches from {window.start} to {window.end}, which overflows int32; reduce them."
        )
    return window
