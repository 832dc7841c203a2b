from contextlib import nullcontext

import mlx.core as mx
import pytest

from metal.emulator import emulated, unavailable_reason
from mlx_lattice.backend import using_route
from mlx_lattice.backend.metal import selfcheck


@pytest.fixture
def device():
    """The Metal route as users get it: on an Apple GPU, or else emulated."""
    on_mac = mx.metal.is_available()
    if not on_mac and (reason := unavailable_reason()):
        pytest.skip(reason)
    with nullcontext() if on_mac else emulated() as counters, using_route("metal"):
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
