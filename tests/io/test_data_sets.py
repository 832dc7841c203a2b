"""Clouds that a data set spreads over several files."""

import numpy as np
import pytest

from mlx_lattice import io

RNG = np.random.default_rng(0)
XYZ = (RNG.random((40, 3)) * [8, 6, 3]).round(3)
RGB = RNG.integers(0, 256, (40, 3))
LABELS = np.arange(40) % 9 - 1


def save_scene(folder, **arrays):
    folder.mkdir(parents=True)
    for name, values in {"coord": XYZ, **arrays}.items():
        np.save(folder / f"{name}.npy", values)
    return folder / "coord.npy"


@pytest.mark.parametrize("colour", [RGB.astype("u1"), RGB * 1.0, RGB / 255, RGB / 127.5 - 1])
@pytest.mark.parametrize(
    "classes",
    [
        {"segment": LABELS},
        {"segment": LABELS[:, None]},
        {"segment": np.stack([LABELS, LABELS * 0, LABELS * 0], axis=1)},
        {"segment20": LABELS, "segment200": LABELS + 100},
    ],
)
def test_a_pointcept_scene_is_one_cloud(tmp_path, colour, classes):
    others = {
        "normal": XYZ[::-1],
        "strength": XYZ[:, :1],
        "instance": LABELS + 1,
        "pose": np.eye(4),
    }
    scene = save_scene(tmp_path / "train/scene", color=colour, **classes, **others)
    assert io.find_point_files(tmp_path) == io.find_point_files(scene.parent.iterdir()) == [scene]
    io.write_predictions(scene, tmp_path / "out/coord.npy", LABELS + 2, field="new")
    clouds = map(io.read_points, (scene, scene.parent, tmp_path / "out/coord.npy"))
    for cloud in (*clouds, next(io.iter_points(scene))):
        found = [
            cloud.xyz,
            *(cloud.fields[k] for k in ("rgb", "label", "nx", "intensity", "instance")),
        ]
        for values, wanted in zip(
            found, [XYZ, RGB, LABELS, XYZ[::-1, 0], XYZ[:, 0], LABELS + 1], strict=True
        ):
            np.testing.assert_array_equal(values, wanted)


def test_a_scene_s_unknown_arrays_are_not_listed_as_clouds(tmp_path):
    scene = save_scene(tmp_path / "scene", color=RGB, grid_coord=RGB, time=LABELS)
    assert io.find_point_files(tmp_path) == [scene]
    assert io.find_point_files(other := scene.with_name("grid_coord.npy")) == [other]


def test_an_array_of_a_scene_is_no_cloud_and_no_output(tmp_path):
    scene = save_scene(tmp_path / "scene", color=RGB, segment=LABELS[:-1])
    with pytest.raises(ValueError, match=r"read .*coord\.npy"):
        io.read_points(scene.with_name("color.npy"))
    with pytest.raises(ValueError, match="overwrite the input"):
        io.check_predictions(scene, scene.with_name("color.npy"), [1])
    with pytest.raises(ValueError, match=r"segment\.npy: it has 39 rows for the 40 points"):
        io.read_points(scene)


