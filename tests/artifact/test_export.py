import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import SparseTensor, artifact, fused, nn, ops, quantize_weight
from mlx_lattice.backend.mlx_internals import uncompiled
from mlx_lattice.models import MinkUNet, MinkUNet18
from tests.artifact.clouds import assert_same, cloud, trained


def weight(*shape):
    return mx.array(np.random.default_rng(shape).normal(size=shape) / 4, mx.float32)


def exported(model, example, path):
    artifact.export_lattice_artifact(model, example, path)
    return artifact.load_lattice_program(path)


def op_names(program):
    plumbing = ("weight", "sparse.make", "sparse.decompose", "sparse.with_features")
    return [op.definition.name for op in program.plan.ops if op.definition.name not in plumbing]


def on_feats(function):
    return lambda x: x.replace(feats=function(x.feats))


W2, W3, BIAS = weight(4, 2, 2, 2, 4), weight(4, 3, 3, 3, 4), weight(4)
OFFSETS = [[1, 0, 0], [-2, 0, 1], [0, 0, 0]]


def down(x):
    return ops.max_pool3d(x)


def shifted(x):
    return ops.generative_conv_transpose3d(down(x), W2)


# Each is traced on one cloud and compared on another, with more batch items.
FUNCTIONS = {
    "conv3d": lambda x: ops.conv3d(
        x, weight(5, 3, 1, 2, 4), weight(5), kernel_size=(3, 1, 2), stride=(2, 1, 2), shift=1
    ),
    "subm_conv3d": lambda x: ops.subm_conv3d(x, weight(27, 4, 3), dilation=2),
    "normalized_subm_conv3d": lambda x: ops.normalized_subm_conv3d(x, W3, BIAS, eps=1e-3),
    "pool3d target_conv3d": lambda x: ops.conv3d(x, W3, stride=2, coordinates=down(x).coords),
    "conv_transpose3d": lambda x: ops.conv_transpose3d(x, W3, kernel_size=3, padding=1),
    "pool3d conv_transpose3d": lambda x: ops.conv_transpose3d(down(x), W2, expand=True),
    "pool3d target_conv_transpose3d": lambda x: ops.conv_transpose3d(down(x), W2, BIAS),
    "normalized_conv_transpose3d": lambda x: ops.normalized_conv_transpose3d(x, W2),
    "pool3d target_normalized_conv_transpose3d": lambda x: (
        ops.normalized_generative_conv_transpose3d(down(x), W2, coordinates=x.coord_key)
    ),
    "normalized_generative_conv_transpose3d": lambda x: ops.normalized_generative_conv_transpose3d(
        x, W2
    ),
    "pool3d pool_transpose3d": lambda x: ops.pool_transpose3d(down(x), x),
    "trilinear_upsample3d": ops.trilinear_upsample3d,
    "global_pool": ops.global_avg_pool,
    "global_pool global_pool": lambda x: (
        ops.global_max_pool(x, batch_size=x.batch_size),
        ops.global_sum_pool(x, batch_size=7),
    ),
    "pool3d generative_conv_transpose3d sparse.binary": lambda x: ops.sparse_binary(
        x, shifted(x), "maximum", lhs_fill=-float("inf")
    ),
    "pool3d generative_conv_transpose3d sparse.cat sparse.cat": lambda x: ops.cat(
        [x, shifted(x), x], join="outer"
    ),
    "pool3d generative_conv_transpose3d sparse.reindex": lambda x: ops.reindex_sparse(
        x, shifted(x), fill=2.5
    ),
    "linear activation activation activation": lambda x: ops.softplus(
        ops.leaky_relu(ops.gelu(ops.linear(x, weight(3, 4)), approximate="fast"), negative_slope=2),
        beta=2,
        threshold=1,
    ),
    "batch_norm layer_norm rms_norm": lambda x: ops.rms_norm(
        ops.layer_norm(ops.batch_norm(x, mean=BIAS, var=BIAS**2), bias=BIAS), weight=BIAS
    ),
    "batch_norm batch_norm": lambda x: 1 - x / 4,
    "subm_conv3d subm_conv3d target_conv3d": lambda x: (
        ops.subm_conv3d(x, weight(6, 3, 3, 3, 2), groups=2),
        ops.subm_conv_nd(x, weight(7, 4, 4), region="cross"),
        ops.subm_conv_nd(x, weight(3, 4, 4), region=OFFSETS, dilation=2),
    ),
    "conv3d target_conv_transpose3d": lambda x: ops.conv_transpose_nd(
        ops.conv_nd(x, weight(3, 4, 5), region=OFFSETS, stride=2, padding=1),
        weight(3, 5, 2),
        region=OFFSETS,
    ),
    "target_conv3d conv3d": lambda x: (
        ops.subm_conv_nd(x, quantize_weight(weight(3, 4, 4)), region=OFFSETS),
        ops.conv3d(x, W2, kernel_size=2, stride=2, expand=True),
    ),
    # Plain MLX operations.
    "elementwise elementwise softmax": on_feats(lambda f: mx.softmax(mx.round(mx.exp(f)), -1)),
    "batch_norm linear": on_feats(lambda f: ((f - BIAS) / 3 * weight(1, 4))[:, 1:3]),
    "activation sparse.binary sparse.cat": on_feats(
        lambda f: mx.concatenate([f, mx.tanh(f) * f], axis=1)
    ),
    "subm_conv3d sparse.binary": lambda x: SparseTensor(
        x.coords, x.feats + ops.subm_conv3d(x, W3).feats, x.stride
    ),
}


