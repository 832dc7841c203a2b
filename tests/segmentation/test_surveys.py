"""What a surveyor needs: other sensors, classes that stay, reports, warnings and pictures."""

import shutil

import laspy
import matplotlib.image
import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, artifact, io, segmentation as seg
from mlx_lattice.cli import main
from mlx_lattice.segmentation.plots.colours import ERROR_COLOURS, as_rgb, class_colours
from tests.segmentation.samples import QUICK_FLAGS


@pytest.fixture(scope="module")
def model(trained):
    return seg.load_model(trained)


@pytest.fixture(scope="module")
def town(towns):
    return io.read_points(towns[2])


@pytest.fixture(scope="module")
def predicted(model, town):
    return seg.predict(model, town)


def classes_of(path, field="classification"):
    return np.array(laspy.read(path)[field])


def with_noise(town, rng):
    """The town, then 300 points of each of low noise, high noise and withheld points."""
    count = len(town)
    noisy = town.select(np.append(np.arange(count), rng.integers(count, size=900)))
    noisy.xyz[count:, 2] += np.repeat([-1.5, 1.0, -0.7], 300)
    noisy.fields["classification"][count:] = np.repeat([7, 18, 9], 300)
    noisy.fields["withheld"][-300:], noisy.fields["intensity"][count:] = 1, 9999
    return noisy


def test_noise_and_withheld_points_keep_their_class_and_change_no_other(
    trained, model, town, predicted, cli, tmp_path, rng
):
    source, noisy = tmp_path / "noisy.laz", with_noise(town, rng)
    io.write_points(source, noisy)
    expected = np.append(predicted, np.repeat([7, 18, 9], 300))
    report = cli("segment", trained, source, "--out", tmp_path / "a.laz", "--confidence")
    np.testing.assert_array_equal(classes_of(tmp_path / "a.laz"), expected)
    np.testing.assert_array_equal(seg.predict(model, noisy), expected)
    assert (report["scored_points"], report["files"][0]["kept"]) == (len(town), 900)
    assert report["class_counts"] == {str(c): (expected == c).sum() for c in np.unique(expected)}
    assert not classes_of(tmp_path / "a.laz", "confidence")[len(town) :].any()
    cli("segment", trained, source, "--out", tmp_path / "b.laz", "--only", 7)
    changed = classes_of(tmp_path / "b.laz") != noisy.fields["classification"]
    np.testing.assert_array_equal(changed, noisy.fields["classification"] == 7)


@pytest.mark.parametrize(
    ("flags", "more"),
    [((), []), (("--noise-classes", "none"), [7, 18]), (("--class-names", "7=pole"), [7])],
)
def test_training_leaves_noise_out_unless_it_is_a_class(town, cli, tmp_path, rng, flags, more):
    io.write_points(tmp_path / "a.laz", with_noise(town, rng))
    report = cli(
        "train", tmp_path / "a.laz", "-o", tmp_path / "m", *QUICK_FLAGS, "--steps=1", *flags
    )
    assert report["classes"] == [0, 1, 2, 3, 4, *more]


@pytest.mark.parametrize(
    ("flags", "kept"), [(("--keep", "1,3"), [1, 3]), (("--only", 0, 2), [1, 3, 4])]
)
def test_keep_and_only(trained, town, predicted, cli, tmp_path, rng, flags, kept):
    old = rng.integers(5, size=len(town))
    io.write_points(tmp_path / "a.laz", town, {"classification": old})
    cli("segment", trained, tmp_path / "a.laz", "--out", tmp_path / "b.laz", *flags)
    expected = np.where(np.isin(old, kept), old, predicted)
    np.testing.assert_array_equal(classes_of(tmp_path / "b.laz"), expected)


def test_class_map_applies_to_predictions_and_confidences_add_up(
    trained, towns, town, predicted, cli, tmp_path
):
    truth, merged = town.fields["classification"], np.array([0, 1, 1, 1, 1])
    flags = [trained, towns[2], "--class-map", "2,3,4=1"]
    report = cli("segment", *flags, "--out", tmp_path / "two.laz", "--confidence", "sure")
    np.testing.assert_array_equal(classes_of(tmp_path / "two.laz"), merged[predicted])
    accuracy = np.mean(merged[predicted] == merged[truth])
    assert report["accuracy"] == cli("evaluate", *flags)["accuracy"] == pytest.approx(accuracy)
    flags[2] = "--truth-map"
    assert cli("evaluate", *flags)["accuracy"] == pytest.approx(np.mean(predicted == merged[truth]))
    cli("segment", trained, towns[2], "--out", tmp_path / "five.laz", "--confidence", "sure")
    two, five = (classes_of(tmp_path / name, "sure") for name in ("two.laz", "five.laz"))
    assert five.min() >= 0.2 and two.max() <= 1
    assert (two == five)[predicted == 0].all() and (two >= five).all() and (two > five).any()
    assert five[predicted == truth].mean() > five[predicted != truth].mean() + 0.1


