"""``mx.vmap`` over coordinates, masks and counts equals a loop.

MLX's bitwise operations do not broadcast an operand that is not mapped, so ours take a mapped array
on the left and another, or a scalar, on the right.
"""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops
from tests.oracle import assert_close

ROWS = 12


def coordinates(seed):
    cells = np.random.default_rng(seed).permutation(27)[:ROWS]
    return mx.array(np.stack(np.unravel_index(cells, (1, 3, 3, 3)), axis=1), mx.int32)


def cloud(coords, stride=1, count=None):
    feats = mx.sin(mx.arange(2.0 * ROWS)).reshape(ROWS, 2)
    return SparseTensor(
        coords, feats, stride, active_rows=mx.array([ROWS]) if count is None else count
    )


def fixed(count=None):
    return cloud(coordinates(9), count=count)


def total(x):
    return (x.feats * x.coords[:, 1:3]).sum(axis=0)


def occupied(coords):
    children = ops.occupancy_expand(coords, 9 * coords[:, 1] + coords[:, 2], mx.array([ROWS]))
    return children.active_rows


def largest_slope(coords):
    x = fixed()
    pool = lambda feats: ops.max_pool3d(x.replace(feats=feats)).feats  # noqa: E731
    return mx.jvp(pool, [x.feats * coords[:, 1:2]], [x.feats])[1][0]


CASES = {
    "lookup": lambda c: ops.lookup_coords(c, coordinates(9)),
    "sum": lambda c: total(cloud(c) + fixed()),
    "pool": lambda c: total(ops.max_pool3d(cloud(c), kernel_size=3, stride=3)),
    "upsample": lambda c: total(ops.trilinear_upsample3d(cloud(c, 2))),
    "devoxelize": lambda c: ops.devoxelize(coordinates(9)[:, 1:] * 0.7, cloud(c)),
    "count": lambda c: total(ops.avg_pool3d(fixed(c[:1, 1] + 8), kernel_size=3, stride=1)),
    "morton": lambda c: ops.morton_codes(c),
    "hilbert": lambda c: ops.serialization_codes(c, "hilbert", 2),
    "occupancy": occupied,
    "tangent of a maximum": largest_slope,
}


@pytest.mark.parametrize("route", ["cpu", "reference"], indirect=True)
@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_a_loop(route, name, length):
    each = [coordinates(seed) for seed in range(length)]
    try:
        found = mx.vmap(CASES[name])(mx.stack(each))
    except ValueError as error:
        assert route == "reference" and "Cannot vmap over the sorted sequence" in str(error)
        return
    want = mx.stack([CASES[name](coords) for coords in each])
    assert_close(found.astype(mx.float32), want.astype(mx.float32))


def test_a_code_out_of_range_is_refused_in_any_item():
    with pytest.raises(RuntimeError, match="outside the range of a code"):
        codes = mx.vmap(lambda coords: ops.serialization_codes(coords, "z", 2))
        mx.eval(codes(mx.stack([coordinates(0), coordinates(1) * 2])))
