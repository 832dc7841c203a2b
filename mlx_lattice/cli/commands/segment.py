"""Label point clouds with a trained model.

Writes a copy of each cloud with the predicted classes, and leaves its other fields alone. Where
the input has true classes, prints the accuracy and the IoU of each class.

  mlx-lattice segment model/ scan.laz --out labelled.laz --plot labelled.png
  mlx-lattice segment model/ scans/ --out labelled/ --memory 4GB
"""

import argparse
import sys
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice.cli.commands import _segmentation as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", "-o", required=True, metavar="PATH", help="a file in any format, or a folder"
    )
    parser.add_argument(
        "--out-field",
        metavar="NAME",
        help="the field for the predictions; a new name keeps the true classes beside them "
        "(default: a --label-field named here or in training, if the input has it; else "
        "classification in LAS, and the input's field of classes or label elsewhere)",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        metavar="PATH",
        help="draw top and side views into this picture or folder (default: beside the output)",
    )
    shared.add_inference_options(parser)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    model, options = shared.inference_arguments(args)
    report = segmentation.segment_files(
        model, args.files, args.out, field=args.out_field, plot=args.plot or False, **options
    )
    if args.label_field and "accuracy" not in report:
        print(f"Warning: no input has classes in a field '{args.label_field}'.", file=sys.stderr)
    return shared.finish(report, model, options["group"])


def show(result: dict[str, Any], console: Console) -> None:
    for file in result["files"]:
        tiles = f" in {file['tiles']} tiles" if file["tiles"] > 1 else ""
        plot = f" and {file['plot']}" if "plot" in file else ""
        console.print(
            f"Labelled {file['points']:,} points{tiles}; wrote {file['output']} "
            f"(field '{file['field']}'){plot}.",
            soft_wrap=True,
        )
    shared.show_notes(result, console)
    if "accuracy" in result:
        shared.show_scores(result, console)
