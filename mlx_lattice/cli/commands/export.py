"""Export a model folder's network as a portable artifact.

Traces the network, float or quantised, and writes graph.mlir and weights.safetensors once the
reloaded artifact has given the network's own results on two clouds. The artifact takes voxels and
their features, and gives one score per class; 'mlx-lattice info MODEL' says how to make both.

With --points it gives the scores by which 'segment' labels each point. It then also takes 'points',
a sparse tensor of their features whose coordinates only number them, and their 'positions' in
voxels.

  mlx-lattice export model/ --out model.lattice
"""

import argparse
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from rich.console import Console

from mlx_lattice import SparseTensor, artifact, ops, segmentation
from mlx_lattice._util.files import check_outputs
from mlx_lattice._util.folders import CONFIG, GRAPH, WEIGHTS, check_artifact_folder
from mlx_lattice.cli.commands._outputs import add_overwrite_option

_EXAMPLE_EXTENT = 24
_EXAMPLE_DENSITY = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("--out", "-o", required=True, metavar="DIR", help="the folder to write")
    add_overwrite_option(parser)
    parser.add_argument(
        "--points",
        action="store_true",
        help="give a score for each point, and not for each voxel",
    )


class _OnPoints(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.eval()

    def __call__(self, x: SparseTensor, points: SparseTensor, positions: mx.array) -> SparseTensor:
        """The format adds only the features of sparse tensors, so the points are one too."""
        has_head = isinstance(self.network, segmentation.PointUNet)
        parts = self.network.voxel_parts(x) if has_head else [self.network(x)]
        rows = [
            points.replace(feats=ops.devoxelize(positions, part, interpolation="nearest"))
            for part in parts
        ]
        return self.network.point_scores(*rows, points) if has_head else rows[0]


def _example(channels: int) -> SparseTensor:
    random = np.random.default_rng(0)
    coords = np.argwhere(random.random((1, *[_EXAMPLE_EXTENT] * 3)) < _EXAMPLE_DENSITY)
    feats = random.normal(size=(len(coords), channels))
    return SparseTensor(mx.array(coords, mx.int32), mx.array(feats, mx.float32))


def run(args: argparse.Namespace) -> dict[str, Any]:
    check_artifact_folder(args.out)
    check_outputs(
        [Path(args.out, name) for name in (GRAPH, WEIGHTS)],
        overwrite=args.overwrite,
        inputs=[Path(args.model, name) for name in (CONFIG, WEIGHTS)],
    )
    model = segmentation.load_model(args.model)
    x = _example(model.in_channels)
    if args.points:
        points = SparseTensor(x.coords + mx.array([0, 1, 0, 0]), -x.feats)
        example = (x, points, x.coords[:, 1:] + 0.25)
        saved = artifact.export_lattice_artifact(_OnPoints(model.network), example, args.out)
    else:
        saved = artifact.export_lattice_artifact(model.network, x, args.out)
    plan = artifact.compile_lattice_artifact(saved).plan
    return {
        "out": args.out,
        "verified": True,
        "inputs": [argument.abi_name for argument in plan.args],
        "outputs": [output.abi_name for output in plan.outputs],
        "ops": len(plan.ops),
        "weight_bytes": sum(array.nbytes for array in saved.weights.values()),
        "voxel_size": model.voxel_size,
        "features": [feature.name for feature in model.features],
        "classes": list(model.classes),
    }


def show(result: dict[str, Any], console: Console) -> None:
    console.print(
        f"Wrote {result['out']}: {result['ops']} ops and {result['weight_bytes'] / 1e6:.2f} MB of "
        f"weights, verified against the model.\nIt takes {', '.join(result['inputs'])}: voxels of "
        f"size {result['voxel_size']:g} with the features {', '.join(result['features'])}.",
        soft_wrap=True,
    )