@pytest.mark.parametrize("names", FUNCTIONS)
def test_functions_round_trip(names, tmp_path):
    program = exported(FUNCTIONS[names], cloud(stride=2), tmp_path)
    assert op_names(program) == names.split()
    x = cloud(1, stride=2, items=3)
    assert_same(program(x), FUNCTIONS[names](x))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *[
            (kind, "activation")
            for kind in (mlx.nn.ReLU, mlx.nn.SiLU, mlx.nn.Sigmoid, mlx.nn.Softplus, mlx.nn.GELU)
        ],
        (lambda: mlx.nn.GELU("tanh"), "activation"),
        (lambda: mlx.nn.GELU("fast"), "activation"),
        (lambda: mlx.nn.LeakyReLU(0.2), "activation"),
        (lambda: mlx.nn.Linear(32, 3), "linear"),
        (lambda: mlx.nn.Linear(32, 3, bias=False), "linear"),
        (lambda: mlx.nn.QuantizedLinear(32, 3, bias=False, group_size=32), "linear"),
        (lambda: mlx.nn.BatchNorm(32), "batch_norm"),
        (lambda: mlx.nn.LayerNorm(32, eps=0.1), "layer_norm"),
        (lambda: mlx.nn.LayerNorm(32, affine=False), "layer_norm"),
        (lambda: mlx.nn.RMSNorm(32), "rms_norm"),
    ],
)
def test_an_mlx_nn_head(make, name, tmp_path):
    model = trained(mlx.nn.Sequential(nn.GlobalAvgPool(), mlx.nn.Dropout(), make()))
    program = exported(model, cloud(channels=32), tmp_path)
    assert op_names(program) == ["global_pool", name]
    x = cloud(1, channels=32, items=5)
    with uncompiled():  # Compiling for the CPU takes a second.
        assert_same(program(x), model(x))


def test_an_array_that_is_used_again_or_written_to(tmp_path):
    def model(x):
        doubled = x.feats * 2
        feats = ops.subm_conv3d(x.replace(feats=mx.tanh(doubled)), W3).feats
        feats += doubled
        return x.replace(feats=feats)

    assert_same(exported(model, cloud(), tmp_path)(cloud(1)), model(cloud(1)))


@pytest.mark.parametrize("bits", [None, 4, 8])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_a_unet_round_trips(bits, dtype, tmp_path):
    model = trained(MinkUNet(4, 3, planes=(8, 40, 8, 8), layers=1, stem_channels=8))
    if bits:
        mlx.nn.quantize(model, bits=bits, group_size=32)
    program = exported(model, cloud(dtype=dtype), tmp_path)
    x = cloud(1, dtype=dtype, extent=9)
    np.testing.assert_array_equal(program(x).feats, model(x).feats)
    assert program(x=x).same_coords(x)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["graph.mlir", "weights.safetensors"]
    if bits:
        assert program.weights["head.weight.weight"].dtype == mx.uint32
    else:
        assert set(program.weights) == set(dict(tree_flatten(model.parameters())))


def test_export_works_on_every_route(route, tmp_path):
    layers = [nn.SubmConv3d(4, 8), nn.BatchNorm(8), nn.ReLU(), nn.GlobalMaxPool()]
    model = trained(mlx.nn.Sequential(*layers, mlx.nn.Linear(8, 2)))
    x = cloud(1, extent=4)
    assert_same(exported(model, cloud(extent=3), tmp_path)(x), model(x))


def test_minkunet18_round_trips(tmp_path):
    model = trained(MinkUNet18(4, 20))
    x = cloud(1, extent=10)
    np.testing.assert_array_equal(exported(model, cloud(), tmp_path)(x).feats, model(x).feats)


def test_named_inputs_and_outputs(tmp_path):
    layer, table = trained(nn.SubmConv3d(4, 4)), mlx.nn.Embedding(9, 4)

    @fused
    def model(scan, codes):
        return {"voxels": ops.relu(layer(scan)) + scan.replace(feats=table(codes)), 'a "b"': codes}

    def inputs(seed):
        x = cloud(seed)
        return {"scan": x, "codes": mx.arange(x.capacity) % 9}

    program = exported(model, inputs(0), tmp_path)
    assert [port.abi_name for port in (*program.plan.args, *program.plan.outputs)] == [
        *["scan_coords", "scan_features", "scan_active", "codes", "voxels", 'a "b"']
    ]
    assert set(program.weights) == {"layer.weight", "layer.bias", "table.weight"}
    assert_same(program(**inputs(1)), tuple(model(**inputs(1)).values()))


