"""MinkUNet18 as an artifact against the module that it was exported from.

Run ``python -m benchmarks.artifact``. The target is a time ratio of at most 1.1. Every call gets
fresh arrays, so both sides build all their relations.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np

from mlx_lattice import SparseTensor, artifact, backend, io, ops
from mlx_lattice.models import MinkUNet18

TARGET = 1.1


def main() -> int:
    """Print both times; the status is 1 if the ratio misses the target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", default=Path("../shared/data/scans/kitti_sweep.bin"))
    parser.add_argument("--voxel-size", type=float, default=0.05)
    parser.add_argument("--bits", type=int, choices=(4, 8))
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    points = np.random.default_rng(0).permutation(io.read_points(args.scan).xyz)
    voxels = ops.voxelize(points, mx.random.normal((len(points), 4)), args.voxel_size)
    model = MinkUNet18(4, 20).eval()
    if args.bits:
        mlx.nn.quantize(model, bits=args.bits)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        artifact.export_lattice_artifact(model, voxels, folder)
        exported = time.perf_counter()
        program = artifact.load_lattice_program(folder)
        loaded = time.perf_counter()

    calls = {
        "module": lambda coords, feats, _: model(SparseTensor(coords, feats)),
        "artifact": program,
    }
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(args.repeats):
        for name, call in calls.items():
            arrays = [mx.array(a) for a in (voxels.coords, voxels.feats, voxels.active_rows)]
            mx.eval(arrays)
            begin = time.perf_counter()
            mx.eval(call(*arrays))
            best[name] = min(best[name], time.perf_counter() - begin)

    ratio = best["artifact"] / best["module"]
    print(
        f"{voxels.capacity:,} voxels, {len(program.plan.ops)} ops, {backend.current_route().name}"
    )
    print(f"export and check {exported - start:.1f} s, load {loaded - exported:.2f} s")
    print(f"module {best['module']:.3f} s, artifact {best['artifact']:.3f} s, ratio {ratio:.3f}")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
