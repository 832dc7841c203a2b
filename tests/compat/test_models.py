"""Whole ported models under MLX's transforms, optimisers, quantisation and export."""

import copy
import pickle

import mlx.core as mx
import mlx.nn
import mlx.optimizers
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice.compat.minkowski as ME
import mlx_lattice.convert
import mlx_lattice.models
from mlx_lattice.artifact import export_lattice_artifact, load_lattice_program
from mlx_lattice.compat import nn, spconv, torchsparse
from mlx_lattice.compat.torchsparse import nn as spnn
from tests.compat.helpers import assert_close, assert_same_rows, by_coordinate, cloud
from tests.compat.networks import SpNet, UNet, unit


class TorchSparseNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(spnn.Conv3d(3, 8), spnn.BatchNorm(8), spnn.ReLU(True))
        self.inner = nn.ModuleList(
            [spnn.Conv3d(8, 8, 2, 2), spnn.Conv3d(8, 8, 2, 2, transposed=True)]
        )
        self.head = nn.ModuleDict({"last": spnn.Conv3d(16, 5, 1, bias=True)})

    def forward(self, x):
        y = x = self.stem(x)
        for layer in self.inner:
            y = layer(y)
        return self.head["last"](torchsparse.cat([y + x, x]))


def tiling_spconv_net():
    return spconv.SparseSequential(
        unit(spconv.SubMConv3d(3, 8, 3)),
        unit(spconv.SparseConv3d(8, 8, 2, 2, indice_key="down")),
        unit(spconv.SparseInverseConv3d(8, 8, 2, "down")),
        spconv.SubMConv3d(8, 5, 1),
    )


def classifier():
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    return ME.Sequential(
        ME.MinkowskiConvolution(3, 8, 3, 2, dimension=3),
        ME.MinkowskiConvolution(8, 8, kernel_generator=cross, bias=True, dimension=3),
        ME.MinkowskiChannelwiseConvolution(8, 3, dimension=3),
        ME.MinkowskiAvgPooling(3, dimension=3),
        ME.MinkowskiGenerativeConvolutionTranspose(8, 8, 3, 2, dimension=3),
        ME.MinkowskiMaxPooling(2, 2, dimension=3),
        ME.MinkowskiDropout(),
        ME.MinkowskiGlobalMaxPooling(),
        ME.MinkowskiLinear(8, 5),
        ME.MinkowskiBatchNorm(5),
        ME.MinkowskiSoftmax(dim=1),
    )


def boxed(feats, coords):
    return spconv.SparseConvTensor(feats, coords, [8] * 3, 3)


