"""Time relations, convolutions and MinkUNet18 on this device.

The input is a spherical shell of voxels. A convolution is timed on each path that the device has,
and given as a share of MLX's dense matmul of the same arithmetic. The report is Markdown, to paste
into an issue. With --tune it times the Metal shaders' tile sizes instead, and keeps the fastest for
this GPU.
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
    from mlx_lattice.cli.machine import show_machine

    show_machine(result["machine"], console)
    headers, rows, notes = _tuning(result) if "tuned" in result else _timings(result)
    if result["machine"]["emulated"]:
        notes.append("These are the emulator's times, which say nothing about a GPU.")
    lines = ["", *_markdown(headers, rows), "", *(f"- {note}" for note in notes)]
    # A line that a narrow terminal has broken would no longer paste as a table.
    console.print("\n".join(lines), soft_wrap=True, markup=False, highlight=False)


def _markdown(headers: list[str], rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    cells = (headers, ["-" * width for width in widths], *rows)
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]


_Report = tuple[list[str], list[list[str]], list[str]]


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _size(shell: dict[str, int]) -> str:
    return "{voxels:,} voxels and {pairs:,} pairs".format(**shell)


def _published(result: dict[str, Any]) -> str:
    published = result["published"]
    same = ("workload", "channels", "dtype", "voxels")
    ours = [row for row in result["results"] if all(row[key] == published[key] for key in same)]
    here = " and ".join(f"{_number(row['ms'])} ms ({row['path']})" for row in ours)
    return (
        "Published for {channels} channels in {dtype} on {voxels:,} voxels: {ms} ms on an "
        "{hardware} ({source}).".format(**published)
    ) + (f" Here: {here}." if ours else "")


def _timings(result: dict[str, Any]) -> _Report:
    def cells(row: dict[str, Any]) -> list[str]:
        voxels = result["rough_shell" if row["rough"] else "shell"]["voxels"]

        def cell(record: dict[str, Any] | None, key: str) -> str:
            if record is None or record[key] is None:
                return ""
            smaller = f" ({record['voxels']:,})" if record["voxels"] < voxels else ""
            return _number(record[key]) + smaller

        name = row["workload"] + (f", {row['channels']}" if row["channels"] else "")
        return [
            name + ", rough" * row["rough"],
            row["dtype"],
            row["path"],
            cell(row, "ms"),
            cell(row, "gflops"),
            cell(row["matmul"], "gflops"),
            f"{row['share']:.2f}" if row["share"] else "",
            cell(row["reference"], "ms"),
        ]

    rows = list(map(cells, result["results"]))
    notes = [
        f"The shell has {_size(result['shell'])}; the rough one, {_size(result['rough_shell'])}.",
        "matmul is the GFLOP/s of mx.matmul, and share is ours over that.",
        _published(result),
    ]
    if any("(" in text for row in rows for text in row):
        notes.append("In brackets: the voxels of a smaller shell, used to save time.")
    if result["fell_back"]:
        notes.append("Some shaders failed their check and gave way; run 'mlx-lattice doctor'.")
    headers = ["workload, channels", "dtype", "path", "ms", "GFLOP/s", "matmul", "share"]
    return [*headers, "reference, ms"], rows, notes


def _tuning(result: dict[str, Any]) -> _Report:
    rows = [
        [
            case["case"],
            case["name"] or "none works",
            _number(case["ms"]),
            _number(case["default_ms"]) or "fails",
        ]
        for case in result["tuned"]
    ]
    notes = [f"Timed on a rough shell of {_size(result['shell'])}."]
    notes += [f"Kept in {result['path']}; delete it to return to the defaults."]
    if not result["ok"]:
        notes.append("Some shaders fail with every tile; run 'mlx-lattice doctor'.")
    return ["case", "tile", "ms", "default tile, ms"], rows, notes
