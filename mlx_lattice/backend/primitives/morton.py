"""The Morton and Hilbert curves, in plain MLX operations.

In a Morton code the first axis takes the lowest bit. The named orders are those of Point
Transformer V3, in which it takes the highest.
"""

from typing import Literal

import mlx.core as mx

from mlx_lattice.backend.mlx_internals import read_back

Order = Literal["z", "z-trans", "hilbert", "hilbert-trans"]

_WORD_BITS, _CELL_BITS = 64, 32


def interleave(cells: mx.array, bits: int) -> mx.array:
    """``(N,)`` uint64: bit ``n < bits`` of axis ``a`` goes to bit ``n * D + a``, which must fit."""
    ndim = cells.shape[1]
    spread = cells.T.astype(mx.uint64) & _word((1 << bits) - 1)
    # Each step halves the runs of adjacent bits, and moves the upper halves into place.
    for run in (1 << power for power in reversed(range((bits - 1).bit_length()))):
        places = sum(1 << (bit // run * run * ndim + bit % run) for bit in range(bits))
        spread = (spread | (spread << run * (ndim - 1))) & _word(places)
    return sum((spread[axis] << axis for axis in range(1, ndim)), spread[0])


def _word(value: int) -> mx.array:
    return mx.array(value & 0xFFFFFFFF, mx.uint64) | mx.array(value >> 32, mx.uint64) << 32


def _sort(batches: mx.array, batch_bits: int, cells: mx.array, bits: int) -> mx.array:
    """The stable order by batch and then by Morton code, of unsigned values of so many bits."""
    ndim = cells.shape[1]
    per_word = _WORD_BITS // ndim
    widths = [min(per_word, bits - low) for low in range(0, bits, per_word)]
    keys = [interleave(cells >> i * per_word, width) for i, width in enumerate(widths)]
    batches = batches.astype(mx.uint64)
    if widths[-1] * ndim + batch_bits <= _WORD_BITS:
        keys[-1] = keys[-1] | batches << widths[-1] * ndim
    else:
        keys.append(batches)
    order = mx.argsort(keys[0])
    for key in keys[1:]:
        order = order[mx.argsort(key[order])]
    return order.astype(mx.int32)


def curve_order(rows: mx.array, bits: int = 32) -> mx.array:
    """The stable int32 permutation that sorts rows by batch, and then along the Morton curve.

    Args:
        rows: ``(N, 1 + D)`` int32, with ``D ≤ 64``.
        bits: Enough for every value as a signed number. Fewer take fewer sorts, to the same order.
    """
    biased = rows.astype(mx.int64) + mx.array(1 << (bits - 1), mx.int64)
    return _sort(biased[:, 0], bits, biased[:, 1:], bits)


def _hilbert(axes: list[mx.array], bits: int, largest: mx.array | None) -> list[mx.array]:
    """J. Skilling, "Programming the Hilbert curve", AIP Conference Proceedings 707 (2004)."""
    # With these read from arrays, and the axes joined, mx.compile builds one kernel for all levels.
    shifts = mx.arange(bits, dtype=mx.uint32)
    masks = (mx.ones_like(shifts) << shifts) - 1
    masks = masks if largest is None else masks * (largest > masks)
    for level in range(bits - 1, 0, -1):
        bit, below = shifts[level], masks[level]
        axes = axes if largest is None else list(mx.stack(axes))
        # A set bit reflects the first axis below it, and a clear one exchanges the two axes there.
        for axis in range(len(axes)):
            reflected = (axes[axis] >> bit & 1) * below
            axes[0] = axes[0] ^ reflected
            if axis:
                exchanged = (axes[0] ^ axes[axis]) & (reflected ^ below)
                axes[0], axes[axis] = axes[0] ^ exchanged, axes[axis] ^ exchanged
    # The interleaved bits are a Gray code. Each bit of its rank is the parity of those up to it.
    for axis in range(1, len(axes)):
        axes[axis] = axes[axis] ^ axes[axis - 1]
    above = axes[-1] >> 1
    for power in range((bits - 1).bit_length()):
        above = above ^ above >> (1 << power)
    return [axis ^ above for axis in axes]


def unwound(cells: mx.array, order: str, bits: int, largest: mx.array | None = None) -> mx.array:
    """Cells whose Morton codes are the ranks of ``cells`` along an `Order`.

    Args:
        cells: ``(N, D)`` uint32.
        order: The curve.
        bits: It fills a cube of ``2 ** bits`` cells a side.
        largest: If given, it fills only the smallest such cube that holds this coordinate.
    """
    axes = [cells[:, axis] for axis in range(cells.shape[1])]
    if order.endswith("-trans"):
        axes[:2] = axes[:2][::-1]
    if order.startswith("hilbert"):
        axes = _hilbert(axes, bits, largest)
    return mx.stack(axes[::-1], axis=1)


def serial_order(rows: mx.array, order: str, mask: mx.array | None = None) -> mx.array:
    """The stable int32 permutation that sorts int32 rows by batch, and then along a named curve.

    Each axis starts at 0, or at its least value if that is negative, and the curve fills the
    smallest cube that then holds all rows. Rows that ``mask`` leaves out come last.
    """
    if not rows.size:
        return mx.zeros((0,), mx.int32)
    active = rows if mask is None else mx.where(mask[:, None], rows, 0)
    moved = active.view(mx.uint32) - mx.minimum(active.min(axis=0), 0).view(mx.uint32)
    batches, cells = moved[:, 0], moved[:, 1:]
    if mask is not None:
        batches = mx.where(mask, batches.astype(mx.int64), batches.max().astype(mx.int64) + 1)
        cells = cells * mask[:, None]
    largest = read_back(mx.stack([batches.max(), cells.max()]))
    if largest is None:
        ranks = unwound(cells, order, _CELL_BITS, cells.max())
        return _sort(batches, _CELL_BITS + 1, ranks, _CELL_BITS)
    batch_bits, bits = (max(int(value).bit_length(), 1) for value in largest)
    return _sort(batches, batch_bits, unwound(cells, order, bits), bits)
