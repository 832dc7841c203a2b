"""Label point clouds with a trained model.

Writes a copy of each cloud with the predicted classes, and leaves its other fields alone. Noise and
withheld points keep their class. Prints the points of each class, warns of a file that is unlike
the training data, and gives scores where the input has true classes.

  mlx-lattice segment model/ scan.laz --out labelled.laz --plot labelled.png
  mlx-lattice segment model/ scans/ --out labelled/ --keep 9 --confidence --memory 4GB
"""

import argparse
import sys
from functools import partial
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice.cli.commands import _reports, _segmentation as shared
from mlx_lattice.cli.commands._outputs import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("files", metavar="FILE", nargs="+", help="point clouds, or folders of them")
    parser.add_argument(
        "--out", "-o", required=True, metavar="PATH", help="a file in any format, or a folder"
    )
    add_overwrite_option(parser)
    parser.add_argument(
        "--out-field",
        metavar="NAME",
        help="the field for the predictions; a new name keeps the true classes beside them "
        "(default: a --label-field named here or in training, if the input has it; else "
        "classification in LAS, and the input's field of classes or label elsewhere)",
    )
    add_classes = partial(parser.add_argument, metavar="CLASS", **shared.MANY)
    add_classes("--keep", help="points that have one of these classes in the input keep it")
    add_classes("--only", help="label only the points that have one of these classes in the input")
    parser.add_argument(
        "--confidence",
        nargs="?",
        const="confidence",
        metavar="NAME",
        help="add a field with the probability of each predicted class (default name: confidence)",
    )
    parser.add_argument(
        "--plot",
        nargs="?",
        const=True,
        metavar="PATH",
        help="draw the classes, and any errors, from above and in profile, into this picture or "
        "folder (default: beside the output)",
    )
    shared.add_inference_options(parser)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    model, options = shared.inference_arguments(args)
    report = segmentation.segment_files(
        model,
        args.files,
        args.out,
        field=args.out_field,
        keep=shared.class_list(args.keep, "--keep"),
        only=shared.class_list(args.only, "--only"),
        confidence=args.confidence,
        plot=args.plot or False,
        overwrite=args.overwrite,
        **options,
    )
    if args.label_field and "accuracy" not in report:
        print(f"Warning: no input has classes in a field '{args.label_field}'.", file=sys.stderr)
    return report if options["group"].rank() == 0 else None


def show(result: dict[str, Any], console: Console) -> None:
    for file in result["files"]:
        tiles = f" in {file['tiles']} tiles" if file["tiles"] > 1 else ""
        plot = f" and {file['plot']}" if "plot" in file else ""
        kept = f", of which {file['kept']:,} kept their class" if file["kept"] else ""
        console.print(
            f"Labelled {file['points']:,} points{tiles}{kept}; wrote {file['output']} "
            f"(field '{file['field']}'){plot}.",
            soft_wrap=True,
        )
        _reports.show_counts(file, result, console)
    _reports.show_notes(result, console)
    if "accuracy" in result:
        console.print("\nThe predictions against the classes that the input had:")
        _reports.show_scores(result, console)
        _reports.show_unknown_classes(result, console)
