"""The lifted layers are real PyTorch modules."""

import copy
import gc
import inspect
import io
import warnings
import weakref
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from mlx_lattice.compat import minkowski, nn as ported_nn, spconv as ported, torchsparse
from mlx_lattice.torch import minkowski as ME, spconv
from mlx_lattice.torch.minkowski import (
    blocks,
    functional as minkowski_functional,
    utils as minkowski_utils,
)
from mlx_lattice.torch.spconv import utils as spconv_utils
from mlx_lattice.torch.torchsparse import functional as torchsparse_functional, layers as spnn
from tests.compat.helpers import assert_close, cloud
from tests.torch.networks import NETWORKS, features, tensor, torchsparse_net

each_library = pytest.mark.parametrize("library", NETWORKS)


def gradients(net, run):
    net.zero_grad()
    run().square().mean().backward()
    return [parameter.grad.clone() for parameter in net.parameters()]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (ported, spconv),
        (ported.utils, spconv_utils),
        (minkowski, ME),
        (minkowski.utils, minkowski_utils),
        (minkowski.MinkowskiFunctional, minkowski_functional),
        (torchsparse.nn, spnn),
        (torchsparse.nn.functional, torchsparse_functional),
    ],
    ids=lambda module: module.__name__,
)
def test_all_that_compat_covers_is_lifted(theirs, ours):
    names = {name for name in theirs.__all__ if not inspect.ismodule(getattr(theirs, name))}
    # compat also offers torch.nn's names, and has MinkowskiEngine's blocks at its top.
    assert names - {*ours.__all__, *dir(torch.nn), *blocks.__all__} == set()


@each_library
def test_copies_and_pickles_compute_the_same_and_are_independent(library):
    net, file = NETWORKS[library]().eval(), io.BytesIO()
    x = tensor(library)
    wanted = features(net(x))
    torch.save((net, x), file)
    file.seek(0)
    for twin, y in (torch.load(file, weights_only=False), copy.deepcopy((net, x))):
        assert torch.equal(features(twin(y)), wanted)
        next(twin.parameters()).data.zero_()
        assert not torch.equal(features(twin(y)), wanted)
    assert torch.equal(features(net(x)), wanted)
    assert "3, " in repr(net)


@each_library
def test_stored_models_give_their_old_results(library):
    path = Path(__file__).parents[1] / "fixtures/pickles/pytorch_version_2.pt"
    net, wanted = torch.load(path, weights_only=False)[library]
    assert_close(features(net(tensor(library, side=4))).detach(), wanted)


def test_a_newer_pickle_is_refused():
    layer = spconv.SubMConv3d(1, 1, 1)
    with pytest.raises(ValueError, match="upgrade it"):
        layer.__setstate__(layer.__getstate__() | {"pickle_version": 99})


@each_library
def test_an_optimiser_lowers_the_loss(library):
    net, losses = NETWORKS[library](), []
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(8):
        optimizer.zero_grad()
        losses.append((features(net(tensor(library))) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]


@each_library
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients(library, use_reentrant):
    net, x = NETWORKS[library](), tensor(library)
    values = features(x).requires_grad_()

    def run(feats):
        return features(net(x.replace_feature(feats)))

    plain = gradients(net, lambda: run(values))
    again = gradients(net, lambda: checkpoint(run, values, use_reentrant=use_reentrant))
    assert all(map(torch.equal, plain, again))


@each_library
def test_autocast_lowers_the_convolutions_and_keeps_float32_gradients(library):
    net = NETWORKS[library]()
    wanted = features(net(tensor(library)))
    with torch.autocast("cpu", torch.bfloat16):
        found = features(net(tensor(library)))
    assert found.dtype == torch.bfloat16
    assert (found - wanted).abs().max() < 0.06 * wanted.abs().max()
    assert {each.dtype for each in gradients(net, found.float)} == {torch.float32}


@each_library
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_cast_model_computes_in_that_dtype(library, dtype):
    net, x = NETWORKS[library]().eval(), tensor(library)
    with torch.inference_mode():
        wanted = features(net(tensor(library)))
    with torch.no_grad():
        found = features(net.to(dtype)(x.replace_feature(features(x).to(dtype))))
    assert (found.dtype, found.requires_grad) == (dtype, False)
    assert_close(found.float(), wanted, atol=5e-3)


def test_torch_compile_leaves_our_layers_as_they_are():
    net = torch.nn.Sequential(ME.MinkowskiConvolution(3, 2, 3, dimension=3), ME.MinkowskiReLU())
    found = torch.compile(net, backend="eager")(tensor("minkowski")).F
    assert torch.equal(found, net(tensor("minkowski")).F) and found.requires_grad


def test_what_would_take_a_layer_for_a_constant_is_refused():
    layer, feats = spconv.SubMConv3d(3, 2, 3), tensor("spconv").features

    def run(feats):
        return layer(tensor("spconv").replace_feature(feats)).features

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        with pytest.raises(RuntimeError, match="cannot record"):
            torch.jit.trace(run, feats, check_trace=False)
        with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
            run(forward_ad.make_dual(feats, feats))
    assert_close(
        torch.autograd.functional.jvp(run, feats, feats)[1], (run(feats) - layer.bias).data
    )


def test_the_base_class_of_spconv_takes_a_device_and_a_dtype():
    layer = spconv.SparseConvolution(2, 3, 4, subm=True, device="meta", dtype=torch.half)
    assert (layer.weight.is_meta, layer.bias.dtype) == (True, torch.half)


def test_first_and_second_derivatives_equal_finite_differences():
    x, layer = tensor("spconv", side=3), spconv.SparseConv3d(3, 2, 2, padding=1).double()

    def run(feats, weight, bias):
        state = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, state, x.replace_feature(feats)).features

    inputs = (x.features.double().requires_grad_(), layer.weight, layer.bias)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_hooks_parametrizations_and_later_changes_take_effect():
    x, layer, seen = tensor("spconv"), spconv.SparseConv3d(3, 2, 3, bias=False), []
    layer.register_forward_hook(lambda _, __, y: seen.append(y.spatial_shape))
    layer.weight.register_hook(lambda grad: seen.append(grad.shape))
    wanted = layer(x).features
    layer.stride = [2, 2, 2]
    wanted.sum().backward()
    layer(x)
    assert seen == [[6] * 3, (2, 3, 3, 3, 3), [3] * 3]
    layer.stride = [1, 1, 1]
    torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    assert not torch.equal(layer(x).features, wanted)


