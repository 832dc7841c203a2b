import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice.compat.minkowski as ME
from mlx_lattice import dequantize_weight, nn, ops
from mlx_lattice.compat import nn as ported
from tests.oracle import assert_close, normal, padded, rows_of, shifted, tensor

WIDE = {"kernel_size": (3, 1, 3), "dilation": (2, 1, 1)}
STRIDED = WIDE | {"stride": (2, 1, 2), "padding": (0, 1, 0)}
FORWARD = shifted(STRIDED)
GROWING = {"kernel_size": (3, 1, 2), "stride": (2, 1, 2)}
CONVOLUTIONS = [
    (nn.Conv3d, ops.conv3d, FORWARD | {"expand": True, "groups": 2}),
    (nn.SubmConv3d, ops.subm_conv3d, WIDE),
    (nn.ConvTranspose3d, ops.conv_transpose3d, STRIDED),
    (nn.GenerativeConvTranspose3d, ops.generative_conv_transpose3d, GROWING),
    (nn.NormalizedSubmConv3d, ops.normalized_subm_conv3d, WIDE | {"eps": 0.5}),
    (nn.NormalizedConvTranspose3d, ops.normalized_conv_transpose3d, STRIDED | {"eps": 0.5}),
    (
        nn.NormalizedGenerativeConvTranspose3d,
        ops.normalized_generative_conv_transpose3d,
        GROWING | {"eps": 0.5},
    ),
]


def assert_same(got, want):
    assert rows_of(got) == rows_of(want) and got.stride == want.stride
    assert_close(got.feats, want.feats)


@pytest.mark.parametrize(("module", "function", "options"), CONVOLUTIONS)
def test_a_convolution_computes_its_function_also_when_quantised(rng, module, function, options):
    x, layer = tensor(rng, 4, stride=2), module(4, 6, **options)
    layer.bias = normal(rng, 6)
    assert_same(layer(x), function(x, layer.weight, layer.bias, **options))

    packed = layer.to_quantized(bits=8)
    assert packed.trainable_parameters() == {} and not isinstance(packed, module)
    weight = dequantize_weight(packed._kernel())
    assert_close(weight, layer.weight, slack=500)
    assert_same(packed(x), function(x, weight, layer.bias, **options))


@pytest.mark.parametrize(("ndim", "region"), [(1, "cube"), (2, "cube"), (4, "cross")])
def test_other_dimensions(rng, ndim, region):
    x, layer = (
        tensor(rng, ndim=ndim),
        nn.ConvNd(3, 5, ndim=ndim, stride=2, region=region, bias=False),
    )
    assert "bias" not in layer
    assert_same(layer(x), ops.conv_nd(x, layer.weight, stride=2, region=region))
    assert_close(layer.to_quantized(bits=8)(x).feats, layer(x).feats, slack=1000)


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        (nn.Pool3d(mode="avg", **FORWARD), lambda x: ops.avg_pool3d(x, **FORWARD)),
        (nn.MaxPool3d(expand=True, **FORWARD), lambda x: ops.max_pool3d(x, expand=True, **FORWARD)),
        (nn.SumPool3d(), ops.sum_pool3d),
        (nn.AvgPool3d(), ops.avg_pool3d),
        (nn.PoolTranspose3d(**STRIDED), lambda x: ops.pool_transpose3d(x, **STRIDED)),
        (nn.TrilinearUpsample3d(), ops.trilinear_upsample3d),
        (nn.LayerNorm(3, eps=0.5), lambda x: ops.layer_norm(x, eps=0.5)),
        (nn.RMSNorm(3, eps=0.5), lambda x: ops.rms_norm(x, eps=0.5)),
        (nn.InstanceNorm(3, eps=0.5), lambda x: ops.instance_norm(x, eps=0.5)),
        (nn.GELU("fast"), lambda x: ops.gelu(x, approximate="fast")),
        (nn.LeakyReLU(0.2), lambda x: ops.leaky_relu(x, negative_slope=0.2)),
        (nn.Softplus(), ops.softplus),
        (nn.Dropout().eval(), lambda x: x),
    ],
)
def test_other_modules_compute_their_functions(rng, layer, function):
    x = tensor(rng, stride=2)
    assert_same(layer(x), function(x))


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_mixed_precision(route, rng, dtype):
    x, layer = tensor(rng, 8, dtype=dtype, count=30, extent=3), nn.SubmConv3d(8, 8)
    assert mx.array_equal(layer(x).feats, ops.subm_conv3d(x, layer.weight.astype(dtype)).feats)
    gradient = mlx.nn.value_and_grad(layer, lambda x: layer(x).feats.astype(mx.float32).sum())
    got, want = gradient(x)[1]["weight"], gradient(x.astype(mx.float32))[1]["weight"]
    assert got.dtype == mx.float32
    assert_close(got, want)