def test_confidence_replaces_only_an_earlier_one(trained, towns, cli, refusal, tmp_path):
    first, second = tmp_path / "a.laz", tmp_path / "b.laz"
    command = ("segment", trained, towns[2], "-o", first, "--confidence")
    assert "new name" in refusal(*command, "Intensity")
    cli(*command)
    cli("segment", trained, first, "-o", second, "--confidence", "--class-map", "0,2,3,4=1")
    np.testing.assert_allclose(classes_of(second, "confidence"), 1, atol=1e-6)


def test_true_classes_that_the_model_lacks_are_named(trained, town, cli, capsys, tmp_path):
    path, classes = tmp_path / "a.laz", np.array([0, 1, 5, 9, 4])[town.fields["classification"]]
    io.write_points(path, town, {"classification": classes})
    assert main(["evaluate", str(trained), str(path)]) == 0
    assert "'--class-map 5,9=CLASS'" in capsys.readouterr().out
    assert cli("evaluate", trained, path, "--class-map", "5,9=2")["unknown_classes"] == []


def test_any_class_can_be_named_the_ground(trained, town, predicted, cli, tmp_path):
    path, truth = tmp_path / "a.ply", town.fields["classification"]
    io.write_points(path, town, {"label": truth, "guess": predicted})
    names = ("--class-names", "0=ground", "2=tree")
    for arguments in ((trained, path), (path, "--prediction-field", "guess")):
        ground = cli("evaluate", *arguments, *names)["ground"]
        assert ground["type_1"] == pytest.approx(np.mean(predicted[truth == 0] != 0))
        assert ground["type_2"] == pytest.approx(np.mean(predicted[truth != 0] == 0))


def test_a_map_that_training_applied_is_not_applied_twice(towns, cli, tmp_path):
    swap = ["--class-map", "0=1", "1=0"]
    cli("train", towns[0], "-o", tmp_path, *QUICK_FLAGS, "--steps=1", *swap)
    plain, repeated = (cli("evaluate", tmp_path, towns[2], *flags) for flags in ([], swap))
    assert plain["confusion"] == repeated["confusion"]


def test_points_of_one_voxel_can_differ(model, town, predicted):
    voxels = np.floor(town.xyz / model.voxel_size)
    pairs = np.unique(np.column_stack([voxels, predicted]), axis=0)
    assert len(pairs) > len(np.unique(voxels, axis=0))


def test_other_sensors_get_the_same_classes_or_nearly(model, town, predicted):
    scaled = town.with_fields(intensity=town.fields["intensity"] * 256.0 + 3)
    assert np.mean(seg.predict(model, scaled) == predicted) > 0.999
    bare = seg.predict(model, io.PointCloud(town.xyz))
    blank = town.with_fields(intensity=np.full(len(town), 9))
    np.testing.assert_array_equal(seg.predict(model, blank), bare)
    assert np.mean(bare == predicted) > 0.97


def test_each_file_is_told_how_it_differs(model, town, rng):
    xyz, fields = town.xyz - town.xyz.min(axis=0), town.fields
    forest = xyz * [1, 1, 0] + np.outer(rng.uniform(-3, 20, len(xyz)).clip(0), [0, 0, 1])
    dense = seg.generate_scene(2, size=40, density=16)
    cases = {
        "": town,
        "slope of 30%": io.PointCloud(xyz + np.outer(xyz[:, 0], [0, 0, 0.3]), fields),
        "in crowns": io.PointCloud(forest, fields),
        "points a square metre": town.select(slice(None, None, 7)),
        "points a square metre, against": dense,
        "no varying 'intensity'": town.with_fields(intensity=np.zeros(len(town))),
    }
    for (phrase, _), file in zip(
        cases.items(), seg.evaluate(model, cases.values())["files"], strict=True
    ):
        assert len(file["warnings"]) == bool(phrase) and phrase in "".join(file["warnings"])


def test_a_labelled_file_is_scored_without_a_model(cli, refusal, capsys, tmp_path):
    xyz = np.arange(24.0).reshape(8, 3)
    truth, guess = np.array([2, 2, 2, 2, 1, 6, 7, 0]), np.array([2, 2, 2, 1, 2, 6, 2, 2])
    for name in ("a", "b"):
        io.write_points(tmp_path / f"true/{name}.laz", xyz, {"classification": truth})
        io.write_points(
            tmp_path / f"ours/{name}.ply", xyz, {"label": guess if name == "a" else truth.clip(1)}
        )
    report = cli("evaluate", tmp_path / "ours", "--truth", tmp_path / "true")
    first = report["files"][0]
    assert first["precision"] == {"1": 0, "2": 3 / 4, "6": 1}
    assert first["recall"] == {"1": 0, "2": 3 / 4, "6": 1}
    assert first["ground"] == {"class": 2, "type_1": 1 / 4, "type_2": 1 / 2, "total": 2 / 6}
    assert (report["accuracy"], report["class_names"]["6"]) == (10 / 12, "building")
    assert main(["evaluate", str(tmp_path / "ours"), "--truth", str(tmp_path / "true")]) == 0
    assert "type I 25.00%, type II 50.00%" in capsys.readouterr().out

    both, moved = tmp_path / "both.laz", tmp_path / "moved.laz"
    io.write_points(both, xyz, {"classification": truth, "prediction": guess})
    assert cli("evaluate", both, "--prediction-field", "prediction")["iou"] == first["iou"]
    for points in (xyz[::-1], xyz[:7]):
        io.write_points(moved, points, {"classification": truth[: len(points)]})
        assert "same points" in refusal("evaluate", both, "--truth", moved)
    assert "itself" in refusal("evaluate", moved, "--truth", moved)
    assert "named like" in refusal("evaluate", both, "--truth", tmp_path / "true")
    assert "--truth" in refusal("evaluate", both, moved)


