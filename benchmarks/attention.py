"""Attention's speed in patches and windows, and its memory as the rows of one batch item double."""

import functools
import sys
from collections.abc import Callable, Iterator

import mlx.core as mx
import numpy as np

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result
from mlx_lattice import SparseTensor, ops

ROWS, CHANNELS, PATCH = 16384, 128, 1024
SHARE_BY_WIDTH = {8: None, 16: 0.4, 32: None, 64: 0.6, 128: None}
# Keeping the scores would take 4 times the memory at each doubling.
GROWTH = 2.5


def _with_gradient(attend: Callable[[SparseTensor], SparseTensor], x: SparseTensor) -> harness.Work:
    return lambda: mx.vjp(lambda feats: attend(x.replace(feats=feats)).feats, [x.feats], [x.feats])


def patches(bench: Bench) -> Iterator[Result]:
    """The forward pass has two products for each pair of rows, and the gradient five."""
    scan, coords = next(iter(bench.scans.items()))
    runs = [(width, mx.float32, target) for width, target in SHARE_BY_WIDTH.items()]
    for width, dtype, target in (*runs, (16, mx.float16, 0.4), (16, mx.bfloat16, 0.4)):
        x, heads = harness.random_tensor(coords[:ROWS], CHANNELS, dtype), CHANNELS // width
        name = str(dtype).removeprefix("mlx.core.")
        case = Case(scan, ROWS, ROWS * PATCH, PATCH, f"{heads} × {width}", "arithmetic", name)
        flops = 2 * case.edges * CHANNELS

        def attend(y: SparseTensor, heads: int = heads) -> SparseTensor:
            return ops.patch_attention(y, y, y, num_heads=heads, patch_size=PATCH, order="hilbert")

        rounds = harness.time_beside_matmul(functools.partial(attend, x), bench.repeats, 3)
        yield bench.of_limit("patch attention", case, 2 * flops, rounds, target)
        rounds = harness.time_beside_matmul(_with_gradient(attend, x), bench.repeats)
        yield bench.of_limit("patch attention and its gradient", case, 7 * flops, rounds, None)


def windows(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        x = harness.random_tensor(coords, CHANNELS)
        sizes = np.unique(coords // [1, 8, 8, 8], axis=0, return_counts=True)[1]
        case = Case(scan, len(coords), int(sizes @ sizes), 8**3, "8 × 16", "memory")
        work = functools.partial(ops.sparse_attention, x, x, x, num_heads=8, window_size=8)
        rounds = harness.time_beside_matmul(work, bench.repeats)
        yield bench.of_limit("window attention", case, 4 * case.edges * CHANNELS, rounds, None)


def memory(bench: Bench) -> Iterator[Result]:
    scan, coords = next(iter(bench.scans.items()))
    last = None
    for rows in (ROWS // 4, ROWS // 2, ROWS):
        x = harness.random_tensor(coords[:rows], 16)
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(_with_gradient(lambda y: ops.sparse_attention(y, y, y, num_heads=2), x)())
        peak, case = (
            mx.get_peak_memory() - before,
            Case(scan, rows, rows**2, rows, "2 × 8", "memory"),
        )
        if last:
            work, measured = "attention and its gradient", f"{peak / 2**20:.1f} MiB of arrays"
            yield Result(work, case, measured, peak / last, "× that of half the rows", GROWTH, True)
        last = peak


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, [patches, windows, memory]))
