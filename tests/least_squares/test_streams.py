"""float64 runs on the CPU, and on a Mac the default device, which all threads share, is the GPU."""

import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.backend import current_route
from mlx_lattice.backend.mlx_internals import IS_OLDER_MLX
from mlx_lattice.least_squares import (
    LM,
    SE3,
    Huber,
    Parameter,
    cat,
    jacobian,
    psjac,
    read_problem,
    solve,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture
def no_default_stream(monkeypatch):
    """Only what names the CPU can run. This also sees the operations that MLX's transforms add."""
    if mx.stream.__module__ == "tests.gpu_rules":
        pytest.skip("needs MLX's own streams")
    if IS_OLDER_MLX:
        pytest.skip("before 0.32.5, MLX's gradient of arctan2 uses the default stream")
    with ThreadPoolExecutor(1) as pool:
        foreign = pool.submit(mx.new_stream, mx.cpu).result()
    monkeypatch.setattr(mx, "cpu", mx.default_stream(mx.cpu))
    with mx.stream(foreign):
        with pytest.raises(RuntimeError):
            mx.eval(mx.array([1.0], mx.float64) + 1)
        yield [mx.gpu]


@pytest.fixture(params=["default_devices", "no_default_stream"])
def device_is_left_alone(request):
    devices = request.getfixturevalue(request.param)
    yield
    assert devices == [mx.gpu]


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("name", ["planar.g2o", "spatial.g2o", "cameras.txt"])
def test_files(device_is_left_alone, samples, tmp_path, name, solver):
    problem = read_problem(samples / name)
    summary = problem.solve(solver=solver, kernel=Huber(), max_steps=2, progress=False)
    problem.save(tmp_path / name)
    assert summary.steps == 2 and (summary.solver == "cg") == (solver == "cg")


def test_jacobians(device_is_left_alone):
    poses = Parameter(SE3.Exp(np.zeros((2, 6))))
    (J,) = jacobian(2 * poses[[1, 0]].Log() - np.ones(6), [poses])
    np.testing.assert_allclose(J.T @ (J @ np.ones(12)), 4)
    np.testing.assert_allclose(J.values, 2 * np.array([np.eye(6)] * 2))


def test_a_function_of_lie_operations(device_is_left_alone, capsys):
    runpy.run_path(str(ROOT / "examples" / "pose_graph.py"))
    assert shrinks(capsys.readouterr().out)


def shrinks(report):
    before, after = re.search(r"([\d.]+) -> ([\d.]+)", report).groups()
    return float(after) < float(before) / 2


def test_a_function_that_names_no_stream_gets_the_cpu_and_gives_it_back(default_devices, capsys):
    runpy.run_path(str(ROOT / "examples" / "bundle_adjustment.py"))
    assert shrinks(capsys.readouterr().out) and default_devices[-1] == mx.gpu


def test_lists_keep_their_digits_beside_float64(default_devices):
    table = Parameter(np.zeros((1, 1)))
    assert (table - [0.1]).tolist() == [[-0.1]] and cat([[[0.1]], table]).tolist()[0] == [0.1]
    table.data = [[0.1]]
    assert table.tolist() == [[0.1]] and Parameter([[0.1]]).dtype == mx.float32
    pose = Parameter(SE3.identity(1, dtype=mx.float64))
    assert pose.Act([0.1, 0, 0]).tolist() == [[0.1, 0, 0]]


def test_a_fault_in_a_function_gives_the_device_back(default_devices):
    with pytest.raises(ValueError, match="reshape"):
        psjac(lambda x: (x + 1).reshape(7))(Parameter(np.zeros((2, 1))))
    assert default_devices[-1] == mx.gpu


def test_overlapping_solves_keep_the_cpu_until_both_end_and_no_route_changes(
    default_devices, monkeypatch
):
    monkeypatch.delenv("MLX_LATTICE_BACKEND", raising=False)
    on_gpu = "metal" if sys.platform == "darwin" else "reference"
    inside, leave = ([threading.Event(), threading.Event()] for _ in range(2))

    def fit(turn):
        @psjac
        def residual(x):
            square = x * x
            inside[turn].set()
            assert leave[turn].wait(60)
            return square - 2

        table = Parameter(np.ones((1, 1)))
        solve(lambda: residual(table), progress=False)
        return table.tolist()[0][0]

    with ThreadPoolExecutor(2) as pool:
        roots, seen = [], []
        for turn in range(2):
            roots.append(pool.submit(fit, turn))
            assert inside[turn].wait(60)
        for turn in range(2):
            seen.append((current_route().name, Parameter([[1.0]]).dtype))
            leave[turn].set()
            roots[turn].exception()
    assert [root.result() for root in roots] == pytest.approx([2**0.5] * 2)
    assert seen == [(on_gpu, mx.float32)] * 2 and mx.default_device() == mx.gpu


def test_a_model_may_do_float64_arithmetic_of_its_own(default_devices):
    class Model:
        table = None

        def __call__(self, goal):
            return self.table - goal / 3

    model = Model()
    model.table = Parameter(np.zeros((1, 1)))
    assert LM(model).step(mx.array([1.0], mx.float64)) < 1e-8
