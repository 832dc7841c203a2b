import mlx.core as mx
import pytest

from metal.emulator import emulated
from mlx_lattice.backend.cases import Sample
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.metal.matrix_unit import at_most, matrix_unit


@pytest.fixture
def shaders(device):
    """The Metal route with no fallback to hide a fault."""
    with selfcheck.disabled():
        yield


@pytest.fixture
def counts(device, shaders):
    """The emulator's counters. Each launch runs as it is made, whether or not it is needed."""
    if device is None:
        pytest.skip("only the emulator counts")
    with emulated(at_once=True) as counters:
        yield counters


@pytest.fixture
def on_unit(unit, shaders):
    """Products in half precision take the matrix unit of the test's ``unit`` parameter."""
    with at_most(unit):
        if matrix_unit(mx.float16) != unit:
            pytest.skip("this Mac has no tensor operations")
        yield


@pytest.fixture(params=["simdgroup", "tensor_ops"])
def unit(request):
    return request.param


@pytest.fixture
def unit_sample(unit, on_unit):
    """Operands for each matrix unit in turn, in the most exact dtype that it takes."""
    return Sample(mx.float32 if unit == "simdgroup" else mx.float16)