FAMILIES = {
    "minkowski": (UNet, ME.SparseTensor),
    "spconv": (SpNet, boxed),
    "torchsparse": (TorchSparseNet, torchsparse.SparseTensor),
}
EXPORTABLE = FAMILIES | {
    "spconv": (tiling_spconv_net, boxed),
    "pooled": (classifier, ME.SparseTensor),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    mx.random.seed(0)
    build, make = FAMILIES[request.param]
    coords, feats = cloud()
    return build(), make(feats, coords)


def features(x):
    return x.native.feats


def gradients(model, function, x):
    _, tree = mlx.nn.value_and_grad(model, lambda: features(function(x)).square().mean())()
    return np.concatenate([np.ravel(value) for _, value in tree_flatten(tree)])


def test_training_lowers_the_loss_and_tracks_statistics(family):
    model, x = family
    step = mlx.nn.value_and_grad(model, lambda x: (features(model(x)) - 1).square().mean())
    optimizer, losses = mlx.optimizers.AdamW(1e-2), []
    for _ in range(8):
        loss, tree = step(x)
        optimizer.update(model, tree)
        mx.eval(model.parameters(), optimizer.state)
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    model.freeze().unfreeze()
    trainable = dict(tree_flatten(model.trainable_parameters()))
    assert trainable.keys() == dict(model.named_parameters()).keys()
    assert {v.item() for k, v in model.named_buffers() if k.endswith("tracked")} == {8}


def test_compile_and_checkpoint_change_nothing(family):
    model, x = family
    model.eval()
    compiled = mx.compile(lambda x: model(x))
    for scale in (1, 2):
        scaled = x.with_native(x.native * scale)
        assert type(compiled(scaled)) is type(x)
        assert_close(features(compiled(scaled)), features(model(scaled)))
    wanted = gradients(model, model, x)
    assert np.abs(wanted).max() > 0
    assert_close(gradients(model, mlx.nn.utils.checkpoint(model), x), wanted)


def test_a_result_passes_into_a_transform_between_two_fused_layers():
    conv, norm = ME.MinkowskiConvolution(3, 4, 3, dimension=3), ME.MinkowskiBatchNorm(4).eval()
    coords, feats = cloud()
    x, relu = ME.SparseTensor(feats, coords), ME.MinkowskiReLU()
    wanted = gradients(conv, lambda x: relu(norm(conv(x))), x)
    for transform in (mx.checkpoint, mx.compile, mlx_lattice.fused):
        rest = transform(lambda y: relu(norm(y)))
        assert_close(gradients(conv, lambda x, rest=rest: rest(conv(x)), x), wanted)


def test_a_block_runs_as_one_kernel_a_convolution_and_spares_its_inputs():
    coords, feats = cloud(4)
    x, block = ME.SparseTensor(feats, coords), ME.BasicBlock(4, 4, dimension=3).eval()
    native = mlx_lattice.models.BasicBlock(4, 4).eval()
    mlx_lattice.convert.load_checkpoint(native, block.state_dict(), "minkowski")
    assert_close(block(x).F, native(x.native).feats)

    y = block.conv1(x)
    rectified = ME.MinkowskiReLU()(y)
    assert y.F.min() < 0
    assert_close(rectified.F, mx.maximum(y.F, 0))
    y.F[:] = 1
    assert ME.MinkowskiReLU()(y).F.min() == 1
    z = block.conv1(x)
    ME.MinkowskiReLU(inplace=True)(z)
    assert z.F.min() == 0


@pytest.mark.parametrize("make", [UNet, SpNet])
def test_fused_layers_run_inside_their_convolution(make, kernels):
    coords, feats = cloud()
    x = ME.SparseTensor(feats, coords)
    x = x if make is UNet else spconv.SparseConvTensor(feats, coords, [8] * 3, 2)
    model = make().eval()
    y = mlx_lattice.fused(model)(x)
    # SpNet's two sums follow a ReLU, which nothing can follow in one kernel.
    assert kernels.count("channel_affine") == (0 if make is UNet else 2)
    assert type(y.native) is mlx_lattice.SparseTensor
    assert_close(y.native.feats, model(x).native.feats)


def test_a_container_fuses_our_layers_and_leaves_the_callers_alone(kernels):
    coords, feats = cloud()
    layers = [spconv.SubMConv3d(3, 3, 3), nn.BatchNorm1d(3), nn.ReLU()]

    class Checkpointed(spconv.SparseModule):
        def forward(self, x):
            return mx.checkpoint(layers[0])(x)

    model = spconv.SparseSequential(*layers, Checkpointed(), *layers).eval()
    model(spconv.SparseConvTensor(feats, coords, [8] * 3, 2))
    assert kernels == ["gather_gemm"] * 3


def test_outside_fused_each_layer_runs_at_once(kernels):
    coords, feats = cloud()
    y = ME.MinkowskiConvolution(3, 3, 3, dimension=3)(ME.SparseTensor(feats, coords))
    assert kernels == ["gather_gemm"]
    ME.MinkowskiReLU()(y)
    assert kernels == ["gather_gemm", "channel_affine"]


def test_copies_pickles_and_saved_weights_agree(family, tmp_path):
    model, x = family
    wanted = features(model.eval()(x))
    model.save_weights(str(tmp_path / "weights.safetensors"))
    fresh, loaded = type(model)().eval(), type(model)().eval()
    fresh.load_weights(str(tmp_path / "weights.safetensors"))
    loaded.load_state_dict(tmp_path / "weights.safetensors")
    for other, y in (
        copy.deepcopy((model, x)),
        pickle.loads(pickle.dumps((model, x))),
        (fresh, x),
        (loaded, x),
    ):
        assert_close(features(other(y)), wanted)


def test_quantised_model_is_close_and_reloads(family):
    model, x = family
    state, wanted = model.state_dict(), np.asarray(features(model.eval()(x)))
    twin = type(model)().eval()
    for each in (model, twin):
        mlx.nn.quantize(each, bits=8)
    weights = [
        v for k, v in model.state_dict().items() if v.ndim > 1 and k.endswith(("kernel", "weight"))
    ]
    assert {weight.dtype for weight in weights} == {mx.uint32}
    assert_close(features(model(x)), wanted, atol=0.02 * np.abs(wanted).max())
    twin.load_state_dict(model.state_dict())
    assert_close(features(twin(x)), features(model(x)))
    with pytest.raises(ValueError, match="quantise afterwards"):
        model.load_state_dict(state)


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("name", EXPORTABLE)
def test_export_gives_the_same_on_another_cloud(name, bits, tmp_path):
    build, make = EXPORTABLE[name]
    model = build().eval()
    if bits:
        mlx.nn.quantize(model, bits=bits)
    export_lattice_artifact(model, make(*cloud()[::-1]), tmp_path / "artifact")
    x = make(*cloud(seed=1, batches=3)[::-1])
    found, wanted = load_lattice_program(tmp_path / "artifact")(x.native), model(x).native
    if name == "pooled":
        return assert_close(found, wanted.feats)
    assert_same_rows(*(by_coordinate(y.coords, y.feats) for y in (found, wanted)))


def test_export_of_a_function_that_rebuilds_and_slices_a_tensor(tmp_path):
    conv = ME.MinkowskiConvolution(3, 2, 3, dimension=3)

    def function(x):
        key, manager = x.coordinate_map_key, x.coordinate_manager
        y = ME.SparseTensor(mx.tanh(conv(x).F), coordinate_map_key=key, coordinate_manager=manager)
        return y.slice(x).F

    export_lattice_artifact(function, ME.SparseTensor(*cloud()[::-1]), tmp_path / "artifact")
    x = ME.SparseTensor(*cloud(seed=1)[::-1])
    assert_close(load_lattice_program(tmp_path / "artifact")(x.native), function(x))


def test_export_refuses_a_support_that_the_format_cannot_make(tmp_path):
    with pytest.raises(ValueError, match=r"cannot express.*down1"):
        export_lattice_artifact(SpNet().eval(), boxed(*cloud()[::-1]), tmp_path / "artifact")


def test_load_state_dict_reports_and_changes_nothing_on_an_error():
    model, state = UNet(), UNet().state_dict()
    before = model.conv0.kernel
    state["extra"] = state.pop("final.bias")
    with pytest.raises(ValueError, match=r"Missing keys: final\.bias\. Unexpected keys: extra"):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match=r"final\.kernel has shape \(2,\)"):
        model.load_state_dict(state | {"final.kernel": np.ones(2)}, strict=False)
    assert model.conv0.kernel is before
    nested = {"state_dict": {f"module.{key}": value for key, value in state.items()}, "epoch": 3}
    assert model.load_state_dict(nested, strict=False) == (["final.bias"], ["extra"])
    assert_close(model.conv0.kernel, state["conv0.kernel"])
