import copy
import gc
import pickle
import weakref

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, TensorField, ops
from mlx_lattice.core import CoordinateManager, CoordinateMapKey
from mlx_lattice.core.relations import KernelSpec
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.output_rows import link
from tests.oracle import as_line, assert_close, line, normal, padded, rows_of, tensor


def test_it_holds_the_objects_that_it_was_given():
    coords, feats = mx.array([[1, 5, 0], [0, 0, 1], [1, 3, 2], [7, 0, 0]]), mx.arange(4.0)[:, None]
    count = mx.array([3])
    x = SparseTensor(coords, feats, (2, 3), active_rows=count)
    assert x.coords is coords and x.feats is feats and x.active_rows is count is x.active_count
    assert (x.shape, x.ndim, x.batch_size, x.batch_counts) == ((4, 1), 2, 2, None)
    assert [rows.tolist() for rows in x.batch_rows] == [[1], [0, 2]]
    assert [c.tolist() for c in x.decomposed_coordinates] == [[[0, 1]], [[5, 0], [3, 2]]]
    assert x.decomposed_features[1].tolist() == x.features_at(1).tolist() == [[0], [2]]
    assert x.coordinates_at(1).tolist() == [[5, 0], [3, 2]]
    assert x.physical_coords[:3].tolist() == [[1, 10, 0], [0, 0, 3], [1, 6, 6]]
    again = SparseTensor.from_components(x.export_components())
    assert again.coords is coords and again.stride == (2, 3) and not again.same_coords(x)


def test_identity():
    x, manager = line({0: 1, 1: 2}), CoordinateManager()
    assert not x.same_coords(SparseTensor(x.coords, x.feats))
    key = manager.insert_coords(x.coords)
    assert (
        key
        == manager.insert_coords(x.coords)
        == CoordinateMapKey(key.id, key.stride, key.manager_id)
    )
    assert key != manager.insert_coords(x.coords, 2) and key != manager.insert_coords(x.coords + 0)
    assert manager.owns(key) and not manager.owns(x.coord_key) and manager.coords(key) is x.coords
    keyed = SparseTensor(x.coords, x.feats, coord_key=key, coord_manager=manager)
    assert keyed.same_coords(SparseTensor(x.coords, x.feats, coord_manager=manager))
    assert manager.inverse_map(key, manager.insert_coords(line({1: 0, 4: 0}).coords)).tolist() == [
        1,
        -1,
    ]


def test_replace(rng):
    x = padded(tensor(rng))
    assert x.replace(coords=x.coords, stride=1).same_coords(x)
    assert x.astype(mx.float16).batch_counts == x.batch_counts
    relabelled = x.replace(stride=2)
    assert relabelled.active_rows is x.active_rows and relabelled.batch_counts is None
    assert relabelled.coord_manager is x.coord_manager and not relabelled.same_coords(x)
    assert x.replace(coords=x.coords + 1).active_rows.item() == x.capacity


def test_writes_reach_new_calls_and_not_old_tensors(route):
    x, weight = line({0: 1, 1: 10}), mx.ones((27, 1, 1))
    x.coords[1, 1] = 5
    fresh = SparseTensor(x.coords, x.feats, coord_manager=x.coord_manager)
    assert ops.subm_conv3d(x, weight).feats.tolist() == [[11], [11]]
    assert fresh.coord_key != x.coord_key and as_line(ops.subm_conv3d(fresh, weight)) == {
        0: 1,
        5: 10,
    }
    relation = ops.submanifold_kernel_relation(x)
    assert relation.out_coords[1, 1] == relation.contract.source_coords[1, 1] == 1
    weight *= 2
    assert ops.subm_conv3d(x, weight).feats.tolist() == [[22], [22]]


def test_a_transposed_layer_reuses_the_forward_relation(rng):
    x = tensor(rng)
    for forward, backward in [
        (KernelSpec(2, 2), KernelSpec(2, 2)),
        (KernelSpec(3, 2), KernelSpec(3, 2, 1)),
    ]:
        coarse, down = link(layout_of(x), forward, "forward")
        assert link(layout_of(x), forward, "forward")[1] is down
        assert link(coarse, backward, "transposed")[1].links is down.links


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_values_shared_identity_and_ancestors(rng, clone):
    x, weight = padded(tensor(rng, dtype=mx.bfloat16)), normal(rng, 8, 3, 3, dtype=mx.bfloat16)
    down = ops.sum_pool3d(x)
    new_x, new_down, key = clone((x, down, x.coord_key))
    assert rows_of(new_x) == rows_of(x) and new_down.batch_counts == down.batch_counts
    assert key == new_x.coord_key and not new_x.same_coords(x)
    up = ops.conv_transpose3d(new_down, weight)
    assert up.same_coords(new_x)
    assert_close(up.feats, ops.conv_transpose3d(down, weight).feats)


