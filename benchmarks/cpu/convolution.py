"""Single convolutions and their relation, against the matmul limit and spconv."""

import functools
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result
from mlx_lattice import SparseTensor, backend, nn, ops

SHARE_BY_CHANNELS = {32: 0.5, 64: 0.6, 128: 0.75, 256: 0.75}
SMALL_CLOUD = 500


def _layer(channels: int, size: int = 3, groups: int = 1) -> nn.SubmConv3d:
    layer = nn.SubmConv3d(channels, channels, kernel_size=size, bias=False, groups=groups)
    mx.eval(layer.parameters())
    return layer


def dense(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        edges = harness.count_edges(coords)
        for channels, target in SHARE_BY_CHANNELS.items():
            work = functools.partial(_layer(channels), harness.random_tensor(coords, channels))
            case = Case(scan, len(coords), edges, 27, channels, "arithmetic")
            rounds = harness.time_beside_matmul(work, 2 * bench.repeats, 256 // channels)
            name = f"3³ convolution, {channels} channels"
            yield bench.of_limit(name, case, 2 * edges * channels**2, rounds, target)


def _gradient_works(coords: np.ndarray, channels: int) -> dict[str, harness.Work]:
    x, layer = harness.random_tensor(coords, channels), _layer(channels)
    weight, cotangent = layer.weight, harness.random_features(len(coords), channels)

    def convolve(feats: mx.array, weight: mx.array) -> mx.array:
        return ops.subm_conv3d(x.replace(feats=feats), weight, kernel_size=3).feats

    def only(index: int) -> mx.array:
        # A gradient that nobody asks for is not computed, nor is the forward pass.
        operands = [x.feats, weight]
        return mx.vjp(
            lambda moved: convolve(*operands[:index], moved, *operands[index + 1 :]),
            [operands[index]],
            [cotangent],
        )[1][0]

    return {"input": lambda: only(0), "weight": lambda: only(1)}


def gradients(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        edges = harness.count_edges(coords)
        case = Case(scan, len(coords), edges, 27, 32, "arithmetic")
        for name, work in _gradient_works(coords, 32).items():
            rounds = harness.time_beside_matmul(work, 2 * bench.repeats, 8)
            yield bench.of_limit(
                f"3³ {name} gradient, 32 channels", case, 2 * edges * 32**2, rounds, 0.5
            )


def depthwise(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        x = harness.random_tensor(coords, 128)
        for size in (3, 7):
            works = [functools.partial(_layer(128, size, groups), x) for groups in (128, 1)]
            ours, full = (t.best for t in harness.time_together(works, bench.repeats))
            case = Case(
                scan, len(coords), harness.count_edges(coords, size), size**3, 128, "memory"
            )
            name, against = f"{size}³ depthwise, 128 channels", "× the dense layer's speed"
            yield Result(name, case, harness.milliseconds(ours), full / ours, against, 3)


def _build_relation(coords: mx.array, feats: mx.array) -> mx.array:
    return backend.prepare(harness.submanifold_map(SparseTensor(coords, feats)))


def relation(bench: Bench) -> Iterator[Result]:
    for scan, coords in bench.scans.items():
        if peer := bench.spconv(coords, "relation", 4 * bench.repeats):
            x = harness.random_tensor(coords, 1)
            timing = bench.time(functools.partial(_build_relation, x.coords, x.feats), 20)
            case = Case(
                scan, len(coords), harness.count_edges(coords), 27, "", "relations", "int32"
            )
            name = "3³ kernel map from shuffled rows"
            yield harness.faster_than_spconv(name, case, timing, peer["seconds"], 10)


def small_cloud(bench: Bench) -> Iterator[Result]:
    for scan, whole in bench.scans.items():
        distances = np.square(whole - whole[0]).sum(axis=1)
        coords = whole[np.sort(np.argsort(distances)[:SMALL_CLOUD])]
        if peer := bench.spconv(coords, "convolution", 20 * bench.repeats):
            work = functools.partial(_layer(32), harness.random_tensor(coords, 32))
            case = Case(scan, len(coords), harness.count_edges(coords), 27, 32, "Python")
            name, timing = f"3³ convolution of {SMALL_CLOUD} voxels", bench.time(work, 100)
            yield harness.faster_than_spconv(name, case, timing, peer["seconds"], 3)


SUITES = (dense, gradients, depthwise, relation, small_cloud)
