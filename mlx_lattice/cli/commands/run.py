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

from mlx_lattice._util.folders import GRAPH, WEIGHTS
from mlx_lattice._util.tensor_files import read_tensors, write_tensors
from mlx_lattice.artifact import load_lattice_program
from mlx_lattice.artifact.runtime.replay import replay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", help="a folder with graph.mlir")
    parser.add_argument("inputs", metavar="INPUTS", help="a safetensors file")
    parser.add_argument("--out", "-o", required=True, metavar="FILE", help="the file to write")


def run(args: argparse.Namespace) -> dict[str, Any]:
    program = load_lattice_program(args.artifact)
    inputs, out = read_tensors(args.inputs), Path(args.out)
    for source in (args.inputs, Path(args.artifact, GRAPH), Path(args.artifact, WEIGHTS)):
        if out.exists() and out.samefile(source):
            raise ValueError(f"Writing {out} would overwrite what this reads; name another file.")
    outputs = replay(program, inputs)
    write_tensors(out, outputs)
    return {"out": args.out, "outputs": {name: array.shape for name, array in outputs.items()}}


def show(result: dict[str, Any], console: Console) -> None:
    listed = ", ".join(f"{name} {shape}" for name, shape in result["outputs"].items())
    console.print(f"Wrote {result['out']}: {listed}.", soft_wrap=True)
