import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import RowIndex
from mlx_lattice.backend.cases import Sample, cube_map
from mlx_lattice.backend.metal.route import ROUTE
from tests.backend.agreement import agree, agree_on_case

pytestmark = pytest.mark.usefixtures("shaders")
LOWEST, HIGHEST = -(2**31), 2**31 - 1


@pytest.mark.parametrize("n_rows", [1, 7, 700])
@pytest.mark.parametrize("width", [1, 4, 8])
def test_unique_and_lookup(n_rows, width):
    for kernel in ("unique_rows", "lookup_rows", "count_distinct"):
        agree_on_case(kernel, mx.int32, n_rows, width)


@pytest.mark.parametrize("n_rows", [1, 7, 200])
def test_coarsen_floors_over_the_whole_range(rng, n_rows):
    rows = rng.choice([LOWEST, LOWEST + 1, -4, -3, -1, 0, 2, 3, HIGHEST], (n_rows, 4))
    rows[:, 0] = rng.integers(0, 2, n_rows)
    cells, (parents, taps), _ = ROUTE.coarsen(RowIndex(mx.array(rows, mx.int32)), (2, 3, 5))
    np.testing.assert_array_equal(cells[parents], rows // [1, 2, 3, 5])
    np.testing.assert_array_equal(taps, rows[:, 1:] % [2, 3, 5] @ [15, 5, 1])


@pytest.mark.parametrize("n_rows", [1, 7, 150])
@pytest.mark.parametrize(("dims", "size"), [(1, 3), (3, 2), (3, 3), (4, 3)])
def test_tables_in_both_directions(n_rows, dims, size):
    agree_on_case("neighbor_table", mx.int32, n_rows, ("submanifold", "strided"), dims, size)
    # A padded target, which the mirrored search must leave out on both sides.
    index = RowIndex(Sample().cloud(n_rows, dims), mx.array([max(1, n_rows - 2)]))
    kernel_map = cube_map(index, index, size)
    agree("neighbor_table", kernel_map)
    agree("neighbor_table", kernel_map.T)


def test_a_neighbour_past_the_range_does_not_wrap():
    index = RowIndex(mx.array([[0, LOWEST], [0, HIGHEST]], mx.int32))
    table = ROUTE.neighbor_table(cube_map(index, index))
    assert table.tolist() == [[-1, 0, -1], [-1, 1, -1]]


@pytest.mark.parametrize(("n_keys", "n_groups"), [(1, 1), (7, 30), (400, 9)])
def test_group_by(n_keys, n_groups):
    agree_on_case("group_by", mx.int32, n_keys, n_groups)


def test_an_index_is_hashed_once(counts, sample):
    index = RowIndex(sample.cloud(60))
    ROUTE.count_distinct(index)
    ROUTE.lookup_rows(index, index.rows)
    for size in (3, 5):
        ROUTE.neighbor_table(cube_map(index, index, size))
    assert counts.by_kernel["hash_insert"] == 1


@pytest.mark.parametrize("shape", [(1, 1), (7, 27), (9, 32), (20, 125)], ids=str)
def test_entries_of_a_table(rng, shape):
    table = rng.integers(0, 99, shape) * rng.integers(0, 2, shape) - 1
    table[0, 0] = 0
    counts = agree("count_entries", mx.array(table, mx.int32))
    offsets = mx.array(np.cumsum([0, *np.asarray(counts)]), mx.int32)
    entries = agree("list_entries", mx.array(table, mx.int32), offsets, table.size)
    expected = (*np.nonzero(table >= 0), table[table >= 0])
    for actual, wanted in zip(entries, expected, strict=True):
        np.testing.assert_array_equal(actual, np.pad(wanted, (0, table.size - wanted.size)))
