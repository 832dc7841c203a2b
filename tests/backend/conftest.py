import pytest

from mlx_lattice.backend.cases import Sample


@pytest.fixture
def sample():
    return Sample()
