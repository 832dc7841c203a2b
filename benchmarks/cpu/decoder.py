"""A sparse generative decoder in float16: residual blocks and subdivision from 64³ to 512³.

It grows a sphere's surface of about a million voxels. The children to keep are given, as in
teacher forcing, so that untrained weights do the work of trained ones.
"""

from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np
from mlx.utils import tree_flatten

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result
from benchmarks.process import in_fresh_process, peak_rss
from mlx_lattice import SparseTensor, fused, nn, ops

CHANNELS = (256, 128, 64, 64)
BLOCKS = 2
RADIUS = 232
MEBIBYTE = 1 << 20
# A relation holds a row number and a slot for each edge. Each level also holds its coordinates,
# their sorted order, and each row's parent and place in it.
EDGE_BYTES, ROW_BYTES = 6, 16 + 4 + 8


class Block(mlx.nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norms = [nn.LayerNorm(channels) for _ in range(2)]
        self.convs = [nn.SubmConv3d(channels, channels, kernel_size=3) for _ in range(2)]

    @fused
    def __call__(self, x: SparseTensor) -> SparseTensor:
        y = self.convs[0](ops.silu(self.norms[0](x)))
        return x + self.convs[1](ops.silu(self.norms[1](y)))


class Decoder(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stages = [[Block(channels) for _ in range(BLOCKS)] for channels in CHANNELS]
        self.narrow = [nn.Linear(*pair) for pair in zip(CHANNELS, (*CHANNELS[1:], 8), strict=True)]

    def __call__(self, x: SparseTensor, masks: list[mx.array]) -> SparseTensor:
        for blocks, narrow, mask in zip(self.stages, self.narrow, (*masks, None), strict=True):
            for block in blocks:
                x = block(x)
            x = narrow(x) if mask is None else ops.subdivide(narrow(x), mask)
        return x


def grow_sphere() -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each level's cells, and the children that each subdivision keeps."""

    def is_crossed(cells: np.ndarray, size: int) -> np.ndarray:
        middle = np.abs((cells + 0.5) * size - 256)
        nearest, farthest = (np.square(middle + side * size / 2).sum(-1) for side in (-1, 1))
        return (nearest <= RADIUS**2) & (farthest > RADIUS**2)

    grid = np.argwhere(np.ones((64, 64, 64)))
    levels, masks = [grid[is_crossed(grid, 8)]], []
    corners = np.argwhere(np.ones((2, 2, 2)))[:, ::-1]
    for size in (4, 2, 1):
        children = 2 * levels[-1][:, None] + corners
        masks.append(is_crossed(children, size))
        levels.append(children[masks[-1]])
    levels = [np.pad(cells, ((0, 0), (1, 0))).astype(np.int32) for cells in levels]
    return levels, masks


def measure(path: str, repeats: int) -> dict[str, Any]:
    """Decode in this process, which has done nothing else."""
    mx.set_default_device(mx.Device(mx.cpu))
    coords, *masks = map(mx.array, np.load(path).values())
    net, latent = Decoder(), harness.random_features(len(coords), CHANNELS[0], mx.float16)
    net.set_dtype(mx.float16)
    for _, parameter in tree_flatten(net.parameters()):
        mx.eval(parameter)
    before = peak_rss()
    rounds = harness.time_beside_matmul(
        lambda: net(SparseTensor(coords, latent, stride=8), masks), repeats
    )
    return {"rounds": rounds, "growth": peak_rss() - before}


def decoder(bench: Bench) -> Iterator[Result]:
    levels, masks = grow_sphere()
    path = bench.folder / "sphere.npz"
    np.savez(path, levels[0], *masks)
    run = in_fresh_process(__name__, "measure", str(path), bench.repeats // 2 + 1)
    rows, edges = np.array([(len(cells), harness.count_edges(cells)) for cells in levels]).T
    case = Case("sphere", int(rows[-1]), int(edges.sum()), 27, "64-256", "arithmetic", "float16")
    name, flops = "Generative decoder", 4 * BLOCKS * float(edges @ np.square(CHANNELS))
    yield bench.of_limit(name, case, flops, harness.Rounds(*run["rounds"]), None)
    largest = 2 * (rows * CHANNELS).max()
    relations = EDGE_BYTES * edges.sum() + ROW_BYTES * rows.sum()
    against = f"× its largest activation ({largest / MEBIBYTE:.0f} MiB), less relations"
    ratio = float((run["growth"] - relations) / largest)
    yield Result(name, case, f"{run['growth'] / MEBIBYTE:.0f} MiB", ratio, against, 4, True)


SUITES = (decoder,)
