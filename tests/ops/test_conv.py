import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, dequantize_weight, ops, quantize_weight
from tests import oracle
from tests.oracle import (
    Kernel,
    as_line,
    assert_close,
    assert_matches,
    line,
    normal,
    rows_of,
    tensor,
)

pytestmark = pytest.mark.usefixtures("route")


def along_x(*taps):
    return mx.array(taps, mx.float32).reshape(1, -1, 1, 1, 1)


def x_only(size, stride=1, padding=0):
    return {"kernel_size": (size, 1, 1), "stride": (stride, 1, 1), "padding": (padding, 0, 0)}


@pytest.mark.parametrize("kernel", [(3, 3, 3), (5, 1, 3)])
def test_submanifold_equals_mlx_dense_convolution(rng, kernel):
    x, weight = tensor(rng, 5, count=120), normal(rng, 7, *kernel, 5)
    sites = tuple((np.array(x.coords) + np.array([0, 2, 2, 2])).T)
    grid = np.zeros((2, 5, 5, 5, 5), np.float32)
    grid[sites] = x.feats
    dense = mx.conv3d(mx.array(grid), weight, padding=tuple(k // 2 for k in kernel))

    y = ops.subm_conv3d(x, weight, kernel_size=kernel)

    assert y.same_coords(x) and y.coords is x.coords
    assert_close(y.feats, np.array(dense)[sites])


GEOMETRIES = [
    {"kernel_size": 3},
    {"kernel_size": 2, "stride": 2},
    {"kernel_size": 3, "stride": 3},
    {"kernel_size": 1, "stride": 2},
    {"kernel_size": 2, "stride": (3, 2, 3), "dilation": (2, 1, 1), "padding": (1, 0, 0)},
    {"kernel_size": (3, 2, 1), "stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (1, 2, 1)},
    {"kernel_size": 3, "stride": 2, "region": "cross"},
    {"kernel_size": 1, "stride": 2, "region": [(1, 0, 0), (0, 1, 1), (0, 0, 0)]},
    {"kernel_size": 1, "stride": 1, "region": [(2, 0, -1), (0, 1, 0)], "dilation": (1, 2, 1)},
]


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
@pytest.mark.parametrize("form", ["forward", "expand", "target", "transposed", "transposed target"])
def test_values_rows_and_gradients(rng, geometry, form):
    geometry = {"stride": 1} | geometry
    x, kernel = tensor(rng, 3, stride=6, count=25), Kernel.of(**geometry)
    weight, bias = normal(rng, len(kernel.offsets()), 3, 5), normal(rng, 5)
    target = oracle.cloud(rng, 30) if "target" in form else None
    goes_up = "transposed" in form
    support = {"forward": kernel.coarsened, "expand": kernel.expanded}.get(form, kernel.generated)
    rows = support(rows_of(x)) if target is None else list(map(tuple, target.tolist()))
    links = kernel.links(rows_of(x), rows, goes_up)

    def run(feats, weight, bias):
        function = ops.conv_transpose_nd if goes_up else ops.conv_nd
        options = {"coordinates": target, "expand": form == "expand"}
        options |= geometry if goes_up else oracle.shifted(geometry)
        return function(x.replace(feats=feats), weight, bias, **options)

    y = run(x.feats, weight, bias)
    assert rows_of(y) == rows and y.capacity == len(rows) and not y.same_coords(x)
    assert y.stride == tuple(6 // s if goes_up else 6 * s for s in kernel.stride)
    assert y.batch_counts == tuple(np.bincount([row[0] for row in rows], minlength=2))
    assert_matches(
        lambda *arrays: run(*arrays).feats,
        lambda feats, weight, bias: oracle.dense_conv(links, feats, weight) + bias,
        x.feats,
        weight,
        bias,
    )


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16, mx.float64], ids=str)
@pytest.mark.parametrize(("c_in", "c_out"), [(3, 5), (9, 32), (18, 18), (33, 65)])
def test_channel_counts_and_dtypes(rng, dtype, c_in, c_out):
    with mx.stream(mx.cpu if dtype == mx.float64 else mx.default_device()):
        x = tensor(rng, c_in, dtype=dtype, count=30, extent=3)
        links = Kernel.of().links(rows_of(x), rows_of(x))
        weight = normal(rng, 27, c_in, c_out, dtype=dtype)
        assert ops.subm_conv3d(x, weight).dtype == dtype
        assert_matches(
            lambda feats, weight: ops.subm_conv3d(x.replace(feats=feats), weight).feats,
            lambda feats, weight: oracle.dense_conv(links, feats, weight),
            x.feats,
            weight,
        )


@pytest.mark.parametrize(("ndim", "region"), [(1, "cube"), (2, "cube"), (4, "cross"), (7, "cross")])
def test_any_dimension(rng, ndim, region):
    x, kernel = tensor(rng, ndim=ndim, extent=9 if ndim < 3 else 2), Kernel.of(ndim, region=region)
    mapped = normal(rng, len(kernel.offsets()), 3, 2)
    weight = mapped if region == "cross" else mapped.transpose(2, 0, 1).reshape(2, *kernel.size, 3)
    links = kernel.links(rows_of(x), rows_of(x))
    want = np.einsum("koi,ic,kcd->od", links, x.feats, mapped)
    assert_close(ops.subm_conv_nd(x, weight, region=region).feats, want)


@pytest.mark.parametrize(("groups", "c_out", "size"), [(2, 4, 3), (6, 6, 3), (6, 12, 3), (6, 6, 1)])
def test_groups_equal_a_block_diagonal_weight(rng, groups, c_out, size):
    x, reads = tensor(rng, 6, count=30, extent=3), 6 // groups
    links = Kernel.of(kernel_size=size).links(rows_of(x), rows_of(x))
    blocks = np.arange(6)[:, None] // reads == np.arange(c_out) // (c_out // groups)
    assert_matches(
        lambda f, w, b: (
            ops.subm_conv3d(x.replace(feats=f), w, b, kernel_size=size, groups=groups).feats
        ),
        lambda f, w, b: (
            oracle.dense_conv(links, f, mx.tile(w, (1, groups, 1)) * mx.array(blocks)) + b
        ),
        x.feats,
        normal(rng, size**3, reads, c_out),
        normal(rng, c_out),
    )


@pytest.mark.parametrize("name", ["subm_conv3d", "conv_transpose3d", "generative_conv_transpose3d"])
def test_normalized(rng, name):
    x, goes_up = tensor(rng, stride=2, count=12, extent=3), name != "subm_conv3d"
    kernel = Kernel.of(stride=2 if goes_up else 1)
    links = kernel.links(
        rows_of(x), kernel.generated(rows_of(x)) if goes_up else rows_of(x), goes_up
    )
    function = getattr(ops, f"normalized_{name}")

    def definition(feats, weight, bias):
        energy = oracle.dense_conv(links, mx.ones_like(feats), mx.square(weight))
        return oracle.dense_conv(links, feats, weight) / mx.sqrt(energy + 0.25) + bias

    assert_matches(
        lambda f, w, b: function(x.replace(feats=f), w, b, kernel_size=3, eps=0.25).feats,
        definition,
        x.feats,
        normal(rng, 27, 3, 4),
        normal(rng, 4),
    )


def test_a_pointwise_submanifold_kernel_is_not_normalized(rng):
    x, weight = tensor(rng), normal(rng, 4, 3)
    assert_close(ops.normalized_subm_conv3d(x, weight, kernel_size=1).feats, x.feats @ weight.T)


@pytest.mark.parametrize(
    ("values", "weight", "options", "want"),
    [
        ({0: 1, 1: 2, 2: 3, 3: 4}, (1, 10, 100), x_only(3), {0: 210, 1: 321, 2: 432, 3: 43}),
        (
            {0: 1, 1: 2, 2: 3, 3: 4},
            (1, 10, 100),
            oracle.shifted(x_only(3, 1, 1)),
            {0: 100, 1: 210, 2: 321, 3: 432},
        ),
        ({0: 1, 1: 2, 2: 3, 3: 4}, (1, 10, 100), x_only(3, 2), {0: 210, 1: 432}),
        ({0: 1, 1: 2}, (10, 1), x_only(2) | {"expand": True}, {-1: 1, 0: 12, 1: 20}),
        ({0: 1, 1: 10, 2: 100}, (1, 1, 1), x_only(3) | {"dilation": 2}, {0: 101, 1: 10, 2: 101}),
        ({0: 1, 1: 2, 2: 3, 3: 4}, (1,), x_only(1, 2), {0: 1, 1: 3}),
        ({2**31 - 1: 1, -(2**31): 10}, (1, 2, 3), x_only(3), {2**31 - 1: 2, -(2**31): 20}),
    ],
)
def test_worked_examples(values, weight, options, want):
    assert as_line(ops.conv3d(line(values), along_x(*weight), **options)) == want


def test_transposed_worked_example():
    y = ops.conv_transpose3d(line({0: 1, 1: 2}, 2), along_x(1, 10, 100), **x_only(3, 2, 1))
    assert list(as_line(y).items()) == [(-1, 1), (0, 10), (1, 102), (2, 20), (3, 200)]


def test_down_and_up_with_an_even_kernel():
    x, ones = line(dict.fromkeys(range(8), 1)), along_x(1, 1, 1, 1)
    down = ops.conv3d(x, ones, **x_only(4, 4))
    up = ops.conv_transpose3d(down, ones, **x_only(4, 4))
    assert as_line(down) == {0: 4, 1: 4}
    assert up.same_coords(x) and as_line(up) == dict.fromkeys(range(8), 4)


def test_two_kernels_of_one_volume_have_their_own_relations():
    coords = mx.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]])
    x, ones = SparseTensor(coords, mx.array([[1.0], [10], [100]])), mx.ones((3, 1, 1))
    assert ops.subm_conv3d(x, ones, kernel_size=(3, 1, 1)).feats[:, 0].tolist() == [11, 11, 100]
    assert ops.subm_conv3d(x, ones, kernel_size=(1, 3, 1)).feats[:, 0].tolist() == [101, 10, 101]


