"""Loading another library's checkpoint into a native model."""

from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_lattice._util.checkpoints import Checkpoint, read_checkpoint, to_mlx
from mlx_lattice.artifact.export.comparison import by_coordinate
from mlx_lattice.convert.kernels import Source
from mlx_lattice.convert.minkunet import STEM, minkunet_names
from mlx_lattice.convert.names import LoadReport, assign_all, slots_of
from mlx_lattice.convert.spconv_layouts import WeightLayout
from mlx_lattice.convert.state import Conversion, Rename, convert_state_dict
from mlx_lattice.core import SparseTensor
from mlx_lattice.models import MinkUNet


def _mismatch(found: Any, expected: Any, tolerance: float) -> str | None:
    if isinstance(found, SparseTensor) and isinstance(expected, SparseTensor):
        (ours, found), (theirs, expected) = by_coordinate(found), by_coordinate(expected)
        if not np.array_equal(ours, theirs):
            return f"its {len(ours)} rows lie at other coordinates than the {len(theirs)} expected"
    found, expected = (
        np.asarray(to_mlx(x.feats if isinstance(x, SparseTensor) else x, name).astype(mx.float32))
        for x, name in ((found, "The model's output"), (expected, "The expected output"))
    )
    if found.shape != expected.shape:
        return f"it has shape {found.shape}, and {expected.shape} is expected"
    error, allowed = abs(found - expected).max(initial=0), tolerance * abs(expected).max(initial=0)
    return None if error <= allowed else f"it is off by {error:.3g}, and {allowed:.3g} is allowed"


def _check(model: mlx.nn.Module, inputs: Any, expected: Any, tolerance: float) -> None:
    # Parents come first, since train() also sets the mode of a module's children.
    modes = [(each, each.training) for _, each in sorted(dict(model.named_modules()).items())]
    model.eval()
    try:
        found = model(*inputs) if type(inputs) in (tuple, list) else model(inputs)
    finally:
        for module, training in modes:
            module.train(training)
    if fault := _mismatch(found, expected, tolerance):
        raise ValueError(
            f"The model's output does not match the known one: {fault}. Its weights are unchanged. "
            f"Check the source library, each norm's eps, and each layer's padding and support."
        )


def convert_for(
    model: mlx.nn.Module,
    checkpoint: Checkpoint,
    source: Source,
    rename: Rename | None = None,
    weight_layout: WeightLayout | None = None,
) -> Conversion:
    """A checkpoint's weights under the names and in the shapes that ``model`` has."""
    state = read_checkpoint(checkpoint)
    if rename is None and isinstance(model, MinkUNet) and f"{STEM}.kernel" in state:
        rename = minkunet_names(model)
    return convert_state_dict(
        state, source, model=model, rename=rename, weight_layout=weight_layout
    )


def load_checkpoint(
    model: mlx.nn.Module,
    checkpoint: Checkpoint,
    source: Source,
    *,
    strict: bool = True,
    rename: Rename | None = None,
    check: tuple[Any, Any] | None = None,
    tolerance: float = 1e-4,
    weight_layout: WeightLayout | None = None,
) -> LoadReport:
    """Convert a checkpoint and load it into a native model. On an error the model is unchanged.

    Args:
        model: Built from `mlx_lattice.nn`, with the checkpoint's module names. A `MinkUNet` also
            takes those of MinkowskiEngine's published networks.
        checkpoint: A file or a state dict, as for `read_checkpoint`.
        source: ``minkowski``, ``spconv`` or ``torchsparse``.
        strict: Whether a missing or unexpected key is an error.
        rename: Maps the checkpoint's module names to the model's.
        check: An input, or a tuple of them, and the output that the original gave in evaluation
            mode. A `SparseTensor` is compared by coordinate, and an array row by row.
        tolerance: The error allowed, as a share of the largest expected value.
        weight_layout: How spconv stored its kernels, as for `convert_state_dict`.

    Returns:
        The missing and unexpected keys.
    """
    slots = slots_of(model)
    before = [(slot, slot.value) for slot in slots.values()]
    conversion = convert_for(model, checkpoint, source, rename, weight_layout)
    report = assign_all(slots, conversion.weights, strict)
    try:
        if check is not None:
            _check(model, *check, tolerance)
    except BaseException:
        for slot, value in before:
            slot.assign(value)
        raise
    mx.eval(model.parameters())
    return report
