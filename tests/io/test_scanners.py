"""E57 and PTX, in which each scan has its own pose."""

import numpy as np
import pytest

from mlx_lattice import io

# A quarter turn about z, so that x becomes y.
QUARTER = {"z": 0.5**0.5, "y": 0.0, "x": 0.0, "w": 0.5**0.5}
POINTS = {"cartesianX": [1.0, 0.0], "cartesianY": [0.0, 2.0], "cartesianZ": [0.5, 0.5]}


@pytest.fixture
def write_e57(tmp_path):
    pye57 = pytest.importorskip("pye57", reason="needs the e57 extra")
    lib = pye57.libe57

    def tree(image, values):
        if not isinstance(values, dict):
            return (lib.IntegerNode if isinstance(values, int) else lib.FloatNode)(image, values)
        node = lib.StructureNode(image)
        for name, child in values.items():
            node.set(name, tree(image, child))
        return node

    def write(*scans):
        with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
            image = file.image_file
            image.extensionsAdd("nor", "urn:normals")
            for points, description in scans:
                prototype, buffers = lib.StructureNode(image), lib.VectorSourceDestBuffer()
                arrays = {name: np.array([*values, 0], "d") for name, values in points.items()}
                for name, values in points.items():
                    node = lib.FloatNode(image)
                    if values and isinstance(values[0], int):
                        node = lib.IntegerNode(image, 0, 0, 255 if max(values) < 256 else 65535)
                    elif name == "sphericalRange":
                        node = lib.ScaledIntegerNode(image, 0, 0, 10**6, 0.001, 0.0)
                    prototype.set(name, node)
                    buffers.append(
                        lib.SourceDestBuffer(image, name, arrays[name], len(values) + 1, True, True)
                    )
                vector = lib.CompressedVectorNode(image, prototype, lib.VectorNode(image, True))
                scan = tree(image, description)
                scan.set("points", vector)
                file.data3d.append(scan)
                writer = vector.writer(buffers)
                writer.write(len(values))
                writer.close()
        return tmp_path / "a.e57"

    return write


def test_e57_scans_are_moved_by_their_poses(write_e57, tmp_path):
    pose = {"rotation": QUARTER, "translation": {"z": 30, "y": 5e6 + 0.001, "x": 10.0}}
    normals = {"nor:normalX": [1.0, 1.0], "nor:normalY": [0.0, 0.0], "nor:normalZ": [0.0, 0.0]}
    spherical = {
        "sphericalRange": [2.5, 3.0, 1.0],
        "sphericalAzimuth": [np.pi / 2, 0.0, 0.0],
        "sphericalElevation": [0.0, np.pi / 2, 0.0],
        "sphericalInvalidState": [0, 0, 1],
        "intensity": [0.25, 0.5, 0.0],
        "isIntensityInvalid": [0, 1, 0],
    }
    path = write_e57(
        ({**POINTS, **normals}, {"pose": pose}),
        ({name: [] for name in POINTS}, {}),
        (spherical, {"pose": {"translation": {"x": 1.0, "y": 0.0, "z": 0.0}}}),
        ({**POINTS, "cartesianInvalidState": [2, 0]}, {}),
    )
    cloud = io.read_points(path)
    xyz = [[10, 5e6 + 1.001, 30.5], [8, 5e6 + 0.001, 30.5], [1, 2.5, 0], [1, 0, 3], [0, 2, 0.5]]
    np.testing.assert_allclose(cloud.xyz, xyz, rtol=0, atol=1e-8)
    assert (cloud.dropped, cloud.units) == (2, ("metre", "metre"))
    assert cloud.fields["scan"].tolist() == [0, 0, 2, 2, 3]
    np.testing.assert_array_equal(cloud.fields["intensity"], [np.nan, np.nan, 0.25, np.nan, np.nan])
    np.testing.assert_allclose(cloud.fields["ny"][:2], 1)
    np.testing.assert_array_equal(np.vstack([c.xyz for c in io.iter_points(path, 2)]), cloud.xyz)
    io.write_predictions(path, tmp_path / "b.ply", np.arange(5))
    np.testing.assert_array_equal(io.read_points(tmp_path / "b.ply").xyz, cloud.xyz)
    with pytest.raises(ValueError, match=r"only read; write \.laz"):
        io.check_predictions(path, tmp_path / "b.e57", [1])


