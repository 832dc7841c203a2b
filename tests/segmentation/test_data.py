"""Scenes, features, labels and voxels, against direct computations."""

import json
import os
import tracemalloc

import numpy as np
import pytest

from mlx_lattice import io, segmentation as seg
from mlx_lattice.cli import main
from mlx_lattice.segmentation.data import sources, survey, voxels
from tests.segmentation.samples import TOWN, scene_of


def test_a_box_of_a_scene_holds_its_points_however_the_file_is_chunked(monkeypatch):
    whole = scene_of().read()
    monkeypatch.setattr(sources.chunks_of, "__defaults__", (777,))
    box = scene_of().read((-3, 10), (37, 41))
    cells = np.floor(TOWN.xyz / 0.5)
    inside = (cells[:, 0] >= -3) & (cells[:, 0] < 37) & (cells[:, 1] >= 10) & (cells[:, 1] < 41)
    np.testing.assert_array_equal(np.sort(box.rows), np.flatnonzero(inside))
    np.testing.assert_array_equal(box.xyz, TOWN.xyz[box.rows])
    np.testing.assert_array_equal(box.labels, TOWN.fields["label"][box.rows])
    np.testing.assert_allclose(
        box.feats[:, 1], TOWN.fields["intensity"][box.rows] / 50 - 2, 1e-6, 1e-6
    )
    np.testing.assert_array_equal(box.feats, whole.feats[np.argsort(whole.rows)][box.rows])


def test_height_passes_under_a_roof_and_over_a_stray_echo():
    xyz = np.random.default_rng(0).random((20_000, 3)) * [80, 80, 0] + [1e6, 0, 250]
    is_roof = (np.abs(xyz[:, :2] - [1e6 + 40, 40]) < 12).all(axis=1)
    xyz[is_roof, 2] += 9
    xyz[0, 2] -= 40
    patch = seg.Scene(io.PointCloud(xyz), 0.5, [seg.Feature("height")]).read()
    np.testing.assert_allclose(patch.feats[:, 0], xyz[patch.rows, 2] - 250, atol=1e-4)


def test_withheld_points_are_neither_labelled_nor_cropped():
    is_withheld = TOWN.fields["label"] == 1
    cloud = TOWN.with_fields(withheld=is_withheld.astype(np.uint8))
    assert 1 not in scene_of(cloud).class_counts
    assert not is_withheld[scene_of(cloud, keep_withheld=False).read().rows].any()


def test_labels_are_merged_and_ignored():
    cloud = io.PointCloud(np.zeros((6, 3)), {"Kind": np.array([0, 1, 2, 3, -1, np.nan])})
    scheme = seg.LabelScheme("kind", ignore=[0], class_map={1: 2, 2: 1, 3: 0})
    assert scheme.read(cloud).tolist() == [-1, 2, 1, -1, -1, -1]
    for wrong in (0.5, np.inf, 2**40, "oak"):
        with pytest.raises(ValueError, match=f"has {wrong!r}, not one whole number"):
            scheme.read(cloud.with_fields(Kind=np.array([1, 2, 3, 4, wrong, 5])))


def test_a_label_field_is_found_under_the_name_in_the_file():
    cloud = io.PointCloud(np.zeros((1, 3)), {"classification": np.array([4])})
    assert seg.LabelScheme("scalar_Classification").read(cloud).tolist() == [4]


def test_voxel_size_follows_the_scale_of_the_data():
    size = seg.choose_voxel_size([TOWN])
    assert 0.4 <= size <= 1
    assert seg.choose_voxel_size([io.PointCloud(TOWN.xyz / 100)]) == pytest.approx(size / 100)


@pytest.mark.parametrize("scales", [(1, 1, 1, 1, 4, 4, 4), (4, 1, 4, 1, 4, 1, 1), (4, 1)])
def test_voxel_size_suits_the_denser_half_of_the_files(scales):
    xyz = TOWN.xyz[:1500]
    clouds = [io.PointCloud(xyz * scale) for scale in scales]
    assert seg.choose_voxel_size(clouds) == seg.choose_voxel_size([io.PointCloud(xyz)])


def test_info_counts_voxels_and_neighbours(cli, capsys, tmp_path):
    path = tmp_path / "[bold]row.csv"
    path.write_text("x,y,z,label\n0.1,0,0,4\n0.2,0,0,4\n1.5,0,0,7\n5,0,0,7\nnan,0,0,1\n")
    report = cli("info", path, "--voxel-size", 1)
    assert (report["points"], report["dropped"], report["classes"]) == (4, 1, {"4": 2, "7": 2})
    assert report["bounds"] == {"min": [0.1, 0, 0], "max": [5, 0, 0]}
    assert (report["voxels"][0]["voxels"], report["voxels"][0]["edges"]) == (3, 5)
    assert main(["info", str(path)]) == 0
    assert "neighbours" in capsys.readouterr().out


def test_info_agrees_with_the_figures_of_a_real_tile(shared, cli):
    counts = cli("info", shared / "data/labelled/test.laz", "--voxel-size", 0.5)["voxels"][0]
    expected = json.loads((shared / "data/expected.json").read_text())["files"]["labelled/test.laz"]
    assert {key: counts[key] for key in ("voxels", "edges")} == expected["voxelisation"][0][
        "float64"
    ]


def test_a_scene_stays_on_disk_and_reads_only_what_is_asked_for(monkeypatch):
    town, reads, read = seg.generate_scene(0, size=120, density=3), [], os.preadv
    tracemalloc.start()
    scene = scene_of(town)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < town.xyz.nbytes / 4
    monkeypatch.setattr(os, "preadv", lambda *a: reads.append(read(*a)) or reads[-1])
    scene.read()
    assert len(reads) == 2, "one for the index, and one for all the columns"
    scene.read((0, 0), (16, 32))
    assert len(reads) == 3 and reads[2] < reads[1] / 50
    scene.crop(200, np.random.default_rng(0))
    assert sum(reads[3:]) < reads[1] / 8


@pytest.mark.parametrize(("step", "sorted_axes"), [(1, 1), (2**30, 2)])
def test_rows_are_sorted_as_single_numbers_where_they_fit(monkeypatch, step, sorted_axes):
    rows, unique, seen = np.random.default_rng(0).integers(-3, 3, (300, 3)) * step, np.unique, []
    monkeypatch.setattr(np, "unique", lambda a, **k: seen.append(a.ndim) or unique(a, **k))
    distinct, inverse = voxels.unique_rows(rows)
    assert distinct.tolist() == sorted(map(list, set(map(tuple, rows.tolist()))))
    np.testing.assert_array_equal(distinct[inverse], rows)
    assert seen == [sorted_axes]


def test_a_large_cloud_is_surveyed_in_one_patch_of_its_own_density(monkeypatch):
    whole = seg.describe(TOWN, [0.6])
    monkeypatch.setattr(survey, "_SAMPLE_POINTS", len(TOWN) // 3)
    patch = seg.describe(TOWN, [0.6])
    assert (patch["points"], patch["voxel_sample_points"]) == (len(TOWN), len(TOWN) // 3)
    neighbours = [facts["voxels"][0]["neighbours"] for facts in (whole, patch)]
    assert neighbours[1] == pytest.approx(neighbours[0], rel=0.15)
