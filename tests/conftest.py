import os
import re
from contextlib import ExitStack, nullcontext
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import emulated, unavailable_reason
from mlx_lattice.backend import current_route, using_route
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX
from tests.gpu_rules import pretend_gpu

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Otherwise the newest Apple GPUs round float32 to 10 bits inside MLX's own matmul.
os.environ.setdefault("MLX_ENABLE_TF32", "0")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party data beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the third-party data in ../shared")
    return SHARED


@pytest.fixture
def gpu():
    """The GPU that `device` emulates. A test may override this, or parametrize it."""
    return os.environ.get("MLX_LATTICE_TEST_GPU", "m1")


@pytest.fixture
def device(gpu):
    """The Metal route as users get it: on an Apple GPU, or else emulated."""
    on_mac = mx.metal.is_available()
    if not on_mac and (reason := unavailable_reason()):
        pytest.skip(reason)
    with nullcontext() if on_mac else emulated(gpu=gpu) as counters, using_route("metal"):
        yield counters


@pytest.fixture(params=["cpu", "reference", "metal"])
def route(request):
    """Run the test on each route."""
    with ExitStack() as stack:
        if request.param == "metal":
            request.getfixturevalue("device")
            # A faulty shader must fail the test, not fall back to the reference.
            stack.enter_context(selfcheck.disabled())
        if request.param == "cpu":
            stack.enter_context(mx.stream(mx.cpu))
        stack.enter_context(using_route(request.param))
        assert current_route().name == request.param
        yield request.param


@pytest.fixture
def on_cpu():
    """For tests of peak memory: a GPU frees an array only when its command buffer ends."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def default_devices(monkeypatch):
    """MLX acts as on a Mac. This lists each device that becomes the default, the GPU first."""
    return pretend_gpu(monkeypatch)


@pytest.fixture
def cpu_route(on_cpu):
    with using_route("cpu"):
        yield current_route()


@pytest.fixture
def kernels(cpu_route, monkeypatch):
    """The names of the kernels that pass over features, in the order in which they are called."""
    called = []

    def record(name, kernel):
        monkeypatch.setattr(cpu_route, name, lambda *a: called.append(name) or kernel(*a))

    for name in ("gather_gemm", "channel_affine", "channel_moments"):
        record(name, getattr(cpu_route, name))
    concatenate = cpu_route.shortcuts["concatenate"]
    copying = lambda *a: called.append("concatenate") or concatenate(*a)  # noqa: E731
    monkeypatch.setitem(cpu_route.shortcuts, "concatenate", copying)
    return called


@pytest.fixture
def reference_route():
    with using_route("reference"):
        yield current_route()


@pytest.fixture
def rng():
    mx.random.seed(0)
    return np.random.default_rng(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except ValueError as error:
        if IS_OLDER_MLX and re.search("vmap] Not .* for (CustomKernel|Depends)", str(error)):
            pytest.skip("before 0.32.5, mx.vmap maps what is inside a custom function too")
        raise
