"""Show what point clouds or a model hold.

For a cloud, prints its fields, classes and bounds, and its voxels and their neighbours at a few
voxel sizes. A sparse convolution does well where a voxel has about 8 of its 27 neighbours. Several
clouds get a line each. For a model, prints its classes, its training data and its input channels.

  mlx-lattice info scan.laz
  mlx-lattice info tiles/
  mlx-lattice info model/
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from mlx_lattice import io, segmentation
from mlx_lattice._util.folders import CONFIG, GRAPH, WEIGHTS
from mlx_lattice.cli.commands import _reports, _segmentation as shared
from mlx_lattice.io.companions import scene_in
from mlx_lattice.segmentation.data.labels import standard_class_names
from mlx_lattice.segmentation.data.likeness import in_words
from mlx_lattice.segmentation.inference.outputs import relative_names
from mlx_lattice.segmentation.model_folder import CHECKPOINT, describe_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="PATH", nargs="+", help="point clouds, folders of them, or a model folder"
    )
    parser.add_argument(
        "--voxel-size",
        type=float,
        nargs="+",
        action="extend",
        metavar="SIZE",
        help="where to count voxels (default: four sizes around the suggested one)",
    )
    shared.add_columns_option(parser)


def _is_model(path: str) -> bool:
    if Path(path, GRAPH).exists():
        raise ValueError(f"{path} is an artifact; 'mlx-lattice inspect' shows what it holds.")
    has_weights = Path(path, CONFIG).exists() and Path(path, WEIGHTS).exists()
    return has_weights or Path(path, CHECKPOINT).exists()


def _describe_cloud(path: Path, voxel_sizes: list[float] | None) -> dict[str, Any]:
    facts = segmentation.describe(path, voxel_sizes)
    usual = standard_class_names(facts["label_field"], {}).items()
    names = {str(value): name for value, name in usual if str(value) in facts["classes"]}
    return {"file": str(path), **facts, "class_names": names}


def run(args: argparse.Namespace) -> dict[str, Any]:
    first, *others = args.file
    if models := list(filter(_is_model, args.file)):
        if others:
            raise ValueError(f"{models[0]} is a model folder; give it by itself.")
        return {"model": first, **describe_model(segmentation.load_model(first))}
    paths = io.find_point_files(args.file, columns=args.columns)
    files = [_describe_cloud(path, args.voxel_size) for path in paths]
    if not others and (not Path(first).is_dir() or scene_in(Path(first))):
        return files[0]
    classes = sum((Counter(file["classes"]) for file in files), Counter())
    return {
        "points": sum(file["points"] for file in files),
        "classes": dict(sorted(classes.items(), key=lambda item: (len(item[0]), item[0]))),
        "class_names": {c: name for file in files for c, name in file["class_names"].items()},
        "files": files,
    }


def show(result: dict[str, Any], console: Console) -> None:
    if "model" in result:
        _show_model(result, console)
    elif "files" in result:
        _show_clouds(result, console)
    else:
        _show_cloud(result, console)


def _show_model(result: dict[str, Any], console: Console) -> None:
    facts, labels = Table.grid(padding=(0, 2)), result["labels"]
    packing = "".join(f", packed to {bits} bits" for bits in result["bits"])
    size = f"{result['weight_bytes'] / 1e6:.2f} MB{packing}"
    facts.add_row("network", f"{result['architecture']['name']}, {size}")
    facts.add_row("voxel size", f"{result['voxel_size']:g} ({result['unit']})")
    titles = [_reports.class_title(str(value), result) for value in result["classes"]]
    facts.add_row("outputs", "; ".join(titles))
    rows = {
        "merged": " ".join(f"{old}={new}" for old, new in labels["class_map"].items()),
        "ignored": " ".join(map(str, labels["ignore"])),
        "noise": " ".join(map(str, result["noise"] or ())),
        "training data": "\n".join(in_words(result["training_data"], result["unit"])),
    }
    for heading in filter(rows.get, rows):
        facts.add_row(heading, rows[heading])
    console.print(facts, "")
    channels = [
        (c["name"], c["value"], f"{c['offset']:.4g}", f"{c['scale']:.4g}")
        for c in result["channels"]
    ]
    _reports.show_table(console, ("input channel", "value", "offset", "scale"), channels)
    console.print(
        "A point lies in voxel floor(xyz / voxel size). Its features are (value - offset) / scale, "
        "and a voxel's are their means. In Python, load_model(MODEL).scene(FILE).read() gives the "
        "points and their features."
    )


def _show_clouds(result: dict[str, Any], console: Console) -> None:
    files, rows = result["files"], []
    for name, file in zip(relative_names([file["file"] for file in files]), files, strict=True):
        corners = zip(*(file["bounds"] or {"min": [0], "max": [0]}).values(), strict=True)
        extent = " x ".join(f"{high - low:,.0f}" for low, high in corners)
        voxel_size = f"{file['suggested_voxel_size'] or 0:g}"
        rows.append(
            (str(name), f"{file['points']:,}", extent, voxel_size, " ".join(file["classes"]))
        )
    _reports.show_table(console, ("file", "points", "extent", "voxel size", "classes"), rows)
    console.print(f"\n{result['points']:,} points in {len(files)} file{'s' * (len(files) > 1)}.")
    _reports.show_counts({**result, "class_counts": result["classes"]}, result, console)
    held = Counter(name for file in files for name in file["fields"])
    if some := [name for name, count in held.items() if count < len(files)]:
        console.print(f"Only some of the files have {', '.join(some)}.")
    if len(units := {file["units"][0] for file in files if file["units"]}) > 1:
        console.print(f"The files have different length units: {', '.join(sorted(units))}.")


def _show_cloud(result: dict[str, Any], console: Console) -> None:
    facts = Table.grid(padding=(0, 2))
    dropped = f", and {result['dropped']:,} dropped as not finite" if result["dropped"] else ""
    facts.add_row("points", f"{result['points']:,}{dropped}")
    facts.add_row("fields", ", ".join(f"{k} ({v})" for k, v in result["fields"].items()) or "none")
    if result["classes"]:
        counts = "; ".join(
            f"{_reports.class_title(c, result)}: {n:,}" for c, n in result["classes"].items()
        )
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
