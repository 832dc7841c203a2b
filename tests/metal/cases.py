"""Random operands, and comparison with the reference."""

import itertools

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice.backend import KernelMap, PackedWeight, RowIndex, SearchedLinks, reference
from mlx_lattice.backend.metal.route import ROUTE

FLOATS = [mx.float32, mx.float16, mx.bfloat16]
TOLERANCES = {mx.float32: 2e-5, mx.float16: 1e-3, mx.bfloat16: 8e-3}


def floats(rng, *shape, dtype=mx.float32):
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


def cloud(rng, n_rows, dims=3, density=0.3):
    """Distinct shuffled rows in two batch items, around the origin."""
    side = int(np.ceil((n_rows / density / 2) ** (1 / dims)))
    cells = np.argwhere(np.ones((2, *[side] * dims), bool)) - [0, *[side // 2] * dims]
    return mx.array(rng.permutation(cells)[:n_rows], mx.int32)


def cube(size, dims=3):
    return np.array(list(itertools.product(range(size), repeat=dims))) - (size - 1) // 2


def searched(source, target, offsets, stride=1):
    links = SearchedLinks(source, target, offsets, (stride,) * offsets.shape[1])
    return KernelMap(links, len(source), len(target), len(offsets), False)


def submanifold(rows, size=3):
    index = RowIndex(rows)
    return searched(index, index, cube(size, rows.shape[1] - 1))


def packed(rng, shape, bits, dtype=mx.float32, group_size=32):
    out_channels, volume, in_channels = shape
    padded = mx.pad(floats(rng, *shape), ((0, 0), (0, 0), (0, -in_channels % group_size)))
    parts = mx.quantize(padded.astype(dtype), group_size=group_size, bits=bits)
    axes = (1, 0, 2) if volume == 1 else (1, 2, 0)
    arrays = (part.transpose(axes) for part in parts)
    return PackedWeight(*arrays, group_size, bits, in_channels, out_channels)


def host(array):
    return np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)


def assert_close(actual, expected, slack=1):
    pairs = zip(tree_flatten(actual), tree_flatten(expected), strict=True)
    for (name, got), (_, wanted) in pairs:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), name
        ours, theirs = host(got).astype(np.float64), host(wanted).astype(np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        atol = slack * TOLERANCES.get(wanted.dtype, 0) * largest
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, err_msg=name)


def agree(kernel, *arguments):
    """Assert that one kernel of the Metal route gives what the reference does, and return it."""
    actual = getattr(ROUTE, kernel)(*arguments)
    with mx.stream(mx.cpu):
        assert_close(actual, getattr(reference.ROUTE, kernel)(*arguments))
    return actual
