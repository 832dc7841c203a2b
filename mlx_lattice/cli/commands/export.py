"""Export a model folder's network as a portable artifact.

Traces the network, float or quantised, and writes graph.mlir and weights.safetensors once the
reloaded artifact has given the network's own results on two clouds. The artifact takes voxels and
their features, and gives one score per class; 'mlx-lattice info MODEL' says how to make both.

  mlx-lattice export model/ --out model.lattice
"""

import argparse
from typing import Any

import mlx.core as mx
import numpy as np
from rich.console import Console

from mlx_lattice import SparseTensor, artifact, segmentation

_EXAMPLE_EXTENT = 24
_EXAMPLE_DENSITY = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder")
    parser.add_argument("--out", "-o", required=True, metavar="DIR", help="the folder to write")


def _example(channels: int) -> SparseTensor:
    random = np.random.default_rng(0)
    coords = np.argwhere(random.random((1, *[_EXAMPLE_EXTENT] * 3)) < _EXAMPLE_DENSITY)
    feats = random.normal(size=(len(coords), channels))
    return SparseTensor(mx.array(coords, mx.int32), mx.array(feats, mx.float32))


def run(args: argparse.Namespace) -> dict[str, Any]:
    model = segmentation.load_model(args.model)
    saved = artifact.export_lattice_artifact(model.network, _example(model.in_channels), args.out)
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
