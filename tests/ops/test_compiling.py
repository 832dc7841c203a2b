"""A compiled function gives what the eager one gives, or refuses."""

import mlx.core as mx
import mlx.nn
import pytest

import mlx_lattice.compat.minkowski as ME
from mlx_lattice import SparseTensor, TensorField, models, nn, ops
from mlx_lattice.compat import spconv
from tests.oracle import assert_close, line

X = line({0: 3, 1: -1, 2: -1, 3: -1}, 2)
COORDS, FEATS = X.coords, X.feats
POINTS = COORDS[:, 1:] / 2


def declared(x):
    return ops.with_capacity(x, x.capacity)


def field(points):
    return TensorField(mx.pad(points, [(0, 0), (1, 0)]), FEATS)


# A traced argument, and a function of it whose last argument is None or a capacity.
WITH_CAPACITY = {
    "prune_mask": (FEATS + 0, lambda f, n: ops.prune_mask(X, f[:, 0] > 0, capacity=n)),
    "voxelize": (POINTS, lambda p, n: ops.voxelize(p, FEATS, capacity=n)),
    "crop": (
        COORDS,
        lambda c, n: ops.crop(SparseTensor(c, FEATS), min_coord=0, max_coord=1, capacity=n),
    ),
    "merging": (
        COORDS // 2,
        lambda c, n: ops.sparse_from_coordinates(c, FEATS, duplicate_reduction="sum", capacity=n),
    ),
    "from_dense": (mx.array([[[0.0], [2.0], [0.0]]]), lambda d, n: ops.from_dense(d, capacity=n)),
    "field": (POINTS, lambda p, n: field(p).sparse(capacity=n)),
    "splat": (POINTS, lambda p, n: field(p).splat(capacity=n)),
}
# The same, for a function that takes the declaration from its input.
INHERITING = {
    "prune_mask": (FEATS + 0, lambda f, pad: ops.prune_mask(pad(X), f[:, 0] > 0)),
    "pool": (COORDS, lambda c, pad: ops.sum_pool3d(pad(SparseTensor(c, FEATS)))),
    "expand": (
        COORDS,
        lambda c, pad: ops.sum_pool3d(pad(SparseTensor(c, FEATS)), stride=1, expand=True),
    ),
    "join": (COORDS * 2, lambda c, pad: pad(SparseTensor(c, FEATS, 2)) + X),
    "subdivide": (FEATS + 0, lambda f, pad: ops.subdivide(pad(X), mx.repeat(f > 0, 8, axis=1))),
}


def parts(x):
    return x.coords, x.feats, x.active_rows


@pytest.mark.parametrize("name", WITH_CAPACITY)
def test_padding_needs_a_capacity(name):
    argument, function = WITH_CAPACITY[name]
    exact = function(argument, None)
    with pytest.raises(ValueError, match="declare the padding"):
        mx.compile(lambda a: function(a, None).feats.mean())(argument)
    for capacity in (len(exact), 50):
        compiled = mx.compile(lambda a, n=capacity: parts(function(a, n)))
        for coords, feats, active in (compiled(argument), parts(function(argument, capacity))):
            assert len(coords) == capacity and active.item() == len(exact)
            assert coords[: len(exact)].tolist() == exact.coords.tolist()
            assert_close(feats, mx.pad(exact.feats, [(0, capacity - len(exact)), (0, 0)]))
    with pytest.raises(ValueError, match=f"has {len(exact)} rows"):
        function(argument, len(exact) - 1)
    with pytest.raises(RuntimeError, match="has more rows"):
        mx.eval(mx.compile(lambda a: parts(function(a, len(exact) - 1)))(argument))


@pytest.mark.parametrize("name", INHERITING)
def test_padding_follows_a_tensor_that_declares_it(name):
    argument, function = INHERITING[name]
    with pytest.raises(ValueError, match="declare the padding"):
        mx.compile(lambda a: function(a, lambda x: x).feats.mean())(argument)
    exact = function(argument, lambda x: x)
    coords, feats, active = mx.compile(lambda a: parts(function(a, declared)))(argument)
    assert coords[: active.item()].tolist() == exact.coords.tolist()
    assert_close(feats[: active.item()], exact.feats)


@pytest.mark.parametrize(
    "function",
    [
        lambda c: ops.downsample_coords(c).coords,
        lambda c: ops.occupancy_downsample(c).coords,
        lambda c: ops.build_knn_relation(c, k=9).distances,
        lambda c: ops.build_submanifold_kernel_relation(c).edges.in_rows,
        lambda c: ops.voxelize_with_quantization(ops.sparse_quantize(c[:, 1:] / 2), FEATS).feats,
        lambda c: ME.MinkowskiSumPooling(2, 2, dimension=3)(ME.SparseTensor(FEATS, c)).F,
    ],
)
def test_other_sizes_that_depend_on_values_are_refused(function):
    with pytest.raises(ValueError, match="declare the padding"):
        mx.compile(function)(COORDS)