@pytest.mark.parametrize("has_table", [True, False])
def test_an_s3dis_room_gets_the_classes_of_its_objects(tmp_path, has_table):
    room, rows = tmp_path / "Area_1/office_1", np.hstack([XYZ, RGB])
    (room / "Annotations").mkdir(parents=True)
    rows[10] = rows[0]  # Two objects share a point.
    objects = {"ceiling_1": 0, "chair_1": 8, "chair_2": 8, "stairs_1": 12}
    formats = ["%.3f"] * 3 + ["%d"] * 3
    for name, part in zip(objects, np.split(rows, 4), strict=True):
        np.savetxt(room / f"Annotations/{name}.txt", part, formats)
    ceiling = room / "Annotations/ceiling_1.txt"
    ceiling.write_text(ceiling.read_text().replace(" ", "\x10", 1))  # As in Area_5/hallway_6.
    (room.parent / "Area_1_alignmentAngle.txt").write_text("## Global alignment ##\noffice_1 0\n")
    order = np.append(np.arange(11), np.arange(39, 10, -1)) if has_table else np.arange(40)
    if has_table:
        np.savetxt(room / "office_1.txt", [*rows[order], [9.5, 9.5, 9.5, 0, 0, 0]], formats)
    (found,) = io.find_point_files(tmp_path)
    assert found == room / ("office_1.txt" if has_table else "Annotations")
    out = tmp_path / ("b.txt" if has_table else "b.ply")
    io.write_predictions(found, out, np.ones(40 + has_table, int), field="new")
    for cloud in map(io.read_points, (found, room, out)):
        np.testing.assert_array_equal(np.hstack([cloud.xyz, cloud.fields["rgb"]])[:40], rows[order])
        classes = np.repeat(list(objects.values()), 10)[order].tolist()
        assert cloud.fields["label"].tolist() == classes + [-1] * has_table
        assert cloud.fields["instance"][:40].tolist() == (order // 10).tolist()


@pytest.mark.parametrize(
    ("whole", "damaged"),
    [("103.000000", "103.0\x100000"), ("-9.160", "-9.1\x160"), ("185 187", "185\x00187")],
)
def test_the_flaws_of_the_published_s3dis(tmp_path, whole, damaged):
    room = tmp_path / "copyRoom_1"
    (room / "Annotations").mkdir(parents=True)
    text = "0.5 0.25 1.5 1 2 3\n" * 2000 + "1.5 -9.160 2.5 185 187 103.000000\n"
    for name in ("copy_Room_1.txt", "Annotations/floor_1.txt"):
        (room / name).write_text(text.replace(whole, damaged))
    assert io.find_point_files(tmp_path) == [room / "copy_Room_1.txt"]
    io.write_predictions(room, tmp_path / "b.txt", np.ones(2001, int))
    for cloud in map(io.read_points, (room, room / "Annotations", tmp_path / "b.txt")):
        assert cloud.xyz[-1].tolist() == [1.5, -9.16, 2.5]
        assert cloud.fields["rgb"][-1].tolist() == [185, 187, 103]
        assert (cloud.fields["label"] == 1).all()


@pytest.mark.parametrize("lowest", [-2000, 0])
def test_semantic3d(tmp_path, lowest):
    scan, intensity = tmp_path / "station1.txt", np.arange(40) + lowest
    np.savetxt(scan, np.column_stack([XYZ, intensity, RGB]), ["%.3f"] * 3 + ["%d"] * 4)
    np.savetxt(scan.with_suffix(".labels"), LABELS + 1, "%d", newline="\r\n")
    assert io.find_point_files(tmp_path) == [scan]
    cloud = io.read_points(scan)
    for name, values in {"intensity": intensity, "rgb": RGB, "label": LABELS + 1}.items():
        np.testing.assert_array_equal(cloud.fields[name], values)
    io.write_predictions(scan, tmp_path / "out.labels", LABELS + 2)
    assert (tmp_path / "out.labels").read_text().split() == list(map(str, LABELS + 2))
    np.testing.assert_array_equal(io.read_labels(tmp_path / "out.labels"), LABELS + 2)
    scan.with_suffix(".labels").write_text("1\n2\n")
    with pytest.raises(ValueError, match="2 labels for the 40 points"):
        next(io.iter_points(scan))


def test_mmdetection3d(tmp_path):
    arrays = {
        "points": np.hstack([XYZ, RGB]).astype("f4"),
        "semantic_mask": LABELS,
        "instance_mask": LABELS + 5,
    }
    for name, values in arrays.items():
        (tmp_path / name).mkdir()
        values.tofile(tmp_path / name / "scene0000_00.bin")
    (found,) = io.find_point_files(tmp_path)
    fields = io.read_points(found).fields
    for name, values in {"rgb": RGB, "label": LABELS, "instance": LABELS + 5}.items():
        np.testing.assert_array_equal(fields[name], values)
