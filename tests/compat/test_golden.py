"""Outputs and gradients recorded from MinkowskiEngine 0.5.4 and spconv 2.3.8."""

import json

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

import mlx_lattice.compat.minkowski as ME
import mlx_lattice.compat.spconv as spconv
from tests.compat.networks import SpNet, UNet
from tests.conftest import SHARED

Mode = ME.SparseTensorQuantizationMode
MODES = {
    "first": Mode.RANDOM_SUBSAMPLE,
    "avg": Mode.UNWEIGHTED_AVERAGE,
    "sum": Mode.UNWEIGHTED_SUM,
    "max": Mode.MAX_POOL,
}
CASES = sorted(p.stem for p in SHARED.glob("golden/*.npz") if not p.stem.endswith("_state"))


def assert_close(found, wanted, what=""):
    found = np.asarray(found)
    assert found.shape == wanted.shape, what
    assert np.abs(found - wanted).max(initial=0) <= 1e-4 * np.abs(wanted).max(initial=0), what


class Case:
    def __init__(self, path):
        self.path, self.arrays = path, dict(np.load(path))
        self.params = json.loads(str(self.arrays.pop("params")))
        self.unchecked = {key for key in self.arrays if "out_" in key or "grad_" in key}

    def __getitem__(self, key):
        self.unchecked.discard(key)
        return self.arrays[key]

    def features(self, result, prefix):
        """A result's features in the recorded order, after checking its coordinates."""
        if isinstance(result, mx.array):
            return result
        is_spconv = isinstance(result, spconv.SparseConvTensor)
        if is_spconv and "out_spatial_shape" in self.params:
            assert result.spatial_shape == self.params["out_spatial_shape"]
        if "out_tensor_stride" in self.params:
            assert result.tensor_stride == self.params["out_tensor_stride"]
        coords = np.asarray(result.indices if is_spconv else result.C)
        order = np.lexsort(coords.T[::-1])
        np.testing.assert_array_equal(coords[order], self[prefix + "out_coords"])
        return result.features[mx.array(order)]

    def check(self, function, prefix=""):
        """``function`` takes the inputs that have a recorded gradient, by name."""
        start = prefix + "grad_"
        names = [key.removeprefix(start) for key in self.arrays if key.startswith(start)]

        def flat(*values):
            return self.features(function(**dict(zip(names, values, strict=True))), prefix)

        inputs = [mx.array(self[name]) for name in names]
        (output,), gradients = mx.vjp(flat, inputs, [mx.array(self[prefix + "cotangent"])])
        assert_close(output, self[prefix + "out_feats"], prefix)
        for name, gradient in zip(names, gradients, strict=True):
            assert_close(gradient, self[start + name], start + name)

    def tensor(self, feats, **options):
        return ME.SparseTensor(
            feats, self["in_coords"], self.params.get("tensor_stride", 1), **options
        )


def window_arguments(case):
    p, options = case.params, {}
    if p.get("region") == "cross":
        options = {"region_type": ME.RegionType.HYPER_CROSS}
    if p.get("region") == "custom":
        options = {"region_type": ME.RegionType.CUSTOM, "region_offsets": case["offsets"]}
    shape = {name: p[name] for name in ("kernel_size", "stride", "dilation")}
    if options:
        shape = {"kernel_generator": ME.KernelGenerator(**shape, **options, dimension=p["D"])}
    shape |= {"expand_coordinates": True} if p.get("expand_coordinates") else {}
    weight = case.arrays.get("weight")
    channels = () if weight is None else weight.shape[-1 if "Channelwise" in p["op"] else -2 :]
    shape |= {"bias": True} if "bias" in case.arrays else {}
    return channels, shape | {"dimension": p["D"]}


