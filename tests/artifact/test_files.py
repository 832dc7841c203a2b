import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mlx_lattice import artifact, ops, segmentation
from mlx_lattice.cli import main
from mlx_lattice.models import MinkUNet
from tests.artifact.clouds import cloud, trained

EVERY_OP = Path(__file__).parents[1] / "fixtures" / "artifact" / "every_op"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EVERY_OP, tmp_path / "copy")


def command(capsys, *words):
    status = main([*map(str, words), "--json"])
    out, err = capsys.readouterr()
    return status, json.loads(out) if out else err


def test_saving_and_loading_do_not_validate(tmp_path):
    dtypes = (mx.float32, mx.bfloat16, mx.uint32, mx.bool_)
    weights = {str(dtype): mx.arange(6).reshape(2, 3).astype(dtype).T for dtype in dtypes}
    weights |= {"scalar": mx.array(2.5), "empty": mx.zeros((0, 3))}
    for given in (weights, None):
        artifact.save_lattice_artifact(tmp_path / "a" / "b", "not\r\nMLIR é", given)
        loaded = artifact.load_lattice_artifact(tmp_path / "a" / "b")
        assert loaded.graph == "not\r\nMLIR é"
        assert {k: (v.dtype, v.shape, v.tolist()) for k, v in loaded.weights.items()} == {
            k: (v.dtype, v.shape, v.tolist()) for k, v in (given or {}).items()
        }
        assert not artifact.lattice_artifact_status(loaded).valid


def test_a_failed_save_changes_nothing(folder):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(ValueError, match="'w' is a list"):
        artifact.save_lattice_artifact(folder, "other", {"w": [1]})
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_missing_files_and_legacy_manifests(tmp_path):
    folder = tmp_path / "model"
    with pytest.raises(ValueError, match="directory does not exist"):
        artifact.load_lattice_artifact(folder)
    folder.mkdir()
    with pytest.raises(ValueError, match=r"no graph\.mlir"):
        artifact.load_lattice_artifact(folder)
    (folder / "manifest.json").write_text('{"nodes": []}')
    for path in (folder, folder / "manifest.json"):
        with pytest.raises(ValueError, match=r"legacy JSON manifest.*To convert"):
            artifact.load_lattice_program(path)
    (folder / "graph.mlir").write_bytes(b"\n// caf\xe9")
    with pytest.raises(ValueError, match=r"no weights\.safetensors"):
        artifact.load_lattice_artifact(folder)
    (folder / "weights.safetensors").touch()
    with pytest.raises(ValueError, match="line 2, column 7: the text is not UTF-8"):
        artifact.load_lattice_artifact(folder)


def test_truncated_weights(folder):
    file = folder / "weights.safetensors"
    save_file({"last": np.zeros((5, 4), np.float32)}, file)
    whole = file.read_bytes()
    damaged = [whole[:length] for length in range(len(whole))]
    damaged += [whole.replace(b"F32", b"X32"), whole.replace(b"[5,4]", b"[-20]"), b"\xff" * 99]
    damaged += [whole + b"\0", whole.replace(b"[0,80]", b"[4,84]") + bytes(4)]
    for data in damaged:
        file.write_bytes(data)
        with pytest.raises(ValueError, match=r"weights\.safetensors is truncated.*again"):
            artifact.load_lattice_artifact(folder)


@pytest.mark.parametrize(("dtype", "shape"), [("F4", (0,)), ("F32", (0, 2**31))])
def test_a_tensor_that_mlx_cannot_hold_is_named(folder, dtype, shape):
    header = json.dumps({"odd": {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]}}).encode()
    (folder / "weights.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match=f"weights.safetensors holds 'odd' as {dtype}"):
        artifact.load_lattice_artifact(folder)


def test_inspect(folder, capsys):
    file = folder / "weights.safetensors"
    weights = load_file(file)
    status, report = command(capsys, "inspect", folder)
    assert (status, report["valid"], len(report["op_counts"])) == (0, True, 31)
    assert report["weight_bytes"] == sum(array.nbytes for array in weights.values())
    assert {w["key"]: tuple(w["shape"]) for w in report["weights"]} == {
        key: array.shape for key, array in weights.items()
    }
    save_file(weights | {"head.bias": np.zeros(9, np.float32), "[red]": np.zeros(1)}, file)
    assert main(["inspect", str(folder)]) == 1
    shown = capsys.readouterr().out
    assert "invalid" in shown and "'head.bias' has shape (9,)" in shown and "[red]" in shown
    (folder / "graph.mlir").write_text("module {\n ?")
    status, report = command(capsys, "inspect", folder)
    assert status == 1 and "line 2, column 2" in report["diagnostics"][0]


def test_run_writes_physical_coordinates(tmp_path, capsys):
    x = cloud(stride=2)
    artifact.export_lattice_artifact(ops.sum_pool3d, x, tmp_path / "pool")
    inputs = {
        "x_coords": np.array(x.coords) * [1, 2, 2, 2],
        "x_features": np.array(x.feats, np.float64),
        "x_active": np.array([x.capacity]),
    }
    source, out = tmp_path / "in.safetensors", tmp_path / "result"
    save_file(inputs, source)
    assert command(capsys, "run", tmp_path / "pool", source, "--out", out)[0] == 0
    written, y = load_file(out), ops.sum_pool3d(x)
    np.testing.assert_array_equal(written["output.coords"], np.array(y.coords) * [1, 4, 4, 4])
    np.testing.assert_array_equal(written["output.features"], y.feats)
    assert written["output.active"].tolist() == [y.capacity]

    assert "overwrite" in command(capsys, "run", tmp_path / "pool", source, "--out", source)[1]
    del inputs["x_active"]
    save_file(inputs, source)
    status, message = command(capsys, "run", tmp_path / "pool", source, "--out", out, "--overwrite")
    assert status == 1 and "missing artifact input: x_active" in message


@pytest.mark.parametrize("bits", [None, 4])
def test_export_a_model_folder(bits, tmp_path, capsys):
    network = trained(MinkUNet(1, 2, planes=(8, 8), layers=1, stem_channels=8))
    if bits:
        mlx.nn.quantize(network, bits=bits, group_size=32)
    features = (segmentation.Feature("intensity"),)
    model, out = tmp_path / "model", tmp_path / "out"
    segmentation.save_model(segmentation.SegmentationModel(network, 0.1, features, (3, 5)), model)
    assert command(capsys, "export", model, "--out", out)[1]["classes"] == [3, 5]
    x = cloud(channels=1)
    np.testing.assert_allclose(artifact.load_lattice_program(out)(x).feats, network(x).feats, 1e-4)
    assert "overwrite" in command(capsys, "export", model, "--out", model)[1]
    assert "mlx-lattice export" in command(capsys, "inspect", model)[1]
    # Both kinds of folder hold a weights.safetensors.
    with pytest.raises(ValueError, match="overwrite an artifact"):
        segmentation.save_model(segmentation.load_model(model), out)
    with pytest.raises(ValueError, match="is a model folder"):
        artifact.export_lattice_artifact(network, x, model)
    assert "an artifact" in command(capsys, "quantize", model, "--out", out, "--overwrite")[1]
    if bits:
        assert "already quantised" in command(capsys, "quantize", model, "-o", out / "again")[1]
