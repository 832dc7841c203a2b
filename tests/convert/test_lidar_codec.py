"""A published TorchSparse model, rebuilt on our own layers."""

import json

import mlx.core as mx
import numpy as np
import pytest

from examples import lidar_codec
from mlx_lattice import io

HEADER_BYTES = 256


@pytest.fixture(scope="module")
def checkpoint(shared):
    pytest.importorskip("torch")
    return shared / "checkpoints/reno_kitti.pt"


@pytest.mark.parametrize("step", [16, 64, 256])
def test_bits_per_point_file_size_and_round_trip(shared, checkpoint, step):
    known = json.loads((shared / "checkpoints/reno_kitti_golden.json").read_text())
    known = known["step_mm"][str(step)]
    network = lidar_codec.load_network(checkpoint)
    voxels = lidar_codec.quantize(io.read_points(shared / "data/scans/kitti_sweep.bin").xyz, step)
    data, bits = lidar_codec.encode(network, voxels, step)
    assert len(voxels) == known["voxels"]
    assert bits / known["points"] == pytest.approx(known["bits_per_point"], abs=0.001)
    assert bits / 8 < len(data) < 1.01 * bits / 8 + HEADER_BYTES
    decoded, _ = lidar_codec.decode(network, data)
    np.testing.assert_array_equal(lidar_codec.sorted_rows(decoded), voxels)


def test_command_compresses_and_decompresses(shared, checkpoint, tmp_path):
    scan, packed, points = (
        shared / "data/scans/kitti_sweep.bin",
        tmp_path / "a.reno",
        tmp_path / "a.ply",
    )
    lidar_codec.main([str(checkpoint), str(scan), "--step", "1024", "--out", str(packed)])
    lidar_codec.main([str(checkpoint), str(packed), "--out", str(points)])
    found, wanted = (
        lidar_codec.quantize(io.read_points(path).xyz, 1024) for path in (points, scan)
    )
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("count", [1, 300])
def test_untrained_network_round_trips_and_refuses_damage(count):
    mx.random.seed(0)
    cells = np.random.default_rng(0).integers(-12, 12, (count, 3))
    voxels = mx.array(np.unique(np.pad(cells, ((0, 0), (1, 0))), axis=0), mx.int32)
    network = lidar_codec.Reno()
    data, _ = lidar_codec.encode(network, voxels, 1.0)
    np.testing.assert_array_equal(
        lidar_codec.sorted_rows(lidar_codec.decode(network, data)[0]), voxels
    )
    for damaged, fragment in (
        (data[:-1], "truncated"),
        (data + b"0", "damaged"),
        (b"RENO\2" + data[5:], "version 2"),
    ):
        with pytest.raises(ValueError, match=fragment):
            lidar_codec.decode(network, damaged)
