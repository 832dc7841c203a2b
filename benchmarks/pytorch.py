"""U-Nets that are written in PyTorch for spconv, on `mlx_lattice.torch` and on spconv itself.

Both sides run the same program, each in a process of its own.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result
from benchmarks.process import in_fresh_process

NETWORKS = {"narrow": "4-64", "MinkUNet18": "4-384"}
STEPS, MEMORY_ROWS = 500, 5000


def _run(bench: Bench, function: str, *arguments: Any) -> Any:
    environment = {**os.environ, "OMP_NUM_THREADS": str(bench.threads)}
    return in_fresh_process(
        "benchmarks.pytorch_networks", function, *arguments, environment=environment
    )


def _against_spconv(bench: Bench, network: str, stage: str, target: float) -> Iterator[Result]:
    for scan, coords in bench.scans.items() if harness.has_spconv() else ():
        arguments = (bench.saved(coords), network, stage, bench.repeats)
        ours, peer = (_run(bench, "seconds", is_ours, *arguments) for is_ours in (True, False))
        edges = harness.count_edges(coords)
        case = Case(scan, len(coords), edges, "1-125", NETWORKS[network], "arithmetic")
        timing = harness.Timing(ours, ours)
        yield harness.faster_than_spconv(f"{network}, {stage}", case, timing, peer, target)


def narrow(bench: Bench) -> Iterator[Result]:
    yield from _against_spconv(bench, "narrow", "forward", 2)
    yield from _against_spconv(bench, "narrow", "training", 1.5)


def forward(bench: Bench) -> Iterator[Result]:
    return _against_spconv(bench, "MinkUNet18", "forward", 2)


def training(bench: Bench) -> Iterator[Result]:
    return _against_spconv(bench, "MinkUNet18", "training", 1.5)


def memory(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        early, late = _run(bench, "peaks", bench.saved(coords), MEMORY_ROWS, STEPS)
        case = Case(scan, MEMORY_ROWS, 0, "8-27", NETWORKS["narrow"], "memory")
        against = f"× the peak after {STEPS // 5} steps ({early / 1e6:.0f} MB)"
        work = f"narrow, {STEPS} steps on new clouds"
        yield Result(work, case, f"{late / 1e6:.0f} MB", late / early, against, 1.03, True)


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, [narrow, forward, training, memory]))
