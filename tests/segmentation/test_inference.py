"""Tiling, scores, and the commands that run a model."""

import json
from pathlib import Path

import laspy
import mlx.core as mx
import numpy as np
import pytest
from laspy.vlrs.known import WktCoordinateSystemVlr

from mlx_lattice import io, segmentation as seg
from mlx_lattice.cli import main

PNG = b"\x89PNG"
VERSION_1 = Path(__file__).parents[1] / "fixtures/segmentation/model"


def test_segment_writes_and_scores_what_it_predicts(trained, towns, cli, tmp_path):
    out = tmp_path / "out.laz"
    report = cli("segment", trained, towns[2], "--out", out, "--plot", tmp_path / "a$_$.png")
    before, after = laspy.read(towns[2]), laspy.read(out)
    truth, predicted = np.array(before.classification), np.array(after.classification)
    ious = [
        ((truth == c) & (predicted == c)).sum() / ((truth == c) | (predicted == c)).sum()
        for c in range(5)
    ]
    assert report["accuracy"] == pytest.approx((truth == predicted).mean())
    assert report["miou"] == pytest.approx(np.mean(ious))
    assert report["accuracy"] > np.bincount(truth).max() / len(truth) + 0.2
    np.testing.assert_array_equal(after.xyz, before.xyz)
    assert (tmp_path / "a$_$.png").read_bytes().startswith(PNG)
    assert cli("evaluate", trained, towns[2])["confusion"] == report["confusion"]


def test_folders_are_mirrored_and_unlabelled_files_get_no_score(trained, towns, cli, tmp_path):
    cloud = io.read_points(towns[2]).select(slice(500))
    for name in ("a/x.ply", "b/x.las"):
        io.write_points(tmp_path / "in" / name, cloud.xyz, {"intensity": cloud.fields["intensity"]})
    io.write_points(tmp_path / "in/empty.csv", np.empty((0, 3)), {"intensity": np.empty(0)})
    report = cli("segment", trained, tmp_path / "in", "--out", tmp_path / "out")
    assert "accuracy" not in report
    assert [file["points"] for file in report["files"]] == [500, 500, 0]
    assert io.read_points(tmp_path / "out/a/x.ply").label_field == "label"


@pytest.mark.parametrize(("size", "cell"), [("tiny", None), ("small", 1.0)])
def test_tiled_logits_decide_as_the_whole_cloud_does(size, cell):
    """Untrained weights and many classes, so that any change of context flips some label."""
    mx.random.seed(0)
    features = [seg.Feature("ones"), seg.Feature("height", cell=cell)]
    network = seg.build_network(size, 1 + features[1].width, 64)
    network.apply(lambda p: p * 2.5 if p.ndim > 1 else p)
    model = seg.SegmentationModel(network, 0.5, features, range(64))
    xyz = np.random.default_rng(0).random((9000, 3)) * [200, 5, 1.2] - [93, 2, 7]
    scene = model.scene(io.PointCloud(xyz))
    whole = seg.predict_scene(model, scene)[0]
    tiles = seg.Tiling(memory=1).plan(model, scene)
    assert len(seg.Tiling().plan(model, scene)) == 1 and len(tiles) > 4
    np.testing.assert_array_equal(seg.predict_scene(model, scene, tiles)[0], whole)
    assert (seg.predict(model, io.PointCloud(xyz), tiling=seg.Tiling(1, halo=2)) != whole).any()


def test_tiles_fit_the_memory_and_cover_each_point_once(trained):
    model = seg.load_model(trained)
    scene = model.scene(seg.generate_scene(0, size=200, density=1))
    tiling = seg.Tiling(memory=160_000_000)
    tiles = tiling.plan(model, scene)
    assert len(tiles) > 1
    assert max(tile.memory for tile in tiles) <= tiling.tile_memory(model, scene)
    rows = np.concatenate([scene.read(tile.low, tile.high).rows for tile in tiles])
    np.testing.assert_array_equal(np.sort(rows), np.arange(scene.points))


