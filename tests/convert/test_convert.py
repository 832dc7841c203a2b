import json

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from benchmarks.compat import PortedMinkUNet
from mlx_lattice import SparseTensor, convert, io, models, nn, ops, segmentation
from mlx_lattice.cli import main
from mlx_lattice.compat import spconv, torchsparse
from tests.compat.helpers import assert_close, assert_same_rows, by_coordinate, cloud

RNG = np.random.default_rng(0)
STATE = {
    "conv.kernel": RNG.normal(size=(27, 2, 3)).astype(np.float32),
    "conv.bias": np.ones((1, 3), np.float32),
    "norm.bn.weight": np.ones(3, np.float32),
    "norm.bn.num_batches_tracked": np.array(5),
}


def run(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    out, error = capsys.readouterr()
    return status, out + error


class NativeUNet(mlx.nn.Module):
    """The recorded MinkowskiEngine network, on our own layers."""

    def __init__(self):
        super().__init__()
        halving = {"kernel_size": 2, "stride": 2, "bias": False}
        self.conv0 = nn.SubmConv3d(3, 6, kernel_size=5, bias=False)
        self.conv1, self.conv2 = nn.Conv3d(6, 6, **halving), nn.Conv3d(8, 12, **halving)
        self.convtr3 = nn.ConvTranspose3d(12, 8, **halving)
        self.convtr4 = nn.ConvTranspose3d(8, 6, **halving)
        for number, width in enumerate((6, 6, 12, 8, 6)):
            self[f"bn{number}"] = nn.BatchNorm(width)
        for number, widths in enumerate([(6, 8), (12, 12), (16, 8), (12, 6)], start=1):
            self[f"block{number}"] = models.BasicBlock(*widths)
        self.final = nn.Linear(6, 5)

    def __call__(self, x):
        x0 = ops.relu(self.bn0(self.conv0(x)))
        x1 = self.block1(ops.relu(self.bn1(self.conv1(x0))))
        y = self.block2(ops.relu(self.bn2(self.conv2(x1))))
        y = self.block3(ops.relu(self.bn3(self.convtr3(y))), x1)
        return self.final(self.block4(ops.relu(self.bn4(self.convtr4(y))), x0))


def shortcuts(name):
    return name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.norm")


@pytest.mark.parametrize("suffix", ["npz", "pth"])
def test_recorded_network_loads_and_passes_its_check(shared, suffix):
    case, model = np.load(shared / "golden/me_unet.npz"), NativeUNet()
    x = SparseTensor(mx.array(case["in_coords"]), mx.array(case["in_feats"]))
    y = SparseTensor(mx.array(case["eval.out_coords"]), mx.array(case["eval.out_feats"]))
    path, before = shared / f"golden/me_unet_state.{suffix}", model.conv0.weight
    with pytest.raises(ValueError, match="does not match the known one"):
        convert.load_checkpoint(model, path, "minkowski", rename=shortcuts, check=(x, y * 1.01))
    assert model.conv0.weight is before
    model.conv0.eval()
    report = convert.load_checkpoint(model, path, "minkowski", rename=shortcuts, check=(x, y))
    assert report == ([], [])
    assert [name for name, module in model.named_modules() if not module.training] == ["conv0"]


CROSS = ME.KernelGenerator((5, 3, 3), region_type=ME.RegionType.HYPER_CROSS, dimension=3)
PAIRS = {
    "minkowski": [
        (
            ME.MinkowskiConvolution(3, 2, (3, 1, 2), bias=True, dimension=3),
            nn.Conv3d(3, 2, kernel_size=(3, 1, 2)),
        ),
        (ME.MinkowskiConvolution(3, 2, 1, bias=True, dimension=3), nn.Conv3d(3, 2, kernel_size=1)),
        (
            ME.MinkowskiConvolution(3, 2, kernel_generator=CROSS, bias=True),
            nn.SubmConvNd(3, 2, ndim=3, kernel_size=(5, 3, 3), region="cross"),
        ),
        (
            ME.MinkowskiChannelwiseConvolution(3, 3, bias=True, dimension=3),
            nn.SubmConv3d(3, 3, groups=3),
        ),
        (ME.MinkowskiInstanceNorm(3), nn.InstanceNorm(3, 1e-8, affine=True)),
        (ME.MinkowskiLinear(3, 1), nn.Linear(3, 1)),
    ],
    "torchsparse": [
        (
            torchsparse.nn.Conv3d(3, 2, (3, 1, 5), bias=True),
            nn.SubmConv3d(3, 2, kernel_size=(3, 1, 5)),
        ),
        (torchsparse.nn.Conv3d(3, 2, 2, 2, bias=True), nn.Conv3d(3, 2, kernel_size=2, stride=2)),
    ],
    "spconv": [
        (spconv.SubMConv3d(3, 2, (3, 1, 5)), nn.SubmConv3d(3, 2, kernel_size=(3, 1, 5))),
        (spconv.SubMConv3d(3, 2, 1), nn.SubmConv3d(3, 2, kernel_size=1)),
        (spconv.SparseConv3d(3, 2, 1, 2), nn.Conv3d(3, 2, kernel_size=1, stride=2, expand=True)),
    ],
}


@pytest.mark.parametrize(("source", "theirs", "ours"), [(s, *p) for s in PAIRS for p in PAIRS[s]])
def test_native_layer_gives_what_the_ported_one_does(source, theirs, ours):
    coords, feats = cloud()
    make = {"minkowski": ME.SparseTensor, "torchsparse": torchsparse.SparseTensor}.get(source)
    x = make(feats, coords) if make else spconv.SparseConvTensor(feats, coords, [8] * 3, 2)
    convert.load_checkpoint(mlx.nn.Sequential(ours), ME.Sequential(theirs).state_dict(), source)
    assert_same_rows(
        *(by_coordinate(y.coords, y.feats) for y in (ours(x.native), theirs(x).native))
    )


def test_missing_and_unexpected_keys_are_reported():
    model = mlx.nn.Module()
    model.conv, model.norm = nn.SubmConv3d(2, 3), nn.LayerNorm(3)
    state = STATE | {"other.kernel": np.ones((5, 1, 1))}
    with pytest.raises(ValueError, match=r"Missing keys: norm\.bias.*other\.kernel"):
        convert.load_checkpoint(model, state, "minkowski")
    report = convert.load_checkpoint(model, state, "minkowski", strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["norm.bias"], ["other.kernel"])


def test_a_model_may_itself_be_called_model():
    wrapper = mlx.nn.Module()
    wrapper.model = mlx.nn.Sequential(nn.SubmConv3d(2, 3, bias=False))
    state = {"state_dict": {"model.0.kernel": STATE["conv.kernel"]}}
    assert convert.load_checkpoint(wrapper, state, "minkowski") == ([], [])
    ported = ME.Sequential({"model": ME.Sequential(ME.MinkowskiConvolution(2, 3, 3, dimension=3))})
    assert ported.load_state_dict(state) == ([], [])


def test_a_kernel_that_may_be_channelwise_gets_a_note_and_fits_no_such_layer():
    done = convert.convert_state_dict({"kernel": np.ones((27, 8))}, "minkowski")
    assert "channelwise" in done.notes[0]
    with pytest.raises(ValueError, match="shape"):
        nn.SubmConv3d(8, 8, groups=8, bias=False).load_weights(list(done.weights.items()))


def save(path, nest, prefix):
    state = {prefix + key: value for key, value in STATE.items()}
    if path.suffix == ".pt":
        torch = pytest.importorskip("torch")
        state = {key: torch.from_numpy(value) for key, value in state.items()}
        return torch.save({nest: state, "epoch": 3, "optimizer": {}} if nest else state, path)
    flat = (
        {f"{nest}.{key}": v for key, v in state.items()} | {"epoch": np.array(3)} if nest else state
    )
    if path.suffix == ".npz":
        return np.savez(path, **flat)
    mx.save_safetensors(str(path), {key: mx.array(value) for key, value in flat.items()})


@pytest.mark.parametrize(
    ("nest", "prefix"),
    [("", ""), ("state_dict", "module."), ("model_state_dict", ""), ("model", "module.")],
)
@pytest.mark.parametrize("suffix", [".pt", ".npz", ".safetensors"])
def test_command_writes_weights_and_manifest(tmp_path, capsys, suffix, nest, prefix):
    source, out = tmp_path / f"net{suffix}", tmp_path / "out.safetensors"
    save(source, nest, prefix)
    status, text = run(
        capsys, "convert", source, "--from", "minkowski", "--cubic", "--out", out, "--json"
    )
    assert (status, json.loads(text)["kernels"]) == (0, 1)
    weights, manifest = mx.load(str(out)), json.loads(out.with_suffix(".json").read_text())
    shapes = {"conv.weight": (3, 3, 3, 3, 2), "conv.bias": (3,), "norm.weight": (3,)}
    assert {key: value.shape for key, value in weights.items()} == shapes
    assert_close(weights["conv.weight"][:, 2, 1, 0].T, STATE["conv.kernel"][2 + 3 * 1])
    assert (manifest["tensor_count"], manifest["source_checkpoint"]) == (3, str(source))
    assert manifest["kernels"] == [
        {
            "source_key": "conv.kernel",
            "target_key": "conv.weight",
            "kernel_size": [3, 3, 3],
            "source_layout": "minkowski_engine_hypercube_k_i_o_x_fastest",
            "row_permutation": [x + 3 * y + 9 * z for x, y, z in np.ndindex(3, 3, 3)],
        }
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sizes_come_from_a_file(tmp_path, encoding):
    sizes = tmp_path / "sizes.json"
    sizes.write_text('{\r\n"conv.kernel": [9, 3, 1]}\r\n', encoding)
    conversion = convert.convert_state_dict(STATE, "torchsparse", kernels=sizes)
    assert conversion.weights["conv.weight"].shape == (3, 9, 3, 1, 2)


def test_even_kernels_differ_between_the_libraries():
    state = {"a.kernel": np.ones((8, 1, 1))}
    orders = [
        convert.convert_state_dict(state, s, cubic=True).kernels[0].row_permutation
        for s in ("minkowski", "torchsparse")
    ]
    assert orders == [(0, 4, 2, 6, 1, 5, 3, 7), tuple(range(8))]


@pytest.mark.parametrize(
    ("flags", "sizes", "fragment"),
    [
        ([], None, "need a shape, which their tensors do not tell: conv.kernel"),
        (["--cubic", "--ndim", "2"], None, "not cubes of 2 axes"),
        (["--from", "spconv"], None, "Check the source library"),
        (["--cubic", "--out", "out.npz"], None, ".safetensors"),
        (["--arch", "MinkUNet18"], None, "--voxel-size, --features, --classes"),
        (["--out", "sizes.safetensors"], "{}", "would overwrite"),
        ([], '{"conv.kernel": [2, 2, 2]}', "(8, C_in, C_out)"),
        ([], '{"conv.kernel": [3, 3, 3], "typo.kernel": 3}', "typo.kernel"),
        ([], '{"conv.kernel": [3, 3, 3], "conv.kernel": [27, 1, 1]}', "twice"),
        ([], '{"conv.kernel": "3x3x3"}', "bad entry for conv.kernel"),
        ([], "[" * 100_000, "not a valid JSON"),
    ],
)
def test_nothing_is_guessed_or_written(tmp_path, monkeypatch, capsys, flags, sizes, fragment):
    monkeypatch.chdir(tmp_path)
    np.savez("net.npz", **STATE)
    if sizes:
        (tmp_path / "sizes.json").write_text(sizes)
        flags = [*flags, "--kernels", "sizes.json"]
    before = set(tmp_path.iterdir())
    status, text = run(
        capsys, "convert", "net.npz", "--from", "minkowski", "--out", "out.safetensors", *flags
    )
    assert (status, fragment in text, set(tmp_path.iterdir())) == (1, True, before), text


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".safetensors"])
def test_damaged_files_are_named(tmp_path, suffix):
    path = tmp_path / f"net{suffix}"
    save(path, "", "")
    whole = path.read_bytes()
    for damaged in (b"", b"not a checkpoint", whole[: len(whole) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            convert.read_checkpoint(path)


def randomized(network):
    rng = np.random.default_rng(0)
    for name, value in network.state_dict().items():
        if ".bn." in name and value.ndim:
            low = 0.5 if name.endswith(("weight", "var")) else -0.5
            network.load_state_dict({name: rng.uniform(low, low + 1, value.shape)}, strict=False)
    return network.eval()


def test_bottleneck_network_maps_its_names():
    planes, (coords, feats) = (4,) * 8, cloud(side=20, share=0.02)
    ported = randomized(PortedMinkUNet(3, 2, planes, (2,) * 8, ME.Bottleneck))
    x, native = ME.SparseTensor(feats, coords), models.MinkUNet50(3, 2, planes=planes, layers=2)
    convert.load_checkpoint(native, ported.state_dict(), "minkowski", check=(x.native, ported(x).F))
    assert_close(native.eval()(x.native).feats, ported(x).F)


def test_published_network_becomes_a_folder_for_segment_quantize_and_export(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    mx.random.seed(0)
    ported = randomized(PortedMinkUNet(3, 3, (32, 64, 128, 256, 128, 128, 96, 96), (1,) * 8))
    coords, _ = cloud(side=20, batches=1, share=0.04)
    rgb = np.random.default_rng(0).integers(256, size=(len(coords), 3), dtype=np.uint8)
    x = ME.SparseTensor(rgb / 255 - 0.5, coords)
    ported.final.bias -= ported(x).F.mean(axis=0)
    scores = np.asarray(ported(x).F)
    np.savez("net.npz", **ported.state_dict())
    io.write_points("scan.ply", (coords[:, 1:] + 0.5) * 0.1, {"rgb": rgb})

    command = ["convert", "net.npz", "--from", "minkowski", "--out", "model", "--voxel-size", 0.1]
    command += ["--features", "rgb:127.5:255", "--classes", "2=ground,5=tree,6=roof", "--arch"]
    assert "is not a MinkUNet18A" in run(capsys, *command, "MinkUNet18A")[1]
    assert "gives 3 classes" in run(capsys, *command, "MinkUNet14A", "--classes", 20)[1]
    assert "0 to 255" in run(capsys, *command, "MinkUNet14A", "--features", "rgb")[1]
    assert "--overwrite" in run(capsys, *command, "MinkUNet14A")[1]
    assert run(capsys, *command, "MinkUNet14A", "--overwrite")[0] == 0
    model = segmentation.load_model("model")
    assert model.names == {2: "ground", 5: "tree", 6: "roof"}
    assert_close(model.network(x.native).feats, scores)

    assert run(capsys, "segment", "model", "scan.ply", "--out", "labelled.ply")[0] == 0
    wanted = np.array([2, 5, 6])[scores.argmax(axis=1)]
    assert len(set(wanted)) == 3
    fields = io.read_points("labelled.ply").fields
    assert np.mean(fields["label"] == wanted) > 0.99
    for arguments in (
        ("quantize", "model", "--out", "small"),
        ("export", "small", "--out", "artifact"),
    ):
        status, text = run(capsys, *arguments)
        assert status == 0, text


def test_weights_under_an_unknown_name_are_not_passed_over():
    with pytest.raises(ValueError, match=r"no tensors.*\['net', 'best_loss'\]"):
        convert.read_checkpoint({"net": STATE, "best_loss": np.array(0.3)})


def test_a_tensor_without_values_is_named():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match=r"a\.kernel.*meta tensor"):
        convert.read_checkpoint({"a.kernel": torch.ones(2, device="meta")})


@pytest.mark.parametrize(
    ("source", "state", "fragment"),
    [
        ("torchsparse", STATE, "as MinkowskiEngine would"),
        ("minkowski", STATE | {"conv.bias": np.ones(3)}, "as TorchSparse would"),
        ("minkowski", {"head.weight": np.ones((2, 2))}, "no minkowski kernel"),
    ],
)
def test_signs_of_another_library_get_a_note(source, state, fragment):
    (note,) = convert.convert_state_dict(state, source, cubic=True).notes
    assert fragment in note
    assert convert.convert_state_dict(STATE, "minkowski", cubic=True).notes == ()


def test_a_listed_kernel_does_not_change_what_a_cube_is():
    state = {"a.kernel": np.ones((64, 1, 1)), "flat.kernel": np.ones((6, 1, 1))}
    done = convert.convert_state_dict(state, "minkowski", cubic=True, kernels={"flat": [2, 3]})
    assert [kernel.kernel_size for kernel in done.kernels] == [(4, 4, 4), (2, 3)]


def test_spconv_detector_loads_with_its_dense_head():
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 1, 1, 2), (3, 3, 3, 3), (4, 1, 1, 2)]
    state = {f"{i}.weight": rng.random(shape, np.float32) for i, shape in enumerate(shapes)}
    assert convert.convert_state_dict(state, "spconv", cubic=True).weights.keys() == state.keys()
    model = mlx.nn.Sequential(
        nn.SubmConv3d(2, 2, kernel_size=(3, 1, 1), bias=False),
        mlx.nn.Conv2d(3, 3, 3, bias=False),
        nn.Linear(2, 4, bias=False),
    )
    convert.load_checkpoint(model, state, "spconv")
    assert_close(model.layers[1].weight, state["1.weight"].transpose(0, 2, 3, 1))
    assert_close(model.layers[2].weight, state["2.weight"].reshape(2, 4).T)


def test_only_an_earlier_manifest_is_replaced_unasked(tmp_path):
    out, config = tmp_path / "net.safetensors", tmp_path / "net.json"
    config.write_text('{"width": 3}')
    with pytest.raises(ValueError, match=r"would replace.*--manifest"):
        convert.convert_checkpoint(STATE, out, "minkowski", cubic=True)
    with pytest.raises(ValueError, match="Cannot write"):
        convert.convert_checkpoint(STATE, out, "minkowski", cubic=True, manifest=config / "a.json")
    assert (list(tmp_path.iterdir()), config.read_text()) == ([config], '{"width": 3}')
    for manifest in (config, None):
        convert.convert_checkpoint(STATE, out, "minkowski", cubic=True, manifest=manifest)
        assert json.loads(config.read_text())["tensor_count"] == 3
