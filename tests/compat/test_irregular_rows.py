"""Rows that repeat, and a box as small as the largest coordinate, against spconv itself."""

import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.compat import spconv
from tests.compat.helpers import assert_close, cloud

KINDS = {"repeats": (True, 6), "overhang": (False, 5), "both": (True, 5)}


def rows(kind):
    (repeats, side), (coords, _) = KINDS[kind], cloud(side=6)
    rng = np.random.default_rng(1)
    coords = coords[rng.integers(len(coords), size=200)] if repeats else coords
    return rng.random((len(coords), 3), np.float32), coords, [side] * 3, 2


def network(library):
    return library.SparseSequential(
        library.SubMConv3d(3, 4, (3, 1, 5), dilation=(2, 1, 1)),
        library.SubMConv3d(4, 4, 1),
        library.SparseConv3d(4, 4, 3, 2, 1, indice_key="odd"),
        library.SparseInverseConv3d(4, 4, 3, "odd"),
        library.SparseConv3d(4, 4, 5, 5, indice_key="tiles"),
        library.SparseInverseConv3d(4, 4, 5, "tiles"),
        library.SubMConv3d(4, 2, 3),
    )


@pytest.fixture
def real(monkeypatch):
    library, torch = pytest.importorskip("spconv.pytorch"), pytest.importorskip("torch")
    # It is exact only on one thread, and its backward pass asks for a CUDA stream.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    monkeypatch.setattr(library.ops, "get_current_stream", int)
    yield library, torch
    torch.set_num_threads(threads)


@pytest.mark.parametrize("kind", KINDS)
def test_convolutions_give_what_spconv_gives(real, kind):
    (library, torch), (feats, coords, *box) = real, rows(kind)
    theirs, ours = network(library), network(spconv)
    ours.load_state_dict(theirs.state_dict())
    leaf = torch.tensor(feats, requires_grad=True)
    wanted = theirs(library.SparseConvTensor(leaf, torch.tensor(coords), *box)).features
    wanted.square().sum().backward()

    def run(values):
        return ours(spconv.SparseConvTensor(values, coords, *box)).features

    assert_close(run(feats), wanted.detach())
    assert_close(mx.grad(lambda values: (run(values) ** 2).sum())(mx.array(feats)), leaf.grad)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "arguments"), [("SparseMaxPool3d", (3, 2, 1)), ("SparseConvTranspose3d", (3, 2, 2, 2))]
)
def test_pooling_and_upsampling_give_what_spconv_gives(real, kind, name, arguments):
    (library, torch), (feats, coords, *box) = real, rows(kind)
    theirs, ours = getattr(library, name)(*arguments), getattr(spconv, name)(*arguments)
    ours.load_state_dict(theirs.state_dict())
    wanted = theirs(library.SparseConvTensor(torch.tensor(feats), torch.tensor(coords), *box))
    assert_close(
        ours(spconv.SparseConvTensor(feats, coords, *box)).dense(), wanted.dense().detach()
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_submanifold_layer_pairs_each_row_with_the_first_of_a_cell(route, kind):
    feats, coords, shape, batch_size = rows(kind)
    layer = spconv.SubMConv3d(3, 2, 3)
    weight = np.asarray(layer.weight).reshape(2, 27, 3)
    steps = np.array([shape[0] ** 3, shape[0] ** 2, shape[0], 1])
    firsts = {key: row for row, key in reversed(list(enumerate(coords @ steps)))}
    wanted = feats @ weight[:, 13].T + np.asarray(layer.bias)
    for (row, cell), tap in itertools.product(enumerate(coords), range(13)):
        fed = cell + np.array([0, 1, 1, 1]) - np.unravel_index(tap, (1, 3, 3, 3))
        if fed.min() >= 0 and fed[1:].max() < shape[0] and fed @ steps in firsts:
            wanted[firsts[fed @ steps]] += weight[:, tap] @ feats[row]
            wanted[row] += weight[:, 26 - tap] @ feats[firsts[fed @ steps]]
    x = spconv.SparseConvTensor(feats, coords, shape, batch_size)
    assert_close(layer(x).features, wanted)
    assert_close(layer.to_quantized(bits=8)(x).features, wanted, atol=0.03)


def test_repeated_rows_all_count_in_sums_and_global_pools():
    x = spconv.SparseConvTensor([[1.0], [2], [6]], [[0, 1], [0, 1], [0, 0]], [2], 1)
    assert spconv.SparseGlobalAvgPool()(x).tolist() == [[3]]
    assert spconv.functional.sparse_add(x, x).dense().tolist() == [[[12, 6]]]
    assert spconv.SparseMaxPool1d(3, subm=True)(x).features.tolist() == [[6]] * 3


@pytest.mark.parametrize(
    ("kind", "action", "remedy"),
    [
        ("repeats", spconv.ToDense(), "Merge them first"),
        ("repeats", spconv.SparseAvgPool3d(2), "Merge them first"),
        ("overhang", spconv.ToDense(), "one more than the largest"),
    ],
)
def test_what_spconv_leaves_undefined_is_refused(kind, action, remedy):
    with pytest.raises(ValueError, match=remedy):
        action(spconv.SparseConvTensor(*rows(kind)))
