"""No input makes a launch or a thread run long.

The limits are scaled down to the size of a test, and the emulator counts what the shaders do.
"""

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import NO_EPILOGUE, KernelMap, RowIndex, TableLinks, reference
from mlx_lattice.backend.cases import CASES, Sample
from mlx_lattice.backend.metal import attention, coordinates, neighbors, schedule
from mlx_lattice.backend.metal.route import ROUTE
from mlx_lattice.backend.primitives import edges
from mlx_lattice.backend.structures import NeighborSearch
from tests.backend.agreement import agree

WORK, ACCESSES, ANYWHERE = 1 << 22, 1 << 12, 2**70


@pytest.fixture
def check_limits(counts, monkeypatch):
    """Lowers the limits, and gives a function that holds some kernels to them."""
    monkeypatch.setattr(schedule, "MAX_WORK_PER_LAUNCH", WORK)
    monkeypatch.setattr(schedule, "MAX_ACCESSES_PER_THREAD", ACCESSES)
    monkeypatch.setattr(neighbors, "_LEAST_ALLOWANCE", ACCESSES // 8)

    def check(*kernels):
        for kernel in kernels:
            assert 0 < counts.longest_launch[kernel] <= WORK, kernel
            assert 0 < counts.longest_thread[kernel] <= ACCESSES, kernel

    return check


def in_one_item(cells):
    return mx.array(np.pad(np.round(cells), ((0, 0), (1, 0))), mx.int32)


def spread(n_rows, extent=30, seed=0):
    return in_one_item(np.random.default_rng(seed).uniform(-extent, extent, (n_rows, 3)))


def sphere(n_rows):
    directions = np.random.default_rng(1).normal(size=(n_rows, 3))
    return in_one_item(10_000 * directions / np.linalg.norm(directions, axis=1, keepdims=True))


def mixed_queries():
    return mx.concatenate([spread(40, 1), sphere(90)])


SEARCHES = {
    "many queries": lambda: (spread(300), spread(700, seed=1), ANYWHERE, 3),
    "all points equal": lambda: (spread(2000, 0), spread(200, 0), ANYWHERE, 4),
    "all equal, in a radius": lambda: (spread(400, 0), spread(9, 0), 1, 400),
    "a huge radius": lambda: (spread(600), spread(20), ANYWHERE, 600),
    "a huge k": lambda: (spread(2000), spread(5), ANYWHERE, 1500),
    "the centre of a sphere": lambda: (sphere(2000), mixed_queries(), ANYWHERE, 2),
    "a radius that grazes it": lambda: (sphere(2000), mixed_queries(), 9_999**2, 3),
    "no neighbours there": lambda: (sphere(2000), spread(3, 0), 9_990**2, 3),
    "dense and sparse": lambda: (mx.concatenate([spread(500, 1), spread(500)]),) * 2 + (4, 1000),
}


def find(sources, queries, reach, limit, count=None, route=edges):
    search = NeighborSearch(RowIndex(sources), RowIndex(queries, count), reach, limit)
    offsets = edges.offsets_of(route.count_neighbors(search))
    capacity = len(queries) * limit if search.queries.traced else offsets[-1].item() + 3
    return [offsets, *route.nearest_neighbors(search, offsets, capacity)]


def assert_same_lists(found, expected):
    np.testing.assert_array_equal(found[0], expected[0])
    total = expected[0][-1].item()
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours[:total], theirs[:total])
        assert not ours[total:].any()


@pytest.mark.parametrize("name", SEARCHES)
def test_neighbour_searches(check_limits, name):
    problem = SEARCHES[name]()
    count = mx.array([len(problem[1]) - 1])
    assert_same_lists(find(*problem, count), find(*problem, count, reference.ROUTE))
    check_limits("count_neighbors", "nearest_neighbors")


@pytest.mark.parametrize("k", [1, 16, 100])
def test_an_ordinary_search_needs_no_second_round(counts, k):
    find(spread(20_000), spread(100, seed=1), ANYWHERE, k)
    assert counts.by_kernel == {"count_neighbors": 1, "nearest_neighbors": 1}
    assert counts.longest_thread["nearest_neighbors"] < neighbors._usual_need(k)


