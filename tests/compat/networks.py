"""The two recorded networks, written as their libraries' users would."""

import mlx.core as mx
import mlx_lattice.compat.spconv.pytorch as spconv

import mlx_lattice.compat.minkowski as ME
from mlx_lattice.compat import nn
from mlx_lattice.compat.minkowski.modules.resnet_block import BasicBlock


def block(reads, writes):
    downsample = None
    if reads != writes:
        downsample = nn.Sequential(
            ME.MinkowskiConvolution(reads, writes, kernel_size=1, dimension=3),
            ME.MinkowskiBatchNorm(writes),
        )
    return BasicBlock(reads, writes, downsample=downsample, dimension=3)


class UNet(ME.MinkowskiNetwork):
    def __init__(self, a=6, b=8, c=12):
        super().__init__(3)
        halving = {"kernel_size": 2, "stride": 2, "dimension": self.D}
        self.conv0 = ME.MinkowskiConvolution(3, a, 5, dimension=self.D)
        self.conv1 = ME.MinkowskiConvolution(a, a, **halving)
        self.conv2 = ME.MinkowskiConvolution(b, b if b == c else c, **halving)
        self.convtr3 = ME.MinkowskiConvolutionTranspose(c, b, **halving)
        self.convtr4 = ME.MinkowskiConvolutionTranspose(b, a, **halving)
        for number, width in enumerate((a, a, c, b, a)):
            setattr(self, f"bn{number}", ME.MinkowskiBatchNorm(width))
        self.block1, self.block2 = block(a, b), block(c, c)
        self.block3, self.block4 = block(2 * b, b), block(2 * a, a)
        self.final = ME.MinkowskiConvolution(a, 5, 1, bias=True, dimension=self.D)
        self.relu = ME.MinkowskiReLU(inplace=True)

    def forward(self, x):
        x0 = self.relu(self.bn0(self.conv0(x)))
        x1 = self.block1(self.relu(self.bn1(self.conv1(x0))))
        y = self.block2(self.relu(self.bn2(self.conv2(x1))))
        y = self.block3(ME.cat(self.relu(self.bn3(self.convtr3(y))), x1))
        y = self.block4(ME.cat(self.relu(self.bn4(self.convtr4(y))), x0))
        return self.final(y)


def unit(conv):
    return spconv.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels, eps=1e-3), nn.ReLU())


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
        y = self.fuse(y.replace_feature(mx.concatenate([y.features, x0.features], axis=1)))
        return y.replace_feature(self.head(y.features))