@pytest.mark.parametrize("interpolation", ["nearest", "linear"])
def test_points_in_and_out(interpolation, tmp_path):
    def model(points, feats):
        voxels = ops.subm_conv3d(ops.voxelize(points, feats, 0.3, origin=0.1), W3)
        return ops.devoxelize(points, voxels, 0.3, origin=0.1, interpolation=interpolation)

    program = exported(model, (weight(50, 3), weight(50, 4)), tmp_path)
    inputs = weight(70, 3), weight(70, 4)
    added = {"points_batch_indices": mx.zeros(70, mx.int32), "points_active_rows": mx.array([70])}
    assert_same(program(*inputs, **added), model(*inputs))


def test_a_constant_batch_size_stays_one(tmp_path):
    program = exported(lambda x: ops.global_sum_pool(x, batch_size=2), cloud(), tmp_path)
    assert program(cloud(items=4)).shape == (2, 4)


def test_a_padded_example_with_a_history(tmp_path):
    x = down(cloud())
    padded = SparseTensor(
        mx.pad(x.coords, ((0, 3), (0, 0))),
        mx.pad(x.feats, ((0, 3), (0, 0)), constant_values=float("nan")),
        2,
        active_rows=x.active_rows,
    )
    program = exported(lambda x: ops.conv_transpose3d(x, W2), padded, tmp_path)
    assert op_names(program) == ["conv_transpose3d"]

    def generate(x):
        return ops.conv_transpose3d(x, W2, expand=True)

    assert_same(exported(generate, x, tmp_path)(x), generate(x))
    # On x this returns to the cloud's rows, which no artifact could.
    with pytest.raises(ValueError, match="finer coordinates that example input 'x'"):
        exported(lambda x: ops.conv_transpose3d(x, W2), x, tmp_path)


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda x: ops.prune(x, mx.arange(3)), "prune"),
        (lambda x: ops.crop(x, min_coord=0, max_coord=2), "crop"),
        (ops.instance_norm, "instance_norm"),
        (ops.batch_norm, "batch_norm"),
        (ops.dropout, "dropout"),
        (lambda x: ops.broadcast_mul(x, ops.global_avg_pool(x)), "broadcast_mul"),
        (lambda x: x / x, "got 'div'"),
        (lambda x: x.astype(mx.float16), "astype"),
        (lambda x: ops.conv3d(x, W3, expand=True), "expand=True"),
        (lambda x: ops.conv3d(x, W3, coordinates=mx.array([[0, 1, 1, 1]])), "target coordinates"),
        (lambda x: SparseTensor(x.coords + 1, x.feats), "coordinates were computed"),
        (lambda x: ops.linear(x, x.feats[:4]), "weight that is computed from the input"),
        (lambda x: ops.linear(x, mx.contiguous(x.feats[:4])), "computed from the input"),
        (lambda x: ops.relu(on_feats(mx.sin)(x)), "Sin"),
        (on_feats(lambda f: f - f.mean(axis=0)), "mean"),
        (on_feats(lambda f: mx.cumsum(f, axis=0)), "cumsum"),
        (on_feats(lambda f: f[::-1]), "Slice"),
        (on_feats(lambda f: mx.maximum(f, 1)), "Maximum"),
        (on_feats(lambda f: mx.array(np.sin(np.array(f)))), "cannot be traced to the input"),
        (on_feats(mx.ones_like), "cannot be traced to the input"),
        (lambda x: x * x.feats.max().item(), "different values of the constant"),
        (lambda x: x / x.capacity, "different values of the constant"),
        (lambda x: ops.relu(x) if x.batch_size == 2 else x, "different operations"),
        (lambda x: x.channels, "must return tensors or arrays, not int"),
        (nn.BatchNorm(4), r"Call model.eval\(\)"),
        (mlx.nn.Sequential(nn.GlobalSumPool(), mlx.nn.Dropout()), r"Dropout .* model.eval\(\)"),
        (
            mlx.nn.Sequential(nn.ReLU(), nn.GroupNorm(2, 4)),
            r"group_norm .* at layers.1 \(GroupNorm\)",
        ),
    ],
)
def test_what_cannot_be_expressed_is_named(model, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        artifact.export_lattice_artifact(model, cloud(), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_wrong_reload_is_never_saved(tmp_path):
    # Traces use a thinned example, so only the comparison on the whole one sees this branch.
    def model(x):
        return x * 1.01 if x.capacity > 3000 else x

    artifact.export_lattice_artifact(ops.relu, cloud(), tmp_path)
    before = artifact.load_lattice_artifact(tmp_path).graph
    with pytest.raises(ValueError, match=r"on the example.*differs from the model's"):
        artifact.export_lattice_artifact(model, cloud(extent=18), tmp_path)
    assert artifact.load_lattice_artifact(tmp_path).graph == before


def test_tracing_leaves_compilation_as_it_was(tmp_path):
    def is_enabled():
        calls = []
        function = mx.compile(lambda x: calls.append(None) or x)
        function(function(mx.array(0)))
        return len(calls) == 1

    before = is_enabled()
    artifact.export_lattice_artifact(mx.compile(ops.relu), cloud(), tmp_path)
    assert is_enabled() == before
