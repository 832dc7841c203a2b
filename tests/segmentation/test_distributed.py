"""Two processes on loopback, started by mlx.launch with the ring backend."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlx_lattice import io, segmentation as seg
from tests.segmentation.samples import quick


def two_free_ports():
    """The first of two consecutive ports that nothing on this machine is using."""
    while True:
        with socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", 0))
            port = first.getsockname()[1]
            try:
                second.bind(("127.0.0.1", port + 1))
            except (OSError, OverflowError):
                continue
            return port


@pytest.fixture(scope="module")
def launched(trained, towns, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    io.write_points(folder / "wide.ply", seg.generate_scene(5, size=80, density=1))
    launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", 2]
    launch += ["--hosts", "127.0.0.1", "--starting-port", two_free_ports()]
    launch += ["--env", "MLX_LATTICE_NUM_THREADS=1", "--", sys.executable]
    command = [*launch, Path(__file__).with_name("rank.py"), folder, trained, *towns]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    for rank in (0, 1):
        report = folder / f"statuses-{rank}.json"
        assert report.exists() and json.loads(report.read_text()) == [0] * 4, done.stderr
    return folder


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("case", ["uneven", "empty"])
def test_gradients_are_those_of_the_joined_batch(launched, case, rank):
    joined, shared = (np.load(launched / f"{case}-{who}.npz") for who in ("joined", rank))
    assert shared.files == joined.files
    for name in joined.files:
        np.testing.assert_allclose(shared[name], joined[name], 1e-3, 2e-5, err_msg=name)


def test_training_equals_one_process_with_the_whole_batch(launched, towns, tmp_path):
    alone = seg.train(towns[0], tmp_path, quick(crop_voxels=400), val=towns[1], plots=False)
    lines = (launched / "rank0/model/metrics.jsonl").read_text().splitlines()
    for line, record in zip(lines, alone.history, strict=True):
        assert json.loads(line) == pytest.approx(record, rel=2e-2)
    assert not (launched / "rank1/model").exists()


def test_files_and_tiles_are_shared_out(launched, trained):
    written = [sorted(p.name for p in (launched / f"rank{r}/files").iterdir()) for r in (0, 1)]
    assert written == [["0.laz", "2.laz"], ["1.laz"]]
    model = seg.load_model(trained)
    assert len(seg.Tiling().plan(model, model.scene(launched / "wide.ply"), at_least=2)) == 2
    labels = io.read_points(launched / "rank0/tiles.ply").fields["label"]
    np.testing.assert_array_equal(labels, seg.predict(model, launched / "wide.ply"))
    assert not (launched / "rank1/tiles.ply").exists()
