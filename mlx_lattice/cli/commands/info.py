"""Show what a point cloud holds.

Prints its fields, classes and bounds, and its voxels and their neighbours at a few voxel sizes.
A sparse convolution does well where a voxel has about 8 of its 27 neighbours.

  mlx-lattice info scan.laz
"""

import argparse
from typing import Any

from rich.console import Console
from rich.table import Table

from mlx_lattice import segmentation
from mlx_lattice.cli.commands import _segmentation as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a point cloud")
    parser.add_argument(
        "--voxel-size",
        type=float,
        nargs="+",
        action="extend",
        metavar="SIZE",
        help="where to count voxels (default: four sizes around the suggested one)",
    )
    shared.add_columns_option(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    facts = segmentation.describe(args.file, args.voxel_size, columns=args.columns)
    return {"file": args.file, **facts}


def show(result: dict[str, Any], console: Console) -> None:
    facts = Table.grid(padding=(0, 2))
    dropped = f", and {result['dropped']:,} dropped as not finite" if result["dropped"] else ""
    facts.add_row("points", f"{result['points']:,}{dropped}")
    facts.add_row("fields", ", ".join(f"{k} ({v})" for k, v in result["fields"].items()) or "none")
    if result["classes"]:
        counts = "; ".join(f"{value}: {count:,}" for value, count in result["classes"].items())
        facts.add_row("classes", f"{counts} (in '{result['label_field']}')")
    if result["units"]:
        facts.add_row("units", "{} across, {} up".format(*result["units"]))
    if result["bounds"]:
        spans = zip("xyz", result["bounds"]["min"], result["bounds"]["max"], strict=True)
        facts.add_row("bounds", "\n".join(f"{a} {low:.3f} to {high:.3f}" for a, low, high in spans))
    console.print(facts)
    if not result["voxels"]:
        return
    table = Table(box=None, pad_edge=False)
    for heading in ("voxel size", "voxels", "points a voxel", "neighbours of 27"):
        table.add_column(heading, justify="right")
    for row in result["voxels"]:
        means = (f"{row[key]:.2f}" for key in ("points_per_voxel", "neighbours"))
        table.add_row(f"{row['voxel_size']:g}", f"{row['voxels']:,}", *means)
    console.print("", table)
    if result["voxel_sample_points"] < result["points"]:
        console.print(f"Counted in one patch of {result['voxel_sample_points']:,} points.")
    console.print(f"'train' would choose a voxel size of {result['suggested_voxel_size']:g}.")
