"""MLX has one default device for all threads, so our work must leave it alone."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from mlx_lattice.backend import reference
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.cli import diagnosis


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_stream_block_changes_the_device_of_other_threads(default_devices):
    with mx.stream(mx.cpu):
        assert elsewhere(mx.default_device) == mx.cpu
    assert elsewhere(mx.default_device) == mx.gpu


@pytest.mark.parametrize("checker", ["first use", "doctor"])
def test_checks_multiply_on_the_cpu_and_leave_other_threads_on_the_gpu(
    default_devices, monkeypatch, checker
):
    seen, matmul = [], mx.matmul

    def watched(*operands, stream=None):
        seen.append((stream, elsewhere(mx.default_device)))
        return matmul(*operands, stream=stream)

    monkeypatch.setattr(mx, "matmul", watched)
    if checker == "doctor":
        check = next(check for name, _, check in diagnosis.PLAN if name == "weight_gradient")
        assert diagnosis._judge(check)["status"] == "ok"
    else:
        kernel = reference.ROUTE.weight_gradient
        sizes = {"n_rows": 9, "c_in": 3, "c_out": 2}
        assert selfcheck._find_fault(kernel, "weight_gradient", mx.float32, sizes) is None
    assert seen[0] == (mx.cpu, mx.gpu) and default_devices == [mx.gpu]
