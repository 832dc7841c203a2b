import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import KernelMap, RowIndex, reference
from mlx_lattice.backend.metal.route import ROUTE
from tests.metal.cases import agree, cloud, cube, searched, submanifold

pytestmark = pytest.mark.usefixtures("shaders")
LOWEST, HIGHEST = -(2**31), 2**31 - 1


@pytest.mark.parametrize("n_rows", [1, 7, 700])
@pytest.mark.parametrize("width", [1, 4, 8])
def test_unique_and_lookup(n_rows, width):
    rng = np.random.default_rng(n_rows)
    rows = mx.array(rng.choice([LOWEST, -1, 0, 1, HIGHEST], (n_rows, width)), mx.int32)
    index = RowIndex(rows, mx.array([n_rows * 2 // 3]))
    agree("unique_rows", rows, None)
    agree("unique_rows", rows, mx.array(rng.random(n_rows) < 0.6))
    agree("lookup_rows", index, rows[::-1])
    agree("count_distinct", index)
    agree("count_distinct", RowIndex(rows))


@pytest.mark.parametrize("n_rows", [1, 7, 200])
def test_coarsen_floors_over_the_whole_range(n_rows):
    rng = np.random.default_rng(0)
    rows = rng.choice([LOWEST, LOWEST + 1, -4, -3, -1, 0, 2, 3, HIGHEST], (n_rows, 4))
    rows[:, 0] = rng.integers(0, 2, n_rows)
    cells, (parents, taps), _ = ROUTE.coarsen(RowIndex(mx.array(rows, mx.int32)), (2, 3, 5))
    np.testing.assert_array_equal(cells[parents], rows // [1, 2, 3, 5])
    np.testing.assert_array_equal(taps, rows[:, 1:] % [2, 3, 5] @ [15, 5, 1])


@pytest.mark.parametrize("n_rows", [1, 7, 150])
@pytest.mark.parametrize(("dims", "size"), [(1, 3), (3, 2), (3, 3), (4, 3)])
def test_tables_in_both_directions(n_rows, dims, size):
    rng = np.random.default_rng(1)
    source = RowIndex(cloud(rng, n_rows, dims), mx.array([max(1, n_rows - 2)]))
    target = RowIndex(cloud(rng, n_rows // 2 + 1, dims))
    offsets = cube(size, dims)
    for kernel_map in (searched(source, source, offsets), searched(source, target, offsets, 2)):
        agree("neighbor_table", kernel_map)
        agree("neighbor_table", kernel_map.T)


def test_parent_tables():
    index = RowIndex(cloud(np.random.default_rng(2), 90), mx.array([80]))
    _, links, count = reference.ROUTE.coarsen(index, (2, 2, 2))
    kernel_map = KernelMap(links, 90, count.item(), 8, False)
    agree("neighbor_table", kernel_map)
    agree("neighbor_table", kernel_map.T)


def test_a_neighbour_past_the_range_does_not_wrap():
    table = ROUTE.neighbor_table(submanifold(mx.array([[0, LOWEST], [0, HIGHEST]], mx.int32)))
    assert table.tolist() == [[-1, 0, -1], [-1, 1, -1]]


@pytest.mark.parametrize(("n_keys", "n_groups"), [(1, 1), (7, 30), (400, 9)])
def test_group_by(n_keys, n_groups):
    keys = np.random.default_rng(3).integers(-2, n_groups + 2, n_keys)
    agree("group_by", mx.array(keys, mx.int32), n_groups)


def test_an_index_is_hashed_once(counts):
    index = RowIndex(cloud(np.random.default_rng(4), 60))
    ROUTE.count_distinct(index)
    ROUTE.lookup_rows(index, index.rows)
    for size in (3, 5):
        ROUTE.neighbor_table(searched(index, index, cube(size)))
    assert counts.by_kernel["hash_insert"] == 1


@pytest.mark.parametrize("shape", [(1, 1), (7, 27), (9, 32), (20, 125)], ids=str)
def test_entries_of_a_table(shaders, rng, shape):
    table = rng.integers(0, 99, shape) * rng.integers(0, 2, shape) - 1
    table[0, 0] = 0
    counts = agree("count_entries", mx.array(table, mx.int32))
    offsets = mx.array(np.cumsum([0, *np.asarray(counts)]), mx.int32)
    entries = agree("list_entries", mx.array(table, mx.int32), offsets, table.size)
    expected = (*np.nonzero(table >= 0), table[table >= 0])
    for actual, wanted in zip(entries, expected, strict=True):
        np.testing.assert_array_equal(actual, np.pad(wanted, (0, table.size - wanted.size)))
