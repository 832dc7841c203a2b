"""A table as people save it reads like a clean one, or gets a message that names the line."""

import csv
import itertools
import re

import numpy as np
import pytest

from mlx_lattice import io
from mlx_lattice.io import lines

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
        ("id,x,y,z\n1,1,2,3\nTotal,1,2,3\n", "line 3 seems to be a row of totals"),
        ("1.1 2.2 3\n" * 3 + "3.3 6.6 9\n\n", "line 4 seems to be a row of totals"),
        ("lon lat h\n1 2 3\n", "line 1 names the columns.*--columns"),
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


def read(tmp_path, text, name="a.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return io.read_points(tmp_path / name, **options)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize(
    "names", ["ENH", "enz", "ENU", ("East", "North", "Elev"), ("E", "N", "RL")]
)
def test_survey_headers_in_any_order(tmp_path, names, order):
    text = "".join(",".join(row[i] for i in order) + "\n" for row in (names, "123"))
    assert read(tmp_path, text, "a.ASC").xyz.tolist() == [[1, 2, 3]]


def test_a_raster_is_no_table(tmp_path):
    with pytest.raises(ValueError, match="raster"):
        read(
            tmp_path,
            "ncols 3\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\n1 2 3\n4 5 6\n",
            "a.asc",
        )
    with pytest.raises(ValueError, match="holds no point clouds"):
        io.find_point_files(tmp_path)


@pytest.mark.parametrize(
    "numbers", [[1, 2, 5], [9, 7, 4], [101, 205, 3, 48], [1, 2, 3, 1, 2, 3], [1.0, 3.0, 7.0]]
)
@pytest.mark.parametrize("rest", [",{}", ",{},TREE", ",12"])
def test_numbered_rows_need_names(tmp_path, numbers, rest):
    rows = np.random.default_rng(0).random((len(numbers), 3)).round(3) + 100
    text = "".join(
        f"{n},{x},{y}{rest.format(z)}\n" for n, (x, y, z) in zip(numbers, rows, strict=True)
    )
    with pytest.raises(ValueError, match=r"point number.*--columns"):
        read(tmp_path, text)
    cloud = read(tmp_path, text, columns="id,x,y,z" + ",code" * ("TREE" in rest))
    np.testing.assert_array_equal(cloud.xyz[:, :2], rows[:, :2])


@pytest.mark.parametrize("step", [1, 0.5])
@pytest.mark.parametrize("order", "CF")
def test_a_grid_is_not_numbered_rows(tmp_path, step, order):
    x, y = (v.ravel(order) for v in np.mgrid[:6, :6])
    text = "".join(f"{a} {b * step} {a * b / 7} 5\n" for a, b in zip(x, y, strict=True))
    assert read(tmp_path, text).xyz[:, 0].tolist() == x.tolist()


@pytest.mark.parametrize(
    "error", ["#DIV/0!", "#N/A", "#NAME?", "#WERT!", "#NV", "#####", "Err:502", "-1.#IND"]
)
@pytest.mark.parametrize("separator", [",", ";", "\t", " ", ", "])
@pytest.mark.parametrize("header", ["", "x,y,z,intensity\n"])
def test_a_failed_formula_is_a_missing_value(tmp_path, error, separator, header):
    rows = "!,2,3,4\n1.5,2,3,!\n#1,2,3,4\n# note!\n#NOTE! mind\n!,!,!,4\n1,2,!,4\n####\n"
    text = re.sub(r"(?<![a-zE])!", error, header + rows).replace(",", separator)
    cloud = read(tmp_path, text)
    assert (cloud.xyz.tolist(), cloud.dropped) == ([[1.5, 2, 3]], 3)
    assert np.isnan(cloud.fields["intensity"]).all()


@pytest.mark.parametrize("first", ["#1", "oak"])
def test_a_hash_may_be_part_of_a_name(tmp_path, first):
    cloud = read(tmp_path, f"id,x,y,z,note\n{first},1,2,3,Tree #5\n# 2,1,2,3,a\n#3,4,5,6,1_2\n")
    assert cloud.fields["id"].tolist() == [first, "#3"]
    assert cloud.fields["note"].tolist() == ["Tree #5", "1_2"]


@pytest.mark.parametrize("separator", [",", ";", " "])
@pytest.mark.parametrize("block", [16, 1 << 17])
def test_a_quoted_cell_may_hold_anything(tmp_path, monkeypatch, separator, block):
    monkeypatch.setattr(lines, "_BLOCK", block)
    notes = ["two\nlines", "a\r\n\r\n# b\n4,5,6,c", 'said "so",  twice', "plain"]
    with (tmp_path / "a.txt").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [["note", *"xyz"], *([n, 1, 2, 3] for n in notes)]
        )
    io.write_predictions(tmp_path / "a.txt", tmp_path / "b.txt", np.arange(4))
    io.write_predictions(tmp_path / "a.txt", tmp_path / "b.xyz", np.arange(4))
    for name in ("a.txt", "b.txt", "b.xyz"):
        assert io.read_points(tmp_path / name).fields["note"].tolist() == notes
    with pytest.raises(ValueError, match="line 10 has"):
        read(tmp_path, (tmp_path / "a.txt").read_bytes() + b"1\n")


