"""Train a small U-Net on generated towns, and segment one that it has not seen.

Needs no data. Prints the accuracy and draws the result beside the truth. It replaces its own
picture, and no other file.
"""

import argparse
import tempfile
import time
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice._util.files import check_outputs
from mlx_lattice.cli.commands import _reports
from mlx_lattice.cli.commands._outputs import add_overwrite_option
from mlx_lattice.segmentation.plots.figures import check_picture_path, has_title

_TOWNS = 6
_TITLE = "A town that the network has not seen"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", "-o", default="demo.png", metavar="PATH", help="the picture (default: demo.png)")
    add_overwrite_option(parser)
    add("--steps", type=int, default=150, metavar="N", help="training steps (default: 150)")
    add("--seed", type=int, default=0, metavar="N", help="of every random choice (default: 0)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    started, names = time.perf_counter(), segmentation.SCENE_CLASSES
    check_picture_path(args.out)
    check_outputs([args.out], overwrite=args.overwrite or has_title(args.out, _TITLE))
    settings = segmentation.TrainSettings(
        voxel_size=0.4,
        features=("ones", "height"),
        model_size="tiny",
        steps=args.steps,
        seed=args.seed,
        learning_rate=0.012,
    )
    unseen, *towns = (
        segmentation.generate_scene(args.seed + i, density=14) for i in range(_TOWNS + 1)
    )
    with tempfile.TemporaryDirectory() as folder:
        model = segmentation.train(towns, folder, settings, plots=False, progress=True).model
    predicted, truth = segmentation.predict(model, unseen), unseen.fields["label"]
    scores = segmentation.ConfusionMatrix().update(truth, predicted)
    title = f"{_TITLE}: accuracy {scores.accuracy:.3f}"
    segmentation.plot_segmentation(
        args.out, unseen.xyz, predicted, truth, names=names, title=title, views=["oblique"]
    )
    return {
        **scores.summary(),
        "class_names": {str(value): name for value, name in names.items()},
        "plot": args.out,
        "seconds": time.perf_counter() - started,
    }


def show(result: dict[str, Any], console: Console) -> None:
    _reports.show_scores(result, console)
    console.print(f"Wrote {result['plot']} after {result['seconds']:.0f} s.")
