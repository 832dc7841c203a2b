"""MLX has one default device for all threads, so our work must leave it alone."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice
from mlx_lattice.backend import reference
from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.mlx_internals import CallableArray, initialize, retry_on_cpu
from mlx_lattice.cli import diagnosis


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_stream_block_changes_the_device_of_other_threads(default_devices):
    with mx.stream(mx.cpu):
        assert elsewhere(mx.default_device) == mx.cpu
    assert elsewhere(mx.default_device) == mx.gpu


def test_only_the_retry_changes_the_device():
    change = re.compile(r"(?<!`)mx\.(stream|set_default_device|StreamContext)\(")
    sources = Path(mlx_lattice.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if change.search(path.read_text())] == [
        "mlx_internals.py"
    ]


def test_mlx_refuses_at_once_and_names_the_gpu(default_devices):
    wide, square = mx.array([0.1], mx.float64), mx.array([[2.0]])
    assert retry_on_cpu(lambda: square + 1).item() == 3 and default_devices == [mx.gpu]
    assert retry_on_cpu(lambda: wide + 1).item() == 1.1
    assert retry_on_cpu(lambda: mx.linalg.inv(square)).item() == 0.5
    assert mx.default_device() == mx.gpu


def test_float64_gets_another_class_with_no_operation(tmp_path):
    def square(x):
        new = CallableArray.__new__(CallableArray)
        initialize(new, x)
        for name, array in (("old", x), ("new", new)):
            mx.export_to_dot(str(tmp_path / name), array)
        assert (tmp_path / "old").read_text() == (tmp_path / "new").read_text()
        return (new * new).sum()

    with mx.stream(mx.cpu):
        x = mx.array([0.1], mx.float64)
        assert square(x).item() == 0.1 * 0.1
        np.testing.assert_array_equal(mx.grad(square)(x), [0.2])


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
