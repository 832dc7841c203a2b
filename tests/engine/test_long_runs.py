import subprocess

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import pytest

from mlx_lattice import models
from tests.oracle import tensor


def resident_kib():
    return int(subprocess.check_output("ps -o rss= -p $PPID", shell=True))


@pytest.mark.slow
def test_training_on_ever_new_geometry_holds_memory_flat(rng):
    model = models.MinkUNet(3, 2, planes=(8, 16, 16, 8), layers=1, stem_channels=8)
    optimizer, sizes = mlx.optimizers.Adam(1e-3), []
    gradient = mlx.nn.value_and_grad(model, lambda x: mx.square(model(x).feats - 1).mean())
    for step in range(2000):
        _, gradients = gradient(tensor(rng, count=int(rng.integers(500, 3000)), extent=20))
        optimizer.update(model, gradients)
        mx.eval(model.parameters(), optimizer.state)
        if step >= 400 and step % 50 == 49:
            sizes.append(resident_kib())
    print(sizes)
    assert max(sizes) <= 1.05 * sizes[0]
