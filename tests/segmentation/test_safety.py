"""No command loses a file, and no damaged model runs."""

import argparse
import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, artifact, io, segmentation as seg
from mlx_lattice._util.folders import locked
from mlx_lattice.cli import build_parser, main
from mlx_lattice.segmentation.inference import labeller
from tests.segmentation.samples import QUICK_FLAGS, quick

FIXTURES = Path(__file__).parents[1] / "fixtures/segmentation"
WEIGHTS = "weights.safetensors"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def here(trained, towns, tmp_path, monkeypatch):
    """A working folder with a model and a small cloud."""
    monkeypatch.chdir(tmp_path)
    seg.save_model(seg.load_model(trained), "model")
    io.write_points("in.laz", io.read_points(towns[2]).select(slice(None, None, 8)))
    io.write_points("in.ply", io.read_points("in.laz").xyz % 50)
    return tmp_path


TRAIN = f"train in.laz --out out {' '.join(QUICK_FLAGS[:-1])} --steps 1"


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        ("segment model in.laz --out other.laz", "other.laz"),
        ("segment model in.laz --out out", "out/in.laz"),
        ("segment model in.laz --out other.laz --plot", "other.png"),
        ("segment model in.ply --out other.bin", "other.label"),
        ("evaluate model in.laz --plot a.png", "a.png"),
        ("evaluate model in.laz --error-map out", "out/in.laz.png"),
        ("quantize model --out out", f"out/{WEIGHTS}"),
        ("quantize model --out out", "out/config.json"),
        ("export model --out out", f"out/{WEIGHTS}"),
        (f"{TRAIN} --no-plots", f"out/{WEIGHTS}"),
        (f"{TRAIN} --no-plots --resume", "out/metrics.jsonl"),
        (TRAIN, "out/curves.png"),
    ],
)
def test_a_file_is_replaced_only_when_asked_and_through_a_link(here, cli, refusal, command, victim):
    precious, victim = here / "elsewhere/precious", Path(victim)
    for path in (precious, victim):
        path.parent.mkdir(exist_ok=True)
    precious.write_text("someone's work")
    victim.symlink_to(precious)
    before = contents(here)
    assert "--overwrite" in refusal(*command.split())
    assert contents(here) == before
    cli(*command.split(), "--overwrite")
    assert victim.is_symlink() and precious.read_bytes() != b"someone's work"


def test_every_command_that_writes_takes_overwrite():
    action = next(a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    options = {name: parser._option_string_actions for name, parser in action.choices.items()}
    writers = [name for name in options if {"--out", "--plot", "--report"} & options[name].keys()]
    assert len(writers) >= 9
    assert [name for name in writers if "--overwrite" not in options[name]] == []


def test_no_artifact_is_saved_over_a_model(here):
    with pytest.raises(ValueError, match="model folder"):
        artifact.save_lattice_artifact("model", "", {})
    seg.load_model("model")


def rewrite(path, change):
    arrays, metadata = mx.load(str(path), return_metadata=True)
    mx.eval(arrays)
    with path.open("wb") as file:
        mx.save_safetensors(file, {k: change(k, v) for k, v in arrays.items()}, metadata)


@pytest.mark.parametrize("name", ["model", "model_2"])
@pytest.mark.parametrize(
    "change",
    [
        lambda k, v: v * 0,
        lambda k, v: v + np.inf if k == "head.bias" else v,
        lambda k, v: v * np.nan,
    ],
)
def test_damaged_weights_are_refused_in_every_version(refusal, tmp_path, name, change):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "model")
    rewrite(folder / WEIGHTS, change)
    assert WEIGHTS in refusal("export", folder, "--out", tmp_path / "out")


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint_2"])
@pytest.mark.parametrize("factor", [0, np.nan])
def test_a_damaged_checkpoint_is_refused_in_every_version(tmp_path, name, factor):
    path = shutil.copy(FIXTURES / f"{name}.safetensors", tmp_path / "state.safetensors")
    rewrite(path, lambda key, values: values * factor if key.startswith("weights") else values)
    with pytest.raises(ValueError, match=r"state\.safetensors"):
        seg.Checkpoint.load(path)


