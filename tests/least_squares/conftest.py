from pathlib import Path

import mlx.core as mx
import pytest


@pytest.fixture
def cpu_stream():
    """For tests that do float64 arithmetic of their own."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def samples():
    return Path(__file__).parents[1] / "fixtures" / "least_squares"
