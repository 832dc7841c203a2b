"""Absurd sizes are refused at once. The process is capped, so a miss cannot harm the machine."""

import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys, tempfile
import mlx.core as mx
from mlx_lattice import *
from mlx_lattice import artifact

B, H, M = 2 * 10**9, 10**12, 10**8
p, f, i = mx.zeros((2, 3)), mx.ones((2, 4)), mx.array([0])
x = SparseTensor(mx.array([[0, 0, 0, 0], [0, 0, 0, 1]]), f)
far = SparseTensor(mx.array([[0, 0, 0, 0], [B, 0, 0, 1]]), f)
big = SparseTensor(mx.pad(mx.arange(10**5)[:, None], [(0, 0), (3, 0)]), mx.ones((10**5, 1)))
mx.eval(ops.max_pool3d(x))
with tempfile.TemporaryDirectory() as folder:
    pooled = lambda x: ops.global_sum_pool(ops.max_pool3d(x, kernel_size=3), batch_size=7)
    saved = artifact.export_lattice_artifact(pooled, x, folder + "/pooled")

def edited(old, new):
    graph = saved.graph.replace(old, new)
    return artifact.compile_lattice_artifact(artifact.LatticeArtifact(graph, saved.weights))(x)

mx.eval(edited("3, 3, 3", "5, 5, 5"))
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
for case in sys.argv[1:]:
    try:
        mx.eval(eval(case))
    except ValueError:
        print(case)
"""
CASES = [
    "ops.global_sum_pool(x, batch_size=B)",
    "ops.voxelize(p, f, batch_size=B).batch_counts",
    "ops.voxelize(p, f, batch_size=H).batch_counts",
    "ops.voxelize(p, f, batch_indices=mx.array([0, B])).batch_counts",
    "ops.voxelize(p, f, batch_size=B).batch_rows",
    "ops.voxelize(p, f, batch_size=M).batch_rows",
    "TensorField(mx.zeros((2,4)), f, batch_size=B).sparse().batch_counts",
    "far.batch_rows",
    "far.decomposed_features",
    "ops.instance_norm(far)",
    "ops.group_norm(far, 1)",
    "ops.broadcast_add(far, mx.ones((1,4)))",
    "ops.to_dense(far)",
    "ops.to_dense(x, shape=(B,1,1))",
    "ops.to_dense(x, shape=(1000,1000,300))",
    "ops.to_dense(x, shape=H)",
    "ops.cross_attention(far, mx.ones((1,2,4)), mx.ones((1,2,4)))",
    "ops.sinusoidal_embedding(x, B)",
    "ops.sinusoidal_embedding(x, H)",
    "ops.kernel_offsets(B)",
    "ops.trilinear_upsample3d(SparseTensor(x.coords, f, 1<<20), stride=1<<20)",
    "ops.max_pool3d(x, kernel_size=B, stride=1)",
    "nn.Linear(B, 4)",
    "nn.Linear(H, 4)",
    "nn.Linear(10**5, 10**5)",
    "nn.Linear(0, 4)",
    "nn.QuantizedLinear(10**5, 10**5)",
    "nn.BatchNorm(B)",
    "nn.BatchNorm(H)",
    "nn.LayerNorm(B)",
    "nn.RMSNorm(B)",
    "nn.GroupNorm(1, B)",
    "nn.InstanceNorm(B, affine=True)",
    "nn.SelfAttention(10**5, 1)",
    "nn.CrossAttention(4, 1, token_dims=B)",
    "nn.SubmConv3d(B, 4)",
    "nn.SubmConv3d(H, 4)",
    "nn.SubmConv3d(5000, 5000)",
    "nn.SubmConvNd(4, 4, ndim=B)",
    "nn.PoolNd(ndim=B)",
    "core.KernelSpec(ndim=B)",
    "models.MinkUNet18(B, 4)",
    "models.MinkUNet18(4, B)",
    "models.MinkUNet(4, 4, layers=B)",
    "ops.subm_conv3d(big, mx.ones((10**5,1,1,1,1)), kernel_size=1)",
    "ops.linear(big, mx.ones((10**5,1)))",
    "ops.broadcast_to_rows(big, mx.ones((1,10**5)))",
    "core.KernelRelation(i, i, i, n_out_capacity=B)",
    "core.KernelRelation(i, i, i, n_out_capacity=H)",
    "core.NeighborRelation(i, i, i, mx.ones(1), n_query_capacity=B)",
    "ops.space_to_channel(big, factor=100)",
    "edited('3, 3, 3', '1001, 1001, 1001')",
    "edited('3, 3, 3', f'{B}, {B}, {B}')",
    "edited('batch_size = 7', f'batch_size = {B}')",
    "edited('batch_size = 7', f'batch_size = {H}')",
]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_each_is_refused():
    command = [sys.executable, "-c", PROGRAM, *CASES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines() == CASES, done.stderr