def test_a_traced_search_is_bounded_too(check_limits):
    def mapped(sources, queries, reach, limit):
        results = mx.vmap(lambda rows: find(sources, rows, reach, limit))(queries[None])
        return [each[0] for each in results]

    for name in ("many queries", "a huge k"):
        sources, queries, *rest = SEARCHES[name]()
        problem = sources, queries[:100], *rest
        assert_same_lists(mapped(*problem), find(*problem, route=reference.ROUTE))
    with pytest.raises(RuntimeError, match="Search outside"):
        mx.eval(mapped(*SEARCHES["the centre of a sphere"]()))
    check_limits("count_neighbors", "nearest_neighbors")


def test_each_launch_of_a_long_search_is_a_command_of_its_own(check_limits, counts, monkeypatch):
    started = []
    monkeypatch.setattr(neighbors, "settle", started.append)
    find(*SEARCHES["many queries"]())
    assert len(started) > 4 and counts.launches - len(started) <= 2


def colliding_rows(n_rows):
    """Rows that a hash table of their size would put into its first 16 slots, with seed 0."""
    state = np.arange(1 << 20, dtype=np.uint32) * np.uint32(0x9E3779B1)
    state = (state ^ state >> 15) * np.uint32(0x85EBCA6B)
    slots = (state ^ state >> 16) % (2 * n_rows)
    return in_one_item(np.flatnonzero(slots < 16)[:n_rows, None])


def test_hash_probes(check_limits, counts, monkeypatch):
    crafted = colliding_rows(512)
    for rows in (crafted, crafted * 0, crafted << 11):
        agree("unique_rows", rows, None)
        agree("lookup_rows", RowIndex(rows), rows + mx.array([0, 1]))
    assert max(counts.longest_thread.values()) < 400
    monkeypatch.setattr(coordinates, "_SEED", 0)
    ROUTE.unique_rows(crafted, None)
    assert counts.longest_thread["hash_insert"] > 1000


@pytest.mark.parametrize("lengths", [(12_000,), (27,) * 400], ids=["one giant", "many"])
def test_segments(check_limits, lengths):
    sample = Sample()
    values, segments = (
        sample.ints(0, 3, 99, 23).astype(mx.float32),
        sample.segments(lengths, 99, True),
    )
    largest = agree("segment_reduce", values, segments, "max")
    agree("segment_reduce", values, segments, "mean")
    agree("segment_match", values, segments, largest, values)
    check_limits("reduce_chunks", "reduce_runs", "reduce_segments")


@pytest.mark.parametrize(("c_in", "c_out"), [(1, 1), (3, 16), (7, 3), (64, 64)])
def test_products_with_every_tap_present(check_limits, c_in, c_out):
    sample, n_rows, volume = Sample(), 12_000 // (c_in + 7), 9
    table = (mx.arange(n_rows)[:, None] + mx.arange(volume)) % n_rows
    links, feats = (
        KernelMap(TableLinks(table), n_rows, n_rows, volume, False),
        sample.floats(n_rows, c_in),
    )
    out = agree("gather_gemm", [feats], sample.floats(c_out, volume, c_in), links, NO_EPILOGUE)
    agree("weight_gradient", feats, out, links)
    agree("depthwise", feats, sample.floats(volume, c_in), links, None)
    agree("depthwise_weight_gradient", feats, feats, links)
    product = "few_channel_gemm" if c_in <= 4 else "packed_gemm"
    check_limits(product, "weight_gradient", "depthwise", "depthwise_weight_gradient")


@pytest.mark.parametrize(("width", "extras"), [(16, False), (15, True)])
def test_attention_in_one_giant_group(check_limits, counts, monkeypatch, width, extras):
    started = []
    monkeypatch.setattr(attention, "settle", started.append)
    for sizes in ((120, 120), (3, 9000), (9000, 3)):
        for problem in CASES["attention_gradient"].arguments(
            Sample(), [sizes], width, width, extras
        ):
            agree("attention_forward", *problem[:5])
            agree("attention_gradient", *problem)
    kernels = ("attention", "attention_query_gradient", "attention_key_gradient")
    check_limits(*kernels)
    assert len(started) == sum(counts.by_kernel[kernel] for kernel in kernels)