def window(case):
    p, (channels, shape) = case.params, window_arguments(case)
    layer = getattr(ME, p["op"])(*channels, **shape)

    def function(in_feats, weight=None, bias=None):
        state = {"kernel": weight, "bias": bias}
        layer.load_state_dict({k: v for k, v in state.items() if v is not None})
        manager, targets = ME.CoordinateManager(p["D"]), []
        if "fine_coords" in case.arrays:
            manager.insert_and_map(case["fine_coords"], p["out_tensor_stride"])
        x = case.tensor(in_feats, coordinate_manager=manager)
        if "target_coords" in case.arrays:
            rows = case["target_coords"]
            empty = np.zeros((len(rows), 1))
            targets = [ME.SparseTensor(empty, rows, p["out_tensor_stride"], None, manager)]
        return layer(x, *targets)

    case.check(function)


def algebra(case):
    def operands(**feats):
        manager = ME.CoordinateManager(3)
        return [
            ME.SparseTensor(feats[key], case[key[0] + "_coords"], coordinate_manager=manager)
            for key in sorted(feats)
        ]

    if "c_coords" in case.arrays:
        return case.check(lambda **feats: ME.MinkowskiUnion()(*operands(**feats)))
    for name, method in (("add", "add"), ("sub", "sub"), ("mul", "mul"), ("div", "truediv")):
        if f"{name}.cotangent" in case.arrays:
            operator = getattr(ME.SparseTensor, f"__{method}__")
            case.check(lambda op=operator, **feats: op(*operands(**feats)), f"{name}.")


def broadcast(case):
    for prefix, name in (("add", "Addition"), ("mul", "Multiplication"), ("cat", "Concatenation")):

        def function(in_feats, global_feats, name=name):
            x = case.tensor(in_feats)
            key = ME.MinkowskiGlobalSumPooling()(x).coordinate_map_key
            pooled = ME.SparseTensor(
                global_feats, coordinate_map_key=key, coordinate_manager=x.coordinate_manager
            )
            return getattr(ME, f"MinkowskiBroadcast{name}")()(x, pooled)

        case.check(function, f"{prefix}.")


def batchnorm(case):
    for mode in ("eval", "train"):
        layer = ME.MinkowskiBatchNorm(len(case["bias"])).train(mode == "train")
        layer.bn.running_mean = mx.array(case["running_mean"])
        layer.bn.running_var = mx.array(case["running_var"])

        def function(in_feats, weight, bias, layer=layer):
            layer.bn.weight, layer.bn.bias = weight, bias
            return layer(case.tensor(in_feats))

        case.check(function, f"{mode}.")
    for name in ("running_mean", "running_var"):
        assert_close(layer.bn[name], case[f"train.{name}"])
    assert layer.bn.num_batches_tracked.item() == 1


def instancenorm(case):
    layer = ME.MinkowskiInstanceNorm(case["bias"].size)
    case.check(lambda in_feats, **state: layer.update(state)(case.tensor(in_feats)))


def field(case):
    def make(feats, **options):
        return ME.TensorField(feats, case["points"], **options)

    if case.path.stem.endswith("splat"):
        case.check(lambda in_feats: make(in_feats).splat())
    for name, mode in MODES.items() if case.path.stem.endswith("sparse") else ():
        case.check(
            lambda in_feats, m=mode: make(in_feats, quantization_mode=m).sparse(), f"{name}."
        )
    for stride in (1, 2) if case.path.stem.endswith("slice") else ():

        def function(in_feats, stride=stride):
            points = make(in_feats)
            return points.sparse(stride).slice(points).F

        case.check(function, f"stride{stride}.")


def quantization(case):
    for name in case.params["modes"]:
        mode = MODES[name]
        case.check(lambda in_feats, m=mode: case.tensor(in_feats, quantization_mode=m), f"{name}.")


def quantize(case):
    labels = case.arrays.get("labels")
    names = ["out_coords", "out_feats", *["out_labels"] * (labels is not None), "index", "inverse"]
    for array in (np.asarray, mx.array):
        inputs = [array(a) for a in (case["points"], case["in_feats"], labels) if a is not None]
        results = ME.utils.sparse_quantize(
            *inputs, return_index=True, return_inverse=True, quantization_size=0.25
        )
        for name, result in zip(names, results, strict=True):
            np.testing.assert_array_equal(np.asarray(result), case[name])


