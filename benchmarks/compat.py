"""MinkUNet18 written with MinkowskiEngine's names, against our own, with the same weights."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn
import numpy as np

import mlx_lattice.compat.minkowski as ME
from benchmarks import harness
from benchmarks.harness import Bench, Case, Result, milliseconds
from mlx_lattice import SparseTensor, convert, fused
from mlx_lattice.models import MinkUNet18

INPUTS, CLASSES = 4, 20
PLANES = (32, 64, 128, 256, 256, 128, 96, 96)
TARGET = 1.1


class PortedMinkUNet(ME.MinkowskiNetwork):
    """Layer by layer, as a port would be, under the module names of the published checkpoints."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        planes: tuple[int, ...] = PLANES,
        layers: tuple[int, ...] = (2,) * 8,
        block: Any = ME.BasicBlock,
    ) -> None:
        super().__init__(3)
        self.conv0p1s1 = ME.MinkowskiConvolution(in_channels, 32, 5, dimension=3)
        self.bn0, self.relu = ME.MinkowskiBatchNorm(32), ME.MinkowskiReLU(inplace=True)
        width, skips = 32, []
        for stage, (conv, norm) in enumerate(self.resamplers()):
            if stage < 4:
                skips.append(width)
                self[conv] = ME.MinkowskiConvolution(width, width, 2, 2, dimension=3)
            else:
                self[conv] = ME.MinkowskiConvolutionTranspose(
                    width, planes[stage], 2, 2, dimension=3
                )
                width = planes[stage] + skips.pop()
            self[norm] = ME.MinkowskiBatchNorm(self[conv].out_channels)
            blocks, wide = ME.Sequential(), planes[stage] * block.expansion
            for _ in range(layers[stage]):
                shortcut = None
                if width != wide:
                    projection = ME.MinkowskiConvolution(width, wide, 1, dimension=3)
                    shortcut = ME.Sequential(projection, ME.MinkowskiBatchNorm(wide))
                blocks.append(block(width, planes[stage], downsample=shortcut, dimension=3))
                width = wide
            self[f"block{stage + 1}"] = blocks
        self.final = ME.MinkowskiConvolution(width, out_channels, 1, bias=True, dimension=3)

    @staticmethod
    def resamplers() -> list[tuple[str, str]]:
        convs = ["conv1p1s2", "conv2p2s2", "conv3p4s2", "conv4p8s2"]
        convs += ["convtr4p16s2", "convtr5p8s2", "convtr6p4s2", "convtr7p2s2"]
        norms = ["bn1", "bn2", "bn3", "bn4", "bntr4", "bntr5", "bntr6", "bntr7"]
        return list(zip(convs, norms, strict=True))

    def forward(self, x: ME.SparseTensor) -> ME.SparseTensor:
        x, skips = self.relu(self.bn0(self.conv0p1s1(x))), []
        for stage, (conv, norm) in enumerate(self.resamplers()):
            if stage < 4:
                skips.append(x)
            x = self.relu(self[norm](self[conv](x)))
            x = self[f"block{stage + 1}"](x if stage < 4 else ME.cat(x, skips.pop()))
        return self.final(x)


def _compare(bench: Bench, work: str, wrap: Callable[..., harness.Work]) -> Iterator[Result]:
    ported, native = PortedMinkUNet(INPUTS, CLASSES), MinkUNet18(INPUTS, CLASSES)
    convert.load_checkpoint(native, ported.state_dict(), "minkowski")
    for scan, coords in bench.scans.items():
        rows, feats = mx.array(coords), harness.random_features(len(coords), INPUTS)
        runs = [
            lambda rows=rows, feats=feats: fused(ported)(ME.SparseTensor(feats, rows)).F,
            lambda rows=rows, feats=feats: native(SparseTensor(rows, feats)).feats,
        ]
        ported.eval(), native.eval()
        np.testing.assert_allclose(runs[0](), runs[1](), atol=1e-4)
        works = [wrap(net, run) for net, run in zip((ported, native), runs, strict=True)]
        theirs, ours = harness.time_together(works, bench.repeats)
        case = Case(scan, len(coords), harness.count_edges(coords), "1-125", "4-384", "arithmetic")
        against = f"× our own time ({milliseconds(ours.best)})"
        ratio = theirs.best / ours.best
        yield Result(work, case, milliseconds(theirs.best), ratio, against, TARGET, True)


def forward(bench: Bench) -> Iterator[Result]:
    return _compare(bench, "ported MinkUNet18, forward", lambda _, run: run)


def training(bench: Bench) -> Iterator[Result]:
    def step(net: mlx.nn.Module, run: harness.Work) -> harness.Work:
        return mlx.nn.value_and_grad(net.train(), lambda: run().square().mean())

    return _compare(bench, "ported MinkUNet18, gradients", step)


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, [forward, training]))
