"""The entropy coders against constriction, with a distribution of its own for every symbol.

Run ``python -m benchmarks.entropy``. The target is a speed-up of at least 1 in every row.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.ops import entropy


def best_time(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The shortest of several runs, and the result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        best = min(best, time.perf_counter() - start)
    return best, result


def time_ours(coder: str, prob: np.ndarray, symbols: np.ndarray, repeats: int) -> list[float]:
    """Seconds to encode, seconds to decode, and bytes."""
    table, message = mx.array(prob), mx.array(symbols)
    encode = getattr(entropy, f"{coder}_encode_from_prob")
    decode = getattr(entropy, f"{coder}_decode_from_prob")
    encode_time, stream = best_time(lambda: encode(table, message), repeats)
    decode_time, decoded = best_time(lambda: decode(table, stream), repeats)
    np.testing.assert_array_equal(decoded, symbols)
    return [encode_time, decode_time, len(stream)]


def time_constriction(
    coder: str, prob: np.ndarray, symbols: np.ndarray, repeats: int, **options: bool
) -> list[float]:
    """The same three figures for constriction's coder of that kind."""
    import constriction

    model = constriction.stream.model.Categorical(**options)
    queue, stack = constriction.stream.queue, constriction.stream.stack

    def encode() -> np.ndarray:
        encoder = queue.RangeEncoder() if coder == "range" else stack.AnsCoder()
        (encoder.encode if coder == "range" else encoder.encode_reverse)(symbols, model, prob)
        return encoder.get_compressed()

    decoder = queue.RangeDecoder if coder == "range" else stack.AnsCoder
    encode_time, words = best_time(encode, repeats)
    decode_time, decoded = best_time(lambda: decoder(words).decode(model, prob), repeats)
    np.testing.assert_array_equal(decoded, symbols)
    return [encode_time, decode_time, words.nbytes]


def main() -> int:
    """Print one row per coder and direction; the status is 1 if any misses the target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--symbols", type=int, default=1_000_000)
    parser.add_argument("--alphabet", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    prob = rng.dirichlet(np.ones(args.alphabet), args.symbols).astype(np.float32)
    draws = rng.random((args.symbols, 1))
    symbols = (prob.cumsum(axis=1)[:, :-1] < draws).sum(axis=1).astype(np.int32)
    ideal_bytes = -np.log2(prob[np.arange(args.symbols), symbols], dtype=np.float64).sum() / 8

    print(f"{args.symbols:,} symbols, alphabet {args.alphabet}; constriction at its fastest")
    print(f"{'':14}{'ours ms':>9}{'constriction ms':>17}{'speed-up':>10}{'size / entropy':>16}")
    slowest = float("inf")
    for coder in ("range", "rans"):
        ours = time_ours(coder, prob, symbols, args.repeats)
        theirs = np.minimum(
            time_constriction(coder, prob, symbols, args.repeats, perfect=False),
            time_constriction(coder, prob, symbols, args.repeats, lazy=True),
        )
        for column, direction in enumerate(("encode", "decode")):
            speedup = theirs[column] / ours[column]
            slowest = min(slowest, speedup)
            print(
                f"{coder + ' ' + direction:14}{ours[column] * 1e3:9.1f}"
                f"{theirs[column] * 1e3:17.1f}{speedup:10.2f}{ours[2] / ideal_bytes:16.5f}"
            )
    return int(slowest < 1)


if __name__ == "__main__":
    sys.exit(main())
