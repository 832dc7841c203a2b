"""Points as an image, shaded by depth so that shapes show without normals."""

import numpy as np


def _axes(turn: float, tilt: float) -> np.ndarray:
    """The directions of right, up and towards the eye, for a camera at these angles in degrees."""
    turn, tilt = np.radians([turn, tilt])
    right = np.array([np.cos(turn), np.sin(turn), 0])
    ahead, vertical = np.array([-np.sin(turn), np.cos(turn), 0]), np.array([0, 0, 1])
    up = np.sin(tilt) * ahead + np.cos(tilt) * vertical
    return np.array([right, up, np.cross(right, up)]).round(12)


VIEWS = {"top": _axes(0, 90), "side": _axes(0, 0), "oblique": _axes(30, 36)}

_PIXELS = 800
_MARGIN = 12


def render(xyz: np.ndarray, view: str) -> tuple[np.ndarray, np.ndarray, tuple[float, ...]]:
    """Project points, each as a small disc.

    Returns:
        The point that each pixel shows, or -1; each pixel's brightness; and the left, right,
        bottom and top of the image in the points' units. The first row is the bottom one.
    """
    if not len(xyz):
        return np.full((1, 1), -1), np.ones((1, 1)), (0, 1, 0, 1)
    projected = xyz @ VIEWS[view].T
    low, span = projected.min(axis=0), np.ptp(projected, axis=0)
    pixel = (span[:2].max() or 1.0) / _PIXELS
    column, row = (((projected - low)[:, :2] / pixel).astype(int) + _MARGIN).T
    shape = (row.max() + _MARGIN + 1, column.max() + _MARGIN + 1)
    order = np.argsort(projected[:, 2])
    # A pixel holds the rank by nearness of its point, so the largest value is the one in front.
    centres = np.full(shape, -1, np.int32)
    np.maximum.at(centres, (row[order], column[order]), np.arange(len(xyz), dtype=np.int32))
    radius = float(np.clip(1.05 * np.sqrt(centres.size / len(xyz)), 1.5, 6))
    # A disc is a stack of lines, which grow wider towards its middle.
    ranks, line, reach = centres.copy(), centres.copy(), 0
    for dy in range(int(radius), -1, -1):
        while np.hypot(reach + 1, dy) <= radius:
            reach += 1
            np.maximum(line[:, reach:], centres[:, :-reach], out=line[:, reach:])
            np.maximum(line[:, :-reach], centres[:, reach:], out=line[:, :-reach])
        np.maximum(ranks[dy:], line[: shape[0] - dy], out=ranks[dy:])
        np.maximum(ranks[: shape[0] - dy], line[dy:], out=ranks[: shape[0] - dy])
    shown = np.where(ranks < 0, -1, order[ranks])
    # Eye-dome lighting: a pixel is darker the more its neighbours stand in front of it.
    nearness = np.where(shown < 0, -np.inf, projected[shown, 2] / pixel).astype(np.float32)
    shadow = np.zeros(shape, np.float32)
    for shift in np.array([[0, 3], [3, 0], [0, -3], [-3, 0]]):
        step = np.roll(nearness, shift, (0, 1)) - np.where(shown < 0, 0, nearness)
        shadow += np.log1p(step.clip(0, 60) / 4)
    left, bottom = low[:2] - _MARGIN * pixel
    extent = (left, left + shape[1] * pixel, bottom, bottom + shape[0] * pixel)
    return shown, 0.42 + 0.63 * np.exp(-0.2 * shadow), extent
