"""The peak memory of attention's forward and backward pass, as the rows of one batch item double.

Each doubling may take up to 2.5 times the memory. Keeping the scores would take 4 times.
"""

import argparse
import sys
import time

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, ops

CHANNELS, HEADS, GROWTH = 16, 2, 2.5


def measure(rows: int, window_size: int | None) -> tuple[int, float]:
    """Bytes and seconds."""
    coords = mx.array(np.argwhere(np.ones((1, rows // 256 + 1, 16, 16)))[:rows], mx.int32)
    x = SparseTensor(coords, mx.random.normal((rows, CHANNELS)))

    def loss(feats: mx.array) -> mx.array:
        y = x.replace(feats=feats)
        y = ops.sparse_attention(y, y, y, num_heads=HEADS, window_size=window_size)
        return y.feats.square().sum()

    mx.eval(x)
    mx.synchronize()
    mx.reset_peak_memory()
    before, start = mx.get_active_memory(), time.perf_counter()
    mx.eval(mx.grad(loss)(x.feats))
    return mx.get_peak_memory() - before, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048, help="the smallest size")
    parser.add_argument("--doublings", type=int, default=2)
    options, is_missed = parser.parse_args(), False
    for window_size in (None, 8):
        last = None
        for rows in (options.rows << step for step in range(options.doublings + 1)):
            peak, seconds = measure(rows, window_size)
            growth = "" if last is None else f", {peak / last:.2f}× the last"
            cost = f"{seconds:.1f} s, {peak / 2**20:.0f} MiB{growth}"
            print(f"window_size={window_size}, {rows} rows: {cost}")
            is_missed |= last is not None and peak > GROWTH * last
            last = peak
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
