"""What the CPU benchmarks share: the options, the clock, the matmul limit and the report."""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import rich.console
import rich.table

import mlx_lattice
from benchmarks.matmul import matmul_meter
from benchmarks.process import in_fresh_process
from benchmarks.scans import SCANS, add_scans_option
from mlx_lattice import SparseTensor, backend
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.kernel import KernelSpec
from mlx_lattice.engine.output_rows import link

THREADS_VARIABLE = "MLX_LATTICE_NUM_THREADS"
SHARE_OF_LIMIT = "of the matmul limit"

Work = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """The sizes of a workload, and whether relations, arithmetic, memory or Python bound it."""

    scan: str
    rows: int
    edges: int
    volume: int | str
    channels: int | str
    bound: str
    dtype: str = "float32"


@dataclass(frozen=True)
class Result:
    """A ratio, and the target that it must reach, or stay under if ``is_ceiling``."""

    work: str
    case: Case
    measured: str
    ratio: float
    against: str
    target: float | None = None
    is_ceiling: bool = False

    @property
    def is_missed(self) -> bool:
        if self.target is None:
            return False
        return self.ratio > self.target if self.is_ceiling else self.ratio < self.target

    @property
    def bound(self) -> str:
        return "" if self.target is None else f"{'≤' if self.is_ceiling else '≥'} {self.target:g}"


class Timing(NamedTuple):
    """Seconds."""

    best: float
    median: float


class Rounds(NamedTuple):
    """A work's seconds in each round, and the matmul's FLOP/s before and after each."""

    seconds: list[float]
    rates: list[float]

    @property
    def timing(self) -> Timing:
        return Timing(min(self.seconds), statistics.median(self.seconds))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.1 else f"{seconds * 1e3:.0f} ms"


def seconds_of(work: Work) -> float:
    start = time.perf_counter()
    mx.eval(work())
    return time.perf_counter() - start


def time_beside_matmul(work: Work, rounds: int, calls: int = 1) -> Rounds:
    """Alternate the work, after a warm-up, with the matmul. A round is its calls' median."""
    facts = mlx_lattice.backend_info()
    with matmul_meter(facts["threads"], facts["isa"]) as rate:
        mx.eval(work())
        timed = Rounds([], [rate()])
        for _ in range(rounds):
            timed.seconds.append(statistics.median(seconds_of(work) for _ in range(calls)))
            timed.rates.append(rate())
    return timed


def time_together(works: Sequence[Work], repeats: int) -> list[Timing]:
    """Evaluate each result in turn, after one warm-up, so that all meet the same disturbances."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(repeats + 1):
        for work, own in zip(works, times, strict=True):
            own.append(seconds_of(work))
    return [Timing(min(own[1:]), statistics.median(own[1:])) for own in times]


def random_features(rows: int, channels: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    values = mx.array(np.random.default_rng(1).standard_normal((rows, channels), np.float32))
    values = values.astype(dtype)
    mx.eval(values)
    return values


def random_tensor(coords: np.ndarray, channels: int, dtype: mx.Dtype = mx.float32) -> SparseTensor:
    counts = np.bincount(coords[:, 0]).tolist()
    feats = random_features(len(coords), channels, dtype)
    return SparseTensor(mx.array(coords), feats, batch_counts=counts)


def submanifold_map(x: SparseTensor, size: int = 3) -> backend.KernelMap:
    return link(layout_of(x), KernelSpec(size), "submanifold")[1]


def count_edges(coords: np.ndarray, size: int = 3) -> int:
    table = backend.neighbor_table(submanifold_map(random_tensor(coords, 1), size))
    return int(np.count_nonzero(np.asarray(table) >= 0))


class Bench:
    """One run's settings and inputs."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.threads: int = options.threads
        self.repeats: int = options.repeats
        self.matmul_rates: list[float] = []

    @functools.cached_property
    def scans(self) -> dict[str, np.ndarray]:
        """Each scan's voxels."""
        return {name: SCANS[name].voxels(self.options.scans) for name in self.options.only}

    def time(self, work: Work, scale: int = 1) -> Timing:
        return time_together([work], scale * self.repeats)[0]

    def of_limit(
        self, work: str, case: Case, flops: float, rounds: Rounds, target: float | None
    ) -> Result:
        """The median, over the rounds, of the work's speed over that of the matmul beside it."""
        self.matmul_rates += rounds.rates
        pairs = zip(rounds.seconds, itertools.pairwise(rounds.rates), strict=True)
        share = statistics.median(
            flops / seconds / statistics.mean(rates) for seconds, rates in pairs
        )
        return Result(work, case, milliseconds(rounds.timing.median), share, SHARE_OF_LIMIT, target)

    def saved(self, coords: np.ndarray) -> str:
        path = self.folder / "coords.npy"
        np.save(path, coords)
        return str(path)

    def spconv(self, coords: np.ndarray, stage: str, repeats: int) -> dict[str, float] | None:
        """spconv's seconds and peak RSS for one stage; None if it is not installed."""
        if not has_spconv():
            return None
        environment = {**os.environ, "OMP_NUM_THREADS": str(self.threads)}
        arguments = (self.saved(coords), stage, repeats)
        return in_fresh_process(
            "benchmarks.spconv_peer", "measure", *arguments, environment=environment
        )