def test_a_size_that_is_known_needs_no_declaration():
    def run(coords):
        return ops.subdivide(ops.prune(SparseTensor(coords, FEATS, 2), coords[::-1, 1])).feats

    assert mx.compile(run)(COORDS).tolist() == run(COORDS).tolist()


def summed(coords, **options):
    return ops.subm_conv3d(SparseTensor(coords, FEATS, **options), mx.ones((27, 1, 1))).feats


@pytest.mark.parametrize(
    ("message", "function", "right", "wrong"),
    [
        ("duplicate", summed, COORDS, COORDS // 2),
        ("int32", summed, COORDS.astype(mx.int64), COORDS.astype(mx.int64) << 32),
        ("active_rows", lambda n: summed(COORDS, active_rows=n), mx.array([2]), mx.array([5])),
        ("finite", lambda p: ops.devoxelize(p, X), POINTS, POINTS / 0),
        ("out of range", lambda rows: ops.prune(X, rows).feats, mx.array([1]), mx.array([4])),
        (
            "outside",
            lambda c: ops.to_dense(SparseTensor(c, FEATS, batch_counts=[4]), shape=4),
            COORDS,
            -COORDS,
        ),
        (
            "batch index",
            lambda c: ops.broadcast_add(SparseTensor(c, FEATS), FEATS[:1]).feats,
            COORDS,
            COORDS + 1,
        ),
        (
            "empty",
            lambda c: ops.global_max_pool(SparseTensor(c, FEATS), batch_size=1),
            COORDS,
            COORDS + 1,
        ),
        ("int32", lambda c: ops.subdivide(SparseTensor(c, FEATS, 2)).coords, COORDS, COORDS << 29),
        ("outside the range of a code.*morton_order", ops.morton_codes, COORDS, -COORDS),
        (
            "outside",
            lambda c: spconv.SparseConvTensor(FEATS, c, [4] * 3, 1).dense(),
            COORDS,
            COORDS * 2,
        ),
    ],
)
def test_traced_values_are_checked_when_they_are_evaluated(message, function, right, wrong):
    compiled = mx.compile(function)
    with pytest.raises(RuntimeError, match=message):
        mx.eval(compiled(wrong))
    assert compiled(right).tolist() == function(right).tolist()


@pytest.mark.parametrize("kind", ["tensor", "ported", "field"])
def test_a_tensor_in_inputs_may_be_replaced(kind):
    def make(spacing):
        coords = COORDS * spacing
        if kind == "field":
            return TensorField(coords.astype(mx.float32), FEATS)
        return SparseTensor(coords, FEATS) if kind == "tensor" else ME.SparseTensor(FEATS, coords)

    def run():
        x = state[0].sparse() if kind == "field" else getattr(state[0], "native", state[0])
        return ops.subm_conv3d(x, mx.ones((27, 1, 1))).feats[:, 0]

    state = [make(1)]
    compiled = mx.compile(run, inputs=state)
    assert compiled().tolist() == [2, 1, -3, -2]
    state[0] = make(2)
    assert compiled().tolist() == [3, -1, -1, -1]


def test_a_tensor_in_outputs_cannot_change_its_coordinates():
    def run():
        state[0] = ops.sum_pool3d(state[0])

    state = [X]
    compiled = mx.compile(run, inputs=state, outputs=state)
    compiled()
    state[0] = X
    with pytest.raises(ValueError, match="Return the new tensor"):
        compiled()


def compiled_step(returns_scores):
    model = models.MinkUNet(
        1, 2, planes=(4, 4), layers=1, stem_channels=4, stem_kernel_size=1
    ).eval()

    def loss(x):
        y = model(x)
        return y.feats.sum(), y if returns_scores else None

    return mx.compile(mlx.nn.value_and_grad(model, loss), inputs=model.state)


def scene(rows=40_000):
    return SparseTensor(mx.pad(mx.arange(rows)[:, None], [(0, 0), (3, 0)]), mx.ones((rows, 1)))


@pytest.mark.parametrize("returns_scores", [False, True])
def test_ever_new_clouds_are_stopped_and_fixed_scenes_are_not(returns_scores):
    step, scenes = compiled_step(returns_scores), [scene() for _ in range(12)]
    for x in scenes:
        step(x.replace(feats=x.feats * 2))
    step = compiled_step(returns_scores)
    with pytest.raises(ValueError, match="compile only the loss and the optimiser"):
        for _ in range(12):
            step(scene())
    # The traces went with that function.
    step = compiled_step(returns_scores)
    assert step(scene())[0][0].size == 1


def test_ever_new_sizes_of_coordinate_arrays_are_stopped(monkeypatch):
    monkeypatch.setattr("mlx_lattice.backend.traces._MOST_LOST_BYTES", 100_000)
    compiled = mx.compile(
        lambda c: nn.SubmConv3d(1, 1)(SparseTensor(c, mx.ones((len(c), 1)))).feats
    )
    with pytest.raises(ValueError, match="yet another cloud"):
        for rows in range(1, 20):
            compiled(scene(rows).coords)
