import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import artifact
from mlx_lattice.compat import minkowski, nn, spconv, torchsparse
from mlx_lattice.compat.torchsparse import nn as spnn
from tests.artifact.clouds import assert_same, cloud, trained


class MinkowskiNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            minkowski.MinkowskiConvolution(4, 8, kernel_size=3, bias=True, dimension=3),
            minkowski.MinkowskiBatchNorm(8),
            minkowski.MinkowskiReLU(inplace=True),
            minkowski.MinkowskiConvolution(8, 8, kernel_size=2, dimension=3),
        )
        self.valley = nn.Sequential(
            minkowski.MinkowskiConvolution(8, 8, kernel_size=2, stride=2, dimension=3),
            minkowski.MinkowskiMaxPooling(kernel_size=3, stride=1, dimension=3),
            minkowski.MinkowskiConvolutionTranspose(8, 8, kernel_size=3, stride=2, dimension=3),
        )
        self.mix = minkowski.MinkowskiConvolution(16, 5, kernel_size=1, dimension=3)
        self.head = nn.Sequential(
            minkowski.MinkowskiGlobalAvgPooling(), minkowski.MinkowskiLinear(5, 2)
        )

    def forward(self, x):
        skip = self.stem(x)
        y = self.valley(skip)
        y += skip
        y = self.mix(minkowski.cat(y, skip))
        return y, self.head(y).F


def spconv_net():
    return spconv.SparseSequential(
        spconv.SubMConv3d(4, 8, 3, padding=1, indice_key="fine"),
        nn.BatchNorm1d(8),
        nn.ReLU(),
        spconv.SparseConv3d(8, 8, 2, stride=2, indice_key="down"),
        spconv.SparseInverseConv3d(8, 3, 2, indice_key="down"),
    )


def torchsparse_net():
    return nn.Sequential(
        spnn.Conv3d(4, 8, 3),
        spnn.BatchNorm(8),
        spnn.ReLU(True),
        spnn.Conv3d(8, 8, 2, stride=2),
        spnn.Conv3d(8, 3, 2, stride=2, transposed=True),
    )


def arrays(seed, items):
    x = cloud(seed, items=items)
    return x.feats, x.coords + mx.array([0, 3, 2, 1])


LIBRARIES = {
    "minkowski": (MinkowskiNet, lambda feats, coords, _: minkowski.SparseTensor(feats, coords)),
    "spconv": (spconv_net, lambda f, c, items: spconv.SparseConvTensor(f, c, [8, 8, 8], items)),
    "torchsparse": (torchsparse_net, lambda f, c, _: torchsparse.SparseTensor(f, c)),
}


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("library", LIBRARIES)
def test_ported_models_round_trip(library, bits, tmp_path):
    make, tensor = LIBRARIES[library]
    model = trained(make())
    if bits:
        mlx.nn.quantize(model, bits=bits, group_size=32)
    example = tensor(*arrays(0, 2), 2)
    model(example)  # Whatever this leaves cached on the example must not reach the trace.
    saved = artifact.export_lattice_artifact(model, example, tmp_path)
    x = tensor(*arrays(1, 3), 3)
    want = model(x)
    want = (want[0].native, want[1]) if library == "minkowski" else want.native
    assert_same(artifact.load_lattice_program(tmp_path)(x.native), want, atol=1e-4)
    kernels = [array for array in saved.weights.values() if array.ndim == 5]
    assert bool(kernels) != bool(bits)
    assert all(np.prod(kernel.shape[1:4]) in (1, 8, 27) for kernel in kernels)


def test_a_support_that_grows_inside_a_box_is_refused(tmp_path):
    model = spconv.SparseSequential(spconv.SparseConv3d(4, 4, 3, stride=2, padding=1))
    with pytest.raises(ValueError, match=r"grown or cropped.*SparseConv3d"):
        artifact.export_lattice_artifact(model, LIBRARIES["spconv"][1](*arrays(0, 2), 2), tmp_path)
