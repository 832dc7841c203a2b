"""Training: its outputs, its options, and stopping and going on."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten

from mlx_lattice import io, segmentation as seg
from mlx_lattice.cli import main
from mlx_lattice.segmentation.data import sources
from tests.segmentation.samples import QUICK_FLAGS, quick, weights

FIXTURES = Path(__file__).parents[1] / "fixtures/segmentation"


def test_train_keeps_the_best_weights_and_reports(towns, cli, tmp_path):
    # A rate this high makes the scores jump about, so that the last is not the best.
    flags = [*QUICK_FLAGS[:-1], "--steps", 6, "--val-every", 1, "--lr", 0.3]
    report = cli("train", towns[0].parent, "--val", towns[2], "--out", tmp_path, *flags)
    log = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in log] == [1, 2, 3, 4, 5, 6]
    best = max(record["val_miou"] for record in log)
    assert log[report["best_step"] - 1]["val_miou"] == best == report["miou"]
    assert cli("evaluate", tmp_path, towns[2])["miou"] == best
    assert len(seg.Checkpoint.load(tmp_path / "checkpoint/state.safetensors").state["data"][0]) == 2
    for name in ("curves.png", "confusion.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    features = json.loads((tmp_path / "config.json").read_text())["features"]
    assert [feature["name"] for feature in features] == ["ones", "height", "intensity"]


def test_merged_and_ignored_classes_carry_over_to_scoring(towns, cli, tmp_path):
    flags = ["--class-map", "3=1,4:1", "--ignore-label", 2, "--features", "z", "--steps", 1]
    report = cli("train", towns[0], "--out", tmp_path, *QUICK_FLAGS, *flags)
    assert (report["classes"], report["features"]) == ([0, 1], ["z"])
    counts = np.bincount(io.read_points(towns[1]).fields["classification"])
    rows = np.sum(cli("evaluate", tmp_path, towns[1])["confusion"]["matrix"], axis=1)
    assert rows.tolist() == [counts[0], counts[[1, 3, 4]].sum()]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("class_map", "classes"), [({}, 5), ({4: 3}, 4)])
def test_fine_tuning_starts_from_the_model(trained, towns, tmp_path, class_map, classes, packed):
    base = seg.load_model(trained)
    base = seg.quantize_model(base, bits=8) if packed else base
    seg.save_model(base, tmp_path / "base")
    settings = seg.TrainSettings(
        init=tmp_path / "base", class_map=class_map, steps=1, learning_rate=1e-7, crop_voxels=300
    )
    model = seg.train(towns[2], tmp_path / "tuned", settings, plots=False).model
    assert (len(model.classes), model.features, model.voxel_size) == (classes, base.features, 0.6)
    before, after = weights(tmp_path / "base"), weights(tmp_path / "tuned")
    for name, values in before.items():
        if "head." in name and class_map:
            assert len(after[name]) == classes
        elif "running" not in name:
            np.testing.assert_allclose(after[name], values, atol=1e-5)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_gradients_follow_float32(trained, towns, dtype):
    model = seg.load_model(trained)
    batch = seg.CropSampler([model.scene(towns[0])], model.classes, crop_voxels=300)(0)

    def gradient(**options):
        result = seg.loss_and_gradients(model.network, batch, **options)
        return np.concatenate([np.ravel(g) for _, g in tree_flatten(result.gradients)])

    exact = gradient()
    error = np.linalg.norm(gradient(dtype=dtype, loss_scale=1024) - exact) / np.linalg.norm(exact)
    assert 0 < error < 0.15


def test_overflow_skips_the_step_and_lowers_the_scale(towns, tmp_path, monkeypatch):
    monkeypatch.setattr(seg.LossScale.__init__, "__defaults__", (2.0**40, 0))
    result = seg.train(towns[0], tmp_path, quick(dtype="float16"), plots=False)
    assert [record["loss_scale"] for record in result.history] == [2.0**39, 2.0**38]
    assert all(np.isfinite(values).all() for values in weights(tmp_path).values())


def test_resume_after_ctrl_c_sigterm_and_a_kill_gives_the_unbroken_weights(towns, cli, tmp_path):
    flags = [towns[0], "--val", towns[1], *QUICK_FLAGS, "--steps", 30, "--val-every", 12]
    flags += ["--batch-size", 1, "--seed", 3, "--dtype", "float16", "--checkpoint-every", 4]
    cli("train", *flags, "--out", tmp_path / "whole")
    broken = tmp_path / "broken"
    command = [sys.executable, "-m", "mlx_lattice", "train", *flags, "--out", broken, "--resume"]
    (scratch := tmp_path / "scratch").mkdir()
    for stop, steps in ((signal.SIGINT, 2), (signal.SIGTERM, 9), (signal.SIGKILL, 17)):
        process = subprocess.Popen(
            list(map(str, command)),
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(scratch)},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        log = broken / "metrics.jsonl"
        while process.poll() is None and not (
            log.exists() and log.read_text().count("\n") >= steps
        ):
            time.sleep(0.005)
        process.send_signal(stop)
        complaint = process.communicate(timeout=120)[1]
        assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop), complaint
        assert ("--resume" in complaint) == (stop != signal.SIGKILL)
        assert not any(scratch.iterdir())
    cli("train", towns[0], "--val", towns[1], "--out", broken, "--resume", "--no-plots")
    np.testing.assert_equal(weights(broken), weights(tmp_path / "whole"))
    for name in ("metrics.jsonl", "config.json"):
        assert (broken / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_a_run_is_not_replaced_or_changed_by_accident(trained, towns, refusal):
    assert "--overwrite" in refusal("train", *towns[:2], "--out", trained)
    assert "seed" in refusal("train", *towns[:2], "--out", trained, "--resume", "--seed", 9)
    with pytest.raises(ValueError, match="other files"):
        seg.train(towns[1:], trained, resume=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label-field", "kind"], "no field 'kind'"),
        (["--features", "rgb"], "no field 'rgb'"),
        (["--features", "classification"], "holds the labels"),
        (["--voxel-size", "0"], "voxel size"),
        (["--class-map", "3"], "3=5"),
        (["--ignore-label", "car"], "whole numbers"),
        (["--ignore-label", "0,1,2,3"], "only class 4"),
        (["--val", "absent.laz"], "absent.laz"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(towns, refusal, tmp_path, flags, message):
    assert message in refusal("train", towns[0], "--out", tmp_path / "model", *flags)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("version", ["", "_2"])
def test_a_stored_checkpoint_resumes_and_a_later_one_is_refused(tmp_path, version):
    (tmp_path / "checkpoint").mkdir()
    path = tmp_path / "checkpoint/state.safetensors"
    stored = seg.Checkpoint.load(shutil.copy(FIXTURES / f"checkpoint{version}.safetensors", path))
    result = seg.train(FIXTURES / f"labelled{version}.npz", tmp_path, resume=True, plots=False)
    assert result.history[0] == stored.state["history"][0]
    assert [record["step"] for record in result.history] == [1, 2]
    header = json.dumps({"format": "mlx-lattice training checkpoint", "version": 3})
    mx.save_safetensors(
        str(tmp_path / "new.safetensors"), {"a": mx.ones(1)}, {"checkpoint": header}
    )
    with pytest.raises(ValueError, match="version 3"):
        seg.Checkpoint.load(tmp_path / "new.safetensors")


def test_demo_draws_over_its_own_picture_and_no_other(capsys, refusal, tmp_path, monkeypatch):
    town = seg.generate_scene(size=20, density=3)
    monkeypatch.setattr(seg, "generate_scene", lambda *_, **__: town)
    seg.plot_segmentation(tmp_path / "other.png", town.xyz, town.fields["label"], views=["side"])
    assert "--overwrite" in refusal("demo", "--out", tmp_path / "other.png")
    assert main(["demo", "--steps", "1", "--out", str(tmp_path / "demo.png")]) == 0
    assert main(["demo", "--steps", "2", "--out", str(tmp_path / "demo.png")]) == 0
    output = capsys.readouterr()
    assert "accuracy 0." in output.out and "Training" in output.err
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_default_settings_reach_the_targets_on_real_lidar(shared, cli, tmp_path):
    data = shared / "data/labelled"
    cli("train", data / "train.laz", "--out", tmp_path / "model")
    report = cli("segment", tmp_path / "model", data / "test.laz", "--out", tmp_path / "out.laz")
    assert report["accuracy"] >= 0.975 and report["miou"] >= 0.93
    for bits, loss in ((8, 0.005), (4, 0.02)):
        cli("quantize", tmp_path / "model", "--bits", bits, "--out", tmp_path / f"{bits}")
        packed = cli("evaluate", tmp_path / f"{bits}", data / "test.laz")
        assert packed["accuracy"] >= report["accuracy"] - loss


def test_normals_renumbered_classes_and_a_stray_validation_file(capsys, tmp_path):
    town = seg.generate_scene(0, size=15, density=3)
    fields = dict(zip(("nx", "ny", "nz"), np.sin(town.xyz.T), strict=True))
    fields["classification"] = town.fields["label"] % 3 + 2
    for name, factor in (("a.ply", 1), ("b.ply", 0)):
        intensity = town.fields["intensity"] * float(factor)
        io.write_points(tmp_path / name, town.xyz, {**fields, "intensity": intensity})
    out = tmp_path / "model"
    out.mkdir()
    (out / "curves.png").write_text("of someone else")
    files = (tmp_path / "a.ply", "--val", tmp_path / "b.ply", "--out", out)
    options = ("--steps", 1, "--features", "Normals,Intensity", "--class-map", "3,4=0")
    assert main(["train", *map(str, (*files, *options)), *QUICK_FLAGS]) == 0
    model = seg.load_model(out)
    assert [feature.name for feature in model.features] == ["nx", "ny", "nz", "intensity"]
    assert (model.classes, model.names) == ((0, 2), {2: "ground"})
    assert "b.ply: it has no varying 'intensity'" in capsys.readouterr().err
    assert (out / "curves.png").read_text() == "of someone else"


def test_files_are_read_twice_into_one_scratch_file_and_cropped_ahead(towns, tmp_path, monkeypatch):
    def threads_calling(owner, name):
        threads, function = [], getattr(owner, name)
        spy = lambda *a, **k: threads.append(threading.current_thread()) or function(*a, **k)  # noqa: E731
        monkeypatch.setattr(owner, name, spy)
        return threads

    opened = threads_calling(sources, "iter_points")
    scratch = threads_calling(tempfile, "TemporaryFile")
    loaders = threads_calling(seg.CropSampler, "__call__")
    seg.train(towns, tmp_path, quick(crop_voxels=300), plots=False)
    assert (len(opened), len(scratch), len(loaders)) == (2 * len(towns), 1, 2)
    assert threading.current_thread() not in loaders