def test_mistakes_are_reported_before_any_work(trained, towns, refusal, tmp_path):
    bare, out = tmp_path / "bare.ply", tmp_path / "out"
    io.write_points(bare, np.zeros((3, 3)))
    assert "no field 'intensity'" in refusal("segment", VERSION_1, towns[0], bare, "--out", out)
    assert "no classes for --keep" in refusal("segment", trained, bare, "-o", out, "--keep", 2)
    assert "both" in refusal("segment", trained, towns[0], "-o", out, "--keep", 2, "--only", 2)
    assert "overwrite" in refusal("segment", trained, towns[0], "--out", towns[0].parent)
    assert "name a folder" in refusal("segment", trained, *towns, "--out", out / "one.laz")
    assert "not a model folder" in refusal("segment", tmp_path, towns[0], "--out", out)
    assert "picture" in refusal("segment", trained, towns[0], "--out", out, "--plot", "a.doc")
    assert "overwrite" in refusal("quantize", trained, "--out", trained)
    assert "no field of labels" in refusal("evaluate", trained, bare)
    model = seg.load_model(trained)
    wide = seg.SegmentationModel(model.network, 0.6, model.features, [0, 1, 2, 3, 300])
    seg.save_model(wide, tmp_path / "wide")
    assert "class 300" in refusal("segment", tmp_path / "wide", towns[0], "--out", out)
    assert not out.exists()


def test_feet_are_refused_or_converted(trained, towns, cli, refusal, tmp_path):
    data, feet = laspy.read(towns[2]), tmp_path / "feet.laz"
    data.header.vlrs.append(WktCoordinateSystemVlr('PROJCS["a",UNIT["foot",0.3048]]'))
    data.points.scales = data.header.scales = data.header.scales / 0.3048
    data.points.offsets = data.header.offsets = data.header.offsets / 0.3048
    data.write(feet)
    assert "'foot'" in refusal("evaluate", trained, feet)
    converted = cli("evaluate", trained, feet, "--convert-units")["accuracy"]
    assert converted == pytest.approx(cli("evaluate", trained, towns[2])["accuracy"], abs=2e-3)


@pytest.mark.parametrize(
    ("factor", "is_reported"), [(1, 0), (3, 0), (256, 1), (1 / 255, 1), (0, 1)]
)
def test_intensity_of_another_range_is_reported_where_it_is_not_ranked(
    towns, capsys, tmp_path, factor, is_reported
):
    cloud, path = io.read_points(towns[2]).select(slice(0, None, 20)), tmp_path / "a.npz"
    io.write_points(path, cloud, {"intensity": cloud.fields["intensity"] * float(factor)})
    assert main(["evaluate", str(VERSION_1), str(path), "--json"]) == 0
    output = capsys.readouterr()
    assert len(json.loads(output.out)["files"][0]["warnings"]) == is_reported
    assert output.err.count("its 'intensity' is about") == is_reported


def test_out_field_in_another_case_is_the_same_field(trained, towns, cli, tmp_path):
    out = tmp_path / "a.laz"
    cli("segment", trained, towns[2], "--out", out, "--out-field", "Classification")
    assert not list(laspy.read(out).point_format.extra_dimension_names)


def test_a_label_field_that_no_input_has_is_reported(trained, towns, capsys, tmp_path):
    main(["segment", str(trained), str(towns[2]), "-o", str(tmp_path), "--label-field", "clas"])
    assert "no input has classes in a field 'clas'" in capsys.readouterr().err


def test_a_picture_that_cannot_be_written_is_refused_first(trained, towns, refusal):
    assert "Cannot write" in refusal("evaluate", trained, towns[2], "--plot", towns[0] / "a.png")
    assert "Cannot write" in refusal("demo", "--out", towns[0] / "a.png")
    assert "picture" in refusal("demo", "--out", "png")


def test_scores_by_hand():
    scores = seg.ConfusionMatrix().update([1, 1, 2], [1, 2, 2]).update([2, 6, -1], [2, 1, 1])
    assert scores.matrix.tolist() == [[1, 1, 0], [0, 2, 0], [1, 0, 0]]
    assert scores.iou == {1: 1 / 3, 2: 2 / 3, 6: 0}
    assert (scores.accuracy, scores.miou) == (3 / 5, 1 / 3)
    assert seg.ConfusionMatrix().add_summary(scores.summary()).counts == scores.counts


def test_freed_buffers_do_not_pile_up_and_the_callers_limit_returns(trained, cpu_route):
    limit = mx.set_cache_limit(1 << 32)
    mx.clear_cache()
    model = seg.load_model(trained)
    for seed in range(4):
        seg.predict(model, seg.generate_scene(0, size=100 + 20 * seed, density=3))
    kept = mx.get_cache_memory()
    assert mx.set_cache_limit(limit) == 1 << 32
    assert kept < 80e6
