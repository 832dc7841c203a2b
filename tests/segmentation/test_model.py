"""Networks, the model folder, and models that the first release stored."""

import json
import pickle
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, io, segmentation as seg

FIXTURES = Path(__file__).parents[1] / "fixtures/segmentation"


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_receptive_field_bounds_the_gradient(size):
    network = seg.build_network(size, 1, 2).apply(mx.abs).eval()
    line = np.zeros((320, 4), np.int32)
    line[:, 1] = np.arange(320)
    gradient = mx.grad(lambda f: network(SparseTensor(mx.array(line), f)).feats[144:160].sum())
    reached = np.flatnonzero(np.array(gradient(mx.ones((320, 1)))))
    assert 10 < max(144 - reached[0], reached[-1] - 159) <= network.receptive_radius


@pytest.mark.parametrize(("bits", "ratio", "loss"), [(8, 0.55, 0.005), (4, 0.35, 0.02)])
def test_quantised_model_is_smaller_and_scores_alike(
    trained, towns, cli, tmp_path, bits, ratio, loss
):
    report = cli("quantize", trained, "--bits", bits, "--out", tmp_path)
    assert report["quantized_bytes"] == seg.load_model(tmp_path).nbytes
    assert report["ratio"] < ratio
    before, after = (cli("evaluate", model, towns[2])["accuracy"] for model in (trained, tmp_path))
    assert after > before - loss


@pytest.mark.parametrize(("folder", "labelled"), [("model", "labelled"), ("model_2", "labelled_2")])
def test_a_stored_folder_still_gives_its_labels_also_once_saved_again(folder, labelled, tmp_path):
    cloud = io.read_points(FIXTURES / f"{labelled}.npz")
    seg.save_model(seg.load_model(FIXTURES / folder), tmp_path)
    for model in map(seg.load_model, (FIXTURES / folder, tmp_path)):
        np.testing.assert_array_equal(seg.predict(model, cloud), cloud.fields["label"])


def test_version_2_features_keep_their_values():
    patch = seg.load_model(FIXTURES / "model_2").scene(FIXTURES / "labelled_2.npz").read()
    stored = np.load(FIXTURES / "features_2.npy")
    found = patch.feats[np.argsort(patch.rows)][::8]
    assert np.mean(np.abs(found - stored) < 0.01) > 0.999


def test_a_version_1_model_sees_noise_as_before_and_segment_keeps_its_class(cli, tmp_path):
    cloud = io.read_points(FIXTURES / "labelled.npz")
    old = np.where(np.arange(len(cloud)) % 2, 7, 1)
    flagged = io.PointCloud(
        cloud.xyz, {"intensity": cloud.fields["intensity"], "classification": old}
    )
    io.write_points(tmp_path / "a.npz", flagged)
    cli("segment", FIXTURES / "model", tmp_path / "a.npz", "--out", tmp_path / "b.npz")
    written = io.read_points(tmp_path / "b.npz").fields["classification"]
    np.testing.assert_array_equal(written, np.where(old == 7, 7, cloud.fields["label"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"classes": [1]}, "distinct classes"),
        ({"features": 3}, "config"),
    ],
)
def test_bad_configuration_is_refused(tmp_path, change, message):
    config = shutil.copytree(FIXTURES / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        seg.load_model(config.parent)


def test_truncated_weights_are_refused(tmp_path):
    weights = shutil.copytree(FIXTURES / "model", tmp_path / "model") / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-40])
    with pytest.raises(ValueError, match=r"weights\.safetensors"):
        seg.load_model(weights.parent)


def test_an_unfinished_run_is_told_from_a_wrong_folder(trained, towns, refusal, tmp_path):
    shutil.copytree(trained / "checkpoint", tmp_path / "checkpoint")
    assert "--resume" in refusal("evaluate", tmp_path, towns[2])


def test_version_1_pickles_of_a_cloud_and_a_model_still_work(tmp_path):
    cloud, model, settings, classes = pickle.loads((FIXTURES / "version_1.pickle").read_bytes())
    np.testing.assert_array_equal(seg.predict(model, cloud), classes)
    assert settings == seg.TrainSettings(steps=7, class_weighting="sqrt") and len(set(classes)) > 1
    io.write_points(tmp_path / "a.npz", cloud)
    assert np.load(tmp_path / "a.npz")["rgb"][0].tolist() == [1000, 2000, 3000]
