import itertools

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import Segments, segments_from_table
from mlx_lattice.backend.cases import FLOATS
from mlx_lattice.backend.metal.route import ROUTE
from tests.backend.agreement import agree_on_case

pytestmark = pytest.mark.usefixtures("shaders")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "lengths",
    [[1], [0, 3, 0, 7, 1], [256, 256, 31, 32, 33, 0, 900, 5]],
    ids=["one", "short", "long"],
)
def test_segments(dtype, lengths):
    for kernel, weighted in itertools.product(("segment_reduce", "segment_match"), (False, True)):
        agree_on_case(kernel, dtype, lengths, 6, weighted)


def test_max_keeps_nan_and_minus_infinity():
    values = mx.full((700, 2), -mx.inf)
    values[400, 0] = mx.nan
    segments = segments_from_table(mx.arange(700, dtype=mx.int32)[None], 700)
    np.testing.assert_array_equal(
        ROUTE.segment_reduce(values, segments, "max"), [[np.nan, -np.inf]]
    )


def test_one_huge_segment_is_reduced_in_parallel(counts, monkeypatch):
    from mlx_lattice.backend.metal import segments as module

    def last_stage(**arguments):
        counts.reset()
        return module._SHADERS[0](**arguments)

    monkeypatch.setattr(module, "_SEGMENTS", last_stage)
    segments = Segments(mx.array([0, 3, 20000]), mx.arange(20000), None, 20000)
    assert ROUTE.segment_reduce(mx.ones((20000, 1)), segments, "sum").tolist() == [[3], [19997]]
    assert counts.bytes_loaded < 20000 * 8 / 40


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("n_rows", "channels"), [(1, 1), (7, 3), (650, 18), (2, 1030)])
def test_channels(dtype, n_rows, channels):
    for kernel in ("channel_affine", "channel_moments", "channel_sums", "channel_combine"):
        agree_on_case(kernel, dtype, n_rows, channels)


def test_moments_far_from_zero():
    values = np.random.default_rng(2).normal([1e4, 0.3], [0.01, 0], (3000, 2)).astype(np.float32)
    mean, variance = ROUTE.channel_moments(mx.array(values))
    np.testing.assert_allclose(mean, values.mean(axis=0, dtype=np.float64), rtol=1e-7)
    np.testing.assert_allclose(variance, values.var(axis=0, dtype=np.float64), rtol=1e-5)