def test_weights_belong_to_one_configuration(here):
    config = Path("model/config.json")
    settings = json.loads(config.read_text())
    config.write_text(json.dumps(settings | {"class_names": list("abcde")}, sort_keys=True))
    assert seg.load_model("model").names[0] == "a"
    for change in ({"voxel_size": 0.7}, {"classes": [4, 3, 2, 1, 0]}, {"version": 1}):
        config.write_text(json.dumps(settings | change))
        with pytest.raises(ValueError, match="checksum"):
            seg.load_model("model")
    config.write_text(json.dumps(settings))
    rewrite(Path("model", WEIGHTS), lambda key, values: values + 1e-3 * (key == "head.bias"))
    with pytest.raises(ValueError, match="checksum"):
        seg.load_model("model")


def test_a_network_of_nan_is_neither_saved_nor_exported(here):
    model, before = seg.load_model("model"), contents(here)
    model.network.head.weight *= np.nan
    with pytest.raises(ValueError, match="not all finite"):
        seg.save_model(model, "model")
    coords = mx.array(np.argwhere(np.ones((1, 3, 3, 3))), mx.int32)
    x = SparseTensor(coords, mx.ones((27, model.in_channels)))
    with pytest.raises(ValueError, match="NaN"):
        artifact.export_lattice_artifact(model.network, x, "out")
    assert contents(here) == before


def test_a_folder_has_one_writer_at_a_time(here, refusal, monkeypatch):
    with locked("out"):
        assert "Another run" in refusal(*TRAIN.split(), "--overwrite")
        assert "Another run" in refusal("quantize", "model", "--out", "out")
    attempts, load = [], seg.CropSampler.__call__

    def intrude(sampler, step):
        with pytest.raises(ValueError, match="Another run") as attempt:
            seg.save_model(seg.load_model("model"), "out")
        attempts.append(attempt)
        return load(sampler, step)

    monkeypatch.setattr(seg.CropSampler, "__call__", intrude)
    seg.train("in.laz", "out", quick(crop_voxels=200), plots=False)
    assert len(attempts) == 2


def test_sigterm_while_writing_leaves_nothing(here, monkeypatch, capsys):
    before, handler = contents(here), signal.getsignal(signal.SIGTERM)
    write = labeller.write_predictions

    def terminated(*arguments, **options):
        monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
        return write(*arguments, **options)

    monkeypatch.setattr(labeller, "write_predictions", terminated)
    assert main(["segment", "model", "in.laz", "--out", "out.laz"]) == 143
    assert "interrupted" in capsys.readouterr().err
    assert contents(here) == before and signal.getsignal(signal.SIGTERM) == handler


@contextmanager
def room_for(size):
    """Writes fail past this size of file, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("command", "size", "named"),
    [
        ("quantize model --out out", 50_000, WEIGHTS),
        ("export model --out out", 50_000, WEIGHTS),
        (f"{TRAIN} --no-plots", 500_000, "state.safetensors"),
        ("segment model in.laz --out out.laz", 20_000, "TMPDIR"),
    ],
)
def test_a_full_disk_is_named_and_the_old_files_stay(here, cli, capsys, command, size, named):
    cli(*command.split())
    before = contents(here)
    with room_for(size):
        status = main([*command.split(), "--overwrite"])
    assert status == 1 and named in capsys.readouterr().err.splitlines()[-1]
    assert contents(here) == before


@pytest.mark.parametrize("suffix", [".laz", ".las", ".ply", ".pcd", ".npy", ".npz", ".csv", ".bin"])
def test_a_full_disk_never_truncates_a_cloud(tmp_path, rng, suffix):
    path = tmp_path / f"a{suffix}"
    io.write_points(path, rng.random((3000, 3)).astype(np.float32))
    before = contents(tmp_path)
    with room_for(path.stat().st_size - 50), pytest.raises((OSError, ValueError), match=path.name):
        io.write_points(path, io.read_points(path))
    assert contents(tmp_path) == before
