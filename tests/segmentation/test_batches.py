"""Crops, augmentation and batches, against direct computations."""

import threading

import numpy as np
import pytest

from mlx_lattice import io, segmentation as seg
from mlx_lattice.segmentation.training.sites import disturb
from tests.segmentation.samples import FEATURES, TOWN, scene_of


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
    np.testing.assert_allclose(seg.class_weights([88, 10, 2], "rare"), [1, 1, 2])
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


def survey_sampler(**options):
    features = [
        seg.Feature("height", cell=1.0),
        seg.Feature("intensity", ranked=True, optional=True),
    ]
    scene = seg.Scene(TOWN, 0.5, features, seg.LabelScheme())
    return seg.CropSampler([scene], range(5), batch_size=1, crop_voxels=400, **options)


def test_sites_serve_several_crops_and_depend_only_on_seed_and_step(monkeypatch):
    made, make = [], seg.CropSampler._site
    monkeypatch.setattr(seg.CropSampler, "_site", lambda *a: made.append(1) or make(*a))
    unbroken = survey_sampler()
    batches = list(map(unbroken, range(40)))
    assert len(made) <= 10 and len(unbroken._sites) <= 3
    np.testing.assert_array_equal(survey_sampler()(39).feats, batches[39].feats)
    dropped = np.mean([not batch.feats[:, -1].any() for batch in batches])
    assert 0.2 < dropped < 0.7


def test_a_disturbed_site_has_its_labels_and_the_heights_of_its_new_shape():
    scene = survey_sampler().scenes[0]
    site, sizes, slopes = scene.read(), [], []
    before = site.xyz.copy()
    for seed in range(12):
        moved = disturb(site, scene.features, seg.Augmentation(), np.random.default_rng(seed))
        is_real = moved.labels >= 0
        np.testing.assert_array_equal(
            moved.labels[is_real], TOWN.fields["label"][moved.rows[is_real]]
        )
        fresh = seg.Scene(io.PointCloud(moved.xyz), 0.5, scene.features[:1]).read()
        np.testing.assert_array_equal(fresh.feats, moved.feats[fresh.rows, :-1])
        sizes.append(len(moved.xyz) / len(site.xyz))
        slopes.append(np.ptp(moved.xyz[moved.labels == 0, 2]))
    np.testing.assert_array_equal(site.xyz, before)
    assert min(sizes) < 0.3 < 0.95 < max(sizes) and max(slopes) > 10
