"""Options and tables that the segmentation commands share."""

import argparse
import math
import re
from dataclasses import replace
from typing import Any

import mlx.core as mx
from rich.console import Console
from rich.table import Table

from mlx_lattice.segmentation import SegmentationModel, Tiling, load_model

# For an option that takes several values, and may be repeated.
MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def memory_size(text: str) -> int:
    """Bytes in a size such as ``2GB``, ``1.5g`` or ``800MiB``.

    A bare number is megabytes, unless it is so large that it can only be bytes.
    """
    match = re.fullmatch(r"(\d*\.?\d+)\s*(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if match:
        number, prefix, binary, is_bytes = match.groups()
        power = " kmgt".index(prefix or (" " if is_bytes or float(number) >= 1e6 else "m"))
        if 1 <= (size := float(number) * (1024 if binary else 1000) ** power) < math.inf:
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is no amount of memory; write 800MB or 2GB")


def words(values: list[str]) -> list[str]:
    """The items of an option, whether commas or spaces separate them."""
    return [word.strip() for value in values for word in value.split(",") if word.strip()]


def class_number(text: str, option: str) -> int:
    """A class as typed in ``option``."""
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{option} takes whole numbers as classes, not {text!r}.") from None


def pairs(values: list[str], option: str, example: str) -> dict[int, str]:
    """Items written ``CLASS=VALUE``, with ``:`` or ``->`` too. ``3,4=5`` is ``3=5 4=5``."""
    found: dict[int, str] = {}
    for text in values:
        # Items also end at a space before the next class, when they are quoted as one.
        items = words(re.split(r"\s(?=-?\d+\s*(?:[=:]|->))", text))
        waiting: list[str] = []
        for item in items:
            key, *value = map(str.strip, re.split("[=:]|->", item, maxsplit=1))
            waiting.append(key)
            while value and waiting:
                number = class_number(waiting.pop(), option)
                if found.setdefault(number, value[0]) != value[0]:
                    raise ValueError(f"{option} gives class {number} two values; keep one.")
        if waiting:
            raise ValueError(f"{option} has {text!r}; write pairs such as {example}.")
    return found


def add_columns_option(parser: Any) -> None:
    """The option that names the columns of files that do not."""
    parser.add_argument(
        "--columns",
        metavar="NAMES",
        help="the columns of .bin files, .npy arrays and tables, such as x,y,z,red,green,blue",
    )


def add_label_options(parser: Any, default: str) -> None:
    """The options that say how true classes are read. ``default`` describes the field."""
    parser.add_argument(
        "--label-field", metavar="NAME", help=f"the field of true classes (default: {default})"
    )
    parser.add_argument(
        "--ignore-label",
        metavar="CLASS",
        help="classes to leave out; negative ones and withheld points always are",
        **MANY,
    )
    parser.add_argument(
        "--class-map",
        metavar="FROM=TO",
        help="merge or renumber classes: 3=5 4=5, or 3,4=5",
        **MANY,
    )


def label_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as arguments of ``LabelScheme``."""
    options: dict[str, Any] = {"field": args.label_field} if args.label_field else {}
    if args.ignore_label:
        options["ignore"] = [class_number(w, "--ignore-label") for w in words(args.ignore_label)]
    if args.class_map:
        mapped = pairs(args.class_map, "--class-map", "3=5 4=5").items()
        options["class_map"] = {old: class_number(new, "--class-map") for old, new in mapped}
    return options


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    """The arguments that ``segment`` and ``evaluate`` share."""
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("files", metavar="FILE", nargs="+", help="point clouds, or folders of them")
    parser.add_argument(
        "--memory",
        type=memory_size,
        metavar="SIZE",
        default=Tiling().memory,
        help="cut large clouds into tiles to stay under this, such as 800MB or 4GB; a bare number "
        "is MB, or from a million up bytes (default: 1.5GB)",
    )
    parser.add_argument(
        "--halo",
        type=int,
        metavar="VOXELS",
        help="context around each tile; less is faster (default: the receptive field, with "
        "which tiling changes no result)",
    )
    parser.add_argument(
        "--convert-units",
        action="store_true",
        help="scale a LAS file that declares another length unit than the model's",
    )
    add_columns_option(parser)
    add_label_options(parser, "the model's")


def inference_arguments(args: argparse.Namespace) -> tuple[SegmentationModel, dict[str, Any]]:
    """The model, and the keywords that ``segment_files`` and ``evaluate`` share."""
    model = load_model(args.model)
    return replace(model, labels=replace(model.labels, **label_options(args))), {
        "tiling": Tiling(args.memory, args.halo),
        "convert_units": args.convert_units,
        "columns": args.columns,
        "group": mx.distributed.init(),
        "progress": True,
    }


def finish(
    report: dict[str, Any], model: SegmentationModel, group: mx.distributed.Group
) -> dict[str, Any] | None:
    """Add the names of the classes to a report. Only the first process gets one to print."""
    names = {str(value): name for value, name in model.names.items()}
    return {**report, "class_names": names} if group.rank() == 0 else None


def show_notes(report: dict[str, Any], console: Console) -> None:
    """Say which files lost points, or may have exceeded the memory limit."""
    for file in report["files"]:
        if file["dropped"]:
            console.print(f"{file['input']}: {file['dropped']:,} points have no finite position.")
        if not file["within_memory"]:
            console.print(
                f"{file['input']}: its smallest tiles may have needed more than --memory; "
                "a smaller --halo allows smaller ones."
            )


def show_scores(result: dict[str, Any], console: Console) -> None:
    """The per-class table and the two totals."""
    table = Table(box=None, pad_edge=False)
    table.add_column("class")
    for heading in ("points", "IoU"):
        table.add_column(heading, justify="right")
    for (value, iou), row in zip(result["iou"].items(), result["confusion"]["matrix"], strict=True):
        name = result["class_names"].get(value, "")
        table.add_row(f"{value} {name}".strip(), f"{sum(row):,}", f"{iou:.3f}")
    console.print(table)
    console.print(f"accuracy {result['accuracy']:.4f}  miou {result['miou']:.4f}")
