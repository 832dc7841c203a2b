"""Pack a model's weights into 4 or 8 bits.

Writes a model folder that 'segment' and 'evaluate' run like any other, and reports the sizes.

  mlx-lattice quantize model/ --bits 4 --out model-int4/
"""

import argparse
from pathlib import Path
from typing import Any

from rich.console import Console

from mlx_lattice import segmentation
from mlx_lattice._util.files import check_outputs
from mlx_lattice._util.folders import CONFIG, WEIGHTS, check_model_folder
from mlx_lattice.cli.commands._outputs import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder with float weights")
    parser.add_argument("--out", "-o", required=True, metavar="DIR", help="the folder to write")
    add_overwrite_option(parser)
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4, help="default: 4")
    parser.add_argument(
        "--group-size",
        type=int,
        choices=(32, 64, 128),
        help="input channels that share a scale (default: by each layer's width)",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    check_model_folder(args.out)
    outputs, inputs = (
        [Path(f, name) for name in (CONFIG, WEIGHTS)] for f in (args.out, args.model)
    )
    check_outputs(outputs, overwrite=args.overwrite, inputs=inputs)
    model = segmentation.load_model(args.model)
    packed = segmentation.quantize_model(model, bits=args.bits, group_size=args.group_size)
    segmentation.save_model(packed, args.out)
    return {
        "out": args.out,
        "bits": args.bits,
        "original_bytes": model.nbytes,
        "quantized_bytes": packed.nbytes,
        "ratio": packed.nbytes / model.nbytes,
    }


def show(result: dict[str, Any], console: Console) -> None:
    console.print(
        f"Wrote {result['out']}: {result['quantized_bytes'] / 1e6:.2f} MB of weights at "
        f"{result['bits']} bits, {result['ratio']:.2f} of the "
        f"{result['original_bytes'] / 1e6:.2f} MB before."
    )
