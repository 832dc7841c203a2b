"""Seeded coordinates and tensors."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor

LOWEST, HIGHEST = -(2**31), 2**31 - 1

# Compiling the reference's many operations takes long.
compiled_routes = pytest.mark.parametrize(
    "route", ["cpu", "metal", pytest.param("reference", marks=pytest.mark.slow)], indirect=True
)


def random_rows(n, ndim=3, extent=4, batches=2, seed=0, distinct=True):
    """Shuffled rows on both sides of zero."""
    rng = np.random.default_rng(seed)
    rows = np.column_stack([rng.integers(0, batches, n), rng.integers(-extent, extent, (n, ndim))])
    return rng.permutation(np.unique(rows, axis=0) if distinct else rows).astype(np.int32)


def tensor_on(rows, feats, padding=0, **options):
    """A tensor whose padding repeats its first row and holds NaN."""
    feats = feats if isinstance(feats, mx.array) else mx.array(feats)
    coords = mx.array(np.concatenate([rows, rows[:1].repeat(padding, axis=0)]), mx.int32)
    filler = mx.full((padding, feats.shape[1]), mx.nan, feats.dtype)
    count = mx.array([len(rows)], mx.int32)
    return SparseTensor(coords, mx.concatenate([feats, filler]), active_rows=count, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def first_seen(rows):
    return [list(row) for row in dict.fromkeys(map(tuple, np.asarray(rows).tolist()))]
