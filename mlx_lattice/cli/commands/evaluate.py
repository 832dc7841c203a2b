"""Score a model, or files that are labelled already, against the true classes.

Prints the precision, recall and IoU of each class, for each file and for all together. For the
ground it adds the errors of type I (ground missed) and type II (other points taken for ground).
With a model, classes are ignored and merged as they were in training.

  mlx-lattice evaluate model/ test/ --plot confusion.png
  mlx-lattice evaluate labelled/ --truth checked/ --error-map errors/
"""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice._util.folders import CONFIG
from mlx_lattice.cli.commands import _reports, _segmentation as shared
from mlx_lattice.cli.commands._outputs import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model folder; or with --truth, the first labelled FILE")
    add("files", metavar="FILE", nargs="*", help="point clouds, or folders of them")
    add(
        "--truth",
        metavar="FILE",
        help="use no model, and score each FILE against the one of its name among these files and "
        "folders, which has the same points in the same order",
        **shared.MANY,
    )
    add(
        "--prediction-field",
        metavar="NAME",
        help="use no model, and score the classes in this field; without --truth, the true ones "
        "are in the same file",
    )
    add("--plot", metavar="PATH", help="draw the confusion matrix into this picture")
    add(
        "--error-map",
        metavar="PATH",
        help="draw each file's errors from above and in profile, into this picture or folder",
    )
    add_overwrite_option(parser)
    shared.add_inference_options(parser)


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    pictures = {"plot": args.plot, "error_maps": args.error_map, "overwrite": args.overwrite}
    if args.truth or args.prediction_field:
        if Path(args.model, CONFIG).exists():
            raise ValueError(
                f"--truth and --prediction-field score files without a model; drop {args.model}."
            )
        return segmentation.compare_files(
            [args.model, *args.files],
            args.truth,
            field=args.prediction_field,
            labels=shared.truth_labels(args, segmentation.LabelScheme()),
            class_map=shared.class_map(args.class_map, "--class-map"),
            class_names=shared.class_names(args.class_names),
            columns=args.columns,
            **pictures,
        )
    if not args.files or Path(args.model).is_file():
        raise ValueError(
            "Give a model folder and then the files, or score a labelled file without a model: "
            "'evaluate LABELLED --truth FILE'."
        )
    model, options = shared.inference_arguments(args)
    report = segmentation.evaluate(model, args.files, **pictures, **options)
    return report if options["group"].rank() == 0 else None


def show(result: dict[str, Any], console: Console) -> None:
    _reports.show_notes(result, console)
    _reports.show_scores_by_file(result, console)
    _reports.show_unknown_classes(result, console)
