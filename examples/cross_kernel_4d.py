"""Find the moving objects in a sequence of scans, with a 4-D network of cross-shaped kernels.

Run it with ``python examples/cross_kernel_4d.py``. Coordinates are (x, y, z, time). All objects
look alike in any one scan, so only the taps along time can tell. A cross of size 3 has 9 taps
where a cube has 81, and costs only those.
"""

import argparse

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np

from mlx_lattice import SparseTensor, nn, ops

BODY = np.argwhere(np.ones((3, 3, 2)))
HEADINGS = np.array([[1, 0, 0], [-1, 0, 0], [0, 1, 0], [0, -1, 0]])
SCANS, OBJECTS, WIDTH = 4, 8, 16


def sequence(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The objects' cells in each scan, less a tenth, and whether each cell's object moves."""
    cells, labels = [], []
    for lane, moves in enumerate(rng.permutation(OBJECTS) % 2):
        start, velocity = rng.integers(0, 4, 3) + np.array([14 * lane, 0, 0]), rng.choice(HEADINGS)
        for time in range(SCANS):
            seen = BODY[rng.random(len(BODY)) > 0.1] + start + moves * velocity * time
            cells.append(np.column_stack([seen, np.full(len(seen), time)]))
            labels.append(np.full(len(seen), moves))
    return np.concatenate(cells).astype(np.int32), np.concatenate(labels).astype(np.int32)


def batch(size: int, rng: np.random.Generator) -> tuple[SparseTensor, mx.array]:
    cells, labels = zip(*(sequence(rng) for _ in range(size)), strict=True)
    return ops.sparse_collate_with_labels(cells, [mx.ones((len(c), 1)) for c in cells], labels)


def cross(in_channels: int) -> mlx.nn.Module:
    conv = nn.SubmConvNd(in_channels, WIDTH, ndim=4, kernel_size=3, region="cross")
    return mlx.nn.Sequential(conv, nn.BatchNorm(WIDTH), nn.ReLU())


class MotionNet(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = mlx.nn.Sequential(cross(1), cross(WIDTH))
        # A kernel equal to its stride needs no neighbour search, so it is cheap in any dimension.
        self.down = nn.PoolNd(ndim=4, mode="avg", kernel_size=2, stride=2)
        self.coarse = mlx.nn.Sequential(cross(WIDTH), cross(WIDTH))
        self.head = nn.Linear(2 * WIDTH, 2)

    def __call__(self, x: SparseTensor) -> mx.array:
        x = self.fine(x)
        context = ops.subdivide(self.coarse(self.down(x)), coordinates=x)
        return self.head(ops.cat([x, context])).feats


def loss(model: mlx.nn.Module, x: SparseTensor, labels: mx.array) -> mx.array:
    return mlx.nn.losses.cross_entropy(model(x), labels, reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    mx.random.seed(0)
    rng, model = np.random.default_rng(0), MotionNet()
    optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(2e-2, steps), bias_correction=True)
    for step in range(steps):
        value, gradients = mlx.nn.value_and_grad(model, loss)(model, *batch(2, rng))
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        if step % 10 == 0:
            print(f"step {step:3}  loss {value.item():.3f}")

    x, labels = batch(16, rng)
    print(f"accuracy {(model.eval()(x).argmax(axis=1) == labels).mean().item():.2f}")


if __name__ == "__main__":
    main()
