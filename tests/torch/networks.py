"""The two recorded networks in PyTorch, and small tensors of each library."""

import torch
from torch import nn

from mlx_lattice.torch import minkowski as ME, spconv, torchsparse
from mlx_lattice.torch.minkowski.blocks import BasicBlock
from mlx_lattice.torch.torchsparse import layers as spnn
from tests.compat.helpers import cloud


def block(reads, writes):
    shortcut = ME.MinkowskiConvolution(reads, writes, 1, dimension=3), ME.MinkowskiBatchNorm(writes)
    downsample = nn.Sequential(*shortcut) if reads != writes else None
    return BasicBlock(reads, writes, downsample=downsample, dimension=3)


class UNet(ME.MinkowskiNetwork):
    def __init__(self, a=6, b=8, c=12):
        super().__init__(3)
        halving = {"kernel_size": 2, "stride": 2, "dimension": 3}
        self.conv0 = ME.MinkowskiConvolution(3, a, 5, dimension=3)
        self.conv1 = ME.MinkowskiConvolution(a, a, **halving)
        self.conv2 = ME.MinkowskiConvolution(b, c, **halving)
        self.convtr3 = ME.MinkowskiConvolutionTranspose(c, b, **halving)
        self.convtr4 = ME.MinkowskiConvolutionTranspose(b, a, **halving)
        for number, width in enumerate((a, a, c, b, a)):
            self.add_module(f"bn{number}", ME.MinkowskiBatchNorm(width))
        self.block1, self.block2 = block(a, b), block(c, c)
        self.block3, self.block4 = block(2 * b, b), block(2 * a, a)
        self.final = ME.MinkowskiConvolution(a, 5, 1, bias=True, dimension=3)
        self.relu = ME.MinkowskiReLU(inplace=True)

    def forward(self, x):
        x0 = self.relu(self.bn0(self.conv0(x)))
        x1 = self.block1(self.relu(self.bn1(self.conv1(x0))))
        y = self.block2(self.relu(self.bn2(self.conv2(x1))))
        y = self.block3(ME.cat(self.relu(self.bn3(self.convtr3(y))), x1))
        return self.final(self.block4(ME.cat(self.relu(self.bn4(self.convtr4(y))), x0)))


def unit(conv):
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, 1e-3), nn.ReLU(True))


class SpNet(spconv.SparseModule):
    def __init__(self, a=6, b=8, c=12):
        super().__init__()
        self.stem = unit(spconv.SubMConv3d(3, a, 3, bias=False, indice_key="subm0"))
        self.down1 = unit(spconv.SparseConv3d(a, b, 3, 2, 1, bias=False, indice_key="down1"))
        self.res = unit(spconv.SubMConv3d(b, b, 3, bias=False))
        self.down2 = unit(spconv.SparseConv3d(b, c, 2, 2, bias=False, indice_key="down2"))
        self.up2 = unit(spconv.SparseInverseConv3d(c, b, 2, "down2", bias=False))
        self.up1 = unit(spconv.SparseInverseConv3d(b, a, 3, "down1", bias=False))
        self.fuse = unit(spconv.SubMConv3d(2 * a, a, 3, bias=False, indice_key="subm0"))
        self.head = nn.Linear(a, 5)

    def forward(self, x):
        x0 = self.stem(x)
        x1 = self.down1(x0)
        x1 = x1 + self.res(x1)
        y = self.up1(self.up2(self.down2(x1)) + x1)
        y = self.fuse(spconv.JoinTable()([y, x0]))
        return y.replace_feature(self.head(y.features))


def torchsparse_net(layers=spnn, sequential=nn.Sequential):
    return sequential(
        layers.Conv3d(3, 4, 3, bias=True),
        layers.BatchNorm(4),
        layers.ReLU(True),
        layers.Conv3d(4, 6, 3, stride=2, padding=1),
        layers.GroupNorm(2, 6),
        layers.Conv3d(6, 5, 3, stride=2, transposed=True),
    )


NETWORKS = {"spconv": SpNet, "minkowski": UNet, "torchsparse": torchsparse_net}


def tensor(library, feats=None, device="cpu", **options):
    coords, values = (torch.tensor(part, device=device) for part in cloud(**options))
    feats = values if feats is None else feats
    if library == "spconv":
        return spconv.SparseConvTensor(feats, coords, [options.get("side", 8)] * 3, 2)
    return (ME if library == "minkowski" else torchsparse).SparseTensor(feats, coords)


def features(x):
    return x.features if isinstance(x, spconv.SparseConvTensor) else x.F
