"""Round trips and refusals, on files made here."""

import struct

import laspy
import numpy as np
import plyfile
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr

from mlx_lattice import io
from tests.io.samples import FEET, make_cloud, make_las, peak_bytes

SUFFIXES = [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".xyz", ".txt", ".csv", ".pts"]


@pytest.mark.parametrize("count", [0, 1, 50])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_is_the_inverse_of_read(tmp_path, suffix, count):
    cloud, path = make_cloud(count), tmp_path / f"cloud{suffix.upper()}"
    io.write_points(path, cloud)
    again = io.read_points(path)
    np.testing.assert_allclose(again.xyz, cloud.xyz, rtol=0, atol=1e-7 * suffix.startswith(".la"))
    for name, values in cloud.fields.items():
        np.testing.assert_array_equal(again.fields[name], values)
    pieces = list(io.iter_points(path, 7))
    assert max(map(len, pieces)) <= 7
    np.testing.assert_array_equal(np.concatenate([p.xyz for p in pieces]), again.xyz)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".pts"])
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.9])
def test_truncated_file_is_refused(tmp_path, suffix, kept):
    path = tmp_path / f"cut{suffix}"
    io.write_points(path, make_cloud(500))
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ValueError, match=r"cut\..*(truncated|header|line)"):
        io.read_points(path)


@pytest.mark.parametrize("suffix", [".las", ".laz", ".ply", ".pcd", ".npy", ".pts"])
def test_inflated_count_is_refused_without_allocating(tmp_path, suffix):
    path = tmp_path / f"liar{suffix}"
    io.write_points(path, make_cloud(777))
    data = bytearray(path.read_bytes())
    if suffix.startswith(".la"):
        struct.pack_into("<Q", data, 247, 2_000_000_000)
    elif suffix == ".npy":
        data = data.replace(b"(777,), }       ", b"(2000000000,), }", 1)
    else:
        data = data.replace(b"777\n", b"2000000000\n", 2 if suffix == ".pcd" else 1)
    path.write_bytes(data)

    def refuse():
        with pytest.raises(ValueError, match="2000000000"):
            io.read_points(path)

    assert peak_bytes(refuse) < 20e6


def test_laz_count_inside_the_last_chunk_is_refused(tmp_path):
    path = make_las(tmp_path / "a.laz")
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, 107, 500)
    path.write_bytes(data)
    with pytest.raises(ValueError, match="truncated or damaged"):
        io.read_points(path)


def test_pickled_array_is_never_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="pickled"):
        io.read_points(tmp_path / "a.npy")


@pytest.mark.parametrize(("kind", "full"), [("u1", 255), ("u2", 255), ("u2", 65535), ("f4", 1)])
def test_colour_has_one_range(tmp_path, kind, full):
    colour = np.array([[255, 0, 51], [102, 204, 0]])
    vertex = np.zeros(2, [(n, "f4") for n in "xyz"] + [(n, kind) for n in ("red", "green", "blue")])
    vertex["red"], vertex["green"], vertex["blue"] = (colour * full / 255).T
    plyfile.PlyData([plyfile.PlyElement.describe(vertex, "vertex")]).write(tmp_path / "a.ply")
    rgb = io.read_points(tmp_path / "a.ply").fields["rgb"]
    assert rgb.dtype == np.uint8
    np.testing.assert_array_equal(rgb, colour)


def test_las_round_trip_keeps_every_bit(tmp_path):
    source = make_las(tmp_path / "a.las", vlrs=[WktCoordinateSystemVlr(FEET)])
    io.write_points(tmp_path / "b.laz", io.read_points(source))
    again = laspy.read(tmp_path / "b.laz")
    np.testing.assert_array_equal(again.points.array, laspy.read(source).points.array)
    assert again.vlrs[0].string == FEET


