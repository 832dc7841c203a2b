"""The kernels in NumPy, and maps whose tables come from a dictionary."""

import itertools

import mlx.core as mx
import numpy as np

from mlx_lattice.backend import KernelMap, ParentLinks, RowIndex, SearchedLinks, TableLinks
from tests.backend.agreement import TOLERANCES

CUBE = np.array(list(itertools.product((-1, 0, 1), repeat=3)))


def ints(values):
    return mx.array(np.asarray(values, np.int32))


def host(array):
    return np.array(array.astype(mx.float32), np.float64)


def normal(rng, *shape, dtype=mx.float32):
    return mx.array(rng.normal(size=shape).astype(np.float32)).astype(dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(host(actual), expected, rtol=tolerance, atol=2e-5 * scale)


def cloud(rng, count, side=6):
    cells = np.argwhere(np.ones((2, side, side, side)))
    return rng.permutation(cells)[:count] - [0, 3, 3, 3]


def searched(source, target, offsets, stride, active=None):
    """The map, and its table from a dictionary of Python integers."""
    index = RowIndex(ints(source), None if active is None else ints([active]))
    other = index if target is source else RowIndex(ints(target))
    rows = {tuple(row): i for i, row in enumerate(source[:active].tolist())}
    table = np.full((len(target), len(offsets)), -1)
    for o, (batch, *cell) in enumerate(target[:active].tolist()):
        for k, offset in enumerate(offsets.tolist()):
            moved = (c * s + d for c, s, d in zip(cell, stride, offset, strict=True))
            table[o, k] = rows.get((batch, *moved), -1)
    links = SearchedLinks(index, other, offsets, stride)
    return KernelMap(links, len(source), len(target), len(offsets), False), table


def make_map(kind, rng, count=70):
    rows = cloud(rng, count, side=max(5, round(count ** (1 / 3)) + 1))
    if kind in ("submanifold", "padded"):
        return searched(rows, rows, CUBE, (1, 1, 1), count - 9 if kind == "padded" else None)
    if kind == "strided":
        return searched(rows, cloud(rng, 50, 4) + np.array([0, 1, 1, 1]), CUBE, (2, 1, 2))
    if kind == "uneven":
        offsets = np.array([[0, 0, 1], [2, 0, 0], [0, 0, 0], [0, -1, 2], [0, 0, -1]])
        return searched(rows, rows, offsets, (1, 1, 1))
    if kind == "extreme":
        # The cloud wraps around the ends of int32, where cells must not be neighbours.
        rows[:, 1:] = (rows[:, 1:] + 2**31).astype(np.int32)
        return searched(rows, rows, CUBE, (1, 1, 1))
    n_out, volume = count // 3, 8
    table = np.full(n_out * volume, -1)
    places = rng.permutation(table.size)[:count]
    table[places[3:]] = np.arange(3, count)
    table = table.reshape(n_out, volume)
    parents = np.where(np.arange(count) < 3, -1, places // volume)
    links = ParentLinks(ints(parents), ints(places % volume))
    links = links if kind == "parents" else TableLinks(ints(table))
    return KernelMap(links, count, n_out, volume, False), table


def transpose(kernel_map, table):
    swapped = np.full((kernel_map.n_in, kernel_map.volume), -1)
    outputs, taps = np.nonzero(table >= 0)
    swapped[table[outputs, taps], taps] = outputs
    return kernel_map.T, swapped


def gathered(feats, table):
    return np.where(table[..., None] >= 0, host(feats)[table], 0)


def convolved(feats, weight, table):
    return np.tensordot(gathered(feats, table), host(weight.astype(feats.dtype)), ((1, 2), (1, 2)))


def finished(values, epilogue):
    scale, shift, residual, activation, center, variance, bias, eps = epilogue
    values = values if bias is None else values + host(bias)
    values = values if center is None else values - host(center)
    values = values if variance is None else values / np.sqrt(host(variance) + eps)
    values = values if scale is None else values * host(scale)
    values = values + sum(host(term) for term in (shift, residual) if term is not None)
    if activation == "silu":
        return values * (1 + np.tanh(values / 2)) / 2
    return np.maximum(values, 0) if activation else values


def poisoned(array, linked):
    return mx.where(mx.array(linked)[:, None], array, mx.nan)
