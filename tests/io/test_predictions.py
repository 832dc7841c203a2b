"""Labelled copies keep all of their source but its classes."""

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr

from mlx_lattice import io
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


@pytest.mark.parametrize("suffix", [".las", ".ply", ".pcd"])
def test_a_field_name_that_the_format_cannot_hold_is_found_beforehand(tmp_path, suffix):
    io.write_points(tmp_path / f"a{suffix}", make_cloud())
    with pytest.raises(ValueError, match="Cannot write"):
        io.check_predictions(
            tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", [1], field="long name " * 4
        )
