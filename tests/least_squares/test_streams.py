"""float64 must never be computed on the default stream, which on a Mac is the GPU's."""

import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.least_squares import SE3, Huber, Parameter, jacobian, read_problem

ROOT = Path(__file__).parents[2]


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The default device claims to be a GPU, and has a stream on which nothing can run."""
    if mx.metal.is_available():
        yield
        return
    with ThreadPoolExecutor(1) as pool:
        foreign = pool.submit(mx.new_stream, mx.cpu).result()
    own, enter = mx.default_stream(mx.cpu), mx.stream
    monkeypatch.setattr(mx, "stream", lambda device: enter(own))
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    with enter(foreign):
        with pytest.raises(RuntimeError):
            mx.eval(mx.array([1.0], mx.float64) + 1)
        yield


@pytest.mark.parametrize("solver", ["auto", "cg"])
@pytest.mark.parametrize("name", ["planar.g2o", "spatial.g2o", "cameras.txt"])
def test_files(pretend_gpu, samples, tmp_path, name, solver):
    problem = read_problem(samples / name)
    summary = problem.solve(solver=solver, kernel=Huber(), max_steps=2, progress=False)
    problem.save(tmp_path / name)
    assert summary.steps == 2 and (summary.solver == "cg") == (solver == "cg")


def test_jacobians(pretend_gpu):
    poses = Parameter(SE3.Exp(np.zeros((2, 6))))
    (J,) = jacobian(2 * poses[[1, 0]].Log() - np.ones(6), [poses])
    np.testing.assert_allclose(J.T @ (J @ np.ones(12)), 4)
    np.testing.assert_allclose(J.values, 2 * np.array([np.eye(6)] * 2))


@pytest.mark.parametrize("name", ["bundle_adjustment.py", "pose_graph.py"])
def test_examples_shrink_their_error(pretend_gpu, name, capsys):
    runpy.run_path(str(ROOT / "examples" / name))
    before, after = re.search(r"([\d.]+) -> ([\d.]+)", capsys.readouterr().out).groups()
    assert float(after) < float(before) / 2
