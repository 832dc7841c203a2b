import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, nn, ops
from tests.ops.clouds import HIGHEST, compiled_routes, first_seen, normal, random_rows, tensor_on

FACTORS = [(2,), (2, 2, 2), (3, 1, 2), (2, 2, 2, 2)]


def children(rows, factor):
    """Every (parent row, child number, coordinates), with the first axis fastest."""
    offsets = [cell[::-1] for cell in itertools.product(*map(range, factor[::-1]))]
    return [
        (parent, number, [row[0], *(row[1:] * factor + offset).tolist()])
        for parent, row in enumerate(rows)
        for number, offset in enumerate(offsets)
    ]


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("padding", [0, 2])
def test_children_take_their_parents_features(route, factor, masked, padding):
    rows, volume = random_rows(12, len(factor)), int(np.prod(factor))
    feats = normal(len(rows), 2 * volume)
    mask = normal(len(rows) + padding, volume, seed=1) > 0 if masked else None
    made = [c for c in children(rows, factor) if mask is None or mask[c[0], c[1]]]
    parents, numbers, coords = map(list, zip(*made, strict=True))
    options = (mx.array(mask),) if masked else ()

    def run(module, values):
        return module(factor)(tensor_on(rows, values, padding, stride=factor), *options)

    for module, picks in (
        (nn.Subdivide, np.arange(feats.size).reshape(feats.shape)[parents]),
        (nn.ChannelToSpace, np.arange(feats.size).reshape(-1, volume, 2)[parents, numbers]),
    ):
        y = run(module, feats)
        assert y.coords.tolist() == coords and set(y.stride) == {1}
        np.testing.assert_array_equal(y.feats, feats.ravel()[picks])
        weights = normal(*picks.shape, seed=2)
        loss = lambda v: (run(module, v).feats * mx.array(weights)).sum()  # noqa: B023, E731
        expected = np.bincount(picks.ravel(), weights.ravel(), feats.size).reshape(feats.shape)
        np.testing.assert_allclose(mx.grad(loss)(mx.array(feats)), expected, atol=1e-5)


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("padding", [0, 2])
def test_space_to_channel_and_back(route, factor, padding):
    rows = random_rows(50, len(factor))
    feats = normal(len(rows), 3)
    x = tensor_on(rows, feats, padding)
    y = nn.SpaceToChannel(factor)(x)
    parents = np.array(first_seen(rows // (1, *factor)))
    value = dict(zip(map(tuple, rows.tolist()), feats, strict=True))
    expected = [value.get(tuple(cell), np.zeros(3)) for *_, cell in children(parents, factor)]
    assert y.coords.tolist() == parents.tolist() and y.stride == factor
    np.testing.assert_array_equal(y.feats, np.reshape(expected, y.shape))

    back = ops.channel_to_space(y, factor=factor)
    assert back.same_coords(x)
    np.testing.assert_array_equal(back.feats[: len(rows)], feats)
    np.testing.assert_array_equal(nn.ChannelToSpace(factor, expand=True)(y).feats, expected)

    def loss(values):
        return ops.space_to_channel(tensor_on(rows, values, padding), factor=factor).feats.square()

    np.testing.assert_allclose(mx.grad(lambda v: loss(v).sum())(mx.array(feats)), 2 * feats)


def test_a_target_without_a_parent_gets_zeros(route):
    x = SparseTensor(mx.array([[0, -1]]), mx.array([[3.0, 5.0]]), stride=2)
    target = mx.array([[0, -1], [0, 0], [0, -2]])
    assert ops.subdivide(x, coordinates=target).feats.tolist() == [[3, 5], [0, 0], [3, 5]]
    assert ops.channel_to_space(x, coordinates=target).feats.tolist() == [[5], [0], [3]]


@pytest.mark.parametrize("target_stride", [1, 2, (2, 1, 2)])
def test_masks_of_a_finer_target(route, target_stride):
    rows, fine = random_rows(30, extent=2), random_rows(40, seed=1)
    x = tensor_on(rows, normal(len(rows), 1), 2, stride=4)
    target = tensor_on(fine, normal(len(fine), 1), 3, stride=target_stride)
    physical = fine * (1, *target.stride)
    cells, halves = (first_seen(physical // [1, size, size, size]) for size in (4, 2))
    expected = [row in cells for row in rows.tolist()]
    assert ops.occupancy_mask(x, target).tolist() == [*expected, False, False]
    assert ops.occupancy_mask(x, mx.array(cells)).tolist() == [*expected, False, False]
    wanted = [cell in halves for *_, cell in children(rows, (2, 2, 2))]
    assert ops.child_mask(x, target).flatten().tolist() == wanted + [False] * 16


def test_nothing_kept_keeps_the_batch(route):
    x = SparseTensor(mx.array([[0, 1, 1]]), mx.ones((1, 4)), stride=4, batch_counts=(1, 0))
    y = ops.subdivide(x, mx.zeros((1, 4), mx.bool_))
    assert (y.shape, y.batch_counts) == ((0, 4), (0, 0))
    assert ops.subdivide(y).shape == (0, 4)
    assert ops.channel_to_space(y).shape == (0, 1)
    assert ops.space_to_channel(y).shape == (0, 16)
    assert ops.child_mask(y, ops.subdivide(y)).shape == (0, 4)


@compiled_routes
def test_a_traced_mask_gives_padded_children(route):
    coords = mx.array([[0, 0], [0, 5]])

    def run(feats):
        x = SparseTensor(coords, feats, stride=2, active_rows=mx.array([2]))
        y = ops.channel_to_space(x, feats > 0)
        return y.coords, y.feats, y.active_rows

    cells, feats, count = mx.compile(run)(mx.array([[-1.0, 2.0], [3.0, -4.0]]))
    assert count.item() == 2
    assert (cells[:2].tolist(), feats[:2].tolist()) == ([[0, 1], [0, 10]], [[2], [3]])


@pytest.mark.usefixtures("on_cpu")
def test_dropped_children_take_no_memory():
    rows = random_rows(4000, extent=50)
    x = tensor_on(rows, mx.ones((len(rows), 256), mx.float16), stride=2)
    mask = mx.array(np.eye(8, dtype=bool)[np.arange(len(rows)) % 8])
    mx.eval(x, mask)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    y = ops.subdivide(x, mask)
    mx.eval(y)
    assert mx.get_peak_memory() - before < 1.5 * y.feats.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.subdivide(x, factor=4), "must divide"),
        (lambda x: ops.subdivide(x, factor=0), "factor"),
        (lambda x: ops.subdivide(x, mx.ones((1, 8))), r"boolean with shape \(1, 8\)"),
        (lambda x: ops.subdivide(x, mx.ones((1, 8)) > 0, coordinates=x.coords), "only one"),
        (lambda x: ops.subdivide(x, mx.ones((1, 8)) > 0), "overflows"),
        (lambda x: ops.channel_to_space(x), "3 channels"),
        (lambda x: ops.occupancy_mask(x, x.replace(stride=4)), r"\(4, 4, 4\).*\(2, 2, 2\)"),
        (lambda x: ops.child_mask(x, x), r"\(2, 2, 2\).*\(1, 1, 1\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(SparseTensor(mx.array([[0, HIGHEST, 0, 0]]), mx.ones((1, 3)), stride=2))


def test_a_tensor_of_padding_alone_has_no_children():
    x = SparseTensor(mx.zeros((2, 4), mx.int32), mx.ones((2, 8)), 2, active_rows=mx.array([0]))
    assert ops.subdivide(x).shape == (0, 8) and ops.channel_to_space(x).shape == (0, 1)
