import copy
import gc
import itertools
import pickle
import weakref

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, backend, ops
from mlx_lattice.core import CoordinateManager, KernelRelation
from mlx_lattice.core.coords import build_target_transposed_implicit_gemm_view
from tests.ops.clouds import compiled_routes, first_seen, normal, random_rows, tensor_on

ROWS = random_rows(50, extent=3)
TARGET = random_rows(40, extent=2, seed=1)


def taps_of(size, dilation, centred):
    axes = [[(t - (k // 2 if centred and k % 2 else 0)) * dilation for t in range(k)] for k in size]
    return list(itertools.product(*axes))


def links(coarse, fine, taps, stride, padding):
    """Each (coarse row, tap, fine row)."""
    where = {tuple(row): number for number, row in enumerate(np.asarray(fine).tolist())}
    return [
        (number, tap, where[cell])
        for number, row in enumerate(np.asarray(coarse))
        for tap, offset in enumerate(taps)
        if (cell := (row[0], *(row[1:] * stride + offset - padding))) in where
    ]


def listed(relation):
    edges = relation.edges
    columns = (edges.out_rows.tolist(), edges.kernel_ids.tolist(), edges.in_rows.tolist())
    return list(zip(*columns, strict=True))


def check_table(view, expected, shape):
    table = np.full(shape, -1)
    masks = np.zeros((shape[0], -(-shape[1] // 32)), np.uint32)
    for out_row, tap, in_row in expected:
        table[out_row, tap] = in_row
        masks[out_row, tap // 32] |= np.uint32(1 << tap % 32)
    np.testing.assert_array_equal(view.out_in_map, table)
    np.testing.assert_array_equal(view.row_masks, masks.view(np.int32))
    return table, masks[:, 0]


def check(relation, expected, taps, n_active):
    assert listed(relation) == expected
    assert relation.kernel_offsets == tuple(taps)
    assert relation.counts.tolist() == [len(expected), n_active]
    assert relation.edge_capacity == relation.edge_count.item() == len(expected)
    sizes = (relation.n_out_capacity, relation.n_kernels, relation.n_in_capacity)
    views = (relation.out_view, relation.kernel_view, relation.in_view)
    for view, keys, size in zip(views, np.array(expected).T, sizes, strict=True):
        assert view.row_offsets.tolist() == [0, *np.bincount(keys, minlength=size).cumsum()]
        if view is not relation.output_csr:
            assert view.edge_ids.tolist() == np.argsort(keys, kind="stable").tolist()
    assert relation.implicit_gemm is None
    table, masks = check_table(relation.require_implicit_gemm(), expected, sizes[:2])
    if len(taps) > 32:
        with pytest.raises(ValueError, match="at most 32"):
            relation.require_sorted_implicit_gemm()
        return
    view, order = relation.require_sorted_implicit_gemm(), np.argsort(masks, kind="stable")
    assert view is relation.sorted_implicit_gemm
    np.testing.assert_array_equal(view.reorder_rows, order)
    np.testing.assert_array_equal(view.sorted_out_in_map, table[order])
    np.testing.assert_array_equal(view.sorted_kv_out_in_map, table[order].T)
    tiles = np.pad(masks[order], (0, -len(masks) % 64)).reshape(-1, 16)
    np.testing.assert_array_equal(view.tile_masks, np.bitwise_or.reduce(tiles, 1).view(np.int32))


KERNELS = [((3, 3, 3), 1, 0, 1), ((2, 2, 2), 2, 0, 1), ((4, 2, 4), 2, 1, 1), ((5, 3, 3), 2, 0, 2)]


@pytest.mark.parametrize(("size", "stride", "padding", "dilation"), KERNELS)
@pytest.mark.parametrize("filler", [0, 3])
def test_relations_follow_the_index_equation(route, size, stride, padding, dilation, filler):
    x = tensor_on(ROWS, normal(len(ROWS), 1), filler)
    target = tensor_on(TARGET, normal(len(TARGET), 1), filler)
    options = {"kernel_size": size, "stride": stride, "padding": padding, "dilation": dilation}

    taps, cells = taps_of(size, dilation, True), first_seen(ROWS // [1, stride, stride, stride])
    forward = ops.kernel_relation(x, **options)
    assert forward.out_coords.tolist() == cells
    check(forward, links(cells, ROWS, taps, stride, padding), taps, len(cells))
    aimed = ops.target_kernel_relation(x, target, **options)
    assert aimed.out_coords is target.coords and aimed.contract.kind == "target"
    check(aimed, links(TARGET, ROWS, taps, stride, padding), taps, len(TARGET))
    assert ops.kernel_offsets(size, dilation) == tuple(taps)

    taps = taps_of(size, dilation, False)
    cells = first_seen([(r[0], *(r[1:] * stride + t - padding)) for r in ROWS for t in taps])
    up = ops.transposed_kernel_relation(x, **options)
    assert up.out_coords.tolist() == cells
    expected = sorted(link[::-1] for link in links(ROWS, cells, taps, stride, padding))
    check(up, expected, taps, len(cells))
    view = build_target_transposed_implicit_gemm_view(
        x.coords,
        target.coords,
        source_active_rows=x.active_rows,
        target_active_rows=target.active_rows,
        **options,
    )
    expected = [link[::-1] for link in links(ROWS, TARGET, taps, stride, padding)]
    check_table(view, expected, (target.capacity, len(taps)))


@pytest.mark.parametrize("size", [2, 3])
def test_generative_edges_are_sorted_by_input_row(route, size):
    rows = random_rows(12, ndim=2, extent=2)
    relation, taps = (
        ops.build_generative_relation(mx.array(rows), None, size),
        taps_of((size, size), 1, False),
    )
    cells = first_seen([(r[0], *(r[1:] * 2 + t)) for r in rows for t in taps])
    expected = [link[::-1] for link in links(rows, cells, taps, 2, 0)]
    check(relation, sorted(expected, key=lambda link: (link[0], link[2])), taps, len(cells))


def test_submanifold_relation_keeps_the_input_arrays(route):
    x = tensor_on(ROWS, normal(len(ROWS), 1), 2)
    taps = taps_of((3, 1, 5), 2, True)
    for relation in (
        ops.submanifold_kernel_relation(x, kernel_size=(3, 1, 5), dilation=2),
        ops.build_submanifold_kernel_relation(x.coords, x.active_rows, (3, 1, 5), 2),
    ):
        contract = relation.contract
        assert relation.out_coords is contract.target_coords is x.coords
        assert contract.target_active_rows is contract.source_active_rows is x.active_rows
        check(relation, links(ROWS, ROWS, taps, 1, 0), taps, len(ROWS))
    with pytest.raises(ValueError, match="odd kernel_size"):
        ops.submanifold_kernel_relation(x, kernel_size=2)


BUILDERS = [
    ops.build_kernel_relation,
    ops.build_submanifold_kernel_relation,
    ops.build_transposed_kernel_relation,
    ops.build_generative_relation,
]


@pytest.mark.parametrize("build", BUILDERS)
def test_no_rows(route, build):
    empty = build(mx.zeros((0, 4), mx.int32))
    assert (listed(empty), empty.counts.tolist()) == ([], [0, 0])
    assert empty.in_row_offsets.tolist() == [0]
    assert empty.require_sorted_implicit_gemm().tile_masks.tolist() == []


@compiled_routes
@pytest.mark.parametrize("build", BUILDERS)
def test_traced_rows(route, build):
    def arrays(coords, count):
        relation = build(coords, count)
        return relation.counts, *vars(relation.edges).values(), relation.in_edge_ids

    inputs = (mx.array(ROWS), mx.array([len(ROWS) - 5]))
    for traced, plain in zip(mx.compile(arrays)(*inputs), arrays(*inputs), strict=True):
        assert traced[: plain.size].tolist() == plain.tolist()


def test_a_relation_is_lazy_and_shares_the_convolutions_search(monkeypatch, reference_route):
    searches = []
    route = backend.current_route()
    search = route.search_table
    monkeypatch.setattr(type(route), "search_table", lambda _, m: searches.append(1) or search(m))
    x = tensor_on(ROWS, normal(len(ROWS), 1))
    relation = ops.submanifold_kernel_relation(x)
    assert not searches
    y = ops.subm_conv3d(x, mx.ones((27, 1, 1)))
    assert ops.submanifold_kernel_relation(y).edges is relation.edges
    assert len(searches) == 1


def test_relations_are_cached_and_freed_without_the_collector():
    gc.disable()
    try:
        x = tensor_on(ROWS, normal(len(ROWS), 1))
        manager, bare = x.coord_manager, mx.array(TARGET)
        key = manager.insert_coords(mx.array(TARGET))
        calls = [
            lambda x, _: ops.kernel_relation(x, stride=2),
            lambda x, _: ops.submanifold_kernel_relation(x),
            lambda x, _: ops.transposed_kernel_relation(x),
            lambda x, _: ops.generative_kernel_relation(x),
            lambda x, _: ops.target_kernel_relation(x, x),
            ops.target_kernel_relation,
            lambda x, key: manager.target_transposed_view(x.coord_key, key),
        ]
        watched = [weakref.ref(call(x, key)) for call in calls]
        assert all(call(x, key) is held() for call, held in zip(calls, watched, strict=True))
        assert ops.kernel_relation(x, stride=(2, 2, 1)) is not watched[0]()

        relation = ops.target_kernel_relation(x, bare)
        assert ops.target_kernel_relation(x, bare) is relation
        dropped = weakref.ref(relation)
        del relation, key
        assert [held() for held in (dropped, *watched[5:])] == [None] * 3
        del x
        assert [held() for held in watched] == [None] * len(calls)
    finally:
        gc.enable()


def test_foreign_keys_and_duplicates_are_refused():
    x = SparseTensor(mx.array([[0, 1, 1, 1]] * 2), mx.ones((2, 1)))
    with pytest.raises(ValueError, match="does not belong"):
        CoordinateManager().kernel_relation(x.coord_key)
    with pytest.raises(ValueError, match="does not belong"):
        ops.target_kernel_relation(x, CoordinateManager().insert_coords(x.coords))
    with pytest.raises(ValueError, match="duplicate"):
        ops.kernel_relation(x)


def test_a_relation_can_be_copied():
    relation = ops.build_kernel_relation(mx.array(ROWS), stride=2)
    copies = [copy.deepcopy(relation), pickle.loads(pickle.dumps(relation))]
    for other in copies:
        assert listed(other) == listed(relation)
        tables = [r.require_implicit_gemm().out_in_map.tolist() for r in (other, relation)]
        assert tables[0] == tables[1]


def test_hand_built_relations():
    rows = mx.array([0, 1])
    sizes = {"kernel_offsets": ((0, 0, 0), (1, 0, 0)), "out_coords": mx.zeros((3, 4), mx.int32)}
    relation = KernelRelation(rows, rows, rows, n_in_capacity=2, **sizes)
    assert (relation.n_kernels, relation.n_out_capacity) == (2, 3)
    assert (relation.counts.tolist(), relation.row_offsets.tolist()) == ([2, 3], [0] * 4)
    assert relation.require_implicit_gemm().out_in_map.tolist() == [[0, -1], [-1, 1], [-1, -1]]
    with pytest.raises(AttributeError):
        relation.n_kernels = 3
    with pytest.raises(ValueError, match="same row count"):
        KernelRelation(rows, rows[:1], rows)
    with pytest.raises(ValueError, match="n_kernels"):
        KernelRelation(rows, rows, rows, n_kernels=3, **sizes)
    for column, value in itertools.product(range(3), (-1, 3)):
        columns = [mx.array([0, value if number == column else 1]) for number in range(3)]
        with pytest.raises(ValueError, match=f"holds {value}, which is out of range"):
            KernelRelation(*columns, n_in_capacity=2, **sizes).require_implicit_gemm()
        padded = KernelRelation(*columns, counts=mx.array([1, 3]), **sizes)
        assert padded.require_implicit_gemm().row_masks.tolist() == [[1], [0], [0]]
