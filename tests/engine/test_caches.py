"""What is derived from coordinates is built once. Each test fails if its cache is switched off."""

import sys
from collections import Counter

import mlx.core as mx
import pytest

from mlx_lattice import SparseTensor, TensorField, nn, ops
from mlx_lattice.backend import structures
from mlx_lattice.backend.cpu.extension import native
from tests.oracle import cloud, normal, padded, tensor

BUILDERS = (
    "unique_rows hash_rows lookup_rows sort_rows coarsen group_by search_plan table_plan "
    "parent_plan transpose_plan plan_table neighbor_tree"
)


@pytest.fixture
def built(cpu_route, monkeypatch):
    """How often each C++ kernel over coordinates has been called."""
    counts = Counter()

    def spy(name, kernel):
        monkeypatch.setattr(native, name, lambda *a: counts.update([name]) or kernel(*a))

    for name in BUILDERS.split():
        spy(name, getattr(native, name))
    return counts


def python_calls(work):
    """The names of the Python functions that run."""
    names = Counter()
    sys.setprofile(lambda frame, event, _: event == "call" and names.update([frame.f_code.co_name]))
    try:
        work()
    finally:
        sys.setprofile(None)
    return names


def train(operation, x):
    """Run forward and backward."""

    def loss(feats):
        result = operation(x.replace(feats=feats))
        return getattr(result, "feats", result).square().sum()

    mx.eval(mx.grad(loss)(x.feats))


def convolve(function, x, size, **geometry):
    return function(x, mx.ones((size**3, 3, 3)), kernel_size=size, **geometry)


def down_and_up(x, size, padding=0):
    coarse = convolve(ops.conv3d, x, size, stride=2)
    return convolve(ops.conv_transpose3d, coarse, size, stride=2, padding=padding)