def test_transposed_layers_step_back_through_their_ancestors(rng):
    x, two, three = tensor(rng, extent=8), normal(rng, 8, 3, 3), normal(rng, 27, 3, 3)
    half = ops.conv3d(x, two, kernel_size=2, stride=2)
    quarter = ops.relu(ops.conv3d(ops.max_pool3d(half), three))
    back = ops.conv_transpose3d(quarter, two)
    assert back.same_coords(half) and ops.conv_transpose3d(back, two).same_coords(x)
    generated = Kernel.of(kernel_size=2, stride=2).generated(rows_of(quarter))
    for y in (
        ops.conv_transpose3d(quarter, two, expand=True),
        ops.generative_conv_transpose3d(quarter, two),
    ):
        assert rows_of(y) == generated
        assert ops.conv_transpose3d(y, two).same_coords(x)


def test_targets_lend_their_identity(rng):
    x, weight = tensor(rng), normal(rng, 27, 3, 3)
    foreign = oracle.padded(tensor(rng, count=9))
    y = ops.conv3d(x, weight, coordinates=foreign)
    assert y.coords is foreign.coords and y.active_rows is foreign.active_rows
    assert y.coord_manager is x.coord_manager
    assert ops.conv3d(x, weight, coordinates=y.coord_key).same_coords(y)
    assert_close(y.feats[:9], ops.conv3d(x, weight, coordinates=foreign.coords[:9]).feats)


