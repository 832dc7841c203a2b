"""Tell spheres, boxes, cylinders and rings apart, with convolutions and global pooling.

Run it with ``python examples/shape_classification.py``. Every batch is new, so the accuracy is on
shapes that the network has never seen.
"""

import argparse

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np

from mlx_lattice import SparseTensor, nn, ops

SHAPES = ("sphere", "box", "cylinder", "ring")


def surface(shape: str, rng: np.random.Generator) -> np.ndarray:
    """Points on a shape of random proportions, position and heading."""
    points = rng.normal(size=(800, 3))
    across = np.linalg.norm(points[:, :2], axis=1, keepdims=True)
    if shape == "sphere":
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    elif shape == "box":
        points /= np.abs(points).max(axis=1, keepdims=True)
    elif shape == "cylinder":
        points = np.column_stack([points[:, :2] / across, rng.uniform(-1, 1, len(points))])
    else:
        turn = rng.uniform(0, 2 * np.pi, (len(points), 1))
        points = np.hstack([points[:, :2] / across * (1 + 0.3 * np.cos(turn)), 0.3 * np.sin(turn)])
    heading = np.exp(1j * rng.uniform(0, 2 * np.pi)) * (points[:, 0] + 1j * points[:, 1])
    points = np.column_stack([heading.real, heading.imag, points[:, 2]])
    return points * rng.uniform(3.5, 5.5, 3) + rng.uniform(-20, 20, 3)


def batch(size: int, rng: np.random.Generator) -> tuple[SparseTensor, mx.array]:
    labels = np.arange(size) % len(SHAPES)
    cells = [np.floor(surface(SHAPES[label], rng)).astype(np.int32) for label in labels]
    ones = [mx.ones((len(rows), 1)) for rows in cells]
    return ops.sparse_collate(cells, ones, duplicate_reduction="mean"), mx.array(labels)


def classifier() -> mlx.nn.Module:
    layers = [nn.SubmConv3d(1, 16), nn.BatchNorm(16), nn.ReLU()]
    for width in (16, 32):
        layers += [nn.Conv3d(width, 32, kernel_size=3, stride=2), nn.BatchNorm(32), nn.ReLU()]
    # Global pooling leaves one dense row for each batch item.
    return mlx.nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Linear(32, len(SHAPES)))


def loss(model: mlx.nn.Module, x: SparseTensor, labels: mx.array) -> mx.array:
    return mlx.nn.losses.cross_entropy(model(x), labels, reduction="mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    steps = parser.parse_args().steps
    mx.random.seed(0)
    rng, model = np.random.default_rng(0), classifier()
    optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(1e-2, steps), bias_correction=True)
    for step in range(steps):
        value, gradients = mlx.nn.value_and_grad(model, loss)(model, *batch(8, rng))
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        if step % 20 == 0:
            print(f"step {step:3}  loss {value.item():.3f}")

    x, labels = batch(100, rng)
    print(f"accuracy {(model.eval()(x).argmax(axis=1) == labels).mean().item():.2f}")


if __name__ == "__main__":
    main()
