"""The program that `benchmarks.pytorch` runs on either library. It imports spconv only when run."""

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.process import peak_rss


def _peer(is_ours: bool) -> Any:
    if is_ours:
        import mlx_lattice.torch

        mlx_lattice.torch.install()
    from benchmarks import spconv_peer

    # spconv's backward pass asks for the CUDA stream even where there is no CUDA.
    spconv_peer.ops.get_current_stream = int
    return spconv_peer


def _narrow(peer: Any) -> nn.Module:
    """A U-Net in spconv's usual manner, in which PyTorch's own layers take a large share."""
    spconv = peer.spconv

    def unit(kind: Any, c_in: int, c_out: int, key: str, **options: int) -> nn.Module:
        conv = kind(c_in, c_out, 3, bias=False, indice_key=key, **options)
        return spconv.SparseSequential(conv, nn.BatchNorm1d(c_out), nn.ReLU())

    def level(width: int, depth: int) -> nn.Module:
        layers = [peer.BasicBlock(width, width, f"level {depth}")]
        if depth < 2:
            detour = spconv.SparseSequential(
                unit(spconv.SparseConv3d, width, 2 * width, f"below {depth}", stride=2, padding=1),
                level(2 * width, depth + 1),
                unit(spconv.SparseInverseConv3d, 2 * width, width, f"below {depth}"),
            )
            layers += [
                spconv.ConcatTable().add(spconv.Identity()).add(detour),
                spconv.JoinTable(),
                unit(spconv.SubMConv3d, 2 * width, width, f"level {depth}"),
            ]
        return spconv.SparseSequential(*layers)

    stem = unit(spconv.SubMConv3d, peer.INPUTS, 16, "level 0")
    return spconv.SparseSequential(stem, level(16, 0), nn.Linear(16, peer.CLASSES))


def _step(peer: Any, network: str, stage: str) -> Callable[[Any], None]:
    """A pass over a grid from `boxed`. Its kernel maps are built anew, as for a new cloud."""
    net = (_narrow(peer) if network == "narrow" else peer.minkunet18()).train(stage == "training")
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9)

    @torch.set_grad_enabled(net.training)
    def step(grid: Any) -> None:
        rows, *box = grid
        x = peer.Tensor(torch.ones(len(rows), peer.INPUTS).uniform_(), rows.clone(), *box)
        scores = net(x).features
        if net.training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, rows[:, 1].long() % peer.CLASSES).backward()
            optimizer.step()

    return step


def seconds(is_ours: bool, path: str, network: str, stage: str, repeats: int) -> float:
    """The median time of a step, after a warm-up."""
    peer = _peer(is_ours)
    step, grid = _step(peer, network, stage), peer.boxed(np.load(path))
    return statistics.median(timeit.repeat(lambda: step(grid), number=1, repeat=1 + repeats)[1:])


def peaks(path: str, rows: int, steps: int) -> list[int]:
    """The peak RSS after a fifth of the training steps and after all, each on another crop."""
    peer, coords, rng = _peer(True), np.load(path), np.random.default_rng(0)
    step, found = _step(peer, "narrow", "training"), []
    for _ in range(steps):
        distances = np.abs(coords - rng.choice(coords)).max(axis=1)
        step(peer.boxed(coords[np.argpartition(distances, rows)[:rows]]))
        found.append(peak_rss())
    return [found[steps // 5], found[-1]]