def test_views_give_what_their_copies_give(rng):
    x, weight = tensor(rng, 16, count=30, extent=3), normal(rng, 4, 3, 3, 3, 16)
    whole = ops.subm_conv3d(x, weight).feats
    halves = [
        ops.subm_conv3d(x.replace(feats=x.feats[:, part]), weight[..., part]).feats
        for part in (slice(8), slice(8, None))
    ]
    assert_close(halves[0] + halves[1], whole)
    turned = SparseTensor(mx.contiguous(x.coords.T).T[::-1], mx.contiguous(x.feats.T).T[::-1])
    assert_close(ops.subm_conv3d(turned, weight).feats[::-1], whole)


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_few_rows(rng, rows):
    x, weight = tensor(rng, 4, count=rows, extent=2, stride=2), normal(rng, 8, 4, 8)
    kernel = Kernel.of(kernel_size=2, stride=2)
    down, up = kernel.coarsened(rows_of(x)), kernel.generated(rows_of(x))
    cases = [(ops.conv3d, down, False), (ops.generative_conv_transpose3d, up, True)]
    for function, outputs, goes_up in cases:
        links = kernel.links(rows_of(x), outputs, goes_up)
        assert_matches(
            lambda f, w, run=function: run(x.replace(feats=f), w, kernel_size=2, stride=2).feats,
            lambda f, w, links=links: oracle.dense_conv(links, f, w),
            x.feats,
            weight,
        )