def test_a_stray_quote_swallows_no_row(tmp_path):
    cloud = read(tmp_path, 'x,y,z,note\n1,2,3,"oak\n4,5,6,5" pipe\n7,8,9,"elm\n')
    assert len(cloud) == 3


@pytest.mark.parametrize("out", ["b.csv", "b.txt"])
def test_bytes_that_are_not_utf_8_stay_as_they_are(tmp_path, out):
    cloud = read(tmp_path, b"x,y,z,h\xf6he,art\n1,2,3,4,B\xe4ume\n1,2,3,4,B\xf6ume\n")
    assert len(set(cloud.fields["art"])) == 2
    io.write_predictions(tmp_path / "a.csv", tmp_path / out, [7, 8])
    assert (
        tmp_path / out
    ).read_bytes() == b"x,y,z,h\xf6he,art,label\n1,2,3,4,B\xe4ume,7\n1,2,3,4,B\xf6ume,8\n"


def test_a_labelled_table_keeps_its_cells_titles_and_comments(tmp_path):
    rows = "007;1,50;2;3;NA{}\n# rest\n008;#DIV/0!;2;3;1e3{}\n009;4;5;6;2{} # last\n"
    text = "\ufeffBlock 7\n{}\n" + rows
    read(tmp_path, text.format("Id;X (ft);Y (ft);Z (ft);Q", "", "", ""))
    fields = {"p": np.array([0.5, 0.25])}
    io.write_predictions(tmp_path / "a.csv", tmp_path / "b.csv", [7, 8], fields=fields)
    header = "id;x (ft);y (ft);z (ft);q;label;p"
    expected = text.format(header, ";7;0,5", ";-1;nan", ";8;0,25")
    assert (tmp_path / "b.csv").read_text(encoding="utf-8") == expected


def test_fields_that_differ_only_in_case_both_reach_a_table(tmp_path):
    io.write_points(tmp_path / "a.csv", np.ones((1, 3)), {"intensity": [1], "Intensity": [2]})
    assert io.read_points(tmp_path / "a.csv").fields == {"intensity": [1], "intensity_5": [2]}


@pytest.mark.parametrize(
    "text",
    [
        "1001,500000.12,4000000.34,12.5\n1005,500001.12,4000002.34,12.7\n",
        "1,500000,4000000,12\n5,500001,4000002,13\n",
        "P1,10.5,20.5,3.5\nP7,11.5,21.5,3.25\n",
    ],
)
def test_two_numbered_or_named_rows_need_names(tmp_path, text):
    with pytest.raises(ValueError, match=r"point number.*--columns"):
        read(tmp_path, text)
    assert len(read(tmp_path, text, columns="id,x,y,z")) == 2


@pytest.mark.parametrize("rest", ["0.25", "40", "0 2 1"])
def test_point_numbers_that_are_written_as_floats(tmp_path, rest):
    rows = (f"{n:e} {n / 7 + 0.5} {n / 3 + 0.1} {rest}\n" for n in (1, 2, 5, 9))
    with pytest.raises(ValueError, match="point number"):
        read(tmp_path, "".join(rows))


@pytest.mark.parametrize(
    ("name", "header", "first"), [("a.xyz", "", [-2, -1, 0, 1]), ("a.pts", "4\n", [0, 1, 2, 5])]
)
def test_a_whole_x_is_no_point_number(tmp_path, name, header, first):
    rows = (f"{x} {i / 7 + 0.5} {i / 3 + 0.1} 40\n" for i, x in enumerate(first))
    assert read(tmp_path, header + "".join(rows), name).xyz[:, 0].tolist() == first


@pytest.mark.parametrize("row", ["#DIV/0!,,", "#DIV/0!,5,", "#N/A,-,NA", "#DIV/0,5,6"])
def test_a_failed_formula_beside_empty_cells_is_counted(tmp_path, row):
    assert read(tmp_path, f"x,y,z\n1,2,3\n{row}\n####,,\n").dropped == 1


@pytest.mark.parametrize(
    "header", ["E,N,H,height", "E,N,El,a", "East,North,Elev.,a", "POINT_X,POINT_Y,POINT_Z,a"]
)
def test_further_names_of_the_axes(tmp_path, header):
    assert read(tmp_path, f"{header}\n1,2,3,4\n").xyz.tolist() == [[1, 2, 3]]


def test_a_name_that_is_not_utf_8_is_refused_by_npz_and_kept_by_npy(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"x,y,z,h\xf6he\n1,2,3,4\n")
    cloud = io.read_points(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"field name.*write \.npy"):
        io.write_points(tmp_path / "b.npz", cloud)
    io.write_points(tmp_path / "b.npy", cloud)
    assert io.read_points(tmp_path / "b.npy").fields == {"h\udcf6he": [4]}
