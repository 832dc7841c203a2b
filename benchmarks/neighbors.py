"""Neighbour search against SciPy's k-d tree, and the cost of edge lists and octree levels.

Every timing starts from bare coordinates, so it includes building the index.
"""

import sys
from collections.abc import Iterator

import mlx.core as mx
import numpy as np
from scipy.spatial import cKDTree

from benchmarks import harness
from benchmarks.harness import Bench, Case, Result, milliseconds, time_together
from mlx_lattice import backend, ops

POINTS, K, RADIUS = 100_000, 16, 3


def _clouds(bench: Bench) -> dict[str, np.ndarray]:
    uniform = np.random.default_rng(0).integers(0, [1, 1000, 1000, 1000], (POINTS, 4), np.int32)
    outliers = uniform.copy()
    outliers[:100] <<= 21
    scans = {name: coords[:POINTS] for name, coords in bench.scans.items()}
    return {"uniform": uniform, "far outliers": outliers, **scans}


def _against_scipy(bench: Bench, name: str, coords: np.ndarray) -> Result:
    points, array = coords[:, 1:].astype(float), mx.array(coords)

    def ours() -> mx.array:
        return ops.build_knn_relation(array, k=K).distances

    def theirs() -> np.ndarray:
        return cKDTree(points).query(points, k=K, workers=bench.threads)[0]

    np.testing.assert_allclose(ours(), theirs().ravel() ** 2, rtol=1e-6)
    own, peer = time_together([ours, lambda: [theirs().size]], bench.repeats)
    case = Case(name, len(coords), K * len(coords), K, 0, "relations", "int32")
    against = f"× cKDTree's time ({milliseconds(peer.best)})"
    return Result("kNN", case, milliseconds(own.best), own.best / peer.best, against, 1.5, True)


def knn(bench: Bench) -> Iterator[Result]:
    for name, coords in _clouds(bench).items():
        yield _against_scipy(bench, name, coords)


def _against_search(bench: Bench, name: str, coords: np.ndarray) -> Iterator[Result]:
    array = mx.array(coords)
    level = ops.occupancy_downsample(array)
    works = {
        "3³ search": lambda: backend.prepare(
            harness.submanifold_map(harness.random_tensor(coords, 0))
        ),
        "3³ edges": lambda: vars(ops.build_submanifold_kernel_relation(array).edges),
        f"radius {RADIUS}": lambda: ops.build_radius_relation(array, radius=RADIUS).distances,
        "morton_order": lambda: ops.morton_order(array),
        "downsample_coords": lambda: ops.downsample_coords(array).coords,
        "occupancy_downsample": lambda: vars(ops.occupancy_downsample(array)),
        "occupancy_expand": lambda: vars(ops.occupancy_expand(level.coords, level.occupancy)),
    }
    case = Case(name, len(coords), harness.count_edges(coords), 27, 0, "relations", "int32")
    timings = time_together(list(works.values()), bench.repeats)
    for work, timing in zip(works, timings, strict=True):
        ratio = timing.best / timings[0].best
        yield Result(work, case, milliseconds(timing.best), ratio, "× the 3³ search's time")


def coordinates(bench: Bench) -> Iterator[Result]:
    for name, coords in bench.scans.items():
        yield from _against_search(bench, name, coords)


if __name__ == "__main__":
    sys.exit(harness.main(__doc__, [knn, coordinates]))