def network(case):
    is_spconv = case.path.stem == "sp_net"
    model = SpNet() if is_spconv else UNet()
    state = dict(np.load(case.path.with_name(f"{case.path.stem}_state.npz")))
    assert model.load_state_dict(state) == ([], [])
    assert model.state_dict().keys() == state.keys()

    def run(feats, prefix):
        if is_spconv:
            box = case.params["spatial_shape"], case.params["batch_size"]
            return case.features(
                model(spconv.SparseConvTensor(feats, case["in_coords"], *box)), prefix
            )
        return case.features(model(case.tensor(feats)), prefix)

    def loss(inputs):
        model.update(inputs["parameters"])
        output = run(inputs["in_feats"], "train.")
        return (output * mx.array(case["train.cotangent"])).sum(), output

    model.eval()
    assert_close(run(case["in_feats"], "eval."), case["eval.out_feats"])
    model.train()
    inputs = {"in_feats": mx.array(case["in_feats"]), "parameters": model.trainable_parameters()}
    (_, output), gradients = mx.value_and_grad(loss)(inputs)
    assert_close(output, case["train.out_feats"])
    for name, gradient in tree_flatten(gradients):
        assert_close(gradient, case["train.grad_" + name.removeprefix("parameters.")], name)


def boxed(case):
    p, weight = case.params, case.arrays.get("weight")
    window = [p[name] for name in ("kernel_size", "stride", "padding", "dilation")]
    channels = () if weight is None else (weight.shape[-1], weight.shape[0])
    options = {} if weight is None else {"bias": "bias" in case.arrays}
    is_inverse = "fine_coords" in case.arrays
    layer = getattr(spconv, p["op"])(
        *channels, *([window[0], "key"] if is_inverse else window), **options
    )

    def function(in_feats, **state):
        layer.load_state_dict(state)
        if not is_inverse:
            return layer(
                spconv.SparseConvTensor(in_feats, case["in_coords"], p["spatial_shape"], 2)
            )
        fine = case["fine_coords"]
        x = spconv.SparseConvTensor(np.ones((len(fine), 1)), fine, p["out_spatial_shape"], 2)
        coarse = spconv.SparseConv3d(1, 1, *window, indice_key="key")(x)
        rows = {tuple(row): number for number, row in enumerate(case["in_coords"].tolist())}
        order = mx.array([rows[tuple(row)] for row in coarse.indices.tolist()])
        return layer(coarse.replace_feature(in_feats[order]))

    case.check(function)


def dense(case):
    corner = mx.array(case.params["min_coordinate"])
    case.check(lambda in_feats: case.tensor(in_feats).dense(min_coordinate=corner)[0])


def pruning(case):
    case.check(lambda in_feats: ME.MinkowskiPruning()(case.tensor(in_feats), case["mask"]))


def interpolation(case):
    case.check(lambda in_feats: ME.MinkowskiInterpolation()(case.tensor(in_feats), case["query"]))


def global_pooling(case):
    case.check(lambda in_feats: getattr(ME, case.params["op"])()(case.tensor(in_feats)))


def to_sparse(case):
    case.check(lambda dense: ME.to_sparse(dense))


RUNNERS = {
    ("me_unet", "sp_net"): network,
    "sp_": boxed,
    ("me_conv", "me_channelwise", "me_transpose", "me_generative", "me_pool"): window,
    ("me_add", "me_mul", "me_union"): algebra,
    "me_global": global_pooling,
    **{
        f"me_{runner.__name__}": runner
        for runner in (
            *(broadcast, batchnorm, instancenorm, field, quantization, quantize),
            *(dense, pruning, interpolation, to_sparse),
        )
    },
}


def test_every_case_is_found(shared):
    assert len(CASES) == 76


@pytest.mark.parametrize("route", ["cpu", "metal"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_case(shared, route, name):
    case = Case(shared / "golden" / f"{name}.npz")
    next(runner for start, runner in RUNNERS.items() if name.startswith(start))(case)
    assert not case.unchecked
