"""The same workloads in spconv, on the CPU. The harness calls `measure` in a fresh process."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import spconv.pytorch as spconv
import torch
from spconv.core import ConvAlgo
from spconv.pytorch import ops
from torch import nn

from benchmarks.process import peak_rss

INPUTS, CLASSES, STEM = 4, 20, 32
PLANES = (32, 64, 128, 256, 256, 128, 96, 96)
COARSEST_CELL = 2 ** (len(PLANES) // 2)

Tensor = spconv.SparseConvTensor


def _normed(
    kind: Any, c_in: int, c_out: int, size: int, key: str, **options: int
) -> list[nn.Module]:
    """Layers with the same key share their rulebook."""
    return [kind(c_in, c_out, size, bias=False, indice_key=key, **options), nn.BatchNorm1d(c_out)]


class BasicBlock(spconv.SparseModule):
    def __init__(self, c_in: int, c_out: int, key: str) -> None:
        super().__init__()
        first, second = (_normed(spconv.SubMConv3d, c, c_out, 3, key) for c in (c_in, c_out))
        self.branch = spconv.SparseSequential(*first, nn.ReLU(), *second)
        projection = (nn.Linear(c_in, c_out, bias=False), nn.BatchNorm1d(c_out))
        self.shortcut = nn.Sequential(*projection if c_in != c_out else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.branch(x)
        return y.replace_feature((y.features + self.shortcut(x.features)).relu())


def _blocks(c_in: int, c_out: int, level: int) -> list[nn.Module]:
    return [BasicBlock(c, c_out, f"level {level}") for c in (c_in, c_out)]


class Detour(spconv.SparseModule):
    """Goes down from a level, through all coarser ones and back up, and appends its own input."""

    def __init__(self, channels: int, level: int) -> None:
        super().__init__()
        key, planes, returned = f"below {level}", PLANES[level], PLANES[-1 - level]
        layers = [*_normed(spconv.SparseConv3d, channels, channels, 2, key, stride=2), nn.ReLU()]
        layers += _blocks(channels, planes, level + 1)
        if 2 ** (level + 1) < COARSEST_CELL:
            joined, planes = planes, PLANES[-2 - level]
            layers += [Detour(joined, level + 1), *_blocks(planes + joined, planes, level + 1)]
        layers += [*_normed(spconv.SparseInverseConv3d, planes, returned, 2, key), nn.ReLU()]
        self.layers = spconv.SparseSequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        y = self.layers(x)
        return y.replace_feature(torch.hstack([y.features, x.features]))


def minkunet18() -> nn.Module:
    return spconv.SparseSequential(
        *_normed(spconv.SubMConv3d, INPUTS, STEM, 5, "stem"),
        nn.ReLU(),
        Detour(STEM, 0),
        *_blocks(PLANES[-1] + STEM, PLANES[-1], 0),
        nn.Linear(PLANES[-1], CLASSES),
    )


def boxed(coords: np.ndarray) -> tuple[torch.Tensor, list[int], int]:
    """The rows, grid shape and batch size for spconv, whose grids start at 0.

    The grid starts and ends on a coarsest cell, so every level has the same rows as ours.
    """
    cells = coords[:, 1:] // COARSEST_CELL
    origin, end = cells.min(axis=0) * COARSEST_CELL, (cells.max(axis=0) + 1) * COARSEST_CELL
    rows = torch.tensor(coords - [0, *origin], dtype=torch.int32)
    return rows, (end - origin).tolist(), int(coords[:, 0].max()) + 1


def _relation(grid: tuple[Any, ...]) -> Callable[[], Any]:
    rows, shape, batch_size = grid
    kernel = {"ksize": 3, "stride": 1, "padding": 1, "dilation": 1, "out_padding": 0}
    per_axis = {name: [value] * 3 for name, value in kernel.items()}
    return lambda: ops.get_indice_pairs(
        rows, batch_size, shape, ConvAlgo.Native, subm=True, **per_axis
    )


def _convolution(grid: tuple[Any, ...]) -> Callable[[], Any]:
    layer = spconv.SubMConv3d(32, 32, 3, bias=False, indice_key="cached").eval()
    with_rulebook = layer(Tensor(torch.randn(len(grid[0]), 32), *grid))
    return lambda: layer(with_rulebook)


def _forward(grid: tuple[Any, ...]) -> Callable[[], torch.Tensor]:
    net, feats = minkunet18().eval(), torch.randn(len(grid[0]), INPUTS)
    return lambda: net(Tensor(feats, *grid)).features


def _training(grid: tuple[Any, ...]) -> Callable[[], Any]:
    # spconv's backward pass asks for the CUDA stream even where there is no CUDA.
    ops.get_current_stream = int
    net, feats = minkunet18(), torch.randn(len(grid[0]), INPUTS)
    labels, parameters = torch.randint(CLASSES, (len(feats),)), list(net.parameters())
    return lambda: torch.autograd.grad(
        nn.functional.cross_entropy(net(Tensor(feats, *grid)).features, labels), parameters
    )


STAGES = {
    "relation": _relation,
    "convolution": _convolution,
    "forward": _forward,
    "train": _training,
}


def measure(path: str, stage: str, repeats: int) -> dict[str, float]:
    """The median seconds of a stage on the saved coordinates, after a warm-up, and the peak RSS."""
    with torch.set_grad_enabled(stage == "train"):
        times = timeit.repeat(STAGES[stage](boxed(np.load(path))), number=1, repeat=1 + repeats)
    return {"seconds": statistics.median(times[1:]), "rss": peak_rss()}
