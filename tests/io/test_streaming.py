"""Large files are read and copied a piece at a time."""

import gc
import tracemalloc

import laspy
import numpy as np
import plyfile
import pytest

from mlx_lattice import io
from mlx_lattice.io.formats import las
from tests.io.samples import make_las, peak_bytes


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


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".npy"])
def test_reading_in_pieces_needs_little_memory(tmp_path, suffix):
    xyz, path = np.random.default_rng(0).random((300_000, 3)), tmp_path / f"a{suffix}"
    io.write_points(path, xyz)
    assert peak_bytes(lambda: sum(map(len, io.iter_points(path, 3000)))) < xyz.nbytes / 2


@pytest.mark.parametrize("field", ["classification", "prediction"])
def test_a_labelled_copy_of_las_needs_little_memory(tmp_path, monkeypatch, field):
    source, out = make_las(tmp_path / "a.las", 100_000), tmp_path / "b.las"
    labels = np.arange(100_000) % 31
    monkeypatch.setattr(las, "_CHUNK", 3000)
    peak = peak_bytes(lambda: io.write_predictions(source, out, labels, field=field))
    assert peak < source.stat().st_size / 4
    np.testing.assert_array_equal(laspy.read(out)[field], labels)


def test_the_range_of_las_colour_is_sought_once_for_each_state_of_a_file(tmp_path, monkeypatch):
    path, passes, chunks = make_las(tmp_path / "a.las"), [], laspy.LasReader.chunk_iterator
    monkeypatch.setattr(
        laspy.LasReader, "chunk_iterator", lambda *a: passes.append(1) or chunks(*a)
    )
    io.read_points(path)
    io.read_points(path)
    assert len(passes) == 1
    data = laspy.read(path)[:30]
    data.red = data.green = data.blue = np.full(30, 200)
    data.write(path)
    assert (io.read_points(path).fields["rgb"] == 200).all()
