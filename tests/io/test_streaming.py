"""Large files are read and copied a piece at a time."""

import gc
import shutil
import tracemalloc
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pytest

from mlx_lattice import io
from mlx_lattice.io import lines, pieces
from mlx_lattice.io.formats import las
from mlx_lattice.io.formats.text import _survey
from tests.io.samples import make_las, peak_bytes

COUNT = 40_000
XYZ = np.random.default_rng(0).integers(0, 10**6, (COUNT, 3)) / 64


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", 500)
    monkeypatch.setattr(lines, "_BLOCK", 8000)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for suffix in (".las", ".laz", ".ply", ".pcd", ".npy", ".csv"):
        io.write_points(folder / f"a{suffix}", XYZ)
    rows = (folder / "a.csv").read_text().partition("\n")[2].replace(",", " ")
    axes = "".join(f"property double {axis}\n" for axis in "xyz")
    faces = "element face 1\nproperty list uchar int vertex_indices\n"
    header = f"ply\nformat ascii 1.0\nelement vertex {COUNT}\n{axes}{faces}end_header\n"
    (folder / "mesh.ply").write_text(header + rows + "3 0 1 2\n")
    (folder / "text.ply").write_text(header.replace(faces, "") + rows)
    return folder


def test_a_piece_does_not_keep_its_whole_file_in_memory(tmp_path):
    vertices = np.zeros(3000, [(axis, "f8") for axis in "xyz"])
    element = plyfile.PlyElement.describe(vertices, "vertex")
    plyfile.PlyData([element], text=True).write(tmp_path / "a.ply")
    tracemalloc.start()
    piece = next(io.iter_points(tmp_path / "a.ply", 10))
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert len(piece) == 10 and held < vertices.nbytes / 2


@pytest.mark.parametrize(
    ("source", "out"),
    [
        *((name, name) for name in ("a.las", "a.laz", "a.ply", "a.pcd", "a.npy", "a.csv")),
        *((name, name) for name in ("text.ply", "mesh.ply")),
        ("a.csv", "a.laz"),
        ("a.laz", "a.ply"),
    ],
)
def test_reading_and_labelling_need_little_memory(files, tmp_path, small_pieces, source, out):
    source, out, labels = files / source, tmp_path / out, np.arange(COUNT, dtype="u1") % 31
    io.check_predictions(source, out, [0, 30], field="prediction")  # Imports what it needs.
    source = Path(shutil.copy(source, tmp_path / f"unseen{source.suffix}"))

    def work():
        assert sum(map(len, io.iter_points(source, 700))) == COUNT
        io.write_predictions(source, out, labels, field="prediction")

    assert peak_bytes(work) < XYZ.nbytes * 0.75
    copy = io.read_points(out)
    np.testing.assert_allclose(copy.xyz, XYZ, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(copy.fields["prediction"], labels)


def test_what_the_last_rows_show_holds_for_the_first_piece(tmp_path, small_pieces):
    rows = ["1.5,2,3,7,8,10,20,30"] * 3000 + ["1.5,2.5,3,7.5,oak,10,20,65535"]
    (tmp_path / "a.csv").write_text("\n".join(["x,y,z,intensity,kind,r,g,b", *rows]))
    first, whole = next(io.iter_points(tmp_path / "a.csv", 5)), io.read_points(tmp_path / "a.csv")
    assert first.fields["intensity"].dtype == np.float64
    assert first.fields["kind"].tolist() == ["8"] * 5
    assert first.fields["rgb"].tolist() == whole.fields["rgb"][:5].tolist() == [[0, 0, 0]] * 5
    assert whole.xyz[-1].tolist() == [1.5, 2.5, 3]


def test_a_dark_piece_keeps_its_16_bit_colour_in_a_copy(tmp_path, small_pieces):
    data = laspy.read(make_las(tmp_path / "a.las", 1200))
    data.red[:600] = data.green[:600] = data.blue[:600] = 200
    data.write(tmp_path / "a.las")
    io.write_predictions(tmp_path / "a.las", tmp_path / "b.ply", np.zeros(1200, int))
    np.testing.assert_array_equal(
        plyfile.PlyData.read(tmp_path / "b.ply")["vertex"]["red"], data.red
    )


@pytest.mark.parametrize(
    ("name", "module", "step"), [("a.las", las, "read_points"), ("a.csv", _survey, "data_blocks")]
)
def test_a_large_file_is_surveyed_once_for_each_of_its_states(
    tmp_path, monkeypatch, name, module, step
):
    path, passes, original = tmp_path / name, [], getattr(module, step)
    monkeypatch.setattr(module, step, lambda *a: passes.append(1) or original(*a))
    counts = []
    for grey in (100, None, 200):
        if grey:
            io.write_points(path, XYZ, {"rgb": np.full((COUNT, 3), grey)})
        passes.clear()
        shade = next(io.iter_points(path, 10)).fields["rgb"][0, 0]
        counts.append(len(passes))
    assert counts[0] == counts[1] + 1 == counts[2] and shade == 200
