"""Sparse tensors in two dimensions, small enough to print: build, convolve, pool and combine.

Run it with ``python examples/tensor_basics_2d.py``.
"""

import mlx.core as mx
import numpy as np

from mlx_lattice import SparseTensor, ops

PICTURES = [
    ["1 1 . . . .", ". 2 . . . .", ". . . . 3 .", ". . . . 3 3"],
    [". . . . . 5", ". . . . . .", ". . 4 . . .", ". . . . . ."],
]


def show(title: str, x: SparseTensor) -> None:
    """Draw the first channel of the first batch item, with a dot where it has no row."""
    print(f"\n{title}: {x.shape[0]} rows in all, stride {x.stride}")
    for line in np.asarray(ops.to_dense(x, fill=mx.nan))[0, :, :, 0]:
        print(" ".join(" ." if np.isnan(value) else f"{value:2g}" for value in line))


def main() -> None:
    # Each sample is its (n, 2) integer coordinates and its (n, C) features.
    images = [np.loadtxt([line.replace(".", "0") for line in p], np.float32) for p in PICTURES]
    coords = [mx.array(np.argwhere(image), mx.int32) for image in images]
    feats = [mx.array(image[image != 0][:, None]) for image in images]
    x = ops.sparse_collate(coords, feats)
    show("The input", x)
    print("Rows per item:", x.batch_counts)
    print("The second item is at", x.coordinates_at(1).tolist())

    # A weight is (C_out, k, k, C_in). This one adds up each 3 × 3 neighbourhood.
    box = mx.ones((1, 3, 3, 1))
    sums = ops.subm_conv_nd(x, box, kernel_size=3)
    show("A submanifold convolution keeps the rows", sums)
    grown = ops.conv_nd(x, box, kernel_size=3, expand=True)
    show("expand=True grows them", ops.crop(grown, min_coord=0, max_coord=(3, 5)))

    coarse = ops.pool_nd(x, mode="max", kernel_size=2, stride=2)
    show("Pooling halves the coordinates", coarse)
    back = ops.conv_transpose_nd(coarse, mx.ones((1, 2, 2, 1)), kernel_size=2, stride=2)
    show("A transposed convolution returns to the input's rows", back)

    moved = x.replace(coords=x.coords + mx.array([0, 0, 1]))
    show("+ works on the union of two supports", x + moved)
    show("* works on their intersection", x * moved)
    print("\nThe sum of each item:", ops.global_sum_pool(x)[:, 0].tolist())


if __name__ == "__main__":
    main()