@pytest.fixture
def live_sets():
    """Counts the coordinate sets that are alive, with the cycle collector off."""
    gc.collect()
    gc.disable()
    yield lambda: sum(type(value) is Geometry for value in gc.get_objects())
    gc.enable()


def test_everything_is_freed_with_the_last_tensor(route, rng, live_sets):
    before = live_sets()
    x, weight = tensor(rng), normal(rng, 27, 3, 3)

    def run(feats, x):
        y = ops.conv3d(ops.subm_conv3d(x.replace(feats=feats), weight), weight, stride=2)
        y = ops.conv_transpose3d(y, weight, kernel_size=3) + ops.pool_transpose3d(y)
        return ops.global_avg_pool(y).sum()

    mx.eval(mx.grad(run)(x.feats, x))
    coords, manager = weakref.ref(x.coords), x.coord_manager
    assert live_sets() > before
    del x
    assert live_sets() == before and coords() is None and not manager._identities


def test_loops_keep_a_bounded_number_of_sets(rng, live_sets):
    a, b, weight = tensor(rng), tensor(rng), normal(rng, 8, 3, 3) / 5
    y, counts = a, []
    for step in range(200):
        y = ops.conv3d(y + b if step > 100 else y, weight, kernel_size=2, stride=2)
        y = ops.generative_conv_transpose3d(y, weight)
        mx.eval(y, a * b)
        if step % 40 == 39:
            counts.append(live_sets())
    assert np.ptp(counts) <= 8


def test_a_tensor_rebuilt_on_a_key_keeps_its_ancestor(rng):
    x, weight = tensor(rng), normal(rng, 8, 3, 3)
    pooled = ops.sum_pool3d(x)
    for y in (pooled, ops.prune(pooled, mx.array([1, 0])), copy.deepcopy(pooled)):
        want = ops.conv_transpose3d(y, weight)
        for key in (y.coord_key, None):
            z = SparseTensor(y.coords, y.feats, 2, coord_key=key, coord_manager=y.coord_manager)
            assert ops.conv_transpose3d(z, weight).same_coords(want) and rows_of(want) == rows_of(x)


@pytest.mark.parametrize("has_extension", [True, False])
def test_a_write_to_one_tensors_coords_reaches_no_other_tensor(monkeypatch, has_extension):
    if not has_extension:
        monkeypatch.setattr("mlx_lattice.backend.mlx_internals._graph_probe", lambda: None)
    x = line({0: 1, 4: 10})
    pooled = ops.sum_pool3d(x)
    pooled.coords[1, 1] = 9
    assert as_line(ops.sum_pool3d(x)) == {0: 1, 2: 10}
    assert as_line(pooled.replace(stride=4)) == {0: 1, 2: 10}
    assert as_line(SparseTensor.from_components(pooled.export_components())) == {0: 1, 2: 10}
    other = line({4: 7})
    onto = ops.conv3d(other, mx.ones((8, 1, 1)), kernel_size=2, stride=2, coordinates=pooled)
    assert as_line(onto) == {0: 0, 2: 7}


def test_the_length_is_the_number_of_rows(rng):
    x = tensor(rng, count=7)
    none = ops.prune_mask(x, mx.zeros(7, mx.bool_))
    field = TensorField(x.coords.astype(mx.float32), x.feats)
    assert (len(x), len(none), len(field)) == (7, 0, 7) and none
    assert len(mx.compile(lambda y: y * 2)(x)) == 7


def test_results_show_the_coordinates_that_they_were_computed_on():
    x, weight = line({0: 1, 1: 10}), mx.ones((27, 1, 1))
    earlier = ops.subm_conv3d(x, weight)
    x.coords[:, 1:] *= 2
    for y in (earlier, ops.subm_conv3d(x, weight)):
        assert as_line(y) == {0: 11, 1: 11} and y.coords is y.coords
    assert as_line(ops.subm_conv3d(x.replace(coords=x.coords), weight)) == {0: 1, 2: 10}


def test_a_container_that_takes_tuples_apart_gives_the_tensor_back(rng):
    x = tensor(rng)
    copied = type(x)(part for part in x)
    assert copied.same_coords(x) and copied.feats is x.feats
    field = TensorField(x.coords.astype(mx.float32), x.feats)
    assert type(field)(part for part in field).sparse().same_coords(field.sparse())