def test_compressed_pcd_field_with_several_values(tmp_path):
    xyz, extra = np.arange(6, dtype="f4").reshape(2, 3), np.array([[1, 2], [3, 4]], "f4")
    body = xyz.T.tobytes() + extra.tobytes()
    packed = b"".join(b"\x07" + body[i : i + 8] for i in range(0, len(body), 8))  # LZF literals
    header = "FIELDS x y z h\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nPOINTS 2\n"
    sizes = struct.pack("<II", len(packed), len(body))
    (tmp_path / "a.pcd").write_bytes(f"{header}DATA binary_compressed\n".encode() + sizes + packed)
    np.testing.assert_array_equal(io.read_points(tmp_path / "a.pcd").fields["h"], extra)


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
@pytest.mark.parametrize(
    "fields",
    [
        "COLUMNS x y z",
        "FIELDS x y z\nSIZE 4 4 4",
        "FIELDS x none y z\nSIZE 4 2 4 4\nTYPE F U F F\nCOUNT 1 0 1 1",
    ],
)
def test_pcd_headers_that_pcl_reads(tmp_path, fields, encoding):
    body = b"0 1 2\n3 4 5\n" if encoding == "ascii" else np.arange(6, dtype="<f4").tobytes()
    (tmp_path / "a.pcd").write_bytes(f"{fields}\nPOINTS 2\nDATA {encoding}\n".encode() + body)
    cloud = io.read_points(tmp_path / "a.pcd")
    assert (cloud.xyz.tolist(), cloud.fields) == ([[0, 1, 2], [3, 4, 5]], {})


def test_semantickitti_layout(tmp_path):
    sweep, labels = tmp_path / "velodyne/0.bin", tmp_path / "labels/0.label"
    sweep.parent.mkdir()
    labels.parent.mkdir()
    (tmp_path / "poses.txt").write_text("1 0 0 0")
    np.random.default_rng(0).random((5, 4), np.float32).tofile(sweep)
    (np.arange(5, dtype="u4") + (7 << 16)).tofile(labels)
    assert io.find_point_files(tmp_path) == [sweep]
    cloud = io.read_points(sweep)
    assert cloud.fields["label"].tolist() == [0, 1, 2, 3, 4]
    assert cloud.fields["instance"].tolist() == [7] * 5
    with pytest.raises(ValueError, match="overwrite the input"):
        io.write_predictions(sweep, labels, np.zeros(5, int))
    io.write_predictions(sweep, tmp_path / "out.bin", np.full(5, 40))
    assert (tmp_path / "out.bin").read_bytes() == sweep.read_bytes()
    assert io.read_labels(tmp_path / "out.label").tolist() == [40] * 5
    np.zeros(4, "u4").tofile(labels)
    with pytest.raises(ValueError, match="4 labels for the 5 points"):
        io.read_points(sweep)


def test_renamed_nuscenes_sweep_is_told_from_kitti(tmp_path):
    values = np.random.default_rng(0).random((8, 5), np.float32)
    values[:, 4] = np.arange(8)
    values.tofile(tmp_path / "a.bin")
    assert io.read_points(tmp_path / "a.bin").fields["ring"].tolist() == list(range(8))


def test_sweep_refuses_what_it_would_lose(tmp_path):
    with pytest.raises(ValueError, match="cannot hold red"):
        io.write_points(tmp_path / "a.bin", make_cloud())
    with pytest.raises(ValueError, match="too coarse"):
        io.write_points(tmp_path / "a.bin", make_cloud().xyz)
    assert not list(tmp_path.iterdir())


def test_a_folder_gives_its_linked_clouds_and_not_its_notes(tmp_path):
    texts = {
        "scans/notes.txt": "Flown on 3 May 2024, at 900 m, in 4 strips.\n",
        "scans/classes.csv": "id,name\n1,ground\n2,roof\n",
        "scans/blank.txt": "",
        "scans/damaged.txt": "x y z\n1 two 3\n",
        "scans/titled.csv": 'Block 7\n"1,5";"2";"3";oak\n',
        "elsewhere/linked.xyz": "1 2 3\n",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "scans/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "scans")
    found = io.find_point_files(tmp_path / "scans")
    assert [path.name for path in found] == ["damaged.txt", "linked.xyz", "titled.csv"]
