"""The shape of a kernel, and the one index equation: ``fine = coarse * stride + offsets[tap]``.

A caller states a `KernelSpec`. A forward kernel reads the fine side and a transposed one writes it.
Both reduce to a `Window`, so a transposed layer finds the kernel map that its forward layer built.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

import numpy as np

from mlx_lattice.engine.checks import INT32_MAX, INT32_MIN, PerAxis, per_axis

Family = Literal["forward", "submanifold", "transposed", "generative"]

MAX_TAPS = 1 << 20
_MAX_AXES = 1024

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
    """The shape of a kernel: its size, stride, padding and dilation, and which taps it has.

    A tap is one offset of the kernel, with one weight matrix. Each of the first four arguments is
    one int or one for each axis, and is stored as a tuple.

    Args:
        size: The kernel's size. With a table of offsets it is ignored, and becomes their extent.
        stride: The number of input cells for each output cell.
        padding: How far the window moves towards negative coordinates.
        dilation: The spacing of the kernel's taps, in cells.
        ndim: The number of spatial axes, ``D``.
        region: ``"cube"`` has every tap, numbered with the last axis fastest. ``"cross"`` keeps, in
            that order, the centre and the taps in line with it, and needs odd sizes. A ``(K, D)``
            table gives each tap's offset before dilation and padding, and is never centred.
    """

    # Where users find it, and so what pickles name.
    __module__ = "mlx_lattice.core.relations.specs"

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
        if not isinstance(ndim, int) or not 0 < ndim <= _MAX_AXES:
            raise ValueError(
                f"ndim is {ndim!r}; pass the number of spatial axes, 1 to {_MAX_AXES}."
            )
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

    @functools.cached_property
    def ndim(self) -> int:
        """The number of spatial axes."""
        return len(self.size)

    @functools.cached_property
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

    @functools.cached_property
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


def forward_spec(
    size: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    shift: PerAxis,
    ndim: int = 3,
    region: Region = "cube",
) -> KernelSpec:
    """The kernel of a forward convolution or pool.

    In other libraries, padding is what centres an odd window. Here it would move the window off its
    centre, so it is refused, and ``shift`` is for those who mean that.
    """
    spec = make_spec(size, stride, padding, dilation, ndim, region)
    if isinstance(region, str) and any(
        p and k % 2 for k, p in zip(spec.size, spec.padding, strict=True)
    ):
        raise ValueError(
            f"padding is {padding!r} with kernel_size {spec.size}, but a window of odd size is "
            f"centred already, so leave padding out. To give an output to every cell whose window "
            f"holds an input, pass expand=True; to move the window off its centre, pass shift=."
        )
    if type(shift) is int and not shift:
        return spec
    steps = per_axis(shift, ndim, name="shift", minimum=0)
    moved = [p + step for p, step in zip(spec.padding, steps, strict=True)]
    return KernelSpec(size, stride, moved, dilation, ndim=ndim, region=region)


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
        if spec.volume > MAX_TAPS:
            raise ValueError(
                f"kernel_size {spec.size} is too large: the limit is {MAX_TAPS:,} taps."
            )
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


def tap_offsets(spec: KernelSpec, *, transposed: bool = False) -> Offsets:
    """Each tap's offset, before padding."""
    offsets = window_of(spec, transposed=transposed).offsets + spec.padding
    return tuple(map(tuple, offsets.tolist()))
