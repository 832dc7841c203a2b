"""MinkUNet18, with every relation built afresh: speed, memory, precisions and scaling."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np
from mlx.utils import tree_flatten

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result, milliseconds
from benchmarks.process import in_fresh_process, peak_rss
from mlx_lattice import SparseTensor, backend_info, ops
from mlx_lattice.models import MinkUNet, MinkUNet18

INPUTS, CLASSES = 4, 20
SMALL_PLANES = (16, 32, 32, 16)
NARROW_SHARE_BY_ISA = {"avx512": 0.35, "avx2": 0.5}
WEIGHT_SHARE_BY_BITS = {4: 0.19, 8: 0.32}
MEBIBYTE = 1 << 20


def _network(dtype: mx.Dtype = mx.float32) -> MinkUNet:
    net = MinkUNet18(INPUTS, CLASSES)
    net.set_dtype(dtype)
    # One at a time, since MLX's random numbers take several times their own size to make.
    for _, parameter in tree_flatten(net.parameters()):
        mx.eval(parameter)
    return net


def _forward(net: MinkUNet, coords: np.ndarray, dtype: mx.Dtype = mx.float32) -> harness.Work:
    rows, feats = mx.array(coords), harness.random_features(len(coords), INPUTS, dtype)
    return lambda: net.eval()(SparseTensor(rows, feats))


def _training(net: MinkUNet, coords: np.ndarray) -> harness.Work:
    rows, feats = mx.array(coords), harness.random_features(len(coords), INPUTS)
    labels = mx.array(np.random.default_rng(2).integers(CLASSES, size=len(coords)))

    def loss() -> mx.array:
        return ops.cross_entropy(net.train()(SparseTensor(rows, feats)), labels)

    return mlx.nn.value_and_grad(net, loss)


def _weights(module: mlx.nn.Module) -> list[mx.array]:
    return [array for _, array in tree_flatten(module.parameters()) if array.ndim > 1]


def count_work(net: MinkUNet, coords: np.ndarray) -> tuple[int, int]:
    """The edges of all layers, and the useful FLOPs of one forward pass."""
    levels = [coords]
    for _ in net.down:
        levels.append(np.unique(levels[-1] // np.array([1, 2, 2, 2], np.int32), axis=0))
    edges_of = functools.cache(lambda level, size: harness.count_edges(levels[level], size))
    placed = [(0, net.stem), (0, net.head)]
    for level, (up, blocks) in enumerate(zip(net.up[::-1], net.decoder[::-1], strict=True)):
        placed += [(level, module) for module in (net.down[level], up, *blocks)]
        placed += [(level + 1, block) for block in net.encoder[level]]
    edges = flops = 0
    for level, module in placed:
        for weight in _weights(module):
            # With a kernel of size 1 or 2, each fine row has one edge.
            size = weight.shape[1] if weight.ndim == 5 else 1
            count = edges_of(level, size) if size > 2 else len(levels[level])
            edges += count
            flops += 2 * count * weight.shape[0] * weight.shape[-1]
    return edges, flops


def network_case(scan: str, coords: np.ndarray, dtype: str = "float32") -> Case:
    edges, _ = count_work(MinkUNet18(INPUTS, CLASSES), coords)
    return Case(scan, len(coords), edges, "1-125", "32-256", "arithmetic", dtype)


def measure(path: str, stage: str, repeats: int) -> dict[str, Any]:
    """Time one stage in this process, which has done nothing else."""
    mx.set_default_device(mx.Device(mx.cpu))
    coords, net = np.load(path), _network()
    work = _training(net, coords) if stage == "train" else _forward(net, coords)
    return {"rounds": harness.time_beside_matmul(work, repeats), "rss": peak_rss()}


def _against_spconv(bench: Bench, stage: str) -> Iterator[Result]:
    name, passes, share, speed = {
        "forward": ("MinkUNet18 forward", 1, 0.8, 2),
        "train": ("MinkUNet18 forward and backward", 3, 0.7, 2),
    }[stage]
    for scan, coords in bench.scans.items():
        case = network_case(scan, coords)
        ours = in_fresh_process(__name__, "measure", bench.saved(coords), stage, bench.repeats)
        flops = passes * count_work(MinkUNet18(INPUTS, CLASSES), coords)[1]
        rounds = harness.Rounds(*ours["rounds"])
        yield bench.of_limit(name, case, flops, rounds, share)
        if peer := bench.spconv(coords, stage, max(1, bench.repeats // 2)):
            yield harness.faster_than_spconv(name, case, rounds.timing, peer["seconds"], speed)
            own, other = ours["rss"] / MEBIBYTE, peer["rss"] / MEBIBYTE
            measured = f"{own:.0f} against {other:.0f} MiB"
            yield Result(name, case, measured, own / other, "of spconv's peak RSS", 0.5, True)


def forward(bench: Bench) -> Iterator[Result]:
    return _against_spconv(bench, "forward")


def training(bench: Bench) -> Iterator[Result]:
    return _against_spconv(bench, "train")


def small_channels(bench: Bench) -> Iterator[Result]:
    net = MinkUNet(INPUTS, CLASSES, planes=SMALL_PLANES, stem_channels=16, stem_kernel_size=3)
    for scan, coords in bench.scans.items():
        edges, flops = count_work(net, coords)
        case = Case(scan, len(coords), edges, "1-27", "16-32", "memory")
        rounds = harness.time_beside_matmul(_training(net, coords), 3 * bench.repeats)
        target = NARROW_SHARE_BY_ISA.get(backend_info()["isa"])
        yield bench.of_limit("Narrow U-Net forward and backward", case, 3 * flops, rounds, target)


def _array_bytes(work: harness.Work) -> int:
    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    mx.eval(work())
    return mx.get_peak_memory() - resident


def half_precision(bench: Bench) -> Iterator[Result]:
    nets = {name: _network(getattr(mx, name)) for name in ("float32", "float16", "bfloat16")}
    for scan, coords in bench.scans.items():
        works = {name: _forward(net, coords, getattr(mx, name)) for name, net in nets.items()}
        single, *halves = (t.best for t in harness.time_together([*works.values()], bench.repeats))
        full = _array_bytes(works.pop("float32"))
        for (dtype, work), seconds in zip(works.items(), halves, strict=True):
            name, case = f"MinkUNet18 forward, {dtype}", network_case(scan, coords, dtype)
            against = "of float32's time"
            yield Result(name, case, milliseconds(seconds), seconds / single, against, 1, True)
            # The arrays include coordinates and row numbers, which do not shrink.
            size, against = _array_bytes(work), "of float32's array memory"
            yield Result(name, case, f"{size / MEBIBYTE:.0f} MiB", size / full, against, 0.55, True)


def quantized(bench: Bench) -> Iterator[Result]:
    nets = [_network() for _ in range(1 + len(WEIGHT_SHARE_BY_BITS))]
    for net, bits in zip(nets[1:], WEIGHT_SHARE_BY_BITS, strict=True):
        mlx.nn.quantize(net, bits=bits)
        mx.eval(net.parameters())
    full, *sizes = (sum(array.nbytes for array in _weights(net)) for net in nets)
    for scan, coords in bench.scans.items():
        case, works = network_case(scan, coords), [_forward(net, coords) for net in nets]
        single, *times = (t.best for t in harness.time_together(works, bench.repeats))
        for (bits, share), size, seconds in zip(
            WEIGHT_SHARE_BY_BITS.items(), sizes, times, strict=True
        ):
            name, against = f"MinkUNet18 forward, int{bits}", "of float32's time"
            yield Result(name, case, milliseconds(seconds), seconds / single, against, 1.15, True)
            against = "of float32's weights"
            yield Result(
                name, case, f"{size / MEBIBYTE:.0f} MiB", size / full, against, share, True
            )


def _on_threads(count: int, work: harness.Work) -> Any:
    before, os.environ[harness.THREADS_VARIABLE] = os.environ[harness.THREADS_VARIABLE], str(count)
    try:
        return work()
    finally:
        os.environ[harness.THREADS_VARIABLE] = before


def threads(bench: Bench) -> Iterator[Result]:
    net = _network()
    for scan, coords in bench.scans.items():
        works = [functools.partial(_on_threads, n, _forward(net, coords)) for n in (1, 2)]
        one, two = (t.best for t in harness.time_together(works, bench.repeats))
        name, against = "MinkUNet18 forward, two threads", "× one thread's speed"
        yield Result(name, network_case(scan, coords), milliseconds(two), one / two, against, 1.8)


def _tenfold(coords: np.ndarray) -> dict[str, np.ndarray]:
    """Ten copies, as a batch and side by side, a whole number of the coarsest cells apart."""
    pitch = (np.ptp(coords, axis=0) // 16 + 4) * 16
    moves = {
        "a batch": [(item, 0, 0, 0) for item in range(10)],
        "one scene": [pitch * (0, item // 5, item % 5, 0) for item in range(10)],
    }
    shuffle = np.random.default_rng(0).permutation
    return {
        name: shuffle(np.concatenate([coords + step for step in steps]).astype(np.int32))
        for name, steps in moves.items()
    }


def _ten_times(work: harness.Work) -> None:
    for _ in range(10):
        mx.eval(work())


def scaling(bench: Bench) -> Iterator[Result]:
    net = _network()
    for scan, coords in bench.scans.items():
        scenes, small = _tenfold(coords), _forward(net, coords)
        works = [_forward(net, many) for many in scenes.values()]
        # Timing ten small calls as one gives both sides the same share of any disturbance.
        timed = [functools.partial(_ten_times, small), *works]
        base, *times = (t.median for t in harness.time_together(timed, bench.repeats // 2 + 1))
        for (layout, many), work, seconds in zip(scenes.items(), works, times, strict=True):
            name, case = f"Ten times the voxels, as {layout}", network_case(scan, many)
            ratio = 10 * seconds / base
            yield Result(name, case, milliseconds(seconds), ratio, "× the time", 11, True)
            size = _array_bytes(work)
            ratio = size / _array_bytes(small)
            yield Result(name, case, f"{size / MEBIBYTE:.0f} MiB", ratio, "× the memory", 11, True)


SUITES = (forward, training, small_channels, half_precision, quantized, threads, scaling)
