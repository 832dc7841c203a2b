"""The outputs and gradients recorded from MinkowskiEngine and spconv, through PyTorch."""

import operator

import numpy as np
import pytest
import torch
from torch.func import functional_call

from mlx_lattice.torch import minkowski as ME, spconv
from mlx_lattice.torch.minkowski.utils import sparse_quantize
from tests.compat import test_golden as recorded
from tests.compat.test_golden import MODES, assert_close
from tests.torch.networks import SpNet, UNet


class Case(recorded.Case):
    def __getitem__(self, key):
        return torch.from_numpy(super().__getitem__(key))

    def features(self, result, prefix):
        if isinstance(result, torch.Tensor):
            return result
        for name in ("spatial_shape", "tensor_stride"):
            if f"out_{name}" in self.params:
                assert getattr(result, name) == self.params[f"out_{name}"]
        coords = result.indices if isinstance(result, spconv.SparseConvTensor) else result.C
        order = np.lexsort(coords.numpy().T[::-1])
        assert torch.equal(coords[order], self[prefix + "out_coords"])
        return result.features[order]

    def compare(self, found, key):
        assert_close(found.detach(), self[key].numpy(), key)

    def check(self, function, prefix=""):
        start = prefix + "grad_"
        names = [key.removeprefix(start) for key in self.arrays if key.startswith(start)]
        inputs = {name: self[name].requires_grad_() for name in names}
        output = self.features(function(**inputs), prefix)
        output.backward(self[prefix + "cotangent"])
        self.compare(output, prefix + "out_feats")
        for name, leaf in inputs.items():
            self.compare(leaf.grad, start + name)

    def tensor(self, feats, **options):
        stride = self.params.get("tensor_stride", 1)
        return ME.SparseTensor(feats, self["in_coords"], stride, **options)


def window(case):
    p, (channels, shape) = case.params, recorded.window_arguments(case)
    layer = getattr(ME, p["op"])(*channels, **shape)

    def function(in_feats, **state):
        manager, targets = ME.CoordinateManager(p["D"]), []
        if "fine_coords" in case.arrays:
            manager.insert_and_map(case["fine_coords"], p["out_tensor_stride"])
        x = case.tensor(in_feats, coordinate_manager=manager)
        if "target_coords" in case.arrays:
            rows = case["target_coords"]
            empty = torch.zeros(len(rows), 1)
            targets = [ME.SparseTensor(empty, rows, p["out_tensor_stride"], None, manager)]
        state = {key.replace("weight", "kernel"): value for key, value in state.items()}
        assert {k: v.shape for k, v in layer.state_dict().items()} == {
            k: v.shape for k, v in state.items()
        }
        return functional_call(layer, state, (x, *targets))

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
    for name in ("add", "sub", "mul", "div"):
        if f"{name}.cotangent" in case.arrays:
            function = getattr(operator, name.replace("div", "truediv"))
            case.check(lambda op=function, **feats: op(*operands(**feats)), f"{name}.")


def broadcast(case):
    for prefix, name in (("add", "Addition"), ("mul", "Multiplication"), ("cat", "Concatenation")):

        def function(in_feats, global_feats, name=name):
            x = case.tensor(in_feats)
            key = ME.MinkowskiGlobalSumPooling()(x).coordinate_map_key
            pooled = ME.SparseTensor(global_feats, None, 1, key, x.coordinate_manager)
            return getattr(ME, f"MinkowskiBroadcast{name}")()(x, pooled)

        case.check(function, f"{prefix}.")


def batchnorm(case):
    for mode in ("eval", "train"):
        layer = ME.MinkowskiBatchNorm(len(case["bias"])).train(mode == "train")
        layer.bn.running_mean.copy_(case["running_mean"])
        layer.bn.running_var.copy_(case["running_var"])

        def function(in_feats, weight, bias, layer=layer):
            state = {"bn.weight": weight, "bn.bias": bias}
            return functional_call(layer, state, case.tensor(in_feats))

        case.check(function, f"{mode}.")
    for name in ("running_mean", "running_var"):
        case.compare(getattr(layer.bn, name), f"train.{name}")


