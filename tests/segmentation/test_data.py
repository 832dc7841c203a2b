"""Scenes, features, labels, crops and scores, against direct computations."""

import threading

import numpy as np
import pytest

from mlx_lattice import io, segmentation as seg
from mlx_lattice.segmentation.data import sources

TOWN = seg.generate_scene(0, size=40, density=3)
FEATURES = [seg.Feature("height"), seg.Feature("intensity", 100, 50), seg.Feature("xyz")]


def scene_of(cloud=TOWN, **options):
    return seg.Scene(cloud, 0.5, FEATURES, seg.LabelScheme(), **options)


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


@pytest.mark.parametrize("names", [("nz", "nx", "ny"), ("normals",)])
def test_augmented_normals_stay_perpendicular_to_their_surface(names):
    normal = np.array([2, -1, 2]) / 3
    xyz = np.random.default_rng(0).normal(size=(100, 3))
    xyz -= np.outer(xyz @ normal, normal)
    order = [2, 0, 1] if len(names) == 3 else [0, 1, 2]
    features = [seg.Feature(name, 0.25, 0.5, width=3 // len(names)) for name in names]
    feats = np.tile((normal[order] - 0.25) / 0.5, (100, 1)).astype(np.float32)
    patch = seg.Patch(xyz, feats, np.zeros(100), np.arange(100))
    for seed in range(4):
        moved = seg.Augmentation(jitter=0)(patch, 1, features, np.random.default_rng(seed))
        turned = moved.feats[0, np.argsort(order)] * 0.5 + 0.25
        assert np.linalg.norm(turned) == pytest.approx(1)
        np.testing.assert_allclose((moved.xyz - moved.xyz[0]) @ turned, 0, atol=1e-5)


def test_fitted_features_are_standardised():
    scene = seg.Scene(TOWN, 0.5, [seg.Feature("ones"), *FEATURES[:1]], seg.LabelScheme())
    seg.fit_features([scene])
    feats = scene.read().feats
    np.testing.assert_allclose([feats.mean(0), feats.std(0)], [[1, 0], [0, 1]], atol=0.15)


def test_batch_holds_voxel_means_and_votes():
    xyz = np.array([[-0.25, 0, 0], [0.25, 0, 0], [0.75, 0, 0], [0.5, 0, 0]])
    patch = seg.Patch(xyz, np.array([[1.0], [2], [4], [6]]), np.array([7, 5, 7, -1]), np.arange(4))
    batch = seg.collate([patch.select(np.zeros(4, bool)), patch], 1.0, [5, 7])
    assert batch.counts == (0, 2)
    assert batch.feats.tolist() == [[1], [4]]
    assert batch.targets.tolist() == [[0, 1], [1, 1]]
    assert (batch.coords[1] - batch.coords[0]).tolist() == [0, 1, 0, 0]


def test_batches_depend_only_on_seed_and_step():
    scene = scene_of()
    first, again, other = (
        seg.CropSampler([scene], range(5), crop_voxels=500, seed=seed) for seed in (1, 1, 2)
    )
    first(0)
    np.testing.assert_array_equal(first(3).feats, again(3).feats)
    assert not np.array_equal(first(3).coords, other(3).coords)
    plain = seg.CropSampler([scene], range(5), batch_size=2, crop_voxels=500, augmentation=None)
    assert plain(0).counts == (500, 500)


def test_rotation_keeps_distances_and_the_vertical():
    patch = scene_of().crop(200, np.random.default_rng(0))
    rigid = seg.Augmentation(scale=0, jitter=0, thin=0, shift=0)
    moved = rigid(patch, 0.5, FEATURES, np.random.default_rng(1))
    before, after = (np.diff(p.xyz, axis=0) for p in (patch, moved))
    np.testing.assert_allclose(np.linalg.norm(after, axis=1), np.linalg.norm(before, axis=1))
    np.testing.assert_allclose(after[:, 2], before[:, 2], atol=1e-9)
    assert not np.allclose(np.abs(after), np.abs(before))


def test_class_weights():
    np.testing.assert_allclose(seg.class_weights([90, 10], "sqrt"), [1, 3])
    np.testing.assert_allclose(seg.class_weights([90, 10], "inverse"), [1, 9])
    np.testing.assert_allclose(seg.class_weights([90, 10], "none"), [1, 1])


def test_prefetch_works_ahead_and_in_order():
    started = [threading.Event() for _ in range(5)]
    results = seg.prefetch(lambda item: started[item].set() or item * 2, range(5))
    assert next(results) == 0
    assert started[2].wait(10)
    assert not started[4].is_set()
    assert list(results) == [2, 4, 6, 8]


def test_scores_by_hand():
    scores = seg.ConfusionMatrix().update([1, 1, 2], [1, 2, 2]).update([2, 6, -1], [2, 1, 1])
    assert scores.matrix.tolist() == [[1, 1, 0], [0, 2, 0], [1, 0, 0]]
    assert scores.iou == {1: 1 / 3, 2: 2 / 3, 6: 0}
    assert (scores.accuracy, scores.miou) == (3 / 5, 1 / 3)
    assert seg.ConfusionMatrix().add_summary(scores.summary()).counts == scores.counts


def test_voxel_size_follows_the_scale_of_the_data():
    size = seg.choose_voxel_size([TOWN])
    assert 0.4 <= size <= 1
    assert seg.choose_voxel_size([io.PointCloud(TOWN.xyz / 100)]) == pytest.approx(size / 100)
