import pytest

from mlx_lattice.backend.metal import selfcheck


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