@pytest.mark.parametrize(("bits", "size", "groups"), [(4, 3, 1), (8, 1, 1), (8, 3, 2), (4, 1, 2)])
def test_packed_weights_act_as_their_values(rng, bits, size, groups):
    x = tensor(rng, 40, count=20, extent=3)
    packed = quantize_weight(normal(rng, 6, size, size, size, 40 // groups), bits=bits)
    for function in (ops.conv3d, ops.normalized_subm_conv3d):

        def run(feats, weight, function=function):
            return function(x.replace(feats=feats), weight, kernel_size=size, groups=groups).feats

        got = oracle.gradients(lambda feats, run=run: run(feats, packed), x.feats)
        want = oracle.gradients(
            lambda feats, run=run: run(feats, dequantize_weight(packed)), x.feats
        )
        for ours, theirs in zip(got, want, strict=True):
            assert_close(ours, theirs)


def test_float16_sums_do_not_stall():
    x = SparseTensor(mx.array([[0, 0, 0, 0]]), mx.ones((1, 4096), mx.float16))
    assert ops.conv3d(x, mx.ones((1, 4096), mx.float16), kernel_size=1).feats.item() == 4096


def test_overflow_is_refused_only_where_a_row_is_made():
    ones = along_x(1, 1)
    assert list(
        as_line(
            ops.generative_conv_transpose3d(line({2**30 - 1: 1}, 2), ones, kernel_size=(2, 1, 1))
        )
    ) == [2**31 - 2, 2**31 - 1]
    for size in (2, 3):
        for cell in (2**30, -(2**30) - 1):
            with pytest.raises(ValueError, match="overflows the int32"):
                ops.conv_transpose3d(line({cell: 1}, 2), mx.ones((size, 1, 1)), **x_only(size, 2))
    for cell, geometry in [(2**30 - 1, x_only(3, 2)), (-(2**30), x_only(3, 2, 1))]:
        with pytest.raises(ValueError, match="overflows the int32"):
            ops.conv_transpose3d(line({cell: 1}, 2), mx.ones((3, 1, 1)), **geometry)
    with pytest.raises(ValueError, match="overflows the int32"):
        ops.conv3d(line({-(2**31): 1}), ones, **x_only(2), expand=True)


@pytest.mark.parametrize("size", [1, 3])
def test_duplicates_are_refused_with_their_row(size):
    x = SparseTensor(mx.array([[0, 1, 2, 3], [0, 0, 0, 0], [0, 1, 2, 3]]), mx.ones((3, 1)))
    with pytest.raises(ValueError, match=r"duplicate.*row 2 repeats row 0, \[0, 1, 2, 3\]"):
        ops.conv3d(x, mx.ones((size**3, 1, 1)), kernel_size=size)


def test_a_result_can_be_transposed(rng):
    y = ops.subm_conv3d(tensor(rng), normal(rng, 27, 3, 5)).feats
    assert_close(y.T + mx.zeros(y.shape[::-1]), np.array(y).T)
    assert_close(y.T.flatten(), np.array(y).T.ravel())
