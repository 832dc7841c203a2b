"""Round trips, refusals and labelled copies, on files made here."""

import gc
import struct
import subprocess
import sys
import tracemalloc

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr

from mlx_lattice import io

SUFFIXES = [".las", ".laz", ".ply", ".pcd", ".npy", ".npz", ".xyz", ".txt", ".csv", ".pts"]
FEET = 'PROJCS["a",GEOGCS["b",UNIT["degree",0.01745]],PROJECTION["c"],UNIT["foot",0.3048]]'


def make_cloud(count=50):
    rng = np.random.default_rng(0)
    fields = {
        "intensity": rng.random(count, np.float32),
        "rgb": rng.integers(0, 256, (count, 3), np.uint8),
        "label": rng.integers(-1, 300, count),
        "normal": rng.normal(size=(count, 3)),
    }
    return io.PointCloud(rng.random((count, 3)) * 100 + [500_000, 5_000_000, 0], fields)


def make_las(path, count=60, point_format=3, vlrs=()):
    rng = np.random.default_rng(1)
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.01, 0.01, 0.001], [1e5, 4e6, 0]
    header.vlrs.extend(vlrs)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    for name in ("X", "Y", "Z", "intensity", "red", "green", "blue"):
        data[name] = rng.integers(0, 65536, count)
    data.withheld = rng.integers(0, 2, count)
    data.write(path)
    return path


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
    tracemalloc.start()
    with pytest.raises(ValueError, match="2000000000"):
        io.read_points(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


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


def test_compressed_pcd_field_with_several_values(tmp_path):
    xyz, extra = np.arange(6, dtype="f4").reshape(2, 3), np.array([[1, 2], [3, 4]], "f4")
    body = xyz.T.tobytes() + extra.tobytes()
    packed = b"".join(b"\x07" + body[i : i + 8] for i in range(0, len(body), 8))  # LZF literals
    header = "FIELDS x y z h\nSIZE 4 4 4 4\nTYPE F F F F\nCOUNT 1 1 1 2\nPOINTS 2\n"
    sizes = struct.pack("<II", len(packed), len(body))
    (tmp_path / "a.pcd").write_bytes(f"{header}DATA binary_compressed\n".encode() + sizes + packed)
    np.testing.assert_array_equal(io.read_points(tmp_path / "a.pcd").fields["h"], extra)


def test_ply_predictions_keep_faces(tmp_path):
    vertex = np.zeros(3, [(name, "f4") for name in "xyz"])
    face = np.array([([0, 1, 2],)], [("vertex_indices", "i4", 3)])
    elements = [plyfile.PlyElement.describe(v, k) for k, v in (("vertex", vertex), ("face", face))]
    plyfile.PlyData(elements).write(tmp_path / "a.ply")
    io.write_predictions(tmp_path / "a.ply", tmp_path / "b.ply", np.array([1, 2, 3]))
    written = plyfile.PlyData.read(tmp_path / "b.ply")
    assert written["face"]["vertex_indices"][0].tolist() == [0, 1, 2]
    assert written["vertex"]["x"].dtype == np.float32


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


def test_units_of_geotiff_keys(tmp_path):
    directory = GeoKeyDirectoryVlr()
    directory.geo_keys = [GeoKeyEntryStruct(3076, 0, 1, 9003), GeoKeyEntryStruct(4099, 0, 1, 9001)]
    directory.geo_keys_header.number_of_keys = 2
    path = make_las(tmp_path / "a.las", vlrs=[directory])
    assert io.read_points(path).units == ("US survey foot", "metre")


def test_import_loads_no_file_or_plotting_library():
    code = (
        "import sys, mlx_lattice, mlx_lattice.io, mlx_lattice.cli._main as m; m.build_parser();"
        "print({'laspy', 'lazrs', 'plyfile', 'pypcd4', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("keys", "units"),
    [
        ({3072: 2263}, ("US survey foot", "US survey foot")),
        ({3072: 2992, 4096: 5703}, ("foot", "metre")),
        ({3072: 26910, 4096: 6360}, ("metre", "US survey foot")),
        ({3072: 2992, 4096: 5105}, ("foot", "foot")),
        ({3072: 26910, 3076: 9002}, ("foot", "foot")),
        ({3072: 32767}, None),
    ],
)
def test_units_of_epsg_codes(tmp_path, keys, units):
    directory = GeoKeyDirectoryVlr()
    directory.geo_keys = [GeoKeyEntryStruct(key, 0, 1, code) for key, code in keys.items()]
    directory.geo_keys_header.number_of_keys = len(keys)
    assert io.read_points(make_las(tmp_path / "a.las", vlrs=[directory])).units == units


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


def test_a_transposed_array_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((3, 50)))
    with pytest.raises(ValueError, match="transpose"):
        io.read_points(tmp_path / "a.npy")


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
