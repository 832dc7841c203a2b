"""The default linear solver, and the memory that it needs."""

import tracemalloc

import mlx.core as mx
import numpy as np
import pytest
import scipy.sparse

from mlx_lattice.least_squares import LM, Parameter, psjac, read_problem, solve
from mlx_lattice.least_squares.solvers import choice, lm


def between(edges, width=3):
    """A model that measures one row of a table from another."""
    table = Parameter(np.zeros((edges.max() + 1, width)))
    measured = np.random.default_rng(0).normal(size=(len(edges), width))
    return lambda: table[edges[:, 0]] - table[edges[:, 1]] - measured


def chain(start, stop):
    return np.c_[start : stop - 1, start + 1 : stop]


def tangle(count):
    return np.r_[chain(0, count), np.random.default_rng(0).integers(0, count, (2 * count, 2))]


def observed(camera, point):
    """A linear model with the sparsity of a bundle adjustment."""
    cameras, points = (Parameter(np.zeros((x.max() + 1, w))) for x, w in ((camera, 9), (point, 3)))
    rng = np.random.default_rng(0)
    lenses, pixels = rng.normal(size=(len(camera), 2, 12)), rng.normal(size=(len(camera), 2))

    @psjac
    def error(a, b, lenses):
        return (lenses * mx.concatenate([a, b], axis=1)[:, None]).sum(axis=2)

    return lambda: error(cameras[camera], points[point], lenses) - pixels


def video(cameras, landmarks):
    """Each point is in two frames, but for some landmarks that are in all."""
    point = np.repeat(np.arange(4 * cameras), 2)
    camera = (point // 4 + np.arange(len(point)) % 2) % cameras
    seen = np.indices((cameras, landmarks)).reshape(2, -1)
    return observed(np.r_[camera, seen[0]], np.r_[point + landmarks, seen[1]])


def first_step(model, **options):
    return solve(model, max_steps=1, progress=False, **options)


@pytest.mark.parametrize(
    ("name", "solver"), [("spatial.g2o", "cholesky"), ("cameras.txt", "schur")]
)
def test_a_gpu_does_not_change_the_default(default_devices, cpu_kernels, samples, name, solver):
    assert read_problem(samples / name, mx.float32).solve(progress=False).solver == solver


@pytest.fixture
def cpu_kernels(monkeypatch):
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "cpu")


def test_a_gpu_needs_no_extra(default_devices, cpu_kernels, samples, monkeypatch):
    monkeypatch.setattr(lm, "can_factorize", lambda: False)
    problem = read_problem(samples / "planar.g2o", mx.float32)
    assert problem.solve(progress=False).solver == "cg"


@pytest.mark.parametrize(
    ("model", "solver"),
    [
        (lambda: between(np.r_[chain(0, 3000), np.c_[:2900, 100:3000]]), "cholesky"),
        (lambda: between(np.r_[chain(0, 3000), np.c_[[0] * 2999, 1:3000]]), "cholesky"),
        (lambda: between(tangle(1500)), "cg"),
        (lambda: video(300, 2), "schur"),
        (lambda: observed(*np.indices((100, 300)).reshape(2, -1)), "cg"),
    ],
    ids=["laps", "star", "tangle", "video", "all see all"],
)
def test_a_direct_solver_is_chosen_unless_it_would_fill_in(model, solver):
    assert first_step(model()).solver == solver


def test_conjugate_gradients_that_do_not_finish_give_way(monkeypatch):
    monkeypatch.setattr(choice, "_WORTH", 0)
    model = between(chain(0, 5000), width=1)
    optimizer = LM(model, strategy=lm.Nielsen(1e-12), weight=np.logspace(0, 6, 4999)[::-1])
    solvers = [first_step(optimizer).solver for _ in range(6)]
    assert solvers[0] == "cg" and solvers[-1] == "cholesky"


@pytest.mark.parametrize("solver", ["auto", "schur"])
def test_a_point_that_every_camera_sees_costs_only_its_observations(solver):
    peaks = []
    first_step(video(5, 0))
    for landmarks in (0, 1):
        model = video(600, landmarks)
        tracemalloc.start()
        assert first_step(model, solver=solver).solver == "schur"
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_keeping_such_points_changes_no_step():
    costs = [first_step(video(120, 3), solver=each).final_cost for each in ("schur", "cholesky")]
    assert costs[0] == pytest.approx(costs[1], rel=1e-7)


@pytest.mark.parametrize(
    ("dense", "expected"),
    [
        (np.ones((5, 5)), 25 + 16 + 9 + 4 + 1),
        (np.abs(np.subtract.outer(range(9), range(9))) < 2, 8 * 4 + 1),
        (np.isin(np.subtract.outer(range(9), range(9)) % 9, [0, 1, 8]), 7 * 9 + 4 + 1),
    ],
    ids=["clique", "path", "ring"],
)
def test_the_fill_is_counted(dense, expected):
    graph = scipy.sparse.csr_array(dense)
    assert choice._squared_column_counts(graph, expected) == expected
    assert choice._squared_column_counts(graph, expected - 1) == np.inf
