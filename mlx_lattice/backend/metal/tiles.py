"""The one table of tile sizes, and the choice among them."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_lattice.backend.metal import tuning

Operation = Literal["gather_gemm", "weight_gradient"]


class Tile(NamedTuple):
    """A block of a matrix product. Each size is a multiple of 16.

    In `gather_gemm` it is a threadgroup's rows, output channels, and input channels per step. In
    `weight_gradient` it is a SIMD group's 32 output channels, input channels, and 16 rows per step.
    """

    rows: int
    columns: int
    depth: int


class GemmVariant(NamedTuple):
    """The template of the `gather_gemm` shader.

    Attributes:
        dtype: Of the features.
        stored: The dtype of the weight, or of its scales.
        vectors: The dtype of the epilogue's vectors.
        packed: Whether the weight is.
        whole: Whether every part's width is a multiple of 4.
        few: Whether it takes the path for at most 4 input channels.
        tile: Its sizes.
    """

    dtype: mx.Dtype
    stored: mx.Dtype
    vectors: mx.Dtype
    packed: bool
    whole: bool
    few: bool
    tile: Tile


class Case(NamedTuple):
    """The products that share one choice of tile.

    Attributes:
        operation: The kernel.
        channels: A typical width, at which to time the candidates.
        dtype: The features' dtype. bfloat16 goes with float32, as which it is multiplied.
        candidates: The default first.
    """

    operation: Operation
    channels: int
    dtype: mx.Dtype
    candidates: tuple[Tile, ...]


# The defaults come from benchmarks/metal_counts.py: few bytes per FLOP, within 64 sums a thread.
_TABLE: dict[tuple[Operation, int], list[tuple[int, int, int]]] = {
    ("gather_gemm", 16): [(32, 16, 32), (16, 16, 32), (32, 16, 16), (64, 16, 32)],
    ("gather_gemm", 32): [(32, 32, 32), (16, 32, 16), (64, 32, 32), (128, 32, 32)],
    ("gather_gemm", 96): [(64, 48, 32), (32, 48, 32), (64, 32, 32), (64, 96, 32), (128, 48, 32)],
    ("gather_gemm", 256): [
        (64, 64, 32),
        (32, 64, 32),
        (64, 32, 32),
        (64, 64, 16),
        (64, 64, 64),
        (128, 64, 32),
        (128, 64, 64),
    ],
    ("weight_gradient", 16): [(32, 16, 16)],
    ("weight_gradient", 32): [(32, 32, 16), (32, 16, 16)],
    ("weight_gradient", 96): [(32, 48, 16), (32, 32, 16)],
    ("weight_gradient", 256): [(32, 64, 16), (32, 32, 16)],
}


def _case_name(operation: Operation, channels: int, dtype: mx.Dtype) -> str:
    return f"{operation}/{channels}/{'float16' if dtype == mx.float16 else 'float32'}"


CASES = {
    _case_name(operation, channels, dtype): Case(
        operation, channels, dtype, tuple(Tile(*sizes) for sizes in candidates)
    )
    for (operation, channels), candidates in _TABLE.items()
    for dtype in (mx.float32, mx.float16)
}

_overrides: ContextVar[Mapping[str, Tile] | None] = ContextVar("tiles", default=None)


@contextlib.contextmanager
def override(choices: Mapping[str, Tile]) -> Iterator[None]:
    """Use these tiles, by the names of their `CASES`, whatever has been tuned."""
    token = _overrides.set({**(_overrides.get() or {}), **choices})
    try:
        yield
    finally:
        _overrides.reset(token)


def chosen(case: str) -> Tile:
    """The overriding tile, else the one tuned on this device, else the default."""
    if forced := (_overrides.get() or {}).get(case):
        return Tile(*forced)
    candidates, stored = CASES[case].candidates, tuning.stored_tiles().get(case)
    return candidates[candidates.index(stored) if stored in candidates else 0]


def tile_for(operation: Operation, columns: int, dtype: mx.Dtype) -> Tile:
    """The tile for a product that is cut along ``columns`` channels."""
    if columns <= 32:
        typical = 16 if columns <= 16 else 32
    else:
        typical = 96 if -columns % 48 < -columns % 64 else 256
    tile = chosen(_case_name(operation, typical, dtype))
    needed = columns + -columns % 16
    return tile if tile.columns <= needed else Tile(tile.rows, needed, tile.depth)
