"""The base of the layers that slide a kernel, and the choice of their output's box and rows."""

import functools
from enum import Enum
from math import prod
from typing import Any, ClassVar

from mlx_lattice.compat.output_rows import onto, reached_within
from mlx_lattice.compat.spconv.core import IndiceData, SparseConvTensor
from mlx_lattice.compat.spconv.irregular import overhangs
from mlx_lattice.compat.spconv.modules import SparseModule
from mlx_lattice.compat.tensor import require_kind
from mlx_lattice.convert.taps import Sizes, box_cells
from mlx_lattice.core import SparseTensor
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.checks import PerAxis
from mlx_lattice.engine.kernel import Family, KernelSpec, window_of
from mlx_lattice.engine.layout import Layout

__all__ = ["ConvAlgo"]


class ConvAlgo(Enum):
    """Accepted, with no effect on results."""

    Native = 0
    MaskImplicitGemm = 1
    MaskSplitImplicitGemm = 2


@functools.lru_cache(maxsize=256)
def _window(size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> KernelSpec:
    # Our own odd kernels are centred, and these never are.
    cells: Any = "cube"
    if any(k > 1 and k % 2 for k in size):
        cells = box_cells(size, first_axis_fastest=False)
    if prod(size) == 1:
        dilation = (1,) * len(size)
    return KernelSpec(size, stride, padding, dilation, ndim=len(size), region=cells)


@functools.lru_cache(maxsize=256)
def _centred(size: Sizes, dilation: Sizes) -> KernelSpec:
    spec = KernelSpec(size, dilation=dilation if prod(size) > 1 else 1, ndim=len(size))
    if not spec.is_centered_submanifold:
        raise ValueError(f"A submanifold layer needs an odd kernel_size, got {list(size)}.")
    return spec


class WindowLayer(SparseModule):
    ndim: ClassVar[int]
    subm = False

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis,
        padding: PerAxis,
        dilation: PerAxis,
        indice_key: Any,
        name: str | None,
    ) -> None:
        super().__init__(name)
        cube = KernelSpec(kernel_size, stride, padding, dilation, ndim=self.ndim)
        self._configure(
            kernel_size=list(cube.size),
            stride=list(cube.stride),
            padding=list(cube.padding),
            dilation=list(cube.dilation),
            indice_key=indice_key,
        )
        window_of(self._spec).check_volume()

    @property
    def _spec(self) -> KernelSpec:
        size, dilation = tuple(self.kernel_size), tuple(self.dilation)
        if self.subm:
            return _centred(size, dilation)
        return _window(size, tuple(self.stride), tuple(self.padding), dilation)

    def _require_input(self, x: Any) -> None:
        require_kind(x, SparseConvTensor)
        if len(x.spatial_shape) != self.ndim:
            raise ValueError(
                f"The input has {len(x.spatial_shape)} spatial axes, and {type(self).__name__} "
                f"takes {self.ndim}."
            )

    def _destination(
        self, layout: Layout, shape: list[int], family: Family
    ) -> tuple[tuple[int, ...], Any]:
        """The output's box, and its rows as the ``coordinates`` of a native operation."""
        axes = list(
            zip(shape, self.kernel_size, self.stride, self.padding, self.dilation, strict=True)
        )
        if family == "forward":
            box = tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
        else:
            box = tuple((n - 1) * s - 2 * p + k for n, k, s, p, _ in axes)
        if min(box) < 1:
            raise ValueError(
                f"{type(self).__name__}({self.extra_repr()}) turns spatial_shape {shape} into "
                f"{list(box)}; use a larger box, or more padding."
            )
        tiles = all((k, p, d) == (s, 0, 1) for _, k, s, p, d in axes)
        divides = not any(n % s for n, _, s, _, _ in axes)
        if tiles and divides and family == "forward" and not overhangs(layout, tuple(shape)):
            return box, None
        corners = ((0,) * self.ndim, tuple(n - 1 for n in box))
        return box, onto(layout, reached_within(layout, self._spec, family, corners))

    def _result(
        self, x: SparseConvTensor, result: SparseTensor, shape: tuple[int, ...], family: Family
    ) -> SparseConvTensor:
        pairs = dict(x.indice_dict)
        if self.indice_key is not None:
            layouts = (layout_of(x.payload), layout_of(result))
            pairs[self.indice_key] = IndiceData(*layouts, self._spec, family, x._context.shape)
        return x._moved(result, shape, pairs)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
