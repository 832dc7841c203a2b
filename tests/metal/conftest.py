from contextlib import nullcontext

import mlx.core as mx
import pytest

from metal.emulator import emulated, unavailable_reason
from mlx_lattice.backend.metal import selfcheck


@pytest.fixture
def device(monkeypatch):
    """The Metal route as users get it: on an Apple GPU, or else emulated."""
    on_mac = mx.metal.is_available()
    if not on_mac and (reason := unavailable_reason()):
        pytest.skip(reason)
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "metal")
    with nullcontext() if on_mac else emulated() as counters:
        yield counters


@pytest.fixture
def shaders(device):
    """The Metal route with no fallback to hide a fault."""
    with selfcheck.disabled():
        yield


@pytest.fixture
def counts(device, shaders):
    """The emulator's counters."""
    if device is None:
        pytest.skip("only the emulator counts")
    return device
