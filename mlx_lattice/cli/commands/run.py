"""Run an artifact on a safetensors file, and write its results as another.

The input file has one array for each input that 'mlx-lattice inspect' lists. A dense result is
saved under its name, and a sparse one as NAME.coords, NAME.features and NAME.active. Coordinates
are physical in both files: multiples of the tensor's stride.

  mlx-lattice run model.lattice inputs.safetensors --out outputs.safetensors
"""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from mlx_lattice._util.files import check_outputs
from mlx_lattice._util.folders import GRAPH, WEIGHTS
from mlx_lattice._util.tensor_files import read_tensors, write_tensors
from mlx_lattice.artifact import load_lattice_program
from mlx_lattice.artifact.runtime.replay import replay
from mlx_lattice.cli.commands._outputs import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", help="a folder with graph.mlir")
    parser.add_argument("inputs", metavar="INPUTS", help="a safetensors file")
    parser.add_argument("--out", "-o", required=True, metavar="FILE", help="the file to write")
    add_overwrite_option(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    sources = (args.inputs, Path(args.artifact, GRAPH), Path(args.artifact, WEIGHTS))
    check_outputs([args.out], overwrite=args.overwrite, inputs=sources)
    outputs = replay(load_lattice_program(args.artifact), read_tensors(args.inputs))
    write_tensors(args.out, outputs)
    return {"out": args.out, "outputs": {name: array.shape for name, array in outputs.items()}}


def show(result: dict[str, Any], console: Console) -> None:
    listed = ", ".join(f"{name} {shape}" for name, shape in result["outputs"].items())
    console.print(f"Wrote {result['out']}: {listed}.", soft_wrap=True)
