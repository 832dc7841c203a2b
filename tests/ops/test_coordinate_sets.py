import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import ops
from mlx_lattice.backend.primitives.morton import curve_order
from tests.ops.clouds import HIGHEST, LOWEST, compiled_routes, first_seen, random_rows


@pytest.mark.parametrize("dtype", [mx.int32, mx.int64])
def test_sets_keep_first_seen_order_and_accept_duplicates(route, dtype):
    left, right = (random_rows(90, extent=2, seed=seed, distinct=False) for seed in (0, 1))
    lhs, rhs = mx.array(left, dtype), mx.array(right, dtype)
    where = {tuple(row): i for i, row in reversed(list(enumerate(right.tolist())))}
    found = [where.get(tuple(row), -1) for row in left.tolist()]
    for result, expected in (
        (ops.downsample_coords(lhs, (2, 1, 3)), first_seen(left // [1, 2, 1, 3])),
        (ops.union_coords(lhs, rhs), first_seen([*left, *right])),
        (ops.intersection_coords(lhs, rhs), first_seen(left[np.array(found) >= 0])),
    ):
        assert result.coords.tolist() == expected
        assert result.coords.dtype == dtype
        assert result.active_count.tolist() == [result.capacity] == [len(expected)]
    assert ops.lookup_coords(rhs, lhs).tolist() == ops.inverse_map(rhs, lhs).tolist() == found
    assert ops.contains_coords(rhs, lhs).tolist() == [row >= 0 for row in found]


def test_everything_takes_no_rows(route):
    none, one = mx.zeros((0, 4), mx.int32), mx.array([[0, 1, 2, 3]])
    nothing = mx.zeros((0,), mx.int32)
    for result in (
        ops.downsample_coords(none),
        ops.union_coords(none, none),
        ops.intersection_coords(one, none),
        ops.morton_sort_coords(none),
        ops.occupancy_downsample(none),
        ops.occupancy_downsample(one, mx.array([0])),
        ops.occupancy_expand(none, nothing),
        ops.occupancy_expand(one, mx.array([0])),
    ):
        assert result.coords.tolist() == [] and result.coords.shape == (0, 4)
    assert ops.lookup_coords(none, one).tolist() == [-1]
    assert ops.morton_codes(none).tolist() == []
    assert ops.child_coords_from_indices(none, nothing).shape == (0, 4)


def code_of(cell):
    ndim = len(cell)
    return sum((v >> n & 1) << (ndim * n + a) for a, v in enumerate(cell) for n in range(60))


@pytest.mark.parametrize("ndim", [1, 2, 3, 4, 7])
def test_morton_codes_interleave_bits(ndim):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(0, 8, 50), rng.integers(0, 2 ** (60 // ndim), (50, ndim))])
    codes = ops.morton_codes(mx.array(rows, mx.int64))
    assert codes.dtype == mx.int64
    assert codes.tolist() == [code_of(row[1:]) + (row[0] << 60) for row in rows.tolist()]


@pytest.mark.parametrize("row", [[8, 0, 0, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 2**20]])
def test_morton_codes_refuse_what_would_collide(row):
    with pytest.raises(ValueError, match=r"row 1 .* range"):
        ops.morton_codes(mx.array([[7, 2**20 - 1, 0, 0], row]))


@pytest.mark.parametrize("ndim", [1, 2, 3, 5])
@pytest.mark.parametrize("extent", [1, 4, 3000, 2**21, 2**31])
def test_morton_order_is_stable_over_all_of_int32(ndim, extent):
    rows = random_rows(150, ndim, extent, batches=11, distinct=False)
    rows[:, 0] -= 1
    rows[:2, 1:] = np.array([[-extent], [extent - 1]])
    listed = rows.tolist()
    keys = [(row[0], code_of([v - LOWEST for v in row[1:]])) for row in listed]
    expected = sorted(range(len(rows)), key=keys.__getitem__)
    result = ops.morton_sort_coords(mx.array(rows))
    assert result.order.tolist() == expected
    assert result.coords.tolist() == rows[expected].tolist()
    assert result.inverse_rows.tolist() == np.argsort(expected).tolist()
    # Traced rows cannot be measured, and are sorted by all of their bits.
    assert curve_order(mx.array(rows)).tolist() == expected


@pytest.mark.parametrize("ndim", [1, 3, 5])
def test_occupancy_round_trip(route, ndim):
    rows = random_rows(200, ndim, extent=2, distinct=False)
    rows[0, 1:], rows[1, 1:] = LOWEST, HIGHEST
    active = rows[:-20]
    masks = {}
    for row in active.tolist():
        parent = (row[0], *(v // 2 for v in row[1:]))
        child = sum((v & 1) << axis for axis, v in enumerate(row[1:]))
        masks[parent] = masks.get(parent, 0) | 1 << child
    level = ops.occupancy_downsample(mx.array(rows, mx.int64), mx.array([len(active)]))
    assert level.coords.dtype == mx.int32
    assert level.coords.tolist() == [list(parent) for parent in masks]
    assert np.asarray(level.occupancy).view(np.uint32).tolist() == list(masks.values())

    back = ops.occupancy_expand(level.coords, level.occupancy)
    pairs = [(p, c) for p, m in enumerate(masks.values()) for c in range(32) if m >> c & 1]
    assert list(zip(back.parent_rows.tolist(), back.child_indices.tolist(), strict=True)) == pairs
    assert sorted(back.coords.tolist()) == sorted(first_seen(active))
    again = ops.child_coords_from_indices(level.coords[back.parent_rows], back.child_indices)
    assert again.tolist() == back.coords.tolist()


def test_occupancy_expand_ignores_padding():
    parents = mx.array([[0, -1, 0, 2], [0, HIGHEST, 0, 0]])
    result = ops.occupancy_expand(parents, mx.array([0b10010, -7]), mx.array([1]))
    assert result.coords.tolist() == [[0, -1, 0, 4], [0, -2, 0, 5]]


@compiled_routes
def test_traced_coordinates_give_padded_results(route):
    def round_trip(coords):
        level = ops.occupancy_downsample(coords, mx.array([len(coords)]))
        back = ops.occupancy_expand(level.coords, level.occupancy, level.active_rows)
        return back.coords, back.active_rows

    rows = random_rows(40)
    coords, count = mx.compile(round_trip)(mx.array(rows))
    assert sorted(coords[: count.item()].tolist()) == sorted(rows.tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: ops.occupancy_expand(c, mx.array([256])), "occupancy holds 256"),
        (lambda c: ops.occupancy_expand(c, mx.array([1.0])), "occupancy must be int32"),
        (lambda c: ops.occupancy_expand(c + 2**30, mx.array([1])), "overflows"),
        (lambda c: ops.child_coords_from_indices(c, mx.array([8])), "child_indices holds 8"),
        (lambda c: ops.child_coords_from_indices(c, mx.array([-1])), "child_indices holds -1"),
        (lambda c: ops.child_coords_from_indices(c - 2**30 - 1, mx.array([7])), "overflows"),
        (lambda c: ops.occupancy_downsample(c.astype(mx.int64) + 2**31), "overflows"),
        (lambda c: ops.occupancy_downsample(mx.zeros((1, 7), mx.int32)), "at most 5"),
        (lambda c: ops.downsample_coords(c, 0), "stride"),
        (lambda c: ops.union_coords(c, c[:, :3]), "lhs has 3 spatial axes and rhs has 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(mx.zeros((1, 4), mx.int32))
