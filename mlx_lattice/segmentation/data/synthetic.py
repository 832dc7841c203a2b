"""Generated scans of a small town, for demonstrations, tests and benchmarks."""

import numpy as np

from mlx_lattice.io import PointCloud

SCENE_CLASSES = {0: "ground", 1: "building", 2: "tree", 3: "car", 4: "pole"}

_LOT = 20.0
_STREET = 6.0


def _box(rng: np.random.Generator, size: np.ndarray, density: float, ridge: float) -> np.ndarray:
    """The walls and the top of a box on the origin, with a gabled roof if ``ridge`` is not 0."""
    areas = np.array([size[1] * size[2], size[0] * size[2], size[0] * size[1]]) * [1.4, 1.4, 1]
    count = int(areas.sum() * density)
    points = rng.random((count, 3))
    face = rng.choice(3, count, p=areas / areas.sum())
    points[np.arange(count), face] = np.where(face == 2, 1, rng.integers(0, 2, count))
    roof = 1 + ridge / size[2] * (1 - np.abs(2 * points[:, 1] - 1))
    points[:, 2] *= roof
    return (points - [0.5, 0.5, 0]) * size


def _stick(rng: np.random.Generator, height: float, density: float) -> np.ndarray:
    count = int(1.5 * height * density) + 1
    return np.column_stack([rng.normal(0, 0.06, (count, 2)), rng.random(count) * height])


def _tree(rng: np.random.Generator, density: float) -> np.ndarray:
    radius, trunk = rng.uniform(1.4, 2.8), rng.uniform(1.5, 3.5)
    crown = rng.normal(size=(int(14 * radius**2 * density), 3))
    crown *= radius * rng.uniform(0.6, 1, (len(crown), 1)) / np.linalg.norm(crown, axis=1)[:, None]
    crown[:, 2] = (crown[:, 2] + radius) * rng.uniform(0.9, 1.5) + trunk
    return np.concatenate([crown, _stick(rng, trunk + 1, density)])


def _lot(rng: np.random.Generator, density: float) -> list[tuple[np.ndarray, int]]:
    """One block with its two streets: the points and the class of each object."""
    side, centre = _LOT - _STREET, np.array([_LOT + _STREET, _LOT + _STREET, 0]) / 2
    ground = rng.random((int(_LOT**2 * density), 3)) * [_LOT, _LOT, 0]
    objects = []
    if rng.random() < 0.65:
        size = np.array([rng.uniform(7, 11), rng.uniform(6, 9), rng.uniform(3.5, 10)])
        house = _box(rng, size, density, ridge=rng.choice([0, 2, 3]))
        if rng.random() < 0.5:
            house, size = house[:, [1, 0, 2]], size[[1, 0, 2]]
        objects.append((house + centre, 1))
        ground = ground[(np.abs(ground - centre)[:, :2] > size[:2] / 2).any(axis=1)]
        trees = np.array([[_STREET + 0.5, _LOT - 1, 0]])[: rng.integers(0, 2)]
    else:
        trees = centre + (rng.random((rng.integers(3, 6), 3)) - 0.5) * [side - 3, side - 3, 0]
    objects += [(_tree(rng, density) + place, 2) for place in trees]
    for along in (_STREET + 3.5, _STREET + 10):
        for axes in ([0, 1, 2], [1, 0, 2]):
            if rng.random() < 0.5:
                size = np.array([rng.uniform(3.8, 4.8), 1.8, rng.uniform(1.1, 1.6)])
                place = [along + rng.uniform(-0.7, 0.7), rng.choice([1.4, _STREET - 1.6]), 0.25]
                objects.append(((_box(rng, size, 1.6 * density, 0) + place)[:, axes], 3))
    for place in ([_STREET, _STREET, 0], [_LOT - 0.5, _STREET, 0]):
        if rng.random() < 0.7:
            objects.append((_stick(rng, rng.uniform(4, 7), 1.5 * density) + place, 4))
    return [(ground, 0), *objects]


def generate_scene(seed: int = 0, *, size: float = 60.0, density: float = 6.0) -> PointCloud:
    """A square of town on rolling ground, with the fields ``label`` and ``intensity``.

    Args:
        seed: Each gives another town.
        size: The side in metres, rounded to whole blocks of 20.
        density: Points for each square metre of surface.

    Returns:
        A cloud whose classes are those of ``SCENE_CLASSES``. Its intensity is noise, so that
        only shape tells them apart.
    """
    if not (size > 0 and density > 0):
        raise ValueError(f"size is {size} and density {density}; both must be positive.")
    rng = np.random.default_rng(seed)
    lots = max(round(size / _LOT), 1)
    objects = [
        (points + np.array([column, row, 0]) * _LOT, label)
        for column, row in np.ndindex(lots, lots)
        for points, label in _lot(rng, density)
    ]
    xyz = np.concatenate([points for points, _ in objects])
    labels = np.concatenate([np.full(len(points), label, np.uint8) for points, label in objects])
    xyz[:, 2] += 0.5 * np.sin(xyz[:, :2] / [17, 23] + rng.uniform(0, 7, 2)).sum(axis=1)
    xyz += rng.normal(0, 0.025, xyz.shape)
    intensity = rng.integers(20, 200, len(xyz), np.uint16)
    return PointCloud(xyz, {"label": labels, "intensity": intensity})