def test_parameters_start_as_those_of_spconv_from_the_same_seed():
    real = pytest.importorskip("spconv.pytorch")
    states = []
    for library in (real, spconv):
        torch.manual_seed(1)
        layers = [
            library.SubMConv3d(3, 4, (3, 1, 5)),
            library.SparseInverseConv2d(4, 2, 2, "key", bias=False),
            library.conv.SparseConvolution(1, 2, 5, 4, 2, transposed=True),
        ]
        states.append(library.SparseSequential(*layers).state_dict())
    torch.testing.assert_close(*states, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("layer", "fan"),
    [
        (lambda: ME.MinkowskiConvolution(20, 5, 3, dimension=3), 27 * 20),
        (lambda: ME.MinkowskiConvolutionTranspose(20, 5, 2, 2, dimension=3), 8 * 5),
        (lambda: ME.MinkowskiChannelwiseConvolution(40, 3, dimension=3), 27 * 40),
        (lambda: spnn.Conv3d(20, 5, 3, transposed=True), 27 * 5),
    ],
)
def test_kernels_start_uniform_within_the_original_bound(layer, fan):
    assert 0.98 < layer().kernel.abs().max() * fan**0.5 <= 1


def test_weights_of_spconv_1_load_under_its_variable(monkeypatch):
    net = spconv.SparseSequential(
        spconv.SubMConv3d(3, 3, 3, bias=False), spconv.SubMConv3d(3, 2, 1, bias=False)
    )
    state = {"0.weight": torch.rand((3,) * 5), "1.weight": torch.rand(1, 1, 1, 3, 2)}
    with pytest.raises(RuntimeError, match=r"1\.weight is stored as an older.*WEIGHT_LAYOUT"):
        net.load_state_dict(state)
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", "RSCK")
    net.load_state_dict(state)
    assert torch.equal(net[0].weight, state["0.weight"].permute(4, 0, 1, 2, 3))
    x = tensor("spconv")
    assert_close(net[1](x).features.detach(), x.features @ state["1.weight"][0, 0, 0])


def test_torchsparse_gives_what_compat_gives_with_its_gradient():
    ours, theirs = torchsparse_net(), torchsparse_net(torchsparse.nn, ported_nn.Sequential)
    theirs.load_state_dict(ours.state_dict())
    coords, feats = cloud()

    def run(values):
        return theirs(torchsparse.SparseTensor(values, coords)).F

    leaf = torch.tensor(feats, requires_grad=True)
    found = ours(tensor("torchsparse", leaf)).F
    found.square().sum().backward()
    assert_close(found.detach(), run(feats))
    assert_close(leaf.grad, mx.grad(lambda v: (run(v) ** 2).sum())(mx.array(feats)), atol=1e-4)


@pytest.mark.parametrize("name", ["SEBasicBlock", "SEBottleneck"])
def test_blocks_give_what_those_of_compat_give(name):
    planes = 8 // getattr(blocks, name).expansion
    ours, theirs = (
        getattr(each, name)(8, planes, dilation=2, reduction=2)
        for each in (blocks, minkowski.modules.senet_block)
    )
    theirs.load_state_dict(ours.state_dict())
    wanted = theirs(minkowski.SparseTensor(*cloud(8)[::-1])).F
    assert_close(ours(tensor("minkowski", channels=8)).F.detach(), wanted)


@each_library
def test_a_training_step_leaves_nothing_behind(library, on_cpu):
    net, kept, used = NETWORKS[library](), [], []
    gc.collect()
    gc.disable()
    # MLX counts a reused buffer at its full size, which may be twice what was asked for.
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    try:
        for seed in range(6):
            x = tensor(library, seed=seed)
            # As a data set in memory does. That must not keep their kernel maps.
            kept.append(x.indices if library == "spconv" else x.C.clone())
            values = weakref.ref(features(x))
            features(net(x)).sum().backward()
            del x
            mx.synchronize()
            used.append(mx.get_active_memory())
    finally:
        gc.enable()
        mx.set_cache_limit(limit)
    assert np.ptp(used[1:]) < 256
    net(tensor(library))
    assert values() is None
