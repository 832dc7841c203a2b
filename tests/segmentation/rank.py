"""What each of two processes runs. It reports in a file, since mlx.launch hides a failure."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice import segmentation as seg
from mlx_lattice.cli import main
from mlx_lattice.nn import SyncBatchNorm


def gradients(model, patches, group):
    """The gradients and the running statistics after one batch."""
    network = SyncBatchNorm.convert(model.network, group) if group else model.network
    batch = seg.collate(patches, model.voxel_size, model.classes)
    result = seg.loss_and_gradients(
        network.train(), batch, weights=np.arange(1, 6, dtype="f4"), group=group
    )
    arrays = {"gradients": result.gradients, "state": network.parameters(), "loss": result.loss}
    return {name: np.array(values) for name, values in tree_flatten(arrays)}


def run(folder, trained, *towns):
    group = mx.distributed.init(strict=True, backend="ring")
    rank, rng = group.rank(), np.random.default_rng(0)
    scene = seg.load_model(trained).scene(towns[0])
    large, small = scene.crop(700, rng), scene.crop(300, rng)
    empty = small.select(np.empty(0, int))
    for case, patches in {"uneven": [large, small], "empty": [large, empty]}.items():
        shared = gradients(seg.load_model(trained), [patches[rank]], group)
        np.savez(folder / f"{case}-{rank}.npz", **shared)
        if rank == 0:
            np.savez(
                folder / f"{case}-joined.npz", **gradients(seg.load_model(trained), patches, None)
            )

    # Each process names its own folder, as on machines that share no disk.
    out = folder / f"rank{rank}"
    train = ["train", towns[0], "--val", towns[1], "--out", out / "model", "--no-plots"]
    flags = ["--model-size", "tiny", "--voxel-size", 0.6, "--crop-voxels", 400, "--steps", 2]
    commands = [
        [*train, *flags, "--batch-size", 1],
        [*train, "--resume"],
        ["segment", trained, *towns, "--out", out / "files"],
        ["segment", trained, folder / "wide.ply", "--out", out / "tiles.ply"],
    ]
    statuses = [main([*map(str, command), "--json"]) for command in commands]
    (folder / f"statuses-{rank}.json").write_text(json.dumps(statuses))


if __name__ == "__main__":
    run(*map(Path, sys.argv[1:]))