@functools.cache
def has_spconv() -> bool:
    is_installed = all(map(importlib.util.find_spec, ("spconv", "torch")))
    if not is_installed:
        print("Nothing is compared with spconv; pip install torch spconv", file=sys.stderr)
    return is_installed


def faster_than_spconv(work: str, case: Case, ours: Timing, peer: float, target: float) -> Result:
    measured = f"{milliseconds(ours.median)} against {milliseconds(peer)}"
    return Result(work, case, measured, peer / ours.median, "× spconv's speed", target)


def _print_report(results: Sequence[Result], facts: Mapping[str, Any]) -> None:
    sizes = [field.name for field in dataclasses.fields(Case)]
    engine = ["route", "isa", "threads"]
    table = rich.table.Table("work", *sizes, *engine, "measured", "ratio", "target", box=None)
    for result in results:
        cells = [*dataclasses.astuple(result.case), *(facts.get(name, "") for name in engine)]
        verdict = result.bound + " MISSED" * result.is_missed
        ratio = f"{result.ratio:.2f} {result.against}"
        table.add_row(result.work, *map(str, cells), result.measured, ratio, verdict)
    rich.console.Console(width=240, markup=False).print(table)
    print(f"Scans: {facts['scans']}.")
    if "matmul_gflops" in facts:
        low, median, high = facts["matmul_gflops"]
        print(f"The matmul ran at {low:.0f} to {high:.0f} GFLOP/s, with a median of {median:.0f}.")


def main(description: str | None, suites: Iterable[Callable[[Bench], Iterable[Result]]]) -> int:
    """Run the suites and print their report. The status is 1 if a target is missed."""
    parser = argparse.ArgumentParser(description=description)
    add_scans_option(parser)
    by_name = {suite.__name__: suite for suite in suites}
    parser.add_argument("--suites", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--only", nargs="+", choices=SCANS, default=list(SCANS), help="which scans")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the report here")
    options = parser.parse_args()
    os.environ[THREADS_VARIABLE] = str(options.threads)
    mx.set_default_device(mx.Device(mx.cpu))

    results: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        for name in options.suites:
            print(f"Timing {name}...", file=sys.stderr)
            results += by_name[name](bench)
    facts = mlx_lattice.backend_info() | {"scans": str(options.scans or "generated")}
    if bench.matmul_rates:
        facts["matmul_gflops"] = (np.percentile(bench.matmul_rates, (0, 50, 100)) / 1e9).tolist()
    _print_report(results, facts)
    if options.json:
        rows = list(map(dataclasses.asdict, results))
        options.json.write_text(json.dumps(facts | {"results": rows}, indent=1))
    return int(any(result.is_missed for result in results))
