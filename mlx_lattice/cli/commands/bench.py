"""Time relations, convolutions and MinkUNet18 on this device.

The input is a spherical shell of voxels. Beside each time stand the reference route and, for a
convolution, MLX's dense matmul of the same arithmetic. Those two run on a smaller shell where they
would be slow. With --tune it times the Metal shaders' tile sizes instead, and keeps the fastest
for this GPU.
"""

import argparse
from typing import Any

from rich.console import Console

_FULL_SIDE, _QUICK_SIDE = 128, 4
_SIDES = range(4, 513)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size",
        type=int,
        metavar="SIDE",
        help=f"the shell's diameter in voxels (default: {_FULL_SIDE}, which has 64,160 of them)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="time one run on a tiny shell, as a smoke test"
    )
    parser.add_argument(
        "--tune", action="store_true", help="try every tile size on this GPU and keep the fastest"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from mlx_lattice.backend.metal.launch import has_runner
    from mlx_lattice.cli import timing

    quick = args.quick or has_runner()
    side = (_QUICK_SIDE if quick else _FULL_SIDE) if args.size is None else args.size
    if side not in _SIDES:
        raise ValueError(f"--size is {side}; pass a diameter from {_SIDES[0]} to {_SIDES[-1]}.")
    return timing.tune(side, quick) if args.tune else timing.benchmark(side, quick)


def show(result: dict[str, Any], console: Console) -> None:
    from rich import box
    from rich.table import Table

    from mlx_lattice.cli.machine import show_machine

    show_machine(result["machine"], console)
    console.print("shell of {voxels:,} voxels, {pairs:,} pairs".format(**result["shell"]))
    headers, rows, notes = _tuning(result) if "tuned" in result else _timings(result)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
    if result["machine"]["emulated"]:
        notes.append("These are the emulator's times, which say nothing about a GPU.")
    console.print("\n".join(notes), soft_wrap=True)


_Report = tuple[list[str], list[list[str]], list[str]]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _timings(result: dict[str, Any]) -> _Report:
    voxels, published = result["shell"]["voxels"], result["published"]

    def cell(record: dict[str, Any] | None, key: str) -> str:
        if record is None or record[key] is None:
            return ""
        smaller = f" ({record['voxels']:,})" if record["voxels"] < voxels else ""
        return _number(record[key]) + smaller

    rows = [
        [
            row["workload"] + (f", {row['channels']}" if row["channels"] else ""),
            row["dtype"],
            cell(row, "ms"),
            cell(row, "gflops"),
            cell(row["matmul"], "gflops"),
            cell(row["reference"], "ms"),
        ]
        for row in result["results"]
    ]
    notes = [
        "Published for {channels} channels in {dtype} on {voxels:,} voxels: {ms} ms on an "
        "{hardware} ({source}).".format(**published),
    ]
    if any("(" in text for row in rows for text in row):
        notes.insert(0, "In brackets: the voxels of a smaller shell, used to save time.")
    if result["fell_back"]:
        notes.append("Some shaders fell back to the reference; run 'mlx-lattice doctor'.")
    headers = ["workload, channels", "dtype", "ms", "GFLOP/s", "matmul\nGFLOP/s", "reference\nms"]
    return headers, rows, notes


def _tuning(result: dict[str, Any]) -> _Report:
    rows = [
        [
            case["case"],
            "×".join(map(str, case["tile"])) if case["tile"] else "none works",
            _number(case["ms"]),
            _number(case["default_ms"]) or "fails",
        ]
        for case in result["tuned"]
    ]
    notes = [f"Kept in {result['path']}; delete it to return to the defaults."]
    if not result["ok"]:
        notes.append("Some shaders fail with every tile; run 'mlx-lattice doctor'.")
    return ["case", "tile", "ms", "default tile, ms"], rows, notes