@pytest.mark.parametrize("scans", [[], [({name: [] for name in POINTS}, {})]])
def test_e57_without_points(write_e57, scans):
    assert io.read_points(write_e57(*scans)).xyz.shape == (0, 3)


def test_e57_colour_follows_each_scans_limits(write_e57):
    def scan(values, most):
        names = [f"color{channel}" for channel in ("Red", "Green", "Blue")]
        limits = {
            f"{name}{end}": v for name in names for end, v in (("Minimum", 0), ("Maximum", most))
        }
        return {**POINTS, **dict.fromkeys(names, values)}, {"colorLimits": limits}

    scans = [
        scan([255, 51], 255),
        scan([65535, 13107], 65535),
        scan([4095, 819], 4095),
        scan([1.0, 0.2], 1.0),
    ]
    for some in (scans, *([one] for one in scans)):
        assert io.read_points(write_e57(*some)).fields["rgb"][:, 1].tolist() == [255, 51] * len(
            some
        )


def test_each_e57_colour_channel_has_its_own_limits(write_e57):
    ranges = {"colorRed": (0, 30), "colorGreen": (0, 60), "colorBlue": (100, 200)}
    limits = {f"{name}Minimum": low for name, (low, _) in ranges.items()}
    limits |= {f"{name}Maximum": high for name, (_, high) in ranges.items()}
    colours = {"colorRed": [30, 6], "colorGreen": [60, 12], "colorBlue": [200, 120]}
    cloud = io.read_points(write_e57((POINTS | colours, {"colorLimits": limits})))
    assert cloud.fields["rgb"].tolist() == [[255] * 3, [51] * 3]


def test_a_damaged_e57_file_is_refused_and_left_alone(write_e57):
    path = write_e57((POINTS, {}))
    data = path.read_bytes()
    for damaged in (data[:-1024], data[:100] + b"????" + data[104:], b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a\.e57: it is truncated or damaged"):
            io.read_points(path)
        assert path.read_bytes() == damaged


def test_real_e57_files(shared, tmp_path):
    pytest.importorskip("pye57", reason="needs the e57 extra")
    cube = io.read_points(shared / "data/e57/cube_float.e57")
    assert len(cube) == 7680 and cube.fields["rgb"].max() == 255
    np.testing.assert_allclose(cube.xyz.mean(axis=0), [-0.006474, 0.002326, -0.003983], atol=1e-6)
    deep = io.read_points(shared / "data/e57/colour_16_bit.e57")
    assert len(deep) == 153 and np.abs(deep.xyz).max() <= 0.5
    assert deep.fields["rgb"][:, 0].mean() * 256 == pytest.approx(21333.3, abs=0.1)


PTX = """\
1
3
10 20 30
0 1 0
-1 0 0
0 0 1
0 1 0 0
-1 0 0 0
0 0 1 0
10 20 30 1
1 0 0.5 0.25 255 0 51
0 0 0 0.5
0 2 0.5 0.75 1 2 3

1
1
0 0 0
1 0 0
0 1 0
0 0 1
1 0 0 0
0 1 0 0
0 0 1 0
0 0 0 1
4 5 6 0.5
"""


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_ptx_scans_are_moved_by_their_poses(tmp_path, end):
    (path := tmp_path / "a.ptx").write_bytes(PTX.replace("\n", end).encode())
    cloud = io.read_points(path)
    assert (cloud.xyz.tolist(), cloud.dropped) == ([[10, 21, 30.5], [8, 20, 30.5], [4, 5, 6]], 1)
    assert {name: values.tolist() for name, values in cloud.fields.items()} == {
        "intensity": [0.25, 0.75, 0.5],
        "rgb": [[255, 0, 51], [1, 2, 3], [0, 0, 0]],
        "scan": [0, 0, 1],
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("4 5 6 0.5\n", "", "truncated"),
        ("1\n3\n", "2000000\n3000000\n", "truncated"),
        ("1\n3\n", "1\n2\n", "line 13 has 7 values"),
        ("0.75", "high", "line 13 is no row of numbers"),
        ("0 1 0 0\n-1", "0 1 0 10\n-1", "last column"),
        (PTX, "", "empty"),
    ],
)
def test_a_broken_ptx_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "a.ptx").write_text(PTX.replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        io.read_points(tmp_path / "a.ptx")
