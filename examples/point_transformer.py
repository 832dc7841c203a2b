"""Train a small Point Transformer V3 to label points, test it on another scan, and quantise it.

Run it with ``python examples/point_transformer.py``, which generates two labelled towns. For your
own points, pass ``--train A.laz --test B.laz --field classification``.
"""

import argparse

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np

from mlx_lattice import SparseTensor, models, nn
from mlx_lattice.io import read_points
from mlx_lattice.segmentation import generate_scene

SMALL = {
    "in_channels": 2,
    "stride": (2, 2),
    "enc_depths": (1, 1, 2),
    "enc_channels": (16, 32, 64),
    "enc_num_head": (1, 2, 4),
    "enc_patch_size": (128, 128, 128),
    "dec_depths": (1, 1),
    "dec_channels": (32, 32),
    "dec_num_head": (2, 2),
    "dec_patch_size": (128, 128),
    "drop_path": 0.1,
}
CROP = 3000


def voxels(crops: list[np.ndarray], size: float) -> tuple[SparseTensor, np.ndarray]:
    """A batch of voxels whose features are 1 and their height, and the voxel of each point."""
    cells = [np.floor((xyz - xyz.min(axis=0)) / size).astype(np.int32) for xyz in crops]
    rows = np.concatenate([np.insert(each, 0, item, axis=1) for item, each in enumerate(cells)])
    coords, inverse = np.unique(rows, axis=0, return_inverse=True)
    feats = np.column_stack([np.ones(len(coords)), coords[:, 3] * size / 5])
    return SparseTensor(mx.array(coords), mx.array(feats, mx.float32)), inverse.ravel()


def crop(xyz: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The points nearest to a random one, turned about the vertical, and their numbers."""
    offsets = xyz - rng.choice(xyz)
    near = np.argsort(np.hypot(*offsets[:, :2].T))[:CROP]
    turned = (offsets[near, 0] + 1j * offsets[near, 1]) * np.exp(2j * np.pi * rng.random())
    return np.column_stack([turned.real, turned.imag, offsets[near, 2]]), near


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", help="a file of labelled points")
    parser.add_argument("--test", help="another, to measure the accuracy on")
    parser.add_argument("--field", default="label", help="the field that holds the labels")
    parser.add_argument("--voxel-size", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=60)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    if bool(options.train) != bool(options.test):
        parser.error("pass both --train and --test, or neither")
    train = read_points(options.train) if options.train else generate_scene(0)
    test = read_points(options.test) if options.test else generate_scene(1, size=40)
    classes, labels = np.unique(train.fields[options.field], return_inverse=True)

    mx.random.seed(0)
    backbone = models.PointTransformerV3(**SMALL)
    model = mlx.nn.Sequential(backbone, nn.Linear(backbone.out_channels, len(classes)))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm):
            # The published 0.01 suits runs of many thousand steps.
            module.momentum = 0.2
    optimizer = mlx.optimizers.AdamW(mlx.optimizers.cosine_decay(6e-3, options.steps))

    def loss(x: SparseTensor, inverse: mx.array, truth: mx.array) -> mx.array:
        return mlx.nn.losses.cross_entropy(model(x).feats[inverse], truth, reduction="mean")

    for step in range(1, options.steps + 1):
        crops, numbers = zip(*(crop(train.xyz, rng) for _ in range(2)), strict=True)
        x, inverse = voxels(list(crops), options.voxel_size)
        truth = mx.array(labels[np.concatenate(numbers)])
        value, gradients = mlx.nn.value_and_grad(model, loss)(x, mx.array(inverse), truth)
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        if step % 10 == 0:
            print(f"step {step}: loss {value.item():.3f}")

    x, inverse = voxels([test.xyz], options.voxel_size)

    def accuracy() -> float:
        predicted = classes[np.array(model(x).feats.argmax(axis=1))[inverse]]
        return float(np.mean(predicted == test.fields[options.field]))

    model.eval()
    commonest = np.unique(test.fields[options.field], return_counts=True)[1].max() / len(test.xyz)
    print(f"accuracy {accuracy():.3f}, where the commonest class has {commonest:.3f}")
    mlx.nn.quantize(model, bits=8)
    print(f"with int8 weights {accuracy():.3f}")


if __name__ == "__main__":
    main()
