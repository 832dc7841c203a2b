"""PLY and PCD files as their writers bend the formats."""

import struct

import numpy as np
import plyfile
import pytest

from mlx_lattice import io

AXES = "property float x\nproperty float y\nproperty float z\n"
HEADER = (
    f"ply\nformat {{}} 1.0\ncomment plain\nelement vertex 2\n{AXES}property uchar tag\nend_header\n"
)
XYZ = [[1, 2, 3], [4, 5, 6]]
BODIES = {
    "ascii": b"1 2 3 10\n4 5 6 255\n",
    "binary_little_endian": struct.pack("<3fB3fB", 1, 2, 3, 10, 4, 5, 6, 255),
    "binary_big_endian": struct.pack(">3fB3fB", 1, 2, 3, 10, 4, 5, 6, 255),
}


def labelled(source, labels=(7, 8)):
    out = source.with_stem("copy")
    io.check_predictions(source, out, labels)
    io.write_predictions(source, out, np.array(labels))
    assert io.read_points(out).fields["label"].tolist() == list(labels)
    return out


@pytest.mark.parametrize("encoding", BODIES)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"plain", "Größe ®".encode()),
        (b"plain", b"Gr\xf6\xdfe \x85\xa0 end_header"),
        (b"tag", "höhe".encode()),
        (b"tag", b"h\xf6he"),
        (b"tag", b"scalar_Scalar field"),
        (b"ply\n", b"ply \n"),
        (b"ply\n", b"\xef\xbb\xbfply\n"),
        (b"\n", b"\n\n"),
        (b"\n", b"\r\n\r\n"),
        (b"\n", b" \t\n"),
        (b"\n", b"\r\n"),
        (b"\n", b"\r"),
        (b"property", b"  property"),
        (b"uchar", b"uint8"),
        (b"element vertex", b"element camera 0\nobj_info late\nelement vertex"),
    ],
)
def test_header_as_it_is_written(tmp_path, encoding, old, new):
    header = HEADER.format(encoding).encode().replace(old, new)
    (source := tmp_path / "a.ply").write_bytes(header + BODIES[encoding])
    for path in (source, labelled(source)):
        cloud = io.read_points(path)
        assert cloud.xyz.tolist() == XYZ
        name, values = next(iter(cloud.fields.items()))
        assert values.tolist() == [10, 255] and name.encode(errors="surrogateescape") in header
    assert old not in (b"plain", b"tag") or new in path.read_bytes()


def test_whole_numbers_with_decimals_must_fit_their_type(tmp_path):
    path = tmp_path / "a.ply"
    path.write_text(HEADER.format("ascii") + "1 2 3 1e1\n\n4 5 6 255.000000")
    tags = io.read_points(path).fields["tag"]
    assert (tags.dtype, tags.tolist()) == (np.uint8, [10, 255])
    for wrong in ("0.5", "256", "-1"):
        path.write_text(HEADER.format("ascii") + f"1 2 3 1\n4 5 6 {wrong}\n")
        with pytest.raises(ValueError, match=f"line 11 has {wrong} for a value of type uint8"):
            io.read_points(path)


@pytest.mark.parametrize(
    ("kind", "code", "value"), [("int64", "q", -(2**62) - 1), ("uint64", "Q", 2**64 - 1)]
)
@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_64_bit_integers_keep_every_digit(tmp_path, encoding, kind, code, value):
    body = f"1 2 3 1\n4 5 6 {value}\n".encode()
    body = (
        body
        if encoding == "ascii"
        else struct.pack(f"<3f{code}3f{code}", 1, 2, 3, 1, 4, 5, 6, value)
    )
    (source := tmp_path / "a.ply").write_bytes(
        HEADER.format(encoding).replace("uchar", kind).encode() + body
    )
    for path in (source, labelled(source)):
        assert io.read_points(path).fields["tag"].tolist() == [1, value]


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.ply", f"ply\nformat ascii 1.0\nelement vertex 2\n{AXES}end_header\n"),
        ("a.pcd", "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nPOINTS 2\nDATA ascii\n"),
    ],
)
def test_a_surveyed_position_in_text_keeps_its_digits(tmp_path, name, header):
    (source := tmp_path / name).write_text(header + "1 2 3\n289814.15 4320978.61 170.76\n")
    for path in (source, labelled(source)):
        assert io.read_points(path).xyz[1].tolist() == [289814.15, 4320978.61, 170.76]


