"""What published models do with modules and tensors, beyond calling layers."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from mlx_lattice.compat import hosted, nn, spconv, torchsparse
from tests.compat.helpers import assert_close, cloud


def nested(library):
    shared = library.Linear(2, 2)
    inner = library.Sequential(shared, library.ReLU(), library.BatchNorm1d(2))
    return library.Sequential(library.Linear(2, 2), inner, library.ModuleList([shared]))


def test_modules_are_listed_and_visited_in_the_order_of_pytorch():
    torch = pytest.importorskip("torch")
    ours, theirs = nested(nn), nested(torch.nn)

    def orders(net):
        visited = []
        assert net.apply(lambda module: visited.append(type(module).__name__)) is net
        names = [name for name, _ in net.named_modules()]
        return visited, names, [type(m).__name__ for m in net.modules()], list(net._modules)

    assert orders(ours) == orders(theirs)


def test_apply_takes_functions_of_modules_and_functions_of_arrays():
    def zero(module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.weight)
        return module

    net = nested(nn).apply(zero)
    assert not (net[0].weight.any() or net[1][0].weight.any())
    net.apply(lambda x: x + 1).apply(lambda x: 2 * x if isinstance(x, mx.array) else x)
    net.set_dtype(mx.float16)
    assert (net[0].weight.tolist(), net[0].weight.dtype) == ([[2, 2], [2, 2]], mx.float16)
    with pytest.raises(AttributeError, match="typo"):
        net.apply(lambda module: module.typo)
    assert net[0].weight.shape == (2, 2)


class Chain(nn.Module):
    """A container in the manner of Pointcept's."""

    def __init__(self, *modules):
        super().__init__()
        for module in modules:
            self._modules[str(len(self))] = module

    def __len__(self):
        return len(self._modules)

    def __getitem__(self, index):
        return list(self._modules.values())[index + len(self) * (index < 0)]

    def forward(self, x):
        for module in self._modules.values():
            x = module(x)
        return x


def test_a_container_of_ones_own_runs_loads_and_trains():
    net, x = Chain(nn.Linear(2, 3), nn.Linear(3, 1)), mx.ones((1, 2))
    other = Chain(nn.Linear(2, 3), nn.Linear(3, 1))
    net.load_state_dict(other.state_dict())
    assert_close(net(x), other[-1](other[0](x)))
    _, gradients = mlx.nn.value_and_grad(net, lambda: net(x).sum())()
    assert gradients["1"]["bias"].tolist() == [1]


def taken_apart(item):
    """What addict.Dict does to each value."""
    return (
        type(item)(taken_apart(each) for each in item) if isinstance(item, list | tuple) else item
    )


@pytest.mark.parametrize(
    ("make", "layer"),
    [
        (lambda c, f: spconv.SparseConvTensor(f, c, [8] * 3, 2), spconv.SubMConv3d(3, 2, 3)),
        (lambda c, f: ME.SparseTensor(f, c), ME.MinkowskiConvolution(3, 2, 3, dimension=3)),
        (lambda c, f: ME.TensorField(f, c * [1, 0.5, 0.5, 0.5]), ME.MinkowskiLinear(3, 2)),
        (lambda c, f: torchsparse.SparseTensor(f, c), torchsparse.nn.Conv3d(3, 2)),
    ],
)
def test_tensors_survive_dicts_that_take_tuples_apart(make, layer):
    x = make(*cloud())
    assert_close(layer(taken_apart(x)).native.feats, layer(x).native.feats)


def test_spconv_constants_can_be_read_and_set(monkeypatch):
    monkeypatch.setattr(spconv.constants, "SPCONV_USE_DIRECT_TABLE", False)
    assert spconv.constants.ALL_WEIGHT_IS_KRSC


@pytest.mark.parametrize("scale", [1, 2**28], ids=["packed keys", "wide rows"])
def test_distinct_rows_on_the_host(rng, scale):
    cells = (rng.integers(-4, 4, (500, 3)) * scale).astype(np.int32)
    _, firsts, inverse = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    np.testing.assert_equal(hosted.distinct_sorted(cells), (firsts, inverse.ravel()))
    seen, places = hosted.distinct_as_seen(cells)
    np.testing.assert_equal((seen, cells[seen][places]), (np.sort(firsts), cells))
    assert [len(part) for part in hosted.distinct_as_seen(cells[:0])] == [0, 0]


@pytest.mark.parametrize(
    "fill", [nn.init.zeros_, nn.init.normal_, lambda x: nn.init.constant_(x, 1)]
)
def test_initialising_keeps_the_dtype(fill):
    assert fill(mx.ones((2, 2), mx.float16)).dtype == mx.float16
