"""The full-size Point Transformer V3 on a LiDAR sweep at 5 cm, against its authors' code.

Every pass builds its kernel maps, orders and patches afresh. Each side has a process of its own.
The published code keeps all attention weights for its gradient, so its training step takes 14 GiB.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
from mlx.utils import tree_flatten

from benchmarks import harness
from benchmarks.process import in_fresh_process, peak_rss
from benchmarks.scans import street
from mlx_lattice import SparseTensor, models
from mlx_lattice.io import read_points

INPUTS, VOXEL_SIZE = 4, 0.05
SPEED_UPS = {"forward": 3, "train": 2}


def voxels(sweep: Path | None) -> np.ndarray:
    """Shuffled coordinates from 0 up. A fifth of the generated sweep is like one of nuScenes."""
    xyz = street()[::5] if sweep is None else read_points(sweep).xyz
    cells = np.unique(np.floor(xyz / VOXEL_SIZE).astype(np.int32), axis=0)
    return np.random.default_rng(0).permutation(np.pad(cells - cells.min(axis=0), ((0, 0), (1, 0))))


def work_for(coords: np.ndarray, training: bool) -> harness.Work:
    net = models.PointTransformerV3(INPUTS).train(training)
    # One at a time, since MLX's random numbers take several times their own size to make.
    for _, parameter in tree_flatten(net.parameters()):
        mx.eval(parameter)
    rows, feats = mx.array(coords), harness.random_features(len(coords), INPUTS)

    def run() -> mx.array:
        return net(SparseTensor(rows, feats)).feats

    return mlx.nn.value_and_grad(net, lambda: run().square().mean()) if training else run


def measure(path: str, training: bool, repeats: int) -> dict[str, float]:
    """The median seconds of a pass on the saved coordinates, after a warm-up, and the peak RSS."""
    mx.set_default_device(mx.Device(mx.cpu))
    (timing,) = harness.time_together([work_for(np.load(path), training)], repeats)
    return {"seconds": timing.median, "rss": peak_rss()}


def _cost(result: dict[str, float]) -> str:
    return f"{result['seconds']:.2f} s, {result['rss'] / 2**20:,.0f} MiB"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sweep", type=Path, help="a point-cloud file (default: a generated sweep)"
    )
    parser.add_argument("--peer", type=Path, help="a checkout of Pointcept/PointTransformerV3")
    parser.add_argument(
        "--fused-peer",
        action="store_true",
        help="give the peer PyTorch's fused attention in place of flash attention, with no target",
    )
    parser.add_argument("--stages", nargs="+", choices=SPEED_UPS, default=list(SPEED_UPS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options, is_missed = parser.parse_args(), False
    if options.peer and not (options.peer / "model.py").is_file():
        parser.error(f"{options.peer} has no model.py")
    os.environ.update(
        dict.fromkeys((harness.THREADS_VARIABLE, "OMP_NUM_THREADS"), str(options.threads))
    )
    coords = voxels(options.sweep)
    print(f"{len(coords):,} voxels of {options.sweep or 'a generated sweep'}, in float32")
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "coords.npy"))
        np.save(path, coords)
        for stage in options.stages:
            passes = (stage == "train", options.repeats)
            ours = in_fresh_process("benchmarks.point_transformer", "measure", path, *passes)
            print(f"{stage}: {_cost(ours)}", flush=True)
            if options.peer:
                arguments = (path, str(options.peer), options.fused_peer, *passes)
                peer = in_fresh_process("benchmarks.pointcept_peer", "measure", *arguments)
                speed, memory = peer["seconds"] / ours["seconds"], ours["rss"] / peer["rss"]
                missed = not options.fused_peer and (speed < SPEED_UPS[stage] or memory >= 1)
                ratios = f"{speed:.2f}× its speed, in {memory:.2f} of its memory"
                print(f"  the peer: {_cost(peer)}; {ratios}{' MISSED' * missed}", flush=True)
                is_missed |= missed
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
