"""The Morton curve, in plain MLX operations. The first axis takes the lowest bit."""

import mlx.core as mx

_WORD_BITS = 64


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


def curve_order(rows: mx.array, bits: int = 32) -> mx.array:
    """The stable int32 permutation that sorts rows by batch, and then along the curve.

    Args:
        rows: ``(N, 1 + D)`` int32, with ``D ≤ 64``.
        bits: Enough for every value as a signed number. Fewer take fewer sorts, to the same order.
    """
    ndim = rows.shape[1] - 1
    biased = rows.astype(mx.int64) + mx.array(1 << (bits - 1), mx.int64)
    per_word = _WORD_BITS // ndim
    widths = [min(per_word, bits - low) for low in range(0, bits, per_word)]
    keys = [interleave(biased[:, 1:] >> i * per_word, width) for i, width in enumerate(widths)]
    batches = biased[:, 0].astype(mx.uint64)
    if widths[-1] * ndim + bits <= _WORD_BITS:
        keys[-1] = keys[-1] | batches << widths[-1] * ndim
    else:
        keys.append(batches)
    order = mx.argsort(keys[0])
    for key in keys[1:]:
        order = order[mx.argsort(key[order])]
    return order.astype(mx.int32)
