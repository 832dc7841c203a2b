"""Writing a converted checkpoint: one weights file, or a whole segmentation model."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlx_lattice._util.checkpoints import Checkpoint, read_checkpoint
from mlx_lattice._util.files import PathLike, check_outputs, write_text
from mlx_lattice._util.folders import CONFIG, WEIGHTS
from mlx_lattice._util.tensor_files import write_tensors
from mlx_lattice.convert.kernels import Kernels, Source, cube_of
from mlx_lattice.convert.loading import convert_for
from mlx_lattice.convert.minkunet import STEM, build_architecture
from mlx_lattice.convert.names import assign_all, listed, slots_of
from mlx_lattice.convert.spconv_layouts import WeightLayout
from mlx_lattice.convert.state import SCHEMA_NAME, Conversion, Rename, convert_state_dict

if TYPE_CHECKING:
    from mlx_lattice.segmentation import Feature

FOLDER_MANIFEST = "conversion.json"


def _write_manifest(conversion: Conversion, checkpoint: Checkpoint, path: Path) -> None:
    origin = "" if isinstance(checkpoint, Mapping) else str(checkpoint)
    write_text(path, json.dumps(conversion.manifest(origin), indent=2, sort_keys=True) + "\n")


def _refuse_overwriting(outputs: Sequence[Path], *inputs: object) -> None:
    files = [each for each in inputs if isinstance(each, str | Path)]
    check_outputs(outputs, overwrite=True, inputs=files)


def _refuse_other_json(path: Path) -> None:
    """The default name is one that the caller never typed, and a model's config may have it."""
    if path.is_file() and SCHEMA_NAME.encode() not in path.read_bytes():
        raise ValueError(
            f"The manifest would replace {path}, which is not one; choose another name with --out "
            f"or --manifest."
        )


def manifest_beside(out: PathLike) -> Path:
    return Path(out).with_suffix(".json")


def convert_checkpoint(
    checkpoint: Checkpoint,
    out: PathLike,
    source: Source,
    *,
    kernels: Kernels | None = None,
    cubic: bool = False,
    ndim: int = 3,
    rename: Rename | None = None,
    manifest: PathLike | None = None,
    weight_layout: WeightLayout | None = None,
    unstrided: bool = False,
) -> Conversion:
    """Convert a checkpoint, and write it as a file that ``model.load_weights`` reads.

    Args:
        checkpoint: A file or a state dict, as for `read_checkpoint`.
        out: The ``.safetensors`` file to write.
        source: ``minkowski``, ``spconv`` or ``torchsparse``.
        kernels: Kernel sizes by key, or a JSON file of them, as for `convert_state_dict`.
        cubic: States that every other kernel is a cube.
        ndim: The number of spatial axes, where no size tells it.
        rename: Maps the checkpoint's module names to the model's.
        manifest: Where the record of the conversion goes; by default beside ``out``, as ``.json``.
        weight_layout: How spconv stored its kernels, as for `convert_state_dict`.
        unstrided: States that every 1×1 layer of spconv that is not in ``kernels`` has stride 1.

    Returns:
        What was written. Its ``notes`` list what the checkpoint left in doubt.
    """
    if Path(out).suffix != ".safetensors":
        raise ValueError(f"The output is {out}; end its name in .safetensors, as MLX requires.")
    record = manifest_beside(out) if manifest is None else Path(manifest)
    _refuse_overwriting([Path(out), record], checkpoint, kernels)
    if manifest is None:
        _refuse_other_json(record)
    conversion = convert_state_dict(
        checkpoint,
        source,
        kernels=kernels,
        cubic=cubic,
        ndim=ndim,
        rename=rename,
        weight_layout=weight_layout,
        unstrided=unstrided,
    )
    write_tensors(out, conversion.weights)
    _write_manifest(conversion, checkpoint, record)
    return conversion


def convert_minkunet(
    checkpoint: Checkpoint,
    out: PathLike,
    arch: str,
    *,
    voxel_size: float,
    features: Sequence["Feature"],
    classes: Sequence[int],
    class_names: Sequence[str] | None = None,
    manifest: PathLike | None = None,
) -> Conversion:
    """Make a segmentation model folder from one of MinkowskiEngine's published U-Nets.

    Args:
        checkpoint: A file or a state dict, as for `read_checkpoint`.
        out: The folder to write.
        arch: One of `ARCHITECTURES`.
        voxel_size: As in training, in metres.
        features: The input channels in order, scaled as in training.
        classes: The label that each output channel stands for.
        class_names: A name for each class.
        manifest: Where the manifest goes; by default ``conversion.json`` in the folder.
    """
    from mlx_lattice.segmentation import SegmentationModel, save_model

    if Path(out).exists() and not Path(out).is_dir():
        raise ValueError(f"{out} is a file; with an architecture, the output is a folder.")
    record = Path(out, FOLDER_MANIFEST) if manifest is None else Path(manifest)
    _refuse_overwriting([Path(out, WEIGHTS), Path(out, CONFIG), record], checkpoint)
    state = read_checkpoint(checkpoint)
    stem, head = state.get(f"{STEM}.kernel"), state.get("final.kernel")
    cube = None if stem is None or stem.ndim != 3 else cube_of(stem.shape[0], 3)
    if stem is None or head is None or cube is None or head.ndim < 2:
        raise ValueError(
            f"The checkpoint is not one of MinkowskiEngine's 3-D U-Nets, which have {STEM}.kernel "
            f"and final.kernel; its keys are {listed(list(state), 6)}. Leave out --arch."
        )
    width = sum(feature.width for feature in features)
    if (width, len(classes)) != (stem.shape[1], head.shape[-1]):
        raise ValueError(
            f"The checkpoint takes {stem.shape[1]} input channels and gives {head.shape[-1]} "
            f"classes, but --features makes {width} channels and --classes has {len(classes)}."
        )
    network = build_architecture(arch, width, len(classes), cube.size[0])
    names = None if class_names is None else tuple(class_names)
    model = SegmentationModel(network, voxel_size, tuple(features), tuple(classes), names)
    conversion = convert_for(network, state, "minkowski")
    report = assign_all(slots_of(network), conversion.weights, strict=False)
    if any(report):
        raise ValueError(
            f"The checkpoint is not a {arch}. Missing: {listed(report.missing_keys, 4) or 'none'}. "
            f"Unexpected: {listed(report.unexpected_keys, 4) or 'none'}. Try another --arch."
        )
    save_model(model, out)
    _write_manifest(conversion, checkpoint, record)
    return conversion
