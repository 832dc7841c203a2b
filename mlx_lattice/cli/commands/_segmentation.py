"""Options that the segmentation commands share."""

import argparse
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from mlx_lattice.segmentation import LabelScheme, SegmentationModel, Tiling, load_model

# For an option that takes several values, and may be repeated.
MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}


def memory_size(text: str) -> int:
    """Bytes in a size such as ``2GB``, ``1.5g`` or ``800MiB``.

    A bare number is megabytes, unless it is so large that it can only be bytes.
    """
    match = re.fullmatch(r"(\d*\.?\d+)\s*(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if match:
        number, prefix, binary, is_bytes = match.groups()
        power = " kmgt".index(prefix or (" " if is_bytes or float(number) >= 1e6 else "m"))
        if 1 <= (size := float(number) * (1024 if binary else 1000) ** power) < math.inf:
            return int(size)
    raise argparse.ArgumentTypeError(f"{text!r} is no amount of memory; write 800MB or 2GB")


def words(values: list[str]) -> list[str]:
    """The items of an option, whether commas or spaces separate them."""
    return [word.strip() for value in values for word in value.split(",") if word.strip()]


def class_number(text: str, option: str) -> int:
    """A class as typed in ``option``."""
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{option} takes whole numbers as classes, not {text!r}.") from None


def pairs(values: list[str], option: str, example: str) -> dict[int, str]:
    """Items written ``CLASS=VALUE``, with ``:`` or ``->`` too. ``3,4=5`` is ``3=5 4=5``."""
    found: dict[int, str] = {}
    for text in values:
        # Items also end at a space before the next class, when they are quoted as one.
        items = words(re.split(r"\s(?=-?\d+\s*(?:[=:]|->))", text))
        waiting: list[str] = []
        for item in items:
            key, *value = map(str.strip, re.split("[=:]|->", item, maxsplit=1))
            waiting.append(key)
            while value and waiting:
                number = class_number(waiting.pop(), option)
                if found.setdefault(number, value[0]) != value[0]:
                    raise ValueError(f"{option} gives class {number} two values; keep one.")
        if waiting:
            raise ValueError(f"{option} has {text!r}; write pairs such as {example}.")
    return found


def add_columns_option(parser: Any) -> None:
    """The option that names the columns of files that do not."""
    parser.add_argument(
        "--columns",
        metavar="NAMES",
        help="the columns of .bin files, .npy arrays and tables, such as x,y,z,red,green,blue",
    )


def add_label_options(parser: Any, default: str) -> None:
    """The options that say how true classes are read. ``default`` describes the field."""
    parser.add_argument(
        "--label-field", metavar="NAME", help=f"the field of true classes (default: {default})"
    )
    parser.add_argument(
        "--ignore-label",
        metavar="CLASS",
        help="classes to leave out; negative ones and withheld points always are",
        **MANY,
    )
    parser.add_argument(
        "--class-names",
        metavar="CLASS=NAME",
        help="for tables and legends, and to say which class is the ground: 0=ground",
        **MANY,
    )


def class_list(values: list[str] | None, option: str) -> list[int]:
    """The classes that an option lists."""
    return [class_number(word, option) for word in words(values or [])]


def class_map(values: list[str] | None, option: str) -> dict[int, int]:
    """The pairs of classes that an option lists."""
    mapped = pairs(values or [], option, "3=5 4=5").items()
    return {old: class_number(new, option) for old, new in mapped}


def class_names(values: list[str] | None) -> dict[int, str]:
    """The names that ``--class-names`` gives."""
    return pairs(values or [], "--class-names", "2=ground")


def truth_labels(args: argparse.Namespace, labels: LabelScheme) -> LabelScheme:
    """``labels``, with whatever the options say about the true classes alone."""
    return LabelScheme(
        args.label_field or labels.field,
        tuple(class_list(args.ignore_label, "--ignore-label")) or labels.ignore,
        class_map(args.truth_map, "--truth-map") or labels.class_map,
    )


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    """The options that ``segment`` and ``evaluate`` share."""
    parser.add_argument(
        "--memory",
        type=memory_size,
        metavar="SIZE",
        default=Tiling().memory,
        help="cut large clouds into tiles to stay under this, such as 800MB or 4GB; a bare number "
        "is MB, or from a million up bytes (default: 1.5GB)",
    )
    parser.add_argument(
        "--halo",
        type=int,
        metavar="VOXELS",
        help="context around each tile; less is faster (default: the receptive field, with "
        "which tiling changes no result)",
    )
    parser.add_argument(
        "--convert-units",
        action="store_true",
        help="scale a LAS file that declares another length unit than the model's",
    )
    add_columns_option(parser)
    add_label_options(parser, "the model's")
    add_map = partial(parser.add_argument, metavar="FROM=TO", **MANY)
    add_map("--class-map", help="merge or renumber classes, predicted and true: 3=5 4=5, or 3,4=5")
    add_map("--truth-map", help="the same for the true classes alone, in place of the model's map")


def inference_arguments(args: argparse.Namespace) -> tuple[SegmentationModel, dict[str, Any]]:
    """The model, and the keywords that ``segment_files`` and ``evaluate`` share."""
    model = load_model(args.model)
    return replace(model, labels=truth_labels(args, model.labels)), {
        "class_map": class_map(args.class_map, "--class-map"),
        "class_names": class_names(args.class_names),
        "tiling": Tiling(args.memory, args.halo),
        "convert_units": args.convert_units,
        "columns": args.columns,
        "group": mx.distributed.init(),
        "progress": True,
    }
