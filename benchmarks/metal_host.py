"""The time that Python spends on one MinkUNet18 pass of the Metal route, with no GPU work.

    python -m benchmarks.metal_host

A GPU waits for this, and it does not grow with the cloud. Coordinate shaders are emulated once and
their results replayed; feature shaders give lazy zeros, and nothing evaluates them.
"""

import time
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx import nn

from metal.emulator import emulated
from mlx_lattice import SparseTensor
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.metal.launch import set_runner
from mlx_lattice.cli.workloads import Shell
from mlx_lattice.models import MinkUNet18

REPEATS = 30


def host_seconds(step: Callable[[], Any]) -> tuple[float, int]:
    """The least CPU time of ``step`` on this thread, and its number of launches."""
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
    return min(times[1:]), launches


def main() -> None:
    network, coords = MinkUNet18(4, 20), Shell(4).coords * 3
    feats = mx.ones((len(coords), 4))
    mx.eval(network.parameters(), coords, feats)

    def loss() -> mx.array:
        return network(SparseTensor(coords, feats)).feats.sum()

    passes = {"forward": loss, "forward and backward": nn.value_and_grad(network, loss)}
    for name, step in passes.items():
        network.train(step is not loss)
        seconds, launches = host_seconds(step)
        print(f"MinkUNet18 {name}: {seconds * 1e3:.1f} ms of Python for {launches} launches")


if __name__ == "__main__":
    main()
