"""Absurd sizes are refused at once. The process is capped, so a miss cannot harm the machine."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
import mlx.core as mx, numpy as np
from mlx_lattice.compat import minkowski as ME, nn, spconv, torchsparse as ts

B, H, R, Voxels = 2**31 - 1, 10**12, ME.RegionType, spconv.utils.PointToVoxel
c, far, f, box = [[0, 1, 1, 1]], [[B - 1, 1, 1, 1]], np.ones((1, 2)), [0, 0, 0, 99, 99, 99]
S = lambda shape=(4, 4, 4), b=1: spconv.SparseConvTensor(f, c, shape, b)
M = lambda coords=c: ME.SparseTensor(f, coords)
cross = ME.KernelGenerator(10**8 + 1, region_type=R.HYPER_CROSS, dimension=3)
mx.eval(spconv.SparseMaxPool3d(2)(S()))
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
for case in sys.argv[1:]:
    try:
        mx.eval(eval(case))
    except ValueError:
        print(case)
"""
CASES = [
    "nn.LayerNorm(H)",
    "nn.LayerNorm(-1)",
    "nn.PReLU(H)",
    "nn.Embedding(B, B)",
    "nn.Linear(B, B)",
    "nn.BatchNorm1d(H)",
    "ME.MinkowskiInstanceNorm(H)",
    "ME.MinkowskiSinusoidal(B, B)",
    "ME.MinkowskiChannelwiseConvolution(B, 3, dimension=3)",
    "ME.MinkowskiConvolution(1, 1, 3, dimension=10**9)",
    "ME.MinkowskiConvolution(1, 1, 3, dimension=40)",
    "ME.MinkowskiConvolution(1, 1, 1001, dimension=3)(M())",
    "ME.MinkowskiMaxPooling(100001, dimension=3)(M())",
    "ME.MinkowskiPoolingTranspose(100001, 1, dimension=3)(M())",
    "ME.KernelGenerator(99999, region_type=R.CUSTOM, axis_types=[R.HYPER_CUBE] * 3, dimension=3)",
    "ME.MinkowskiConvolution(1, 1, kernel_generator=cross)(M())",
    "ME.CoordinateManager(10**9).origin()",
    "ME.dense_coordinates((1, 1, 10**4, 10**4, 10**4))",
    "M().dense(shape=(1, 2, 10**5, 10**5, 10**5))",
    "M().dense(shape=(B, 2, 4, 4, 4))",
    "M(far).decomposed_features",
    "M(far).dense()",
    "ME.MinkowskiInstanceNorm(2)(M(far)).F",
    "S([10**5] * 3).dense()",
    "S(b=B).dense()",
    "S(b=H)",
    "spconv.SparseGlobalAvgPool()(S(b=B))",
    "spconv.SparseMaxPool3d(100001)",
    "spconv.SparseMaxPool3d(100000)(S([10**6] * 3)).features",
    "spconv.SubMConv3d(1, 1, 1001)",
    "Voxels([1e-9] * 3, box, 3, 5, 5)",
    "Voxels([1] * 3, box, 3, 5, H)",
    "Voxels([1] * 3, box, 3, 500, 10**8)(np.indices((8, 8, 8)).reshape(3, -1).T)",
    "ts.SparseTensor(f, c, 1, (B, 4, 4, 4)).dense()",
    "ts.SparseTensor(f, c, 1, (1, 10**5, 10**5, 10**5)).dense()",
    "ts.nn.GlobalAvgPool()(ts.SparseTensor(f, far))",
    "ts.nn.GroupNorm(1, 2)(ts.SparseTensor(f, far)).F",
    "ts.nn.GroupNorm(1, H)",
    "ts.nn.Conv3d(1, 1, 2001)",
    "ts.nn.functional.conv3d(ts.SparseTensor(f, c), np.ones((1, 2, 2)), 2001)",
    "ts.nn.Conv3d(1, H)",
]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_each_is_refused():
    command = [sys.executable, "-c", PROGRAM, *CASES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == CASES, done.stderr
