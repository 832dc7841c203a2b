"""Fill the holes in scanned shapes, with generative upsampling and pruning.

Run it with ``python examples/shape_completion.py``. The decoder makes all children of each cell,
and a classifier says which to keep. In training the true cells are kept too, so that every level
has something to learn from while those before it are still wrong.
"""

import argparse

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np

from mlx_lattice import SparseTensor, nn, ops

GRID = np.argwhere(np.ones((16, 16, 16))).astype(np.int32)
WIDTH = 24


def batch(size: int, rng: np.random.Generator) -> tuple[SparseTensor, SparseTensor]:
    """Hollow boxes with holes in their walls, and the whole boxes."""
    damaged, whole = [], []
    for _ in range(size):
        low, high = rng.integers(0, 4, 3), rng.integers(10, 14, 3)
        cells = GRID[np.minimum(GRID - low, high - GRID).min(axis=1) == 0]
        holes = rng.choice(cells, 8)
        whole.append(cells)
        damaged.append(cells[np.linalg.norm(cells[:, None] - holes, axis=2).min(axis=1) > 2.5])
    return tuple(
        ops.sparse_collate(side, [mx.ones((len(cells), 1)) for cells in side])
        for side in (damaged, whole)
    )


def block(conv: mlx.nn.Module) -> mlx.nn.Module:
    return mlx.nn.Sequential(conv, nn.BatchNorm(WIDTH), nn.ReLU())


class Completer(mlx.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = block(nn.SubmConv3d(1, WIDTH))
        self.down = [block(nn.Conv3d(WIDTH, WIDTH, kernel_size=2, stride=2)) for _ in range(2)]
        self.middle = block(nn.SubmConv3d(WIDTH, WIDTH))
        self.up = [block(nn.GenerativeConvTranspose3d(WIDTH, WIDTH)) for _ in range(2)]
        self.refine = [block(nn.SubmConv3d(WIDTH, WIDTH)) for _ in range(2)]
        self.score = [nn.Linear(WIDTH, 1) for _ in range(2)]

    def __call__(
        self, x: SparseTensor, target: SparseTensor | None = None
    ) -> tuple[SparseTensor, mx.array]:
        """The completed shape and, given the target, the loss."""
        x, skips, loss = self.stem(x), [], mx.array(0.0)
        for down in self.down:
            skips.append(x)
            x = down(x)
        x = self.middle(x)
        for up, refine, score in zip(self.up, self.refine, self.score, strict=True):
            x = refine(ops.sparse_add(up(x), skips.pop(), join="left"))
            logits = score(x).feats[:, 0]
            keep = logits > 0
            if target is not None:
                occupied = ops.occupancy_mask(x, target)
                loss += mlx.nn.losses.binary_cross_entropy(logits, occupied)
                keep |= occupied
            x = ops.prune_mask(x, keep)
        return x, loss


def overlap(a: SparseTensor, b: SparseTensor) -> float:
    """Intersection over union."""
    shared = ops.occupancy_mask(a, b).sum().item()
    return shared / (a.shape[0] + b.shape[0] - shared)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    mx.random.seed(0)
    rng, model = np.random.default_rng(0), Completer()
    optimizer = mlx.optimizers.Adam(mlx.optimizers.cosine_decay(2e-2, steps), bias_correction=True)
    loss_and_gradients = mlx.nn.value_and_grad(model, lambda x, target: model(x, target)[1])
    for step in range(steps):
        loss, gradients = loss_and_gradients(*batch(2, rng))
        optimizer.update(model, gradients)
        mx.eval(model.state, optimizer.state)
        if step % 20 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")

    damaged, whole = batch(16, rng)
    completed, _ = model.eval()(damaged)
    print(f"IoU of the input  {overlap(damaged, whole):.2f}")
    print(f"IoU of the output {overlap(completed, whole):.2f}")


if __name__ == "__main__":
    main()