def test_the_error_map_shows_errors_that_lie_under_a_roof(cli, tmp_path, rng):
    xyz = rng.random((4000, 3)) * [30, 30, 0] + np.repeat([[0, 0, 0], [0, 0, 9]], 2000, axis=0)
    truth = np.repeat([2, 6], 2000)
    missed = as_rgb([ERROR_COLOURS["ground missed (type I)"]])[0]

    def marked_pixels(guess):
        io.write_points(tmp_path / "a.laz", xyz, {"classification": truth, "guess": guess})
        flags = ["--prediction-field", "guess", "--error-map", tmp_path / "a.png", "--overwrite"]
        cli("evaluate", tmp_path / "a.laz", *flags)
        picture = matplotlib.image.imread(tmp_path / "a.png")[..., :3]
        return (np.abs(picture - missed).max(axis=2) < 0.02).sum()

    assert marked_pixels(np.where(xyz[:, 0] < 10, 6, truth)) > marked_pixels(truth) + 10_000


def test_a_far_stray_point_does_not_shrink_the_picture(tmp_path, rng):
    xyz = rng.random((3000, 3)) * [30, 30, 1] + [500_000, 4_000_000, 0]
    xyz[:2] = [0, 0, 0], [500_015, 4_000_015, 900]
    seg.plot_segmentation(tmp_path / "a.png", xyz, np.full(3000, 1), views=["top", "profile"])
    red, green, _ = matplotlib.image.imread(tmp_path / "a.png")[..., :3].T
    assert np.mean(red > green + 0.2) > 0.2


def test_a_class_has_one_colour_whatever_else_is_drawn():
    names = {1: "unclassified", 2: "ground", 5: "high vegetation", 6: "building", 9: "water"}
    colours = dict(zip([*names, 64], class_colours([*names, 64], names), strict=True))
    assert len(set(colours.values())) == 6
    assert all(class_colours([value], names) == [colour] for value, colour in colours.items())


def test_info_of_several_files_and_of_a_model(trained, model, towns, cli, capsys):
    report = cli("info", towns[0].parent)
    assert report == cli("info", *towns)
    counts = np.bincount(np.concatenate(list(map(classes_of, towns))))
    assert list(report["classes"].values()) == counts.tolist()
    facts = cli("info", trained)
    assert (facts["voxel_size"], len(facts["channels"])) == (0.6, model.in_channels)
    for path, phrase in ((trained, "height: ground"), (towns[0].parent, "in 3 files")):
        assert main(["info", str(path)]) == 0
        assert phrase in capsys.readouterr().out


def test_a_copy_is_never_named_as_copc(trained, towns, cli, refusal, tmp_path):
    source = shutil.copy(towns[2], tmp_path / "tile.COPC.laz")
    assert "drop '.copc'" in refusal("segment", trained, source, "--out", tmp_path / "b.copc.laz")
    cli("segment", trained, source, "--out", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["tile.laz"]
    with pytest.raises(ValueError, match="COPC"):
        io.write_points(tmp_path / "c.copc.laz", np.zeros((1, 3)))


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_artifact_for_points_gives_the_labels_of_segment(model, town, cli, tmp_path, is_packed):
    model = seg.quantize_model(model, bits=8) if is_packed else model
    seg.save_model(model, tmp_path / "model")
    cli("export", tmp_path / "model", "--points", "--out", tmp_path / "artifact")
    patch = model.scene(town).read()
    batch = seg.collate([patch], model.voxel_size, model.classes)
    points = batch.coords[batch.points.voxels, 1:].astype(np.float32) + 0.5
    program = artifact.load_lattice_program(tmp_path / "artifact")
    numbers = mx.array(np.outer(np.arange(len(points)), [0, 1, 0, 0]), mx.int32)
    rows, count = SparseTensor(numbers, mx.array(patch.feats)), mx.array([len(points)])
    scores = program(batch.tensor(), rows, mx.array(points), numbers[:, 0], count).feats
    assert np.mean(np.argmax(np.array(scores), 1) == seg.predict(model, town)[patch.rows]) > 0.999
