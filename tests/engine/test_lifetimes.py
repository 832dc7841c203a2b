import gc
import types

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from mlx_lattice import SparseTensor, backend, models, nn, ops
from mlx_lattice.compat import spconv, torchsparse
from mlx_lattice.engine import caches
from tests.oracle import normal, tensor


def sheet():
    cells = np.argwhere(np.ones((1, 128, 128, 1))).astype(np.int32)
    return mx.array(cells), mx.ones((len(cells), 1))


LIBRARIES = {
    "native": (
        lambda c, f: SparseTensor(c, f),
        lambda _: (nn.SubmConv3d(1, 1), nn.Conv3d(1, 1, kernel_size=2, stride=2)),
        lambda _: nn.ConvTranspose3d(1, 1),
    ),
    "minkowski": (
        lambda c, f: ME.SparseTensor(f, c),
        lambda _: (ME.MinkowskiConvolution(1, 1, k, s, dimension=3) for k, s in ((3, 1), (2, 2))),
        lambda _: ME.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=3),
    ),
    "spconv": (
        lambda c, f: spconv.SparseConvTensor(f, c, [128] * 3, 1),
        lambda key: (spconv.SubMConv3d(1, 1, 3), spconv.SparseConv3d(1, 1, 2, 2, indice_key=key)),
        lambda key: spconv.SparseInverseConv3d(1, 1, 2, key),
    ),
    "torchsparse": (
        lambda c, f: torchsparse.SparseTensor(f, c),
        lambda _: (torchsparse.nn.Conv3d(1, 1, 3), torchsparse.nn.Conv3d(1, 1, 2, 2)),
        lambda _: torchsparse.nn.Conv3d(1, 1, 2, 2, transposed=True),
    ),
}


def living_maps():
    return sum(type(each) is backend.KernelMap for each in gc.get_objects())


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_latent_holds_only_the_coordinates_of_the_way_back(library, on_cpu):
    make, down, up = LIBRARIES[library]
    gc.collect()
    mx.synchronize()
    maps, held = living_maps(), mx.get_active_memory()
    x = make(*sheet())
    for level in range(3):
        for layer in down(level):
            x = layer(x)
    mx.eval(x)
    mx.synchronize()
    assert living_maps() == maps
    # The finest coordinates take 256 KiB, and the coarser ones a third of that.
    most = 520 if library == "minkowski" else 380
    # Metal's buffers take whole pages, and one that MLX reuses may have a page to spare.
    most += 128 * mx.metal.is_available()
    assert mx.get_active_memory() - held < most * 1024
    for level in (2, 1, 0):
        x = up(level)(x)
    assert getattr(x, "native", x).coords.tolist() == sheet()[0].tolist()


@pytest.mark.parametrize("expand", [False, True])
def test_the_way_back_gives_the_same_bits_whether_or_not_the_input_is_kept(route, expand):
    def gradient(keep):
        rng = np.random.default_rng(0)
        x, weight = tensor(rng, 8, count=700, extent=9), normal(rng, 27, 8, 8)
        key, latent = x.coord_key, ops.conv3d(x, weight, stride=2, expand=expand)
        x = x if keep else None

        def up(weight):
            return ops.conv_transpose3d(latent, weight, kernel_size=3, padding=1)

        assert up(weight).coord_key == key
        assert ops.conv3d(up(weight), weight, stride=2, expand=expand).same_coords(latent)
        return mx.grad(lambda weight: mx.sin(up(weight).feats).sum())(weight)

    assert mx.array_equal(gradient(True), gradient(False))


def buffers_held_by(value):
    """At least as many as there are: views of one buffer that start apart count apart."""
    seen, waiting, starts = set(), [value], set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | types.FunctionType | types.ModuleType):
            continue
        seen.add(id(each))
        if not isinstance(each, mx.array):
            waiting += gc.get_referents(each)
        elif each.size:
            starts.add(np.asarray(each).ctypes.data)
    return len(starts)


@pytest.mark.parametrize("training", [False, True])
def test_the_tensors_of_a_data_set_hold_few_buffers(route, rng, monkeypatch, training):
    """Metal limits their number. The network is MinkUNet18, made narrow."""
    monkeypatch.setattr(caches, "MOST_FILLED", 5)
    monkeypatch.setattr(caches, "_filled", type(caches._filled)())
    network = models.MinkUNet18(2, 2, planes=(8,) * 8, stem_channels=8).train(training)

    def run(x):
        if not training:
            return np.array(network(x).feats)
        _, gradients = mlx.nn.value_and_grad(network, lambda: mx.sin(network(x).feats).sum())()
        mx.eval(gradients, network.parameters())
        return np.array(gradients["head"]["weight"])

    older, newer = (tensor(rng, 2, count=12, extent=20) for _ in range(2))
    first = run(older)
    assert buffers_held_by(older) > 20
    run(newer)
    assert buffers_held_by(older) <= 3 and buffers_held_by(newer) > 20
    np.testing.assert_array_equal(run(older), first)
    assert buffers_held_by(newer) <= 3 and buffers_held_by(older) > 20


def test_clouds_that_are_dropped_take_no_kept_one_its_maps(rng, monkeypatch):
    monkeypatch.setattr(caches, "MOST_FILLED", 2)
    monkeypatch.setattr(caches, "_filled", type(caches._filled)())
    kept, layer = tensor(rng), nn.SubmConv3d(3, 3)
    mx.eval(layer(kept))
    held = buffers_held_by(kept)
    for _ in range(4):
        mx.eval(layer(tensor(rng)))
    assert buffers_held_by(kept) == held > 3
