"""The commands on files that do not name their columns, or that are only read."""

import numpy as np

from mlx_lattice import io, segmentation as seg
from mlx_lattice.cli import main

COLUMNS = "classification,y,x,z,intensity"


def test_every_command_takes_columns(trained, towns, cli, refusal, tmp_path):
    cloud = io.read_points(towns[2])
    x, y, z = cloud.xyz.T
    rows = np.column_stack([cloud.fields["classification"], y, x, z, cloud.fields["intensity"]])
    np.save(scan := tmp_path / "scan.npy", rows)
    option, expected = ("--columns", COLUMNS), cli("evaluate", trained, towns[2])["confusion"]
    assert cli("info", scan, *option)["bounds"] == cli("info", towns[2])["bounds"]
    assert cli("evaluate", trained, scan, *option)["confusion"] == expected
    assert (
        cli("segment", trained, scan, "--out", tmp_path / "out.ply", *option)["confusion"]
        == expected
    )
    copy = io.read_points(tmp_path / "out.ply")
    np.testing.assert_array_equal(copy.xyz, cloud.xyz)
    predicted = seg.predict(seg.load_model(trained), str(scan), columns=COLUMNS)
    np.testing.assert_array_equal(copy.fields["classification"], predicted)
    quick = ("--steps", 1, "--model-size", "tiny", "--voxel-size", 1, "--no-plots")
    report = cli("train", towns[2], "--val", scan, "--out", tmp_path / "model", *quick, *option)
    assert np.sum(report["confusion"]["matrix"]) == np.sum(expected["matrix"])
    assert "--columns is for" in refusal("evaluate", trained, towns[2], *option)


def test_a_format_that_is_only_read_gets_a_laz_copy(trained, cli, refusal, tmp_path):
    pose = "0 0 0\n1 0 0\n0 1 0\n0 0 1\n1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"
    (scan := tmp_path / "a.ptx").write_text(f"1\n2\n{pose}1 2 3 0.5\n0 0 0 0.5\n")
    assert "only read" in refusal("segment", trained, scan, "--out", tmp_path / "b.ptx")
    cli("segment", trained, scan, "--out", tmp_path / "out")
    assert io.read_points(tmp_path / "out/a.ptx.laz").xyz.tolist() == [[1, 2, 3]]


def test_a_name_that_is_not_utf_8_is_printed(tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(b"x,y,z,h\xf6he\n1,2,3,4\n")
    assert main(["info", str(tmp_path / "a.csv")]) == 0
    assert r"h\udcf6he" in capsys.readouterr().out


def test_a_las_copy_is_scored_by_its_predictions_and_not_by_the_truth_that_it_keeps(cli, tmp_path):
    truth, copy = tmp_path / "truth.ply", tmp_path / "copy.laz"
    io.write_points(truth, np.eye(4, 3), {"label": [1, 1, 2, 2]})
    io.write_predictions(truth, copy, [1, 2, 2, 2])
    assert cli("evaluate", copy, "--truth", truth)["accuracy"] == 0.75
    for labels, accuracy in (([1, 1, 2, 2], 1), ([2, 2, 2, 2], 0.5)):
        io.write_points(copy, np.eye(4, 3), {"label": labels})
        assert cli("evaluate", copy, "--truth", truth)["accuracy"] == accuracy
