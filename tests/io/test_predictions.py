"""Labelled copies keep all of their source but its classes."""

import pickle
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr

from mlx_lattice import io
from mlx_lattice.io import pieces
from tests.io.samples import FEET, make_cloud, make_las


@pytest.mark.parametrize("field", [None, "prediction"])
def test_las_predictions_change_one_field(tmp_path, field):
    source = make_las(tmp_path / "a.las", vlrs=[WktCoordinateSystemVlr(FEET)])
    labels = np.arange(60) % 31
    io.write_predictions(source, tmp_path / "b.laz", labels, field=field)
    before, after = laspy.read(source), laspy.read(tmp_path / "b.laz")
    assert after.header.are_points_compressed
    assert after.vlrs[0].string == FEET
    np.testing.assert_array_equal(after.xyz, before.xyz)
    np.testing.assert_array_equal(after[field or "classification"], labels)
    for name in set(before.point_format.dimension_names) - {field or "classification"}:
        np.testing.assert_array_equal(after[name], before[name])


def test_class_that_the_format_cannot_hold_is_refused(tmp_path):
    source = make_las(tmp_path / "a.las")
    with pytest.raises(ValueError, match="0 to 31, not class 40"):
        io.check_predictions(source, tmp_path / "b.las", [1, 40])
    with pytest.raises(ValueError, match="not class -1"):
        io.check_predictions(source, tmp_path / "b.label", [-1, 4])
    with pytest.raises(ValueError, match="cannot hold return_number"):
        io.check_predictions(source, tmp_path / "b.bin", [1, 4])
    assert io.write_predictions(source, tmp_path / "b.ply", np.full(60, 400)) == "classification"


def test_predictions_never_replace_the_input(tmp_path):
    source = make_las(tmp_path / "a.las")
    (tmp_path / "link.las").symlink_to(source)
    for path in (source, tmp_path / "link.las"):
        with pytest.raises(ValueError, match="overwrite the input"):
            io.write_predictions(source, path, np.zeros(60, int))


def test_organised_pcd_keeps_its_empty_rows(tmp_path):
    header = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 2\nHEIGHT 2\nDATA ascii\n"
    (tmp_path / "a.pcd").write_text(header + "1 2 3\nnan nan nan\n4\t5  6\n7 8 9\n")
    assert io.read_points(tmp_path / "a.pcd").dropped == 1
    io.write_predictions(tmp_path / "a.pcd", tmp_path / "b.pcd", np.array([5, 6, 7]))
    written = pypcd4.PointCloud.from_path(tmp_path / "b.pcd")
    assert written.metadata.height == 2
    assert written.pc_data["label"].tolist() == [5, -1, 6, 7]


def test_ply_predictions_keep_faces(tmp_path):
    vertex = np.zeros(3, [(name, "f4") for name in "xyz"])
    face = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = [plyfile.PlyElement.describe(v, k) for k, v in (("vertex", vertex), ("face", face))]
    plyfile.PlyData(elements).write(tmp_path / "a.ply")
    io.write_predictions(tmp_path / "a.ply", tmp_path / "b.ply", np.array([1, 2, 3]))
    written = plyfile.PlyData.read(tmp_path / "b.ply")
    assert written["face"]["vertex_indices"][0].tolist() == [0, 1, 2]
    assert written["vertex"]["x"].dtype == np.float32


def test_predictions_go_into_a_field_under_any_spelling_but_never_into_an_axis(tmp_path):
    source, out = tmp_path / "a.csv", tmp_path / "b.csv"
    source.write_text("X,Y,Elevation,Tree Kind\n1,2,3,4\n")
    io.write_predictions(source, out, [9], field="Tree_kind")
    assert out.read_text() == "x,y,elevation,tree kind\n1,2,3,9\n"
    with pytest.raises(ValueError, match="coordinates"):
        io.write_predictions(source, out, [9], field="elevation")
    source.write_text("X,Y,H\n1,2,3\n")
    with pytest.raises(ValueError, match="read as a coordinate"):
        io.check_predictions(source, out, [9], field="height")


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd"])
def test_a_field_name_that_the_format_cannot_hold_is_found_beforehand(tmp_path, suffix):
    io.write_points(tmp_path / f"a{suffix}", make_cloud())
    with pytest.raises(ValueError, match="Cannot write"):
        io.check_predictions(
            tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", [1], field="long name " * 4
        )


