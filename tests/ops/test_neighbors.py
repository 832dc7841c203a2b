import itertools
import math

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops
from mlx_lattice.core import NeighborRelation
from tests.ops.clouds import HIGHEST, LOWEST, compiled_routes, normal, random_rows, tensor_on


def nearest(sources, queries, limit=None, reach=math.inf):
    """Each (query, source, rank, squared distance), in Python's unbounded integers."""
    edges, cells = [], sources.astype(object)
    for number, query in enumerate(queries.astype(object)):
        (rows,) = np.nonzero(sources[:, 0] == query[0])
        pairs = sorted(zip(((cells[rows] - query) ** 2).sum(axis=1), rows, strict=True))
        kept = [pair for pair in pairs[:limit] if pair[0] <= reach]
        edges += [(number, row, rank, distance) for rank, (distance, row) in enumerate(kept)]
    return edges


def check(relation, expected, n_queries):
    columns = [column.tolist() for column in vars(relation.edges).values()]
    assert list(zip(*columns, strict=True)) == [edge[:3] for edge in expected]
    assert relation.distances.dtype == mx.float32
    np.testing.assert_allclose(relation.distances, [float(e[3]) for e in expected], rtol=6e-8)
    assert relation.counts.tolist() == [len(expected), n_queries]
    sizes = np.bincount(np.array(columns[0], int), minlength=relation.n_query_capacity)
    assert relation.row_offsets.tolist() == [0, *sizes.cumsum()]


def cloud(name, seed):
    rng = np.random.default_rng(seed)
    rows = random_rows(280, extent=2**31 if name == "whole range" else 4, seed=seed, distinct=False)
    if name == "clusters":
        rows[:, 1:] += rng.integers(-(10**6), 10**6, (40, 3))[rng.geometric(0.3, 280) % 40]
    if name == "corners":
        # Huge distances that differ only in their lowest bits.
        rows[:, 1:] = np.where(rows[:, 1:] < 0, LOWEST, HIGHEST - rows[:, 1:] % 2)
        rows[:, 0] = rng.choice([LOWEST, -1, 0, HIGHEST], 280)
    if name == "outliers":
        rows[:2, 1:] = [[LOWEST, HIGHEST, LOWEST], [HIGHEST, 0, 0]]
    if name == "one cell":
        rows[:, 1:] = 7
    return rows


@pytest.mark.parametrize("name", ["clusters", "corners", "outliers", "one cell", "whole range"])
def test_exact_for_any_distribution(route, name):
    sources, queries = cloud(name, 0), cloud(name, 1)[:70]
    check(ops.build_knn_relation(mx.array(sources), k=19), nearest(sources, sources, 19), 280)
    arrays = mx.array(sources), mx.array(queries)
    check(ops.build_knn_relation(*arrays, k=1), nearest(sources, queries, 1), 70)
    for radius in (0, 2, 2**32 - 1):
        expected = nearest(sources, queries, reach=radius**2)
        check(ops.build_radius_relation(*arrays, radius=radius), expected, 70)


@pytest.mark.parametrize("ndim", [1, 2, 3, 7])
def test_any_dimension_with_padding_and_short_items(route, ndim):
    sources, queries = random_rows(150, ndim, 40), random_rows(90, ndim, 50, batches=4, seed=1)
    sources[:3, 0] = 3
    source, query = (tensor_on(rows, normal(len(rows), 1), 20) for rows in (sources, queries))
    for k in (5, 10**12):
        relation = ops.knn_relation(source, query, k=k)
        assert (relation.max_neighbors, relation.n_source_capacity) == (k, source.capacity)
        check(relation, nearest(sources, queries, k), len(queries))
    capped = ops.radius_relation(source, radius=30.5, max_neighbors=4)
    check(capped, nearest(sources, sources, 4, 30.5**2), len(sources))