def test_running_statistics(route, rng):
    x, norm = tensor(rng), nn.BatchNorm(3, momentum=0.25)
    feats = np.array(x.feats)
    norm(padded(x))
    norm(tensor(rng, count=0))
    mean, var = 0.25 * feats.mean(0), 0.75 + 0.25 * feats.var(0)
    assert_close(norm.running_mean, mean)
    assert_close(norm.running_var, var)
    assert_close(norm.eval()(x).feats, (feats - mean) / np.sqrt(var + 1e-5))
    assert_close(norm(x.feats), norm(x).feats)


def test_a_quantised_model_saves_loads_and_fine_tunes(rng, tmp_path):
    def build():
        trunk = mlx.nn.Sequential(
            nn.SubmConv3d(8, 40), nn.ReLU(), nn.SubmConv3d(40, 40, groups=40), nn.Linear(40, 8)
        )
        mlx.nn.quantize(trunk, group_size=32, bits=4)
        return mlx.nn.Sequential(nn.Linear(3, 8), trunk, nn.Linear(8, 2))

    x, model, path = tensor(rng), build(), str(tmp_path / "model.safetensors")
    model.save_weights(path)
    assert mx.array_equal(build().load_weights(path)(x).feats, model(x).feats)
    gradients = dict(tree_flatten(mlx.nn.value_and_grad(model, lambda: model(x).feats.sum())()[1]))
    assert "layers.1.layers.0.weight" not in gradients and gradients["layers.0.weight"].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Linear(2, 2),
        lambda: nn.SubmConv3d(2, 2),
        lambda: nn.SubmConv3d(2, 2, groups=2),
        lambda: nn.SubmConv3d(2, 2, groups=2, kernel_size=1),
        lambda: nn.NormalizedSubmConv3d(2, 2),
        lambda: nn.LayerNorm(2),
        lambda: nn.RMSNorm(2),
    ],
)
def test_float32_parameters_get_gradients_that_float16_cannot_hold(route, rng, build):
    x, layer = tensor(rng, 2, count=30, batches=1), build()
    x = x.replace(feats=mx.broadcast_to(mx.array([1.0, -1.0]), x.shape))

    def total(x, values):
        y = layer(x) + ops.broadcast_to_rows(x, values)
        return 4096 * y.feats.astype(mx.float32).sum()

    def gradients(x):
        _, of_layer = mlx.nn.value_and_grad(layer, total)(x, mx.ones((1, 2)))
        return tree_flatten([of_layer, mx.grad(lambda values: total(x, values))(mx.ones((1, 2)))])

    for (_, got), (_, want) in zip(gradients(x.astype(mx.float16)), gradients(x), strict=True):
        assert_close(got, want, mx.float16)


@pytest.mark.parametrize(
    "layer",
    [
        nn.SubmConv3d(3, 3),
        nn.Linear(3, 3),
        ported.Linear(3, 3),
        ME.MinkowskiConvolution(3, 3, 3, dimension=3),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_unfreezing_spares_packed_codes_and_running_statistics(layer):
    model = mlx.nn.Sequential(layer, ported.BatchNorm1d(3), nn.BatchNorm(3))
    mlx.nn.quantize(model)
    model.unfreeze()
    learned = dict(tree_flatten(model.trainable_parameters()))
    assert "layers.0.scales" in learned and not any("running" in name for name in learned)
    assert all(value.dtype == mx.float32 for value in learned.values())
