"""MinkUNet18 as an artifact against the module that it was exported from.

Run ``python -m benchmarks.artifact``. Every call gets fresh arrays, so both sides build all their
relations.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn

from benchmarks import harness
from benchmarks.cpu.network import network_case
from benchmarks.harness import Bench, Result, milliseconds
from mlx_lattice import SparseTensor, artifact
from mlx_lattice.models import MinkUNet18

TARGET = 1.1


def _on_a_copy(network: Callable[[SparseTensor], Any], x: SparseTensor) -> mx.array:
    return network(SparseTensor(mx.array(x.coords), x.feats)).feats


def exported(bench: Bench) -> Iterator[Result]:
    """The artifact's time over the module's, with float32 and with 4-bit weights."""
    for scan, coords in bench.scans.items():
        x, model = harness.random_tensor(coords, 4), MinkUNet18(4, 20).eval()
        for weights in ("float32", "int4"):
            if weights == "int4":
                mlx.nn.quantize(model, bits=4)
            start = time.perf_counter()
            artifact.export_lattice_artifact(model, x, bench.folder / weights)
            saved = time.perf_counter()
            program = artifact.load_lattice_program(bench.folder / weights)
            setup = f"export {saved - start:.1f} s, load {time.perf_counter() - saved:.2f} s"
            works = [functools.partial(_on_a_copy, each, x) for each in (program, model)]
            ours, module = harness.time_together(works, bench.repeats)
            case = network_case(scan, coords, weights)
            measured = f"{milliseconds(ours.best)}; {setup}"
            ratio = ours.best / module.best
            yield Result(
                "MinkUNet18 artifact", case, measured, ratio, "× the module's time", TARGET, True
            )


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, [exported]))
