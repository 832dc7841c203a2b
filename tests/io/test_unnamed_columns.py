"""Files whose columns have no names: a layout is taken where the values show it, or is given."""

import pickle

import numpy as np
import pytest

from mlx_lattice import io


def scan(rows, *fields, seed=0):
    rng = np.random.default_rng(seed)
    normals = rng.normal(size=(rows, 3))
    columns = {
        "room": rng.random((rows, 3)) * [8, 6, 3],
        "street": rng.normal(size=(rows, 3)) * [20, 20, 1],
        "cube": rng.random((rows, 3)) * 50 - 25,
        "unit": rng.random((rows, 3)),
        "rgb": rng.integers(0, 256, (rows, 3)),
        "colour": rng.random((rows, 3)),
        "normal": normals / np.linalg.norm(normals, axis=1, keepdims=True),
        "fraction": rng.random((rows, 1)),
        "byte": rng.integers(0, 256, (rows, 1)),
        "ring": np.arange(rows)[:, None] % 32,
        "zero": np.zeros((rows, 1)),
    }
    return np.hstack([columns[name] for name in fields])


LAYOUTS = {
    ("street",): [],
    ("street", "fraction"): ["intensity"],
    ("cube", "fraction"): ["intensity"],
    ("unit", "byte"): ["intensity"],
    ("unit", "zero"): ["intensity"],
    ("street", "byte", "ring"): ["intensity", "ring"],
    ("street", "fraction", "fraction"): ["column_4", "column_5"],
    ("room", "rgb"): ["rgb"],
    ("unit", "rgb"): ["rgb"],
    ("room", "colour"): ["rgb"],
    ("room", "normal"): ["nx", "ny", "nz"],
    ("room", "fraction", "rgb"): ["intensity", "rgb"],
    ("room", "rgb", "normal"): ["nx", "ny", "nz", "rgb"],
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("rows", [100, 6000])
@pytest.mark.parametrize(("parts", "fields"), LAYOUTS.items(), ids=str)
def test_a_sweep_is_read_in_the_layout_that_its_values_show(tmp_path, parts, fields, rows, dtype):
    values = scan(rows, *parts).astype(dtype)
    values.tofile(path := tmp_path / "a.bin")
    cloud = io.read_points(path)
    np.testing.assert_array_equal(cloud.xyz, values[:, :3])
    assert list(cloud.fields) == fields
    io.write_predictions(path, tmp_path / "b.bin", np.ones(rows, int))
    assert (tmp_path / "b.bin").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("dtype", ["f4", "f8", "f4, as f8"])
def test_a_sweep_of_any_size_is_right_or_refused(tmp_path, dtype):
    alike = [("unit",), ("cube",), ("room",), ("unit", "colour"), ("unit", "fraction", "fraction")]
    for seed, rows in enumerate([1, 2, 3, 4, 6, 8, 12, 20, 24, 40, 60, 120]):
        for parts in [*LAYOUTS, *alike]:
            values = scan(rows, *parts, seed=seed).astype(dtype[:2]).astype(dtype[-2:])
            values.tofile(tmp_path / "a.bin")
            try:
                cloud = io.read_points(tmp_path / "a.bin")
            except ValueError as error:
                assert "--columns" in str(error)
            else:
                assert np.array_equal(cloud.xyz, values[:, :3]), (rows, parts)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kept", [[0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3, 3], [0, 1, 2, 3, 3, 3]])
@pytest.mark.parametrize("name", ["kitti_sweep.bin", "nuscenes_sweep.pcd.bin"])
def test_real_sweeps_in_other_layouts(shared, tmp_path, name, kept, dtype):
    values = np.fromfile(shared / "data/scans" / name, "f4").reshape(-1, 4 + ("pcd" in name))
    for rows in (values[:30_000], values[::250][:120]):
        rows[:, kept].astype(dtype).tofile(tmp_path / "a.bin")
        np.testing.assert_array_equal(io.read_points(tmp_path / "a.bin").xyz, rows[:, :3])


def test_values_that_are_all_alike_or_no_floats_are_refused(tmp_path):
    for values in (scan(100, "unit").astype("f4"), np.arange(400), np.arange(400, dtype="i4")):
        values.tofile(tmp_path / "a.bin")
        with pytest.raises(ValueError, match="--columns"):
            io.read_points(tmp_path / "a.bin")


@pytest.mark.parametrize(
    "name", ["a.bin", "double.bin", "a.npy", "a.txt", "titled.csv", "named.csv"]
)
@pytest.mark.parametrize("columns", ["Class, y,X,z,_", ["class", "y", "x", "z", ""]])
def test_given_columns(tmp_path, name, columns):
    values, path = np.array([[1, 2.5, 3.5, 4.5, 9], [2, 6.5, 7.5, 8.5, 9]] * 3), tmp_path / name
    if path.suffix == ".bin":
        values.astype("f4" if name == "a.bin" else "f8").tofile(path)
    elif path.suffix == ".npy":
        np.save(path, values)
    else:
        header = {"titled.csv": "Nr,Hoch,Rechts,Höhe,Q", "named.csv": "x,y,z,a,b"}.get(name, "")
        np.savetxt(path, values, delimiter=",", header=header, comments="", encoding="utf-8")
    (found,) = pickle.loads(pickle.dumps(io.find_point_files(tmp_path, columns=columns)))
    io.check_predictions(path, tmp_path / "b.ply", [5], columns=columns)
    io.write_predictions(found, tmp_path / "b.ply", np.full(6, 5), field="new")
    clouds = io.read_points(found), next(io.iter_points(path, columns=columns))
    for cloud in (*clouds, io.read_points(tmp_path / "b.ply")):
        np.testing.assert_array_equal(cloud.xyz, values[:, [2, 1, 3]])
        assert cloud.fields["class"].tolist() == [1, 2] * 3 and "column_5" in cloud.fields
    for wrong in ("x,y,z,a", "x,y,z,a,b,c,d"):
        with pytest.raises(ValueError, match="--columns"):
            io.read_points(path, columns=wrong)


def test_columns_that_cannot_be_meant(tmp_path):
    io.write_points(tmp_path / "a.ply", np.zeros((1, 3)))
    for columns, message in (("x,y", "x, y and z"), ("x,y,z,X", "once"), ("x,y,z", "is for .bin")):
        for read in (io.read_points, io.find_point_files):
            with pytest.raises(ValueError, match=message):
                read(tmp_path / "a.ply", columns=columns)


@pytest.mark.parametrize("rows", [3, 4, 6])
def test_a_transposed_array_is_refused(tmp_path, rows):
    np.save(tmp_path / "a.npy", np.zeros((rows, 50)))
    with pytest.raises(ValueError, match="transpose"):
        io.read_points(tmp_path / "a.npy")


@pytest.mark.parametrize("side", [3, 4, 5, 6, 11])
@pytest.mark.parametrize("parts", [(), ("fraction",), ("zero",), ("colour",), ("byte", "ring")])
def test_the_period_of_a_grid_is_not_the_length_of_a_row(tmp_path, side, parts):
    grid = np.indices((side,) * 3).reshape(3, -1).T * 0.1
    values = np.hstack([grid, *(scan(len(grid), part) for part in parts)]).astype("f4")
    values.tofile(tmp_path / "a.bin")
    try:
        np.testing.assert_array_equal(io.read_points(tmp_path / "a.bin").xyz, values[:, :3])
    except ValueError as error:
        assert "--columns" in str(error) and values.shape[1] not in (4, 5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "rows",
    [
        [[0, 0, 0, 0.5]],
        [[0, 1, 0, 0.5], [2, 1, 2, 0.25]],
        [[0, 0, 0, 0.5], [1, 0, 0, 0.25], [0, 1, 0, 0.75]],
        [[1, 2, 3, 0.5], [4, 5, 6, 0], [7, 8, 9, 1]],
        [[2, 2, 2, 2]] * 4,
    ],
)
def test_a_sweep_that_was_typed_by_hand(tmp_path, rows, dtype):
    np.array(rows, dtype).tofile(tmp_path / "a.bin")
    assert io.read_points(tmp_path / "a.bin").xyz.tolist() == [row[:3] for row in rows]


def test_a_few_fractions_in_the_fourth_place_may_be_chance(tmp_path):
    rows = [[-1.5, 0.25, 2.5, 0.5, 0.25, 0.75], [0.5, 0.75, -0.5, 0.25, 0.5, 0.125]]
    np.array(rows, "f4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="--columns"):
        io.read_points(tmp_path / "a.bin")


def test_a_few_points_with_many_features_are_not_transposed(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((10, 20)))
    assert len(io.read_points(tmp_path / "a.npy")) == 10


@pytest.mark.parametrize("parts", [("zero", "street", "fraction"), ("ring", "room", "rgb")])
def test_a_sweep_that_starts_with_an_index_needs_names(tmp_path, parts):
    scan(100, *parts).astype("f4").tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r"first column.*--columns"):
        io.read_points(tmp_path / "a.bin")


def test_naming_the_columns_does_not_make_floats_of_integers(tmp_path):
    rows = scan(100, "room", "byte").astype("f4")
    rows.view("u4")[:, 3] = 0x102030
    rows.tofile(path := tmp_path / "a.bin")
    assert io.read_points(path, columns="x,y,z,rgb").fields["rgb"][0].tolist() == [16, 32, 48]
    scan(100, "rgb").astype("i4").tofile(path)
    with pytest.raises(ValueError, match="neither float32 nor float64"):
        io.read_points(path, columns="x,y,z")


def names(width):
    return ["x", "y", "z"] + ["_"] * (width - 3)


@pytest.mark.parametrize(
    ("parts", "named"),
    [(("room", "rgb"), 3), (("room", "rgb"), 4), (("street", "fraction"), 5), (("street",), 4)],
)
def test_names_for_another_width_than_the_values_show_are_refused(tmp_path, parts, named):
    values = scan(600, *parts).astype("f4")
    values.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match=f"rows of {values.shape[1]}, and --columns names {named}"):
        io.read_points(tmp_path / "a.bin", columns=names(named))


def test_names_are_believed_where_they_explain_the_values(tmp_path):
    pairs, second_returns = scan(600, "street").reshape(-1, 6), scan(600, "street", "fraction")
    second_returns[1::2] = 0
    for values in (pairs, second_returns, scan(600, "unit")):
        values.astype("f4").tofile(tmp_path / "a.bin")
        cloud = io.read_points(tmp_path / "a.bin", columns=names(values.shape[1]))
        assert len(cloud) == len(values)
