"""The planes around each cell, against weighted least squares and known ground."""

import numpy as np
import pytest

from mlx_lattice.segmentation.data import planes


def channels(points, is_ground, heights, at=None):
    fitted = planes.Planes(points, is_ground, heights, (40, 40))
    return dict(zip(planes.CHANNELS, fitted(points if at is None else at), strict=True))


def grid(rng, z):
    xy = np.indices((40, 40)).reshape(2, -1).T + rng.uniform(0.1, 0.9, (1600, 2))
    return np.column_stack([xy, z(*xy.T)])


def test_a_plane_is_the_weighted_fit_to_the_other_ground_points_in_reach(rng):
    points = grid(rng, lambda x, y: 0.3 * x + rng.normal(0, 0.2, len(x)))
    is_ground, heights = rng.random(1600) < 0.05, rng.normal(0, 0.2, 1600)
    at = points + rng.uniform(-0.09, 0.09, points.shape)
    found = channels(points, is_ground, heights, at)
    for row in range(0, 1600, 7):
        cells = np.hypot(*(np.floor(points) - np.floor(points[row]))[:, :2].T)
        near = points[is_ground & (cells > 0) & (cells <= 8)] - points[row]
        weights = np.append(1 / (1 + np.hypot(*near[:, :2].T)) ** 2, 1e-3)
        near, roots = np.vstack([near, [0, 0, -heights[row]]]), np.sqrt(weights / weights.sum())
        rows = roots[:, None] * np.insert(near[:, :2], 0, 1, axis=1)
        (level, *slope), squares, *_ = np.linalg.lstsq(
            np.vstack([rows, 0.02**0.5 * np.eye(3)[1:]]),
            np.append(roots * near[:, 2], [0, 0]),
            rcond=None,
        )
        offset = at[row] - points[row]
        height = offset[2] - level - offset[:2] @ slope
        expected = [height, height / (np.sqrt(squares.sum()) + 0.05), np.hypot(*slope)]
        wide = [values[row] for name, values in found.items() if name.startswith("wide")]
        np.testing.assert_allclose(wide, expected, rtol=2e-3, atol=2e-3)


def test_a_bump_that_was_taken_for_ground_stands_above_every_plane(rng):
    points = grid(rng, lambda x, y: 0.1 * x)
    points[820, 2] += 0.25
    found = channels(points, np.ones(1600, bool), np.zeros(1600))
    for name in ("narrow plane", "wide plane", "own side's plane"):
        assert found[name][820] == pytest.approx(0.25, abs=0.01)
        assert found[f"{name}, slope"][820] == pytest.approx(0.1, abs=0.01)


def test_one_plane_keeps_to_its_side_of_a_cliff(rng):
    points = grid(rng, lambda x, y: 5.0 * (x > 20))
    found = channels(points, np.ones(1600, bool), np.zeros(1600))
    rim = np.floor(points[:, 0]) == 20
    assert np.abs(found["own side's plane"][rim]).max() < 0.01
    assert found["narrow plane"][rim].min() > 0.5


def test_the_ground_surface_decides_under_a_wide_roof(rng):
    points = grid(rng, lambda x, y: 9.0 * (x > 5))
    found = channels(points, points[:, 2] == 0, points[:, 2])
    np.testing.assert_allclose(found["wide plane"], points[:, 2], atol=1e-3)
