"""The outdoor and the indoor scan: real ones from a folder, or else generated ones as dense.

The generated scans come from casting a sensor's rays at a scene of boxes. Their constants give the
real scans' rows and links per row to within 2%, and those of a U-Net's coarser levels roughly.
Their rows' taps are about as varied too, which decides how much work a GPU wastes.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_lattice.io import read_points


def _ranges(rays: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far each ray from the origin goes, and which box it hits. It starts inside box 0."""
    inverse = 1 / np.ascontiguousarray(rays.T, np.float32)
    for number, corners in enumerate(np.stack([lows, highs], axis=1).astype(np.float32)):
        crossings = corners[:, :, None] * inverse
        enters, leaves = crossings.min(axis=0).max(axis=0), crossings.max(axis=0).min(axis=0)
        if number == 0:
            ranges, boxes = leaves, np.zeros(len(rays), int)
        hits = (enters > 0) & (enters < np.minimum(leaves, ranges))
        ranges, boxes = np.where(hits, enters, ranges), np.where(hits, number, boxes)
    return ranges, boxes


def _scene(
    room: np.ndarray, places: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the room, and of boxes that stand on its floor."""
    bases = np.column_stack([places - sizes[:, :2] / 2, np.full(len(places), room[0, 2])])
    return np.vstack([room[0], bases]), np.vstack([room[1], bases + sizes])


def _turned(rays: np.ndarray, angle: float) -> np.ndarray:
    """About the vertical, so that no wall lies along the voxel grid."""
    cos, sin = np.cos(angle), np.sin(angle)
    return rays @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def _tilted(points: np.ndarray, angle: float) -> np.ndarray:
    """Forwards, so that the ground does not lie along the voxel grid either."""
    return np.roll(_turned(np.roll(points, 1, axis=1), angle), -1, axis=1)


def street() -> np.ndarray:
    """One turn of a 64-beam LiDAR on a car, between houses, cars and bushes."""
    rng = np.random.default_rng(0)
    up, around = np.meshgrid(
        np.radians(np.linspace(-21.65, 2, 64)), np.linspace(0.001, 2 * np.pi, 1710)
    )
    rays = np.stack([np.cos(around), np.sin(around), np.tan(up)], axis=-1).reshape(-1, 3)
    rays /= np.linalg.norm(rays, axis=1, keepdims=True)
    places = rng.uniform([-50, 4.6], [50, 37], (90, 2)) * rng.choice([-1, 1], (90, 2))
    room = np.array([[-90, -60, -1.73], [90, 60, 9]])
    scene = _scene(room, places, rng.uniform(1, [4, 3, 4], (90, 3)))
    ranges, boxes = _ranges(_turned(rays, 0.1), *scene)
    # Every second box is a bush, which a ray enters some way.
    ranges = ranges + boxes % 2 * rng.exponential(0.32, len(rays)) + rng.normal(0, 0.022, len(rays))
    points = _tilted(rays * ranges[:, None], 0.03) + rng.normal(0, 0.0115, rays.shape)
    return points[ranges < 80]


def office() -> np.ndarray:
    """One frame of a depth camera, which measures disparity in whole steps."""
    rng = np.random.default_rng(0)
    across, up = np.meshgrid(np.arange(-292.5, 293), np.arange(-216.5, 217))
    rays = np.stack([np.full(up.shape, 525), across, up], axis=-1).reshape(-1, 3) / 525
    places = rng.uniform([2.9, -2.5], [5, 2.5], (20, 2))
    room = np.array([[-1, -2, -1.3], [5.5, 1.9, 2]])
    scene = _scene(room, places, rng.uniform(0.1, [0.8, 0.8, 2], (20, 3)))
    depths, _ = _ranges(_turned(rays, 0.11), *scene)
    disparities = np.round(340 / depths + rng.normal(0, 0.15, len(rays)))
    points = _tilted(rays * (340 / disparities)[:, None], 0.12)
    # Some patches of the image have no depth.
    has_depth = np.kron(rng.random((145, 196)) > 0.085, np.ones((3, 3), bool))
    return points[has_depth[: up.shape[0], : up.shape[1]].ravel()]


class Scan(NamedTuple):
    file: str
    generate: Callable[[], np.ndarray]
    voxel_size: float

    def points(self, folder: Path | None) -> np.ndarray:
        """``(P, 3)`` float32, in shuffled order."""
        xyz = self.generate() if folder is None else read_points(folder / self.file).xyz
        return np.random.default_rng(0).permutation(xyz.astype(np.float32))

    def voxels(self, folder: Path | None) -> np.ndarray:
        """``(N, 4)`` int32 coordinates of one batch item, in shuffled order."""
        cells = np.floor(self.points(folder).astype(np.float64) / self.voxel_size)
        distinct = np.unique(cells.astype(np.int32), axis=0)
        return np.random.default_rng(0).permutation(np.pad(distinct, ((0, 0), (1, 0))))


SCANS = {
    "outdoor": Scan("kitti_sweep.bin", street, 0.05),
    "indoor": Scan("office.pcd", office, 0.02),
}


def add_scans_option(parser: argparse.ArgumentParser) -> None:
    files = [scan.file for scan in SCANS.values()]

    def folder(text: str) -> Path:
        if missing := [file for file in files if not Path(text, file).is_file()]:
            raise argparse.ArgumentTypeError(
                f"{text} lacks {' and '.join(missing)}; leave the option out for generated scans"
            )
        return Path(text)

    parser.add_argument(
        "--scans",
        type=folder,
        metavar="DIR",
        help=f"a folder with {' and '.join(files)} (default: generated scans of the same density)",
    )
