"""Score a model on labelled point clouds.

Prints the accuracy and the IoU of each class, per point and over all the files together. Classes
are ignored and merged as they were in training, unless the options say otherwise.

  mlx-lattice evaluate model/ test/ --plot confusion.png
"""

import argparse
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice.cli.commands import _segmentation as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", metavar="PATH", help="draw the confusion matrix into this picture"
    )
    shared.add_inference_options(parser)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    model, options = shared.inference_arguments(args)
    report = segmentation.evaluate(model, args.files, plot=args.plot, **options)
    return shared.finish(report, model, options["group"])


def show(result: dict[str, Any], console: Console) -> None:
    shared.show_notes(result, console)
    shared.show_scores(result, console)
