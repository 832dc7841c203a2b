"""Pooling, normalisation, voxelising and devoxelising with cached maps, against a plain copy.

The copy reads half of the bytes that the operation must touch and writes the other half, on the
same number of threads. An operation touches its input, its output and the row numbers and weights
that link them. One that needs statistics of all rows reads its input twice. The copy writes to
memory that it has used before, so MLX is allowed to cache its buffers too.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result
from benchmarks.scans import SCANS
from mlx_lattice import SparseTensor, nn, ops

CHANNELS = 64


class Operation(NamedTuple):
    work: harness.Work
    read_bytes: int
    edges: int = 0
    volume: int = 1


def _on_voxels(coords: np.ndarray) -> dict[str, Operation]:
    x, norm = harness.random_tensor(coords, CHANNELS), nn.BatchNorm(CHANNELS).eval()
    rows, size, edges = len(coords), x.feats.nbytes, harness.count_edges(coords)
    cube = functools.partial(ops.avg_pool3d, x, kernel_size=3, stride=1)
    return {
        "2³ max pooling": Operation(lambda: ops.max_pool3d(x), size + 4 * rows, rows, 8),
        "2³ average pooling": Operation(lambda: ops.avg_pool3d(x), size + 4 * rows, rows, 8),
        "3³ average pooling": Operation(cube, size + 4 * edges, edges, 27),
        "Global average pooling": Operation(lambda: ops.global_avg_pool(x), size, rows),
        "Batch norm, evaluation": Operation(lambda: norm(x), size),
        "Batch norm, training": Operation(lambda: ops.batch_norm(x), 2 * size),
        "Group norm": Operation(lambda: ops.group_norm(x, 8), 2 * size),
        "Layer norm": Operation(lambda: ops.layer_norm(x), size),
    }


def _on_points(xyz: np.ndarray, voxel_size: float) -> dict[str, Operation]:
    points, feats = mx.array(xyz), harness.random_features(len(xyz), CHANNELS)
    quantization = ops.sparse_quantize(points, voxel_size)
    voxelize = functools.partial(ops.voxelize_with_quantization, quantization, feats)
    voxels = voxelize()
    corners = ops.build_point_voxel_map(points, voxels.coords, voxels.active_rows, voxel_size)
    edges = int(np.count_nonzero(np.asarray(corners.rows) >= 0))
    devoxelize = functools.partial(ops.devoxelize, points, voxels, point_voxel_map=corners)
    return {
        "Voxelising": Operation(voxelize, feats.nbytes + 4 * len(xyz), len(xyz)),
        "Devoxelising, trilinear": Operation(devoxelize, voxels.feats.nbytes + 8 * edges, edges, 8),
    }


def _copy(pool: ThreadPoolExecutor, sources: np.ndarray, targets: np.ndarray) -> None:
    list(pool.map(np.copyto, targets, sources))


@contextlib.contextmanager
def _reusing_buffers() -> Iterator[None]:
    before = mx.set_cache_limit(1 << 30)
    try:
        yield
    finally:
        mx.set_cache_limit(before)
        mx.clear_cache()


def bandwidth(bench: Bench) -> Iterator[Result]:
    with ThreadPoolExecutor(bench.threads) as pool, _reusing_buffers():
        for scan, coords in bench.scans.items():
            points, voxel_size = SCANS[scan].points(bench.options.scans), SCANS[scan].voxel_size
            for name, operation in (_on_voxels(coords) | _on_points(points, voxel_size)).items():
                out = operation.work()
                out = out.feats if isinstance(out, SparseTensor) else out
                share = (operation.read_bytes + out.nbytes) // (2 * bench.threads)
                copy = functools.partial(_copy, pool, *np.ones((2, bench.threads, share), np.uint8))
                del out
                ours, plain = harness.time_together([operation.work, copy], 8 * bench.repeats)
                case = Case(scan, len(coords), *operation[2:], CHANNELS, "memory")
                measured, ratio = harness.milliseconds(ours.best), ours.best / plain.best
                yield Result(name, case, measured, ratio, "× a plain copy's time", 2, True)


SUITES = (bandwidth,)
