"""Times relations, convolutions and MinkUNet18 on the route in use, and tunes the Metal tiles."""

import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_lattice._util.progress import progress_bar
from mlx_lattice.backend import current_route, using_route
from mlx_lattice.backend.metal import selfcheck, tiles, tuning
from mlx_lattice.backend.metal.matrix_unit import at_most, matrix_unit, units
from mlx_lattice.cli import workloads
from mlx_lattice.cli.machine import describe_machine
from mlx_lattice.cli.workloads import Shell, Work, Workload

_PUBLISHED = {
    "workload": "convolution 3³",
    "channels": 256,
    "dtype": "float16",
    "voxels": 64160,
    "ms": 19.6,
    "hardware": "Apple M4 Pro",
    "source": "mtlgemm, by its author's own timing",
}
_SMALLEST_SIDE = 8
_MAX_RUNS = 25
# A smaller gain than this over the default tile is taken for noise.
_REAL_GAIN = 0.02

Record = dict[str, Any]


@dataclass(frozen=True)
class _Clock:
    """Spends about ``seconds`` on each timing."""

    seconds: float

    def time(self, work: Work) -> float:
        """The median seconds of a run, after one that compiles and fills the caches."""
        mx.eval(work.run())
        times: list[float] = []
        while not times or (sum(times) < self.seconds and len(times) < _MAX_RUNS):
            start = time.perf_counter()
            mx.eval(work.run())
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def measure(self, build: Callable[[Shell], Work], shell: Shell) -> Record:
        work = build(shell)
        seconds = self.time(work)
        gflops = work.flops / seconds / 1e9 if work.flops else None
        return {"voxels": shell.voxels, "ms": 1e3 * seconds, "gflops": gflops}

    def measure_within(self, build: Callable[[Shell], Work], shell: Shell) -> Record:
        """As `measure`, on the largest shell up to this one whose run takes about ``seconds``."""
        side, tried = shell.side, min(shell.side, _SMALLEST_SIDE)
        while True:
            record = _Clock(0).measure(build, Shell(tried, shell.rough))
            # Twice the side has four times the voxels.
            if tried == side or 4e-3 * record["ms"] > self.seconds:
                break
            tried = min(side, 2 * tried)
        is_noisy = 2e-3 * record["ms"] < self.seconds and tried == side
        return self.measure(build, shell) if is_noisy else record


def _clock(quick: bool) -> _Clock:
    return _Clock(0 if quick else 0.4)


def benchmark(side: int, quick: bool) -> Record:
    """Time every workload on the shells of this side, and on each path that it can take."""
    clock, on_metal = _clock(quick), current_route().name == "metal"
    results: list[Record] = []
    shells = {rough: Shell(side, rough) for rough in (False, True)}
    chosen = [each for each in workloads.WORKLOADS if on_metal or not each.only_on_metal]
    with progress_bar(enabled=sys.stderr.isatty()) as bar:
        task = bar.add_task("timing", total=len(chosen), status="")
        for workload in chosen:
            bar.update(task, status=workload.name)
            results += _compare(workload, clock, shells[workload.rough])
            bar.advance(task)
    return {
        "machine": describe_machine(),
        "shell": shells[False].describe(),
        "rough_shell": shells[True].describe(),
        "results": results,
        "published": _PUBLISHED,
        "fell_back": sorted(selfcheck.failures()),
    }


def _compare(workload: Workload, clock: _Clock, shell: Shell) -> Iterator[Record]:
    route = current_route().name
    # A GPU earns the time for a comparison at the full size.
    patient = _Clock(clock.seconds * (5 if mx.default_device() == mx.gpu else 1))
    with using_route("reference"):
        reference = patient.measure_within(workload.build, shell)
    matmul = workload.dense and patient.measure_within(workload.dense, shell)
    multiplies = route == "metal" and workload.dtype != "int32"
    dtype = getattr(mx, workload.dtype)
    for unit in units(dtype if multiplies else mx.float32):
        mx.clear_cache()
        with at_most(unit):
            ours = reference if route == "reference" else clock.measure(workload.build, shell)
            # A unit that has failed its check has given way by now.
            path = matrix_unit(dtype) if multiplies else route
        yield {
            "workload": workload.name,
            "channels": workload.channels,
            "dtype": workload.dtype,
            "rough": workload.rough,
            "path": path,
            **ours,
            "share": matmul and ours["gflops"] / matmul["gflops"],
            "matmul": matmul,
            "reference": reference,
        }


def tune(side: int, quick: bool) -> Record:
    """Time every candidate tile on a rough shell of this side, and store the fastest."""
    route = current_route().name
    if route != "metal":
        raise ValueError(
            f"--tune chooses tiles for the Metal shaders, but the route in use is {route!r}, "
            "which has nothing to tune; run it on a Mac's GPU, or leave out --tune."
        )
    clock, shell, cases = _Clock(_clock(quick).seconds / 2), Shell(side, rough=True), []
    usable = {name: case for name, case in tiles.CASES.items() if case.unit in units(case.dtype)}
    with progress_bar(enabled=sys.stderr.isatty()) as bar:
        task = bar.add_task("tuning", total=len(usable), status="")
        for name, case in usable.items():
            bar.update(task, status=name)
            work = workloads.product(case.operation, case.channels, case.dtype, shell.kernel_map())
            time_tile = partial(_time_tile, clock, work, name)
            cases.append(_choose(name, {tile: time_tile(tile) for tile in case.candidates}))
            bar.advance(task)
    path = tuning.store_tiles({case["case"]: case["tile"] for case in cases if case["tile"]})
    return {
        "ok": all(case["tile"] for case in cases),
        "machine": describe_machine(),
        "shell": shell.describe(),
        "tuned": cases,
        "path": str(path),
    }


def _time_tile(clock: _Clock, work: Work, case: str, tile: tiles.Tile) -> float | None:
    """Milliseconds, or None for a tile that fails on this GPU and so would time the reference."""
    selfcheck.forget()
    ignored = warnings.catch_warnings(action="ignore", category=selfcheck.ShaderWarning)
    with ignored, at_most(tiles.CASES[case].unit), tiles.override({case: tile}):
        seconds = clock.time(work)
    return None if selfcheck.failures() else 1e3 * seconds


def _choose(case: str, times: dict[tiles.Tile, float | None]) -> Record:
    default = next(iter(times))
    handicapped = {
        tile: ms * (1 - _REAL_GAIN if tile == default else 1)
        for tile, ms in times.items()
        if ms is not None
    }
    best = min(handicapped, key=handicapped.__getitem__, default=None)
    return {
        "case": case,
        "tile": best,
        "name": best and str(best),
        "ms": best and times[best],
        "default_ms": times[default],
        "candidates": [{"tile": tile, "ms": ms} for tile, ms in times.items()],
    }
