"""Count what MinkUNet18 asks of an Apple GPU in float16, where there is no clock to trust.

python -m benchmarks.metal_counts [--scans DIR] [--tiles]

The schedules come from the emulator. ``gpu/work.py`` turns them into work, ``gpu/instructions.py``
counts the instructions, and ``gpu/chips.py`` states the model behind the estimated times.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx import nn

from benchmarks.gpu import chips
from benchmarks.gpu.instructions import listing_of
from benchmarks.gpu.recording import Launch, Recording, record
from benchmarks.gpu.work import CONVOLUTIONS, PRODUCTS, Work, work_of
from benchmarks.scans import SCANS, add_scans_option
from mlx_lattice import SparseTensor, backend
from mlx_lattice.backend.cases import cube_map
from mlx_lattice.backend.metal import tiles
from mlx_lattice.cli import workloads
from mlx_lattice.models import MinkUNet18

TARGETS = {
    "Issued over useful work, forward": 1.15,
    "The same, worst 3³ layer": 1.17,
    "The same, weight gradients": 1.05,
    "The same, worst 3³ weight gradient": 1.05,
    "Partial sums of a step, MB": 150,
    "Other instructions for 64 of 8×8×8, inner step": 50,
    "Operations that fold batch norms": 0,
    "Dispatches spent on sorting": 65,
    "Read-backs": 5,
}
"""The most that the ``simdgroup_matrix`` kernels may count."""

GPUS = {"simdgroup": "m1", "tensor_ops": "m5"}
_OTHER_SWEEP = SCANS["outdoor"]._replace(file="nuscenes_sweep.pcd.bin")


class Passes(NamedTuple):
    """A forward pass in evaluation mode and a training step, each building its kernel maps."""

    forward: Recording
    step: Recording


def record_passes(network: nn.Module, coords: mx.array, gpu: str = "m1") -> Passes:
    network.set_dtype(mx.float16)
    feats = mx.ones((len(coords), 4), mx.float16)
    mx.eval(network.parameters(), feats)

    def scores() -> mx.array:
        return network(SparseTensor(coords, feats)).feats

    network.eval()
    forward = record(scores, gpu)
    network.train()
    return Passes(forward, record(nn.value_and_grad(network, lambda: scores().sum()), gpu))


def _named(recording: Recording, names: Sequence[str]) -> list[Launch]:
    return [launch for launch in recording.launches if launch.name in names]


def _total(launches: Iterable[Launch]) -> Work:
    return sum(map(work_of, launches), Work())


def _worst_cube(launches: Iterable[Launch]) -> float:
    return max(work_of(each).issued_over_useful for each in launches if each.given["volume"] == 27)


def counts_of(passes: Passes) -> dict[str, float]:
    """The figures that have `TARGETS`, and then the others."""
    forward, step = passes
    layers, gradients = _named(forward, CONVOLUTIONS), _named(step, ["weight_gradient"])
    work, learning = _total(layers), _total(gradients)
    partials = sum(each.given["partials"].nbytes for each in _named(step, ["sum_splits"]))
    per_step = 64 * 8**3 / work.issued
    figures = [
        work.issued_over_useful,
        _worst_cube(layers),
        learning.issued_over_useful,
        _worst_cube(gradients),
        partials / 1e6,
        work.in_steps * per_step,
        forward.folding_operations,
        max(forward.sort_dispatches, step.sort_dispatches),
        max(forward.read_backs, step.read_backs),
    ]
    return dict(zip(TARGETS, figures, strict=True)) | {
        "Other instructions, with those around the step": (work.in_steps + work.around_steps)
        * per_step,
        "Other instructions, weight gradient": learning.in_steps * 64 * 8**3 / learning.issued,
        "Most registers": max(listing_of(each.source).registers for each in _named(step, PRODUCTS)),
        "Forward: GB that the convolutions request": work.requested / 1e9,
        "Forward: GB through threadgroup memory": work.shared / 1e9,
        "Forward: GB that threadgroups fetch": work.fetched / 1e9,
        "Forward: GB from memory, all shaders": _total(forward.launches).from_memory / 1e9,
        "Step: GB from memory, all shaders": _total(step.launches).from_memory / 1e9,
        "Forward: shader launches": len(forward.launches),
        "Step: shader launches": len(step.launches),
        "Forward: submissions of features": len(forward.submitted),
    }


def _print_table(title: str, columns: dict[str, dict[str, Any]]) -> None:
    rows = dict.fromkeys(row for column in columns.values() for row in column)
    print(f"\n{title:48}", *(f"{name:>10}" for name in columns))
    for row in rows:
        cells = (column.get(row) for column in columns.values())
        print(f"{row:48}", *(" " * 10 if cell is None else f"{cell:10.4g}" for cell in cells))


def _estimates(recordings: dict[str, Recording]) -> dict[str, dict[str, float]]:
    """Milliseconds by recording and chip. The name of one on the tensor operations says so."""
    return {
        name: {
            chip_name: 1e3 * chips.seconds(recording, chip)
            for chip_name, chip in chips.CHIPS.items()
            if chip.has_accelerators or "tensor" not in name
        }
        for name, recording in recordings.items()
    }


def report_scan(name: str, coords: mx.array) -> list[str]:
    passes = {unit: record_passes(MinkUNet18(4, 20), coords, gpu) for unit, gpu in GPUS.items()}
    counts = {unit: counts_of(each) for unit, each in passes.items()}
    _print_table(f"{name}, {len(coords):,} rows", {"target": TARGETS} | counts)
    for index, title in enumerate(("forward", "training step")):
        recordings = {unit: each[index] for unit, each in passes.items()}
        _print_table(f"Estimated ms, {title}", _estimates(recordings))
    return [
        f"{name}: {figure} is {counts['simdgroup'][figure]:.4g}, over {target}"
        for figure, target in TARGETS.items()
        if counts["simdgroup"][figure] > target
    ]


def report_published_case() -> None:
    shell, recordings = workloads.Shell(128), {}
    feats, weight = mx.zeros((shell.voxels, 256), mx.float16), mx.zeros((256, 27, 256), mx.float16)
    for unit, gpu in GPUS.items():
        whole = record(lambda: backend.gather_gemm([feats], weight, shell.kernel_map()), gpu)
        recordings[unit] = Recording(_named(whole, [*CONVOLUTIONS, "arrange_floats"]))
    _print_table("Estimated ms, the shell at 256 channels", _estimates(recordings))


def report_tiles(coords: mx.array) -> None:
    index = backend.RowIndex(coords)
    kernel_map = cube_map(index, index)
    for name, case in tiles.CASES.items():
        work = workloads.product(case.operation, case.channels, case.dtype, kernel_map)
        columns: dict[str, dict[str, float]] = {}
        for tile in case.candidates:
            with tiles.override({name: tile}):
                (launch,) = _named(record(work.run, GPUS[case.unit]), PRODUCTS)
            done = work_of(launch)
            figures = {
                "issued": done.issued_over_useful,
                "B/FLOP": done.fetched / (2 * done.useful),
                "registers": listing_of(launch.source).registers,
            }
            for chip in ("M2 Pro", "M4 Pro") if case.unit == "simdgroup" else ("M5 Max",):
                figures[f"{chip} ms"] = 1e3 * chips.launch_seconds(launch, chips.CHIPS[chip])
            for figure, value in figures.items():
                columns.setdefault(figure, {})[str(tile)] = value
        _print_table(name, columns)


def _clouds(folder: Path | None) -> dict[str, mx.array]:
    scans = dict(SCANS)
    if folder is not None and (folder / _OTHER_SWEEP.file).is_file():
        scans["nuScenes"] = _OTHER_SWEEP
    return {name: mx.array(scan.voxels(folder)) for name, scan in scans.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_scans_option(parser)
    parser.add_argument(
        "--tiles", action="store_true", help="count each candidate tile on one 3³ layer instead"
    )
    options = parser.parse_args()

    clouds = _clouds(options.scans)
    if options.tiles:
        report_tiles(clouds["outdoor"])
        return 0
    misses = [miss for name, coords in clouds.items() for miss in report_scan(name, coords)]
    report_published_case()
    for miss in misses:
        print(f"MISSED {miss}")
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main())
