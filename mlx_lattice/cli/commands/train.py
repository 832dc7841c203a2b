"""Train a segmentation model on labelled point clouds.

Writes a model folder for 'segment', with a checkpoint, a log (metrics.jsonl) and pictures of the
curves and the confusion matrix. Start it with mlx.launch to train on several machines.

  mlx-lattice train scan.laz --out model/
  mlx-lattice train train/ --val val/ --ignore-label 0 --model-size medium --out model/
"""

import argparse
from dataclasses import fields, replace
from functools import partial
from typing import Any

import mlx.core as mx
from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice.cli.commands import _reports, _segmentation as shared
from mlx_lattice.segmentation import TrainSettings
from mlx_lattice.segmentation.scores import report_of
from mlx_lattice.segmentation.training.batches import WEIGHTINGS
from mlx_lattice.segmentation.training.loop import stored_settings
from mlx_lattice.segmentation.training.settings import DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # No option has a default here, so that a resumed run keeps those that are not repeated.
    default = TrainSettings()
    add = parser.add_argument
    add("files", metavar="FILE", nargs="+", help="labelled point clouds, or folders of them")
    add("--out", "-o", required=True, metavar="DIR", help="the model folder to write")
    add(
        "--val",
        metavar="FILE",
        help="files or folders on which to pick the best weights",
        **shared.MANY,
    )
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--overwrite", action="store_true", help="replace a model or its files in --out")

    data = parser.add_argument_group("data")
    add = data.add_argument
    shared.add_columns_option(data)
    add("--voxel-size", type=float, metavar="SIZE", help="default: from the points' spacing")
    add(
        "--features",
        metavar="NAME",
        help="fields, and normals, height, ones, x, y or z (default: ones, height, and the "
        "intensity, returns and rgb that all files have)",
        **shared.MANY,
    )
    shared.add_label_options(data, "label or classification")
    add(
        "--class-map",
        metavar="FROM=TO",
        help="merge or renumber classes: 3=5 4=5, or 3,4=5",
        **shared.MANY,
    )
    add(
        "--noise-classes",
        metavar="CLASS",
        help="values of 'classification' whose points are left out as noise, or 'none' "
        "(default: 7 18)",
        **shared.MANY,
    )
    add(
        "--convert-units",
        action="store_true",
        default=None,
        help="scale LAS files that declare another length unit than the first",
    )

    add = parser.add_argument_group("model").add_argument
    add(
        "--model-size",
        "--size",
        choices=segmentation.MODEL_SIZES,
        help=f"default: {default.model_size}; large is MinkUNet18",
    )
    add("--init", metavar="MODEL", help="fine-tune this model, with a new head for other classes")
    add("--dtype", choices=DTYPES, help=f"of the activations (default: {default.dtype})")

    add = parser.add_argument_group("optimisation").add_argument
    count = partial(add, type=int, metavar="N")
    rate = partial(add, type=float, metavar="RATE")
    count("--seed", help=f"of every random choice (default: {default.seed})")
    count("--steps", help="default: more for more data, and at least 300")
    count("--batch-size", help=f"crops a step and process (default: {default.batch_size})")
    count("--crop-voxels", help=f"voxels a crop (default: {default.crop_voxels})")
    rate("--learning-rate", "--lr", help=f"AdamW's peak (default: {default.learning_rate})")
    rate("--weight-decay", help=f"AdamW's (default: {default.weight_decay})")
    add(
        "--class-weighting",
        choices=tuple(WEIGHTINGS),
        help=f"of each class's loss by its rarity (default: {default.class_weighting})",
    )
    flag = partial(add, action="store_true")
    flag(
        "--no-augment", help="train on the data only as it is, which suits only files just like it"
    )
    count("--val-every", help="steps between validations (default: a tenth of all)")
    count("--checkpoint-every", default=25, help="steps between checkpoints (default: 25)")
    flag("--no-plots", help="draw no pictures, so that matplotlib is not needed")


def _given_settings(args: argparse.Namespace) -> dict[str, Any]:
    noise = [word for word in shared.words(args.noise_classes or []) if word.lower() != "none"]
    given = {field.name: getattr(args, field.name, None) for field in fields(TrainSettings)}
    given.update(
        ignore_labels=shared.class_list(args.ignore_label, "--ignore-label") or None,
        class_map=shared.class_map(args.class_map, "--class-map") or None,
        noise_classes=args.noise_classes and shared.class_list(noise, "--noise-classes"),
        features=args.features and shared.words(args.features),
        class_names=shared.class_names(args.class_names) or None,
    )
    given = {name: value for name, value in given.items() if value is not None}
    return given | ({"augmentation": None} if args.no_augment else {})


def run(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.init and args.model_size:
        raise ValueError("--init keeps its model's architecture; drop --model-size.")
    group = mx.distributed.init()
    stored = stored_settings(args.out, group) if args.resume else None
    result = segmentation.train(
        args.files,
        args.out,
        replace(stored or TrainSettings(), **_given_settings(args)),
        val=args.val or (),
        resume=args.resume,
        overwrite=args.overwrite,
        checkpoint_every=args.checkpoint_every,
        plots=not args.no_plots,
        group=group,
        progress=True,
        columns=args.columns,
    )
    model = result.model
    report = {
        "out": args.out,
        "voxel_size": model.voxel_size,
        "unit": model.unit,
        "features": [feature.name for feature in model.features],
        "classes": model.classes,
        "steps": result.steps,
        "best_step": result.best_step,
        "loss": result.history[-1]["loss"],
        "seconds": result.seconds,
        "processes": group.size(),
        "scored_on": "validation" if args.val else "training",
        **report_of(result.scores, model.names),
        "class_names": {str(value): name for value, name in model.names.items()},
    }
    return report if group.rank() == 0 else None


def show(result: dict[str, Any], console: Console) -> None:
    console.print(
        f"Trained for {result['steps']} steps in {result['seconds']:.0f} s, with voxels of "
        f"{result['voxel_size']:g} ({result['unit']}) and the features "
        f"{', '.join(result['features'])}."
    )
    console.print(f"Wrote {result['out']}, with the weights of step {result['best_step']}.")
    if "accuracy" in result:
        caveat = "" if result["scored_on"] == "validation" else " (use --val for a fair score)"
        console.print(f"On the {result['scored_on']} files{caveat}:")
        _reports.show_scores(result, console)