def test_a_large_cloud_agrees_with_scipy():
    spatial = pytest.importorskip("scipy.spatial")
    rows = random_rows(6000, extent=300, batches=1)
    distances, _ = spatial.cKDTree(rows).query(rows, k=16)
    found = ops.build_knn_relation(mx.array(rows), k=16).distances
    np.testing.assert_array_equal(found, np.round(distances.ravel() ** 2))


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
@pytest.mark.parametrize("squared", [0, 1, 2, 3, 10])
def test_the_radius_is_inclusive_and_bounds_the_neighbours(ndim, squared):
    grid = np.array([(0, *cell) for cell in itertools.product(range(-3, 4), repeat=ndim)])
    centre = mx.zeros((1, 1 + ndim), mx.int32)
    relation = ops.build_radius_relation(mx.array(grid), centre, radius=math.sqrt(squared))
    assert relation.edge_capacity == relation.max_neighbors == ((grid**2).sum(1) <= squared).sum()
    assert ops.build_radius_relation(centre, radius=math.inf).max_neighbors == HIGHEST


def test_nothing_to_find(route):
    none, one = mx.zeros((0, 4), mx.int32), mx.array([[0, 0, 0, 0]])
    check(ops.build_knn_relation(none, k=3), [], 0)
    check(ops.build_knn_relation(none, one, k=3), [], 1)
    check(ops.build_knn_relation(one, one, source_active_rows=mx.array([0]), k=3), [], 1)
    check(ops.build_knn_relation(one, query_active_rows=mx.array([0]), k=3), [], 0)


def check_gathered_features(transform):
    rows = random_rows(40, extent=2)
    feats, active = normal(len(rows), 3), len(rows) - 4
    picks = [edge[1] for edge in nearest(rows[:active], rows[:active], reach=2)]

    def run(coords, values, count):
        def gathered(values):
            x = SparseTensor(coords, values, active_rows=count)
            return ops.gather_neighbor_features(x, ops.radius_relation(x, radius=1.5))

        return gathered(values), mx.grad(lambda v: gathered(v).sum())(values)

    inputs = mx.array(rows), mx.array(feats), mx.array([active])
    values, gradient = transform(run)(*inputs)
    np.testing.assert_array_equal(values[: len(picks)], feats[picks])
    assert not np.asarray(values)[len(picks) :].any()
    np.testing.assert_array_equal(gradient[:, 0], np.bincount(picks, minlength=len(rows)))


def test_gathered_features_and_their_gradient(route):
    check_gathered_features(lambda run: run)


@compiled_routes
def test_traced_coordinates(route):
    check_gathered_features(mx.compile)


@pytest.mark.parametrize("route", ["cpu"], indirect=True)
def test_too_many_edges_are_refused_before_they_are_listed(route):
    with pytest.raises(ValueError, match="2,500,000,000 entries"):
        ops.build_radius_relation(mx.zeros((50_000, 2), mx.int32), radius=1)


def by_hand(*source_rows, **options):
    rows = mx.array(source_rows)
    return NeighborRelation(rows, rows, rows, mx.zeros(rows.shape), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.knn_relation(x, k=0), "k must be positive"),
        (lambda x: ops.knn_relation(x, k=1.5), "k must be"),
        (lambda x: ops.radius_relation(x, radius=-1), "radius"),
        (lambda x: ops.radius_relation(x, radius=math.nan), "radius"),
        (lambda x: ops.radius_relation(x, radius=1, max_neighbors=0), "max_neighbors"),
        (lambda x: ops.knn_relation(x, x.replace(stride=2), k=1), "same coordinate stride"),
        (lambda x: NeighborRelation(*[mx.array([0])] * 4), "distances"),
        (lambda x: NeighborRelation(*[mx.array([0])] * 3, mx.zeros(2)), "same row count"),
        (lambda x: ops.gather_neighbor_features(x, by_hand(0, 2)), "holds 2"),
        (lambda x: ops.gather_neighbor_features(x, by_hand(-1)), "holds -1"),
        (lambda x: ops.gather_neighbor_features(x, by_hand(0, counts=mx.array([2, 1]))), "counts"),
        (lambda x: ops.gather_neighbor_features(x, by_hand(0, n_source_capacity=9)), "9 rows"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(SparseTensor(mx.array([[0, 0], [0, 1]]), mx.ones((2, 1))))
