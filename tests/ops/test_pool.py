import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, ops
from tests import oracle
from tests.oracle import Kernel, as_line, assert_close, assert_matches, line, rows_of, tensor

pytestmark = pytest.mark.usefixtures("route")
MODES = ["sum", "avg", "max"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("form", ["forward", "expand", "transposed"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 3, "stride": 3},
        {"kernel_size": (3, 1, 2), "stride": 2, "padding": (1, 0, 0), "dilation": (1, 1, 2)},
    ],
    ids=str,
)
def test_windows(rng, mode, form, geometry):
    x, kernel = tensor(rng, stride=6, count=30), Kernel.of(**geometry)
    support = {"forward": kernel.coarsened, "expand": kernel.expanded}.get(form, kernel.generated)
    rows = support(rows_of(x))
    links = kernel.links(rows_of(x), rows, form == "transposed")

    def run(feats):
        if form == "transposed":
            return ops.pool_transpose_nd(x.replace(feats=feats), mode=mode, **geometry)
        options = oracle.shifted(geometry)
        return ops.pool3d(x.replace(feats=feats), mode=mode, expand=form == "expand", **options)

    assert rows_of(run(x.feats)) == rows
    assert_matches(lambda f: run(f).feats, lambda f: oracle.dense_pool(links, f, mode), x.feats)


def test_cells_floor_below_zero():
    y = ops.sum_pool3d(line({-3: 1, -2: 2, -1: 4, 0: 8, 1: 16}))
    assert as_line(y) == {-2: 1, -1: 6, 0: 24}


def test_large_extents():
    x = SparseTensor(mx.array([[31, 65535, 65535], [0, 0, 0]]), mx.ones((2, 1)))
    assert rows_of(ops.pool_nd(x)) == [(31, 32767, 32767), (0, 0, 0)]


@pytest.mark.parametrize("size", [16, 32])
def test_kernel_equal_to_stride_is_cheap_in_seven_dimensions(rng, size):
    x = tensor(rng, ndim=7, extent=3)
    y = ops.pool_nd(x, kernel_size=size, stride=size)
    assert rows_of(y) == Kernel.of(7, stride=size).coarsened(rows_of(x))
    cells = np.array(x.coords) // [1, *[size] * 7]
    member = (np.array(y.coords)[:, None] == cells).all(axis=2)
    assert_close(y.feats, member @ np.array(x.feats))


def test_tied_maxima():
    x = line({0: 2, 1: 2, 2: 1})

    def run(feats):
        return ops.max_pool3d(x.replace(feats=feats), kernel_size=3, stride=1).feats

    assert mx.grad(lambda f: run(f).sum())(x.feats)[:, 0].tolist() == [1, 2, 0]
    assert mx.jvp(run, [x.feats], [mx.array([[10.0], [20], [30]])])[1][0][:, 0].tolist() == [
        10,
        10,
        20,
    ]


def test_an_empty_window_gives_zero_and_a_negative_maximum_stays():
    assert as_line(ops.max_pool3d(line({0: -4, 3: -5}), kernel_size=1)) == {0: -4, 1: 0}


def test_trilinear(rng):
    y = ops.trilinear_upsample3d(line({0: 2, 1: 6}, (2, 1, 1)), stride=(2, 1, 1))
    assert as_line(y) == {-1: 2, 0: 2, 1: 4, 2: 6, 3: 6}

    x, target = tensor(rng, stride=(2, 3, 2), count=20, extent=3), tensor(rng, extent=7)
    fine, coarse = np.array(target.coords)[:, None], np.array(x.physical_coords)
    tents = np.maximum(1 - np.abs(fine - coarse) / [1, 2, 3, 2], 0).prod(axis=2)
    shares = tents / np.maximum(tents.sum(axis=1, keepdims=True), 1e-9)
    assert_matches(
        lambda f: ops.trilinear_upsample3d(x.replace(feats=f), target, stride=(2, 3, 2)).feats,
        lambda f: oracle.exact(shares) @ f,
        x.feats,
    )


def test_transposed_pooling_generates_unless_given_a_target(rng):
    x = tensor(rng)
    down = ops.avg_pool3d(x)
    assert ops.pool_transpose3d(down).capacity == 8 * down.capacity
    assert ops.pool_transpose3d(down, x).same_coords(x)


@pytest.mark.parametrize("mode", MODES)
def test_global_pooling_follows_the_batch_column(rng, mode):
    x = oracle.padded(tensor(rng, batches=3))
    member = (np.arange(3)[:, None] == np.array(x.coords[:-3, 0]))[None]
    assert_matches(
        lambda f: ops.global_pool(x.replace(feats=f), mode=mode),
        lambda f: oracle.dense_pool(member, f[:-3], mode),
        x.feats,
    )


def test_empty_items_keep_their_rows():
    coords = mx.array([[2, 0, 0, 0], [0, 0, 0, 0], [2, 5, 0, 0], [0, 1, 0, 0]])
    x = SparseTensor(coords, mx.array([[4.0], [1], [8], [2]]), batch_counts=(2, 0, 2, 0))
    assert x.features_at(1).shape == (0, 1) and x.features_at(2).tolist() == [[4], [8]]
    assert ops.global_sum_pool(ops.sum_pool3d(x))[:, 0].tolist() == [3, 0, 12, 0]
    assert ops.global_avg_pool(x, batch_size=2)[:, 0].tolist() == [1.5, 0]
    with pytest.raises(ValueError, match=r"empty batches.*\[1, 3\]"):
        ops.global_max_pool(x)


def test_float16_sums_do_not_stall():
    coords = mx.pad(mx.arange(4096)[:, None], ((0, 0), (1, 0)))
    x = SparseTensor(coords, mx.ones((4096, 1), mx.float16))
    assert ops.global_sum_pool(x, batch_size=1).item() == 4096


def test_no_rows(rng):
    x = tensor(rng, count=0, stride=2)
    for function in (
        ops.max_pool3d,
        ops.avg_pool3d,
        ops.pool_transpose3d,
        ops.trilinear_upsample3d,
    ):
        out, gradient = oracle.gradients(
            lambda f, run=function: run(x.replace(feats=f)).feats, x.feats
        )
        assert out.shape == gradient.shape == (0, 3)
    assert ops.global_avg_pool(x).tolist() == [[0] * 3] * 2


def test_the_mean_of_many_rows_does_not_drift():
    coords = mx.stack([mx.arange(300_000) % 3 // 2 * 2, mx.arange(300_000)], axis=1)
    x = SparseTensor(coords, mx.full((300_000, 1), 0.1))
    np.testing.assert_allclose(ops.global_avg_pool(x, batch_size=3), [[0.1], [0], [0.1]], rtol=1e-5)


@pytest.mark.parametrize("route", ["reference"], indirect=True)
def test_a_weights_gradient_over_many_rows_does_not_drift(route):
    x = SparseTensor(
        mx.pad(mx.arange(300_000)[:, None], [(0, 0), (1, 0)]), mx.full((300_000, 1), 0.1)
    )
    gradient = mx.grad(lambda weight: ops.linear(x, weight).feats.sum())(mx.ones((1, 1)))
    assert gradient.item() == pytest.approx(30_000, rel=1e-4)
