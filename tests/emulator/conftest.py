import pytest

from metal.emulator import unavailable_reason


@pytest.fixture(autouse=True)
def _needs_the_emulator():
    if reason := unavailable_reason():
        pytest.skip(reason)
