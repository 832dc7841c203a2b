"""Small clouds and files."""

import tracemalloc

import laspy
import numpy as np

from mlx_lattice import io

FEET = 'PROJCS["a",GEOGCS["b",UNIT["degree",0.01745]],PROJECTION["c"],UNIT["foot",0.3048]]'


def make_cloud(count=50):
    rng = np.random.default_rng(0)
    fields = {
        "intensity": rng.random(count, np.float32),
        "rgb": rng.integers(0, 256, (count, 3), np.uint8),
        "label": rng.integers(-1, 300, count),
        "normal": rng.normal(size=(count, 3)),
    }
    return io.PointCloud(rng.random((count, 3)) * 100 + [500_000, 5_000_000, 0], fields)


def make_las(path, count=60, point_format=3, vlrs=()):
    rng = np.random.default_rng(1)
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.01, 0.01, 0.001], [1e5, 4e6, 0]
    header.vlrs.extend(vlrs)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(count, header=header))
    for name in ("X", "Y", "Z", "intensity", "red", "green", "blue"):
        data[name] = rng.integers(0, 65536, count)
    data.withheld = rng.integers(0, 2, count)
    data.write(path)
    return path


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
