"""A table as people save it reads like a clean one, or gets a message that names the line."""

import numpy as np
import pytest

from mlx_lattice import io

CLEAN = "x,y,z,intensity\n1.5,2.25,-3,7\n4,5.5,6e1,8\n"
BARE = CLEAN.partition("\n")[2]
SAME = {
    **{f"separator {s!r}": CLEAN.replace(",", s) for s in (";", "\t", "|", " ", "   ", ", ")},
    **{f"bare {s!r}": BARE.replace(",", s) for s in (",", ";", "\t", " ")},
    **{f"line end {end!r}": CLEAN.replace("\n", end) for end in ("\r\n", "\r", ",\n", "\n\n")},
    "capitals": CLEAN.upper(),
    "order": '"Intensity","Z","X","Y"\n7,-3,1.5,2.25\n8,60,4,5.5\n',
    "units": "X (m) Y (m) Z [m] Intensity\n" + BARE.replace(",", " "),
    "survey names": "Easting,Northing,Elevation,Intensity\n" + BARE,
    "header in a comment": "//" + CLEAN,
    "comments": "# x y z in metres\n" + CLEAN.replace("7\n", "7 # first\n# more\n"),
    "title": "Scan 12, 3 May 2024\n\n" + CLEAN,
    "title of numbers": "Tile 1 2 3\n" + CLEAN,
    "title without header": "My fine point cloud\n" + BARE.replace(",", " "),
    "spreadsheet": "sep=,\nSurvey,,,\n,,,\n" + CLEAN + ",,,\n",
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": BARE.replace(",", " ").replace(".", ","),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_variant_reads_like_the_clean_table(tmp_path, text, encoding):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    cloud = io.read_points(tmp_path / "a.csv")
    assert cloud.xyz.tolist() == [[1.5, 2.25, -3], [4, 5.5, 60]]
    assert {name: values.tolist() for name, values in cloud.fields.items()} == {"intensity": [7, 8]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n1,2,3\n\n4,5\n", "line 4 has 2 values"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 has 6 values.*decimal commas"),
        ("x,y,z\n1,2,3\n4,five,6\n", "line 3 has 'five'"),
        ("x,y,z\n4,five,6\n1,2,3\n", "line 2"),
        ("4 five 6\n1 2 3\n", "line 1"),
        ("x y z\n1,234 5 6\n", "line 2 has '1,234'.*decimals or thousands"),
        ("x;y;z\n1.5;2;3\n1,5;2;3\n", "line 3 has '1,5'"),
        ("x,y,z,X\n1,2,3,4\n", "line 1 names two columns"),
        ("lon,lat,h\n1,2,3\n", "line 1 names the columns lon, lat, h"),
        ("1 2\n3 4\n", "no row of three numbers"),
        ("".join(f"{i},10.5,20.5,3.5,TREE\n" for i in range(100, 105)), "line 1.*point number"),
        ("x,y,z,ReturnNumber\n1,2,3,1\n1,2,3,l\n", "line 3 has 'l'"),
        ("", "empty"),
        pytest.param("1 " * 50_000, "line 1 is longer", id="long line"),
    ],
)
def test_ambiguous_table_names_the_line_and_the_cause(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        io.read_points(tmp_path / "a.txt")


def test_points_with_a_missing_coordinate_are_counted(tmp_path):
    (tmp_path / "a.csv").write_text("x,y,z\n1,,3\n1,2,3\nnan,2,3\n")
    cloud = io.read_points(tmp_path / "a.csv")
    assert (cloud.xyz.tolist(), cloud.dropped) == ([[1, 2, 3]], 2)


def test_pts_with_two_scans(tmp_path):
    (tmp_path / "a.pts").write_text("1\n1 2 3 9 10 20 30\n1\n4 5 6 8 40 50 60\n")
    assert io.read_points(tmp_path / "a.pts").fields["rgb"].tolist() == [[10, 20, 30], [40, 50, 60]]


def test_text_is_never_written_as_a_formula(tmp_path):
    io.write_points(tmp_path / "a.csv", -np.ones((2, 3)), {"note": np.array(["=1+1", "a, b"])})
    assert io.read_points(tmp_path / "a.csv").fields["note"].tolist() == ["'=1+1", "a, b"]