ODD_FIELDS = {
    "plain": [1, 2],
    "classification": [1, 300],
    "intensity": [1, 0.5],
    "return_number": [1, -1],
    "gps_time": [1, 2**62 + 1],
    "label": [1, np.nan],
    "instance": [1, -1],
    "note": ["1", "oak"],
    "two words": [1, 2],
    "höhe": [1, 2],
    "X": [1, 2],
    "wide": [[1, 2, 3, 4]] * 2,
    "x": [1, 5e6 + 0.01],
}


@pytest.mark.parametrize("name", ODD_FIELDS)
@pytest.mark.parametrize(
    "out", [".laz", ".ply", ".pcd", ".bin", ".npy", ".npz", ".csv", ".pts", ".label"]
)
def test_what_passes_the_check_is_written_whole(tmp_path, monkeypatch, name, out):
    """The odd value is in the last row, far from the piece that a quick look would see."""
    monkeypatch.setattr(pieces, "PIECE", 400)
    xyz, values = (
        np.random.default_rng(0).random((1100, 3), "f4") * [40, 40, 3],
        np.array(ODD_FIELDS[name]),
    )
    values = values.repeat([1099, 1], axis=0)
    source, out, labels = tmp_path / "a.npz", tmp_path / f"b{out}", np.arange(1100) % 40
    arrays = {"x": xyz[:, 0], "y": xyz[:, 1], "z": xyz[:, 2], name: values}
    np.savez(source, **arrays)
    try:
        io.check_predictions(source, out, range(40), field="new")
    except ValueError as refusal:
        with pytest.raises(ValueError) as failure:
            io.write_predictions(source, out, labels, field="new")
        assert str(failure.value) == str(refusal)
        assert sorted(tmp_path.iterdir()) == [source]
        return
    field = io.write_predictions(source, out, labels, field="new")
    if out.suffix == ".label":
        np.testing.assert_array_equal(io.read_labels(out), labels)
        return
    before, after = io.read_points(source), io.read_points(out)
    np.testing.assert_allclose(after.xyz, before.xyz, rtol=1e-8, atol=1e-5)
    for key, values in {**before.fields, field: labels}.items():
        is_renamed = key == "X" and out.suffix in (".csv", ".pts")
        np.testing.assert_array_equal(after.fields["x_4" if is_renamed else key], values)


@pytest.mark.parametrize("suffix", [".laz", ".ply", ".pcd", ".npz", ".csv"])
def test_further_fields_and_the_wrong_number_of_labels(tmp_path, suffix):
    source, out = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    io.write_points(source, make_cloud(), {"sure": np.zeros(50, "u1")})
    for count in (49, 51):
        with pytest.raises(ValueError, match=f"{count} labels for 50 points"):
            io.write_predictions(source, out, np.ones(count, int))
    fields = {"sure": np.linspace(0, 1, 50, dtype="f4"), "more": np.arange(50)}
    io.check_predictions(source, out, [1], fields=fields)
    io.write_predictions(source, out, np.ones(50, int), fields=fields)
    for name, values in fields.items():
        np.testing.assert_array_equal(io.read_points(out).fields[name], values)


def test_clouds_that_the_first_release_pickled_keep_their_headers(tmp_path):
    survey, mesh = pickle.loads(
        (Path(__file__).parents[1] / "fixtures/pickles/clouds_1.pickle").read_bytes()
    )
    io.write_points(tmp_path / "a.laz", survey)
    data = laspy.read(tmp_path / "a.laz")
    assert (data.vlrs[0].string, data.header.scales.tolist()) == (FEET, [0.01, 0.01, 0.001])
    np.testing.assert_array_equal(data.xyz, survey.xyz)
    io.write_points(tmp_path / "a.ply", mesh)
    assert plyfile.PlyData.read(tmp_path / "a.ply")["face"]["vertex_indices"][0].tolist() == [
        0,
        1,
        2,
    ]