def instancenorm(case):
    layer = ME.MinkowskiInstanceNorm(case["bias"].numel())
    case.check(lambda in_feats, **state: functional_call(layer, state, case.tensor(in_feats)))


def field(case):
    def make(feats, mode="avg"):
        return ME.TensorField(feats, case["points"], quantization_mode=MODES[mode])

    if case.path.stem.endswith("splat"):
        case.check(lambda in_feats: make(in_feats).splat())
    for mode in MODES if case.path.stem.endswith("sparse") else ():
        case.check(lambda in_feats, mode=mode: make(in_feats, mode).sparse(), f"{mode}.")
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
    given = [key for key in ("points", "in_feats", "labels") if key in case.arrays]
    names = [*("out_coords", "out_feats", "out_labels")[: len(given)], "index", "inverse"]
    results = sparse_quantize(
        *(case[key] for key in given),
        return_index=True,
        return_inverse=True,
        quantization_size=0.25,
    )
    for name, result in zip(names, results, strict=True):
        assert torch.equal(result, case[name])


def network(case):
    model = SpNet() if case.path.stem == "sp_net" else UNet()
    model.load_state_dict(torch.load(case.path.with_name(f"{case.path.stem}_state.pth")))
    feats = case["in_feats"].requires_grad_()
    for mode in ("eval", "train"):
        if isinstance(model, SpNet):
            box = case.params["spatial_shape"], case.params["batch_size"]
            x = spconv.SparseConvTensor(feats, case["in_coords"], *box)
        else:
            x = case.tensor(feats)
        output = case.features(model.train(mode == "train")(x), f"{mode}.")
        case.compare(output, f"{mode}.out_feats")
    output.backward(case["train.cotangent"])
    for name, leaf in [("in_feats", feats), *model.named_parameters()]:
        case.compare(leaf.grad, f"train.grad_{name}")


def boxed(case):
    p, weight = case.params, case.arrays.get("weight")
    window = [p[name] for name in ("kernel_size", "stride", "padding", "dilation")]
    channels = () if weight is None else (weight.shape[-1], weight.shape[0])
    options = {} if weight is None else {"bias": "bias" in case.arrays}
    is_inverse = "fine_coords" in case.arrays
    shape = [window[0], "key"] if is_inverse else window
    layer = getattr(spconv, p["op"])(*channels, *shape, **options)

    def function(in_feats, **state):
        x = spconv.SparseConvTensor(in_feats, case["in_coords"], p["spatial_shape"], 2)
        if is_inverse:
            fine = case["fine_coords"]
            ones = spconv.SparseConvTensor(
                torch.ones(len(fine), 1), fine, p["out_spatial_shape"], 2
            )
            x.indice_dict = spconv.SparseConv3d(1, 1, *window, indice_key="key")(ones).indice_dict
        return functional_call(layer, state, x)

    case.check(function)


def dense(case):
    corner = torch.IntTensor(case.params["min_coordinate"])
    case.check(lambda in_feats: case.tensor(in_feats).dense(min_coordinate=corner)[0])


def pruning(case):
    case.check(lambda in_feats: ME.MinkowskiPruning()(case.tensor(in_feats), case["mask"]))


def interpolation(case):
    case.check(lambda in_feats: ME.MinkowskiInterpolation()(case.tensor(in_feats), case["query"]))


def global_pooling(case):
    case.check(lambda in_feats: getattr(ME, case.params["op"])()(case.tensor(in_feats)))


def to_sparse(case):
    case.check(lambda dense: ME.to_sparse(dense))


def run(shared, name):
    case = Case(shared / "golden" / f"{name}.npz")
    ported = next(runner for start, runner in recorded.RUNNERS.items() if name.startswith(start))
    globals()[ported.__name__](case)
    assert not case.unchecked


@pytest.mark.parametrize("name", recorded.CASES)
def test_case(shared, name):
    run(shared, name)


@pytest.mark.parametrize("route", ["metal", "reference"], indirect=True)
@pytest.mark.parametrize("name", ["me_pool_max_k3_s2", "sp_inverse_k3_s2_p1"])
def test_other_routes(shared, route, name):
    run(shared, name)
