"""The shape of a kernel, as a caller states it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

from mlx_lattice.core.types import PerAxis, per_axis

__all__ = ["KernelSpec", "Region"]

Offsets = tuple[tuple[int, ...], ...]
Region = Literal["cube", "cross"] | Sequence[Sequence[int]]
"""``"cube"``, ``"cross"``, or one row of offsets for each tap."""


def _custom_offsets(region: Any, ndim: int) -> Offsets:
    rows = region.tolist() if hasattr(region, "tolist") else region
    is_table = isinstance(rows, list | tuple) and all(isinstance(r, list | tuple) for r in rows)
    if not (is_table and rows):
        raise ValueError(
            f"region is {region!r}; pass 'cube', 'cross' or a (K, {ndim}) table of offsets."
        )
    offsets = tuple(per_axis(row, ndim, name="an offset of region") for row in rows)
    if len(set(offsets)) != len(offsets):
        raise ValueError(f"region repeats an offset in {offsets}; list each one once.")
    return offsets


@dataclass(frozen=True, init=False)
class KernelSpec:
    """A kernel's size, stride, padding and dilation on each axis, and which taps it has.

    Args:
        size: Taps per axis. With custom offsets it is ignored, and becomes their extent.
        stride: Input cells per output cell.
        padding: Shifts the window towards negative coordinates.
        dilation: Cells between neighbouring taps.
        ndim: The number of spatial axes.
        region: ``"cube"`` has every tap, numbered with the last axis fastest. ``"cross"`` keeps, in
            that order, the centre and the taps in line with it, and needs odd sizes. A ``(K, D)``
            table gives each tap's offset before dilation and padding, and is never centred.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    region: Literal["cube", "cross"] | Offsets

    def __init__(
        self,
        size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        ndim: int = 3,
        region: Region = "cube",
    ) -> None:
        if not isinstance(ndim, int) or ndim < 1:
            raise ValueError(f"ndim is {ndim!r}; pass the number of spatial axes, 1 or more.")
        if not (isinstance(region, str) and region in ("cube", "cross")):
            region = _custom_offsets(region, ndim)
            size = [max(axis) - min(axis) + 1 for axis in zip(*region, strict=True)]
        vars(self).update(
            size=per_axis(size, ndim, name="kernel_size", minimum=1),
            stride=per_axis(stride, ndim, name="stride", minimum=1),
            padding=per_axis(padding, ndim, name="padding", minimum=0),
            dilation=per_axis(dilation, ndim, name="dilation", minimum=1),
            region=region,
        )
        if region == "cross" and not self._is_odd:
            raise ValueError(f"A cross needs an odd kernel_size on every axis, got {self.size}.")

    @property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.size)

    @property
    def volume(self) -> int:
        """The number of taps, ``K``."""
        if self.region == "cube":
            return prod(self.size)
        return 1 + sum(self.size) - self.ndim if self.region == "cross" else len(self.region)

    @property
    def _is_odd(self) -> bool:
        return all(size % 2 for size in self.size)

    @property
    def _stays_in_place(self) -> bool:
        return set(self.stride) == {1} and not any(self.padding)

    @property
    def is_pointwise(self) -> bool:
        """Whether each row reads itself and nothing else."""
        at_origin = isinstance(self.region, str) or not any(self.region[0])
        return self.volume == 1 and at_origin and self._stays_in_place and set(self.dilation) == {1}

    @property
    def is_centered_submanifold(self) -> bool:
        """Whether sizes are odd, the stride 1 and the padding 0."""
        return self._is_odd and self._stays_in_place


@functools.lru_cache(maxsize=1024, typed=True)
def _uniform_spec(*values: Any) -> KernelSpec:
    return KernelSpec(*values[:4], ndim=values[4], region=values[5])


def make_spec(
    size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis, ndim: int, region: Region
) -> KernelSpec:
    """A `KernelSpec`, remembered for plain ints: checking one takes longer than a small kernel."""
    values = (size, stride, padding, dilation)
    if isinstance(region, str) and all(type(value) is int for value in values):
        return _uniform_spec(*values, ndim, region)
    return KernelSpec(*values, ndim=ndim, region=region)
