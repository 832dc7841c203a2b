"""The time that Python spends on one MinkUNet18 pass of the Metal route, with no GPU work.

    python -m benchmarks.metal_host [--against CHECKOUT]

It hardly grows with the cloud. Coordinate shaders are emulated once and their results replayed;
feature shaders give lazy zeros. With --against, the same is timed in another built checkout, in
turns, and the result is our share of its time.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn

# Only what the first release has too, since --against runs this file there.
from metal.emulator import emulated
from mlx_lattice import SparseTensor
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.metal.launch import set_runner
from mlx_lattice.models import MinkUNet18

REPEATS, TURNS = 30, 3
MOST_OF_THE_FIRST_RELEASES = 0.5


def host_seconds(step: Callable[[], Any], reset: Callable[[], Any]) -> float:
    """The least CPU time of ``step`` on this thread. ``reset`` runs after each, untimed."""
    recorded: dict[int, list[mx.array]] = {}
    launches = 0

    def replay(kernel: Any, **arguments: Any) -> list[mx.array]:
        nonlocal launches
        launches += 1
        shapes, dtypes = arguments["output_shapes"], arguments["output_dtypes"]
        if mx.issubdtype(dtypes[0], mx.floating):
            return list(map(mx.zeros, shapes, dtypes))
        if launches not in recorded:
            recorded[launches] = emulator(kernel, **arguments)
        return recorded[launches]

    times = []
    with emulated(checked=False), selfcheck.disabled():
        emulator: Any = set_runner(replay)
        for _ in range(1 + REPEATS):
            launches, start = 0, time.thread_time()
            step()
            times.append(time.thread_time() - start)
            reset()
    return min(times[1:])


def measure() -> dict[str, float]:
    """Milliseconds for each kind of pass."""
    cells = np.argwhere(np.ones((1, 4, 4, 2), np.int32)) * 3
    network, coords = MinkUNet18(4, 20), mx.array(cells, mx.int32)
    feats, state = mx.ones((len(coords), 4)), network.parameters()
    mx.eval(state, coords, feats)

    def loss() -> mx.array:
        return network(SparseTensor(coords, feats)).feats.sum()

    times = {}
    for name, step in {"forward": loss, "training step": nn.value_and_grad(network, loss)}.items():
        network.train(step is not loss)
        # Running statistics that nobody evaluates would keep the graph of every step alive.
        times[name] = 1e3 * host_seconds(step, lambda: network.update(state))
    return times


def measure_in(checkout: Path) -> dict[str, float]:
    variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    command = [sys.executable, "-P", __file__, "--json"]
    return json.loads(subprocess.check_output(command, env=variables))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="that of release 1.0.0")
    parser.add_argument("--json", action="store_true", help="print the milliseconds as JSON")
    options = parser.parse_args()
    if options.against is None:
        times = measure()
        lines = (f"MinkUNet18 {name}: {ms:.1f} ms of Python" for name, ms in times.items())
        print(json.dumps(times) if options.json else "\n".join(lines))
        return 0

    checkouts = (Path(__file__).parents[1], options.against)
    turns = [list(map(measure_in, checkouts)) for _ in range(TURNS)]
    misses = 0
    for name in turns[0][0]:
        ours, theirs = (min(turn[side][name] for turn in turns) for side in (0, 1))
        is_missed = ours > MOST_OF_THE_FIRST_RELEASES * theirs
        misses += is_missed
        print(
            f"{'MISSED ' * is_missed}MinkUNet18 {name}: {ours:.1f} ms of Python against "
            f"{theirs:.1f}, a share of {ours / theirs:.2f} (target {MOST_OF_THE_FIRST_RELEASES})"
        )
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
