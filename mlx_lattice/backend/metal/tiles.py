"""The one table of tile sizes, and the choice among them."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_lattice.backend.metal import tuning
from mlx_lattice.backend.metal.matrix_unit import MatrixUnit

Operation = Literal["gather_gemm", "weight_gradient"]


class Tile(NamedTuple):
    """What a SIMD group makes of a matrix product. The first three sizes are multiples of 16.

    In `gather_gemm` they are its rows, its output channels, and the input channels of a step. In
    `weight_gradient` they are its 32 output channels, its input channels, and the 16 links of a
    step.

    Attributes:
        simds: The SIMD groups of a threadgroup, where they have threadgroup memory.
        packed: Whether a convolution packs each tap's links together and keeps its sums in that
            memory. Otherwise it keeps them in registers, and multiplies whole slabs.
    """

    rows: int
    columns: int
    depth: int
    simds: int = 1
    packed: bool = False

    def __str__(self) -> str:
        sizes = f"{self.rows}×{self.columns}×{self.depth}"
        return sizes + (f" by {self.simds}" if self.simds > 1 else "") + " packed" * self.packed


class Case(NamedTuple):
    """The products that share one choice of tile.

    Attributes:
        operation: The kernel.
        channels: A typical width, at which to time the candidates.
        dtype: The features' dtype. With ``simdgroup_matrix``, bfloat16 goes with float32, as which
            it is multiplied. With the tensor operations it goes with float16.
        unit: What multiplies.
        candidates: The default first.
    """

    operation: Operation
    channels: int
    dtype: mx.Dtype
    unit: MatrixUnit
    candidates: tuple[Tile, ...]


def _packs(rows: int, columns: int, depth: int, simds: int) -> Tile:
    return Tile(rows, columns, depth, simds, packed=True)


def _links(columns: int, simds: int = 4) -> Tile:
    return Tile(32, columns, 16, simds)


# The defaults come from benchmarks/metal_counts.py, within about 128 registers a thread. A product
# that cannot be packed takes the first tile that is not.
def _convolution_tiles(channels: int, depth: int, unit: MatrixUnit) -> list[Tile]:
    if channels == 16:
        return [_packs(48, 16, depth, 1), _packs(64, 16, depth, 1), Tile(32, 16, depth)]
    simds, columns = {32: (1, 32), 96: (3, 48), 256: (4, 64)}[channels]
    # The tensor operations take links by sixteens, and wait for weights sooner.
    heights = (48, 64, 32) if unit == "simdgroup" else (64, 48, 32)
    packs = [_packs(rows, 32, depth, simds) for rows in heights]
    packs += [_packs(48, 32, depth, 1)] if simds > 1 else []
    packs += [_packs(32, 64, depth, 2)] if channels == 256 else []
    if unit == "tensor_ops":
        slabs = [Tile(32, 64, depth)] if channels == 256 else []
    else:
        slabs = [Tile(32, 32, depth), Tile(16, columns, depth)]
    slabs += [Tile(32, columns if unit == "simdgroup" else 32, depth)]
    return packs + list(dict.fromkeys(slabs))


def _gradient_tiles(channels: int, unit: MatrixUnit) -> list[Tile]:
    widest = {16: 16, 32: 32, 96: 48 if unit == "simdgroup" else 32, 256: 64}[channels]
    others = [_links(32)] if widest > 32 else [_links(96)] if channels == 96 else []
    return [_links(widest), _links(widest, simds=8), *others]


def _cases() -> Iterator[tuple[str, Case]]:
    kinds: list[tuple[str, mx.Dtype, MatrixUnit]] = [
        ("float32", mx.float32, "simdgroup"),
        ("float16", mx.float16, "simdgroup"),
        ("tensor_ops", mx.float16, "tensor_ops"),
    ]
    for (kind, dtype, unit), channels in itertools.product(kinds, (16, 32, 96, 256)):
        if channels >= _NARROWEST[unit]:
            candidates: dict[Operation, list[Tile]] = {
                "gather_gemm": _convolution_tiles(channels, 64 // dtype.size, unit),
                "weight_gradient": _gradient_tiles(channels, unit),
            }
            for operation, tiles in candidates.items():
                case = Case(operation, channels, dtype, unit, tuple(tiles))
                yield f"{operation}/{channels}/{kind}", case


_NARROWEST = {"simdgroup": 16, "tensor_ops": 32}
CASES = dict(_cases())

_overrides: ContextVar[Mapping[str, Tile] | None] = ContextVar("tiles", default=None)


@contextlib.contextmanager
def override(choices: Mapping[str, Tile]) -> Iterator[None]:
    """Use these tiles, by the names of their `CASES`, whatever has been tuned."""
    token = _overrides.set({**(_overrides.get() or {}), **choices})
    try:
        yield
    finally:
        _overrides.reset(token)


def in_slabs() -> contextlib.AbstractContextManager[None]:
    """Convolve as the largest clouds do, without packing."""
    return override({name: _unpacked(name) for name in CASES})


def _unpacked(case: str) -> Tile:
    return next(tile for tile in CASES[case].candidates if not tile.packed)


def chosen(case: str) -> Tile:
    """The overriding tile, else the one tuned on this device, else the default."""
    if forced := (_overrides.get() or {}).get(case):
        return Tile(*forced)
    candidates, stored = CASES[case].candidates, tuning.stored_tiles().get(case)
    return candidates[candidates.index(stored) if stored and stored in candidates else 0]


def tile_for(
    operation: Operation, columns: int, dtype: mx.Dtype, unit: MatrixUnit, may_pack: bool = True
) -> Tile:
    """The tile for a product that is cut along ``columns`` channels."""
    case = _case_of(operation, columns, dtype, unit)
    return _fitted(case, chosen(case), columns, unit, may_pack)


@functools.cache
def _case_of(operation: Operation, columns: int, dtype: mx.Dtype, unit: MatrixUnit) -> str:
    if columns <= 32:
        typical = _NARROWEST[unit] if columns <= 16 else 32
    else:
        typical = 96 if -columns % 48 < -columns % 64 else 256
    kind = unit if unit == "tensor_ops" else "float16" if dtype == mx.float16 else "float32"
    return f"{operation}/{typical}/{kind}"


@functools.cache
def _fitted(case: str, tile: Tile, columns: int, unit: MatrixUnit, may_pack: bool) -> Tile:
    """The tile, less the columns and the SIMD groups that would have nothing to do."""
    tile = tile if may_pack or not tile.packed else _unpacked(case)
    needed = columns + -columns % _NARROWEST[unit]
    if not tile.packed:
        return tile._replace(columns=min(tile.columns, needed))
    fitting = _threadgroup_bytes() // (4 * tile.rows * tile.columns)
    return tile._replace(simds=min(tile.simds, -(-needed // tile.columns), fitting))


def _threadgroup_bytes() -> int:
    """A kernel may have 32 KB, but Metal's shader validation doubles what it declares."""
    return 16 << 10 if os.environ.get("MTL_SHADER_VALIDATION", "0") != "0" else 32 << 10