# Each operation, and all that its first forward and backward pass may build. Every set that a
# caller gives is sorted once, which also finds its duplicates.
OPERATIONS = {
    "size 1 needs no map": (lambda x: convolve(ops.subm_conv3d, x, 1), {"sort_rows": 1}),
    "a submanifold plan serves its own gradient": (
        lambda x: convolve(ops.subm_conv3d, convolve(ops.subm_conv3d, x, 3), 3),
        {"sort_rows": 1, "search_plan": 1},
    ),
    "kernel sizes share the sort": (
        lambda x: convolve(ops.subm_conv3d, convolve(ops.subm_conv3d, x, 3), 5),
        {"sort_rows": 1, "search_plan": 2},
    ),
    "coarsening gives the links of size 2": (
        lambda x: down_and_up(x, 2),
        {"sort_rows": 1, "coarsen": 1, "parent_plan": 2},
    ),
    "the way up is the transpose of the way down": (
        lambda x: down_and_up(x, 3, padding=1),
        {"sort_rows": 2, "coarsen": 1, "search_plan": 1, "transpose_plan": 1},
    ),
    "expanding groups its rows by one lookup, and then searches": (
        lambda x: convolve(ops.conv3d, x, 3, stride=2, expand=True),
        {"hash_rows": 1, "lookup_rows": 1, "unique_rows": 1}
        | {"sort_rows": 2, "search_plan": 1, "transpose_plan": 1},
    ),
    "generating gives its own links": (
        lambda x: convolve(ops.generative_conv_transpose3d, x, 3),
        {"sort_rows": 1, "unique_rows": 1, "table_plan": 1, "transpose_plan": 1},
    ),
    "disjoint children need no merging": (
        lambda x: convolve(ops.generative_conv_transpose3d, x, 2),
        {"sort_rows": 1, "parent_plan": 2},
    ),
    "pooling by 2 groups the parents and needs no table": (
        lambda x: ops.avg_pool3d(x) + ops.max_pool3d(x),
        {"sort_rows": 1, "coarsen": 1, "group_by": 1},
    ),
    "pooling by 3 reads the convolution's plan": (
        lambda x: ops.avg_pool3d(convolve(ops.subm_conv3d, x, 3), kernel_size=3, stride=1),
        {"sort_rows": 1, "search_plan": 1, "plan_table": 1, "group_by": 1},
    ),
    "batch items are grouped once each way": (
        lambda x: ops.broadcast_add(ops.group_norm(x, 1), ops.global_avg_pool(x)),
        {"sort_rows": 1, "group_by": 2},
    ),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_first_pass_builds_only_what_it_needs_and_the_second_nothing(built, rng, name):
    (operation, expected), x = OPERATIONS[name], tensor(rng, stride=2)
    for _ in range(2):
        train(operation, x)
        assert built == expected


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_second_pass_stores_nothing_and_reads_nothing_back(route, rng, monkeypatch, name):
    operation, x = OPERATIONS[name][0], tensor(rng, stride=2, count=12)
    train(operation, x)
    # Whatever a cache stores, it settles first.
    monkeypatch.setattr(structures, "settle", lambda *_: pytest.fail("built again"))
    assert not python_calls(lambda: train(operation, x))["read_back"]


def test_the_mask_and_the_batch_size_are_found_once(rng):
    x = padded(tensor(rng))
    x = SparseTensor(x.coords, x.feats, active_rows=x.active_rows)
    calls = python_calls(lambda: [ops.group_norm(x, 1) for _ in range(3)])
    assert (calls["_active_mask"], calls["batch_span"]) == (1, 1)


def test_a_kernel_shape_is_worked_out_once(rng):
    x = tensor(rng)
    convolve(ops.conv3d, x, 3, stride=2)
    calls = python_calls(lambda: convolve(ops.conv3d, x, 3, stride=2))
    assert calls["convolve"] and not {"_uniform_spec", "window_of", "output_stride"} & set(calls)


def test_a_compiled_function_is_traced_once_for_a_derived_tensor(rng):
    x, traces = tensor(rng), []
    compiled = mx.compile(lambda y: traces.append(y.shape) or y.feats)
    held = [ops.sum_pool3d(x) for _ in range(3)]
    mx.eval([compiled(y) for y in held])
    assert len(traces) == 1


def test_pooling_and_edge_lists_share_a_table(built, rng):
    x = tensor(rng)
    ops.avg_pool3d(x, kernel_size=3, stride=1)
    mx.eval(ops.submanifold_kernel_relation(x, kernel_size=3).edges.in_rows)
    assert built == {"sort_rows": 1, "search_plan": 1, "plan_table": 1}


def test_joins_share_a_search_index(built, rng):
    x, others = tensor(rng), [tensor(rng) for _ in range(3)]
    for other in others:
        ops.sparse_add(other, x, join="left")
    # One for each left side, and one for all three searches of x.
    assert (built["hash_rows"], built["sort_rows"]) == (1, 4)


def test_the_reference_keeps_its_search_index_too(reference_route, rng):
    x = tensor(rng)
    calls = python_calls(lambda: [convolve(ops.subm_conv3d, x, size) for size in (3, 5)])
    assert (calls["search_table"], calls["_search_levels"]) == (2, 1)


def test_neighbor_searches_share_a_tree(route, rng):
    x = tensor(rng)
    calls = python_calls(lambda: [ops.knn_relation(x, k=k).distances for k in (2, 3)])
    builders = {"cpu": ["_tree"], "metal": ["_points", "_boxes"], "reference": []}[route]
    assert calls["nearest_neighbors"] and all(calls[name] == 1 for name in builders)


def test_a_target_of_another_manager_brings_its_index(built, rng):
    x, target = tensor(rng), tensor(rng)
    convolve(ops.subm_conv3d, target, 3)
    convolve(ops.conv3d, x, 3, coordinates=target)
    assert built == {"sort_rows": 2, "search_plan": 2}


def test_the_same_arrays_under_one_manager_are_one_set(built, rng):
    x = tensor(rng)
    again = SparseTensor(x.coords, x.feats, coord_manager=x.coord_manager)
    for each in (x, again):
        convolve(ops.subm_conv3d, each, 3)
    assert built == {"sort_rows": 1, "search_plan": 1}


def test_a_field_keeps_its_voxels_and_its_readers(built, rng):
    field = TensorField(cloud(rng) * mx.array([1, 0.4, 0.4, 0.4]), normal(rng, 60, 3))

    def there_and_back(points):
        voxels = points.sparse()
        return points.replace(feats=points.slice(voxels).feats + points.interpolate(voxels).feats)

    for _ in range(2):
        train(there_and_back, field)
        assert built == {"unique_rows": 1, "hash_rows": 1, "lookup_rows": 2, "group_by": 3}


def test_a_depthwise_layer_is_one_kernel(kernels, rng):
    calls = python_calls(lambda: nn.SubmConv3d(8, 8, groups=8)(tensor(rng, 8)))
    assert calls["depthwise"] and not kernels


def test_gradient_rules_are_attached_only_under_a_transform(rng, monkeypatch):
    made, custom_function, x = [], mx.custom_function, tensor(rng)
    monkeypatch.setattr(mx, "custom_function", lambda f: made.append(f) or custom_function(f))
    ops.avg_pool3d(x)
    assert not made
    train(ops.avg_pool3d, x)
    assert made
