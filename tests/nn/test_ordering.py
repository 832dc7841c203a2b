"""A network sorts scattered rows for its own use, and its caller cannot tell."""

import gc
import weakref

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, backend, checkpoint
from mlx_lattice.backend.cpu import route
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.engine.hooks import intercepting
from mlx_lattice.models import MinkUNet
from mlx_lattice.models.ordering import in_preferred_order

pytestmark = pytest.mark.usefixtures("on_cpu")

ROWS = 200


@pytest.fixture(autouse=True)
def small_clouds_count(monkeypatch):
    monkeypatch.setattr(route, "_NEAR_ROWS", 8)
    with backend.using_route("cpu"):
        yield


def shuffled(**options):
    rng = np.random.default_rng(0)
    coords = rng.permutation(np.argwhere(np.ones((2, 6, 7, 8))))[:ROWS].astype(np.int32)
    return SparseTensor(mx.array(coords), mx.array(rng.normal(size=(ROWS, 3))), **options)


def seen_inside(x):
    seen = []
    in_preferred_order(lambda _, inner: seen.append(inner) or inner)(None, x)
    return seen[0]


def test_only_scattered_rows_are_sorted_and_only_once():
    x = shuffled()
    inner = seen_inside(x)
    assert inner.coords.tolist() == sorted(x.coords.tolist())
    assert layout_of(seen_inside(x)) is layout_of(inner)
    assert seen_inside(inner) is inner
    padded = shuffled(active_rows=mx.array([ROWS - 1]))
    assert seen_inside(padded) is padded
    with intercepting(lambda function, args, kwargs: function(*args, **kwargs)):
        assert seen_inside(x) is x


def test_the_sorted_set_is_freed_with_the_input():
    gc.disable()
    try:
        x = shuffled()
        geometry = weakref.ref(layout_of(seen_inside(x)).geometry)
        assert geometry() is not None
        del x
        assert geometry() is None
    finally:
        gc.enable()


def test_a_duplicate_is_named_by_the_callers_row():
    x = shuffled()
    x.coords[7] = x.coords[3]
    with pytest.raises(ValueError, match="row 7 repeats row 3"):
        seen_inside(SparseTensor(x.coords, x.feats))


def test_a_unet_gives_the_same_rows_values_and_derivatives(monkeypatch):
    net = MinkUNet(3, 4, planes=(4, 4), layers=1, stem_channels=4, stem_kernel_size=3).eval()
    permutations, permute = [], backend.permute
    monkeypatch.setattr(backend, "permute", lambda *a: permutations.append(1) or permute(*a))

    def results():
        x = shuffled(stride=2)
        y = net(x)
        assert layout_of(y) is layout_of(x)

        def loss(feats, call=net):
            return (mx.sin(call(x.replace(feats=feats)).feats) * mx.arange(ROWS)[:, None]).sum()

        yield y.feats
        yield mx.grad(loss)(x.feats)
        yield mx.grad(lambda feats: loss(feats, checkpoint(net)))(x.feats)
        yield mx.grad(lambda feats: mx.square(mx.grad(loss)(feats)).sum())(x.feats)
        yield mx.jvp(loss, [x.feats], [x.feats])[1][0]
        yield mx.vmap(loss)(mx.stack([x.feats, -x.feats]))
        yield mx.compile(net)(x).feats
        yield from dict(tree_flatten(mlx.nn.value_and_grad(net, loss)(x.feats)[1])).values()

    ours = list(results())
    assert permutations
    monkeypatch.setattr(route, "_NEAR_ROWS", ROWS)
    plain = list(map(np.array, results()))
    np.testing.assert_array_equal(ours[0], plain[0])
    for own, expected in zip(ours, plain, strict=True):
        np.testing.assert_allclose(own, expected, atol=1e-5 * abs(expected).max())
