"""Convert a MinkowskiEngine, spconv or TorchSparse checkpoint to our layout.

Writes safetensors and, beside them, a JSON record of how each kernel was permuted. With --arch it
writes a model folder for segment, quantize and export.

  mlx-lattice convert net.pth --from minkowski --cubic --out net.safetensors
  mlx-lattice convert net.pth --from torchsparse --kernels sizes.json --out net.safetensors
  mlx-lattice convert scannet.pth --from minkowski --arch MinkUNet34C --voxel-size 0.02 \\
      --features rgb:127.5:255 --classes 20 --out scannet
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from rich.console import Console

from mlx_lattice._util.files import check_outputs
from mlx_lattice._util.folders import CONFIG, WEIGHTS
from mlx_lattice.cli.commands._outputs import add_overwrite_option

_MOST_CLASSES = 1 << 16
_COLOURS = ("rgb", "colour", "color")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", type=Path, help="a .pth, .pt, .npz or .safetensors file"
    )
    parser.add_argument(
        "--from",
        dest="source",
        required=True,
        type=str.lower,
        choices=("minkowski", "spconv", "torchsparse"),
        help="the library that wrote it",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=Path,
        required=True,
        help="the .safetensors file to write; with --arch, a folder",
    )
    add_overwrite_option(parser)
    parser.add_argument(
        "--manifest",
        metavar="FILE",
        type=Path,
        help="where the record goes (default: beside --out)",
    )
    shapes = parser.add_argument_group("kernel shapes, which only spconv's tensors tell")
    shapes.add_argument(
        "--kernels", metavar="FILE.json", type=Path, help='sizes, as {"conv1.kernel": [3, 3, 3]}'
    )
    shapes.add_argument("--cubic", action="store_true", help="all unlisted kernels are cubes")
    shapes.add_argument(
        "--unstrided", action="store_true", help="all of spconv's unlisted 1×1 layers have stride 1"
    )
    shapes.add_argument("--ndim", type=int, help="the number of spatial axes (default: 3)")
    shapes.add_argument(
        "--weight-layout",
        type=str.upper,
        choices=("KRSC", "RSCK", "RSKC"),
        help="spconv's order of axes, if shapes do not tell: 2.2 and later, 1, or 2.0 and 2.1",
    )
    folder = parser.add_argument_group("a segmentation model from one of MinkowskiEngine's U-Nets")
    folder.add_argument(
        "--arch", metavar="NAME", help="MinkUNet14, 18, 34, 50 or 101, or a variant: MinkUNet34C"
    )
    folder.add_argument("--voxel-size", metavar="METRES", type=float, help="as in training")
    folder.add_argument(
        "--features",
        metavar="NAME",
        nargs="+",
        help="the input channels in order: rgb (0 to 255), xyz, x, y, z, height, ones or a field "
        "such as intensity. NAME:OFFSET:SCALE feeds (value - OFFSET) / SCALE",
    )
    folder.add_argument(
        "--classes",
        metavar="CLASS",
        nargs="+",
        help="how many there are; or for each output its label, its name, or LABEL=NAME",
    )


def _items(words: list[str]) -> list[str]:
    return [item.strip() for word in words for item in word.split(",") if item.strip()]


def _feature(text: str) -> Any:
    from mlx_lattice.segmentation import Feature

    name, *numbers = text.split(":")
    try:
        offset, scale = map(float, numbers or (0, 1))
    except ValueError:
        raise ValueError(f"--features has {text!r}; write NAME or NAME:OFFSET:SCALE.") from None
    if not name or name.isdecimal():
        raise ValueError(f"--features has {text!r}; name each input, as in --features rgb ones.")
    name = name.lower()
    return Feature("rgb" if name in _COLOURS else name, offset, scale)


def _classes(items: list[str]) -> tuple[list[int], list[str] | None]:
    if len(items) == 1 and items[0].isdecimal():
        if int(items[0]) > _MOST_CLASSES:
            raise ValueError(f"--classes is {items[0]}; the limit is {_MOST_CLASSES}.")
        return list(range(int(items[0]))), None
    parts = [item.partition("=") for item in items]
    numbered = [label.strip().removeprefix("-").isdecimal() for label, _, _ in parts]
    if not any(numbered):
        return list(range(len(items))), items
    if not all(numbered):
        raise ValueError(f"--classes is {','.join(items)}; give every class a label, or none.")
    names = [name.strip() for _, _, name in parts]
    return [int(label) for label, _, _ in parts], names if any(names) else None


def _convert_folder(args: argparse.Namespace) -> Any:
    from mlx_lattice import convert

    if args.source != "minkowski":
        raise ValueError(f"--arch names MinkowskiEngine's networks, but --from is {args.source}.")
    if args.kernels or args.weight_layout or args.ndim not in (None, 3):
        raise ValueError(
            "--arch gives every kernel's shape; leave out --kernels, --ndim and --weight-layout."
        )
    classes, names = _classes(_items(args.classes))
    return convert.convert_minkunet(
        args.checkpoint,
        args.out,
        args.arch,
        voxel_size=args.voxel_size,
        features=[_feature(item) for item in _items(args.features)],
        classes=classes,
        class_names=names,
        manifest=args.manifest,
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from mlx_lattice import convert
    from mlx_lattice.convert.writing import FOLDER_MANIFEST, manifest_beside

    described = {
        "--arch": args.arch,
        "--voxel-size": args.voxel_size,
        "--features": args.features,
        "--classes": args.classes,
    }
    absent = [flag for flag, value in described.items() if value is None]
    if 0 < len(absent) < len(described):
        raise ValueError(f"A model folder also needs {', '.join(absent)}, as used in training.")
    if args.ndim is not None and args.ndim < 1:
        raise ValueError(f"--ndim is {args.ndim}; give the number of spatial axes, 1 or more.")
    manifest = args.out / FOLDER_MANIFEST if args.arch else manifest_beside(args.out)
    written = [args.out / CONFIG, args.out / WEIGHTS] if args.arch else [args.out]
    check_outputs(
        [*written, args.manifest or manifest],
        overwrite=args.overwrite,
        inputs=[args.checkpoint, args.kernels],
    )
    if args.arch:
        conversion = _convert_folder(args)
    else:
        conversion = convert.convert_checkpoint(
            args.checkpoint,
            args.out,
            args.source,
            kernels=args.kernels,
            cubic=args.cubic,
            ndim=args.ndim or 3,
            weight_layout=args.weight_layout,
            unstrided=args.unstrided,
            manifest=args.manifest,
        )
    notes = list(conversion.notes)
    if any(item.lower() in _COLOURS for item in _items(args.features or [])):
        notes.append(
            "rgb is fed as it is, from 0 to 255. If training scaled it, say how: rgb:0:255 gives "
            "0 to 1, and rgb:127.5:255 gives -0.5 to 0.5."
        )
    for note in notes:
        print(f"mlx-lattice convert: warning: {note}", file=sys.stderr)
    return {
        "checkpoint": str(args.checkpoint),
        "source": args.source,
        "arch": args.arch,
        "out": str(args.out),
        "manifest": str(args.manifest or manifest),
        "tensors": len(conversion.weights),
        "kernels": len(conversion.kernels),
        "notes": notes,
    }


def show(result: dict[str, Any], console: Console) -> None:
    console.print(
        f"Converted {result['tensors']} tensors, {result['kernels']} of them kernels, from "
        f"{result['source']}.\nWrote {result['out']} and {result['manifest']}.",
        soft_wrap=True,
    )