@pytest.mark.parametrize("claimed", [0, 1])
@pytest.mark.parametrize("form", [*BODIES, "pcd"])
def test_rows_that_the_header_does_not_count_are_not_lost(tmp_path, form, claimed):
    path = tmp_path / ("a.pcd" if form == "pcd" else "a.ply")
    pcd = "FIELDS x y z t\nSIZE 4 4 4 1\nTYPE F F F U\nPOINTS 2\nDATA binary\n"
    header = (pcd if form == "pcd" else HEADER.format(form)).replace(" 2\n", f" {claimed}\n")
    path.write_bytes(header.encode() + BODIES.get(form, BODIES["binary_little_endian"]))
    with pytest.raises(ValueError, match=f"counts {claimed} points"):
        io.read_points(path)


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": ">"}, {"byte_order": "<"}])
@pytest.mark.parametrize("faces_first", [False, True])
def test_a_mesh_keeps_its_faces_and_lists_while_its_points_stay(tmp_path, options, faces_first):
    corners = [[0, 1, 2]] * 20 + [[0, 1, 2, 1], [1], [2, 1, 0]]
    face = np.array([(np.array(c, "i4"),) for c in corners], [("vertex_indices", "O")])
    vertex = np.array(
        [(i, 0, 1, [i, 0.5]) for i in range(3)], [*((a, "f4") for a in "xyz"), ("uv", "f4", 2)]
    )
    elements = [plyfile.PlyElement.describe(v, k) for k, v in (("vertex", vertex), ("face", face))]
    source = tmp_path / "a.ply"
    plyfile.PlyData(elements[:: -1 if faces_first else 1], **options).write(source)
    cloud, out, data = io.read_points(source), labelled(source, (7, 8, 9)), source.read_bytes()
    source.write_bytes(data[:-12])
    with pytest.raises(ValueError, match=r"truncated|line"):
        io.read_points(source)
    io.write_points(source, cloud)
    for path in (source, out):
        np.testing.assert_array_equal(io.read_points(path).xyz, cloud.xyz)
        np.testing.assert_array_equal(io.read_points(path).fields["uv"], cloud.fields["uv"])
        assert [f.tolist() for f in plyfile.PlyData.read(path)["face"]["vertex_indices"]] == corners
    io.write_points(out, cloud.select(slice(None, None, -1)))
    assert "face" not in plyfile.PlyData.read(out)


@pytest.mark.parametrize("name", ["höhe".encode(), b"h\xf6he", b"range(m)"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_pcd_fields_may_have_any_name(tmp_path, name, end):
    header = (
        b"# \xae\nFIELDS x y z _ %b _\nSIZE 4 4 4 1 1 1\nTYPE F F F U U U\nPOINTS 2\nDATA ascii\n"
    )
    (source := tmp_path / "a.pcd").write_bytes(
        (header % name + b"1 2 3 0 255.0 0\n4 5 6 0 1 0\n").replace(b"\n", end)
    )
    fields = io.read_points(labelled(source)).fields
    assert fields[name.decode(errors="surrogateescape")].tolist() == [255, 1] and len(fields) == 2


@pytest.mark.parametrize("gap", ["-nan(ind)", "1.#QNAN", "-1.#IND00"])
def test_nan_as_windows_prints_it(tmp_path, gap):
    (tmp_path / "a.ply").write_text(HEADER.format("ascii") + f"{gap} 2 3 10\n4 5 6 255\n")
    cloud = io.read_points(tmp_path / "a.ply")
    assert (cloud.xyz.tolist(), cloud.dropped) == (XYZ[1:], 1)


def test_rows_that_start_with_the_byte_of_a_line_end(tmp_path):
    rows = b"\n" + BODIES["binary_little_endian"][1:]
    (tmp_path / "a.ply").write_bytes(HEADER.format("binary_little_endian").encode() + rows + b"\n")
    np.testing.assert_allclose(io.read_points(tmp_path / "a.ply").xyz, XYZ, atol=1e-5)
