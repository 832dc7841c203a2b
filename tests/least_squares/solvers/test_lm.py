"""Levenberg–Marquardt against dense linear algebra and SciPy."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
from scipy import optimize
from scipy.linalg import block_diag

from mlx_lattice.least_squares import (
    LM,
    PCG,
    SE3,
    Cauchy,
    Huber,
    Nielsen,
    Parameter,
    Schur,
    TrustRegion,
    cat,
    psjac,
    read_problem,
    solve,
)
from tests.least_squares.scenes import pose_graph_cost, random_poses


@psjac
def linear(matrices, *blocks):
    return (matrices @ mx.concatenate(blocks, axis=-1)[..., None])[..., 0]


class LinearModel:
    """Cameras, points and one shared block in two groups of factors, with a dense twin."""

    def __init__(self, cameras, dtype=np.float64):
        rng = np.random.default_rng(0)
        shapes = (cameras, 3), (3 * cameras, 2), (1, 1)
        self.tables = [Parameter(np.zeros(shape, dtype)) for shape in shapes]
        points = rng.permutation(np.repeat(np.arange(3 * cameras), 3))
        seen = (points // 3 + rng.integers(0, 3, len(points))) % cameras
        pairs = rng.integers(0, cameras, cameras)
        uses = [[(0, seen), (1, points), (2, 0 * seen)], [(0, pairs), (0, np.roll(pairs, 1) // 2)]]
        self.groups = [
            (group, rng.normal(size=(len(group[0][1]), height, 6)))
            for group, height in zip(uses, (2, 4), strict=True)
        ]
        self.targets = [rng.normal(size=matrices.shape[:2]) for _, matrices in self.groups]
        roots = [rng.normal(size=(*target.shape, 5)) for target in self.targets]
        self.weights = [root @ root.transpose(0, 2, 1) for root in roots]

    def forward(self):
        return tuple(linear(m, *(self.tables[p][i] for p, i in uses)) for uses, m in self.groups)

    def dense_step(self, damping):
        starts = np.cumsum([0] + [table.size for table in self.tables])
        places = [
            np.arange(t.size).reshape(t.shape) + s
            for t, s in zip(self.tables, starts, strict=False)
        ]
        rows = []
        for uses, matrices in self.groups:
            columns = np.hstack([places[p][i] for p, i in uses])
            rows += [*(matrices @ np.eye(starts[-1])[columns])]
        J, weight = np.vstack(rows), block_diag(*self.weights[0], *self.weights[1])
        H = J.T @ weight @ J
        target = np.concatenate([target.ravel() for target in self.targets])
        step = np.linalg.solve(H + damping * np.diag(np.diag(H)), J.T @ weight @ target)
        return step, 0.5 * (J @ step - target) @ weight @ (J @ step - target)

    def check_step(self, solver, tolerance):
        optimizer = LM(self, solver, Nielsen(damping=0.01), weight=self.weights)
        cost = optimizer.step(target=self.targets)
        step, expected = self.dense_step(0.01)
        taken = np.concatenate([table.numpy().ravel() for table in self.tables])
        np.testing.assert_allclose(taken, step, atol=tolerance)
        assert cost == pytest.approx(expected, rel=tolerance)
        # A linear model predicts its decrease exactly.
        assert optimizer.damping == pytest.approx(0.001)


# Three cameras give a dense factorisation, and 120 a sparse one.
@pytest.mark.parametrize("cameras", [3, 120])
@pytest.mark.parametrize("solver", ["cholesky", "schur", PCG(tol=1e-13)])
def test_a_step_solves_the_damped_normal_equations(solver, cameras):
    LinearModel(cameras).check_step(solver, 1e-9)


def test_conjugate_gradients_in_float32_on_each_route(route):
    LinearModel(3, np.float32).check_step(PCG(tol=1e-5, maxiter=24), 1e-3)


@pytest.mark.parametrize("name", ["planar.g2o", "spatial.g2o", "cameras.txt"])
def test_every_solver_and_dtype_reaches_one_cost(samples, name):
    best = read_problem(samples / name).solve(progress=False)
    assert best.solver == ("schur" if name == "cameras.txt" else "cholesky")
    for dtype, solver in [(mx.float64, "cg"), (mx.float32, "cg"), (mx.float32, "cholesky")]:
        summary = read_problem(samples / name, dtype).solve(solver=solver, progress=False)
        assert summary.converged and summary.final_cost == pytest.approx(best.final_cost, rel=1e-3)


@pytest.mark.parametrize(("loss", "name"), [(None, "linear"), (Huber, "huber"), (Cauchy, "cauchy")])
def test_robust_fits_match_scipy(loss, name):
    rng = np.random.default_rng(0)
    times = np.linspace(0, 2, 40)
    values = 2 * np.exp(-1.5 * times) + 0.05 * rng.normal(size=40)
    values[::7] += 2
    expected = optimize.least_squares(
        lambda p: p[0] * np.exp(p[1] * times) - values, [1, 0], loss=name, f_scale=0.1, ftol=1e-14
    )
    curve = Parameter(np.array([[1.0, 0.0]]))
    model = psjac(lambda p, t: p[:, 0] * mx.power(mx.array(np.e, mx.float64), p[:, 1] * t))
    options = {"kernel": loss and loss(0.1), "tolerance": 1e-14, "progress": False}
    summary = solve(lambda t: model(curve, t), times, values, **options)
    assert summary.final_cost == pytest.approx(expected.cost, rel=1e-10)
    np.testing.assert_allclose(curve.numpy()[0], expected.x, atol=1e-5)


def test_a_step_that_gains_more_than_predicted_is_extended():
    table, targets = Parameter(np.zeros((1, 1))), np.array([[-1.0], [10], [10]])
    LM(lambda: table[[0, 0, 0]], strategy=Nielsen(1e-12), kernel=Huber(0.1)).step(target=targets)
    reweighted_mean = np.average(targets, weights=1 / np.abs(targets))
    np.testing.assert_allclose(table, [[2 * reweighted_mean]])


class Graph(mlx.nn.Module):
    def __init__(self, poses):
        super().__init__()
        self.first, self.rest = SE3(poses[:1]), Parameter(SE3(poses[1:]))

    def __call__(self, edges, measured):
        poses = cat([self.first, self.rest])
        return (measured.Inv() @ poses[edges[:, 0]].Inv() @ poses[edges[:, 1]]).Log().tensor()


@pytest.mark.parametrize("strategy", [None, TrustRegion(up=2.0, down=0.5**4)])
def test_a_pose_graph_far_from_the_origin_is_recovered(strategy):
    rng = np.random.default_rng(0)
    truth = SE3(random_poses(rng, 6) + np.r_[1e4, np.zeros(6)])
    edges = np.array([(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, 0), (4, 1)])
    measured = truth[edges[:, 0]].Inv() @ truth[edges[:, 1]]
    start = (truth @ SE3.Exp(0.3 * rng.normal(size=(6, 6)) * (np.arange(6) > 0)[:, None])).numpy()
    information = np.diag([1.0, 2, 3, 40, 50, 60])
    graph = Graph(start)
    optimizer = LM(graph, strategy=strategy, weight=information)
    inputs = {"edges": edges, "measured": measured}
    expected = pose_graph_cost(start, edges, measured.numpy(), [information] * 7)
    assert optimizer.cost(inputs) == pytest.approx(expected, rel=1e-9)
    costs = [optimizer.step(inputs).item() for _ in range(8)]
    assert costs == sorted(costs, reverse=True) and costs[-1] < 1e-18
    np.testing.assert_allclose(graph.rest.numpy()[:, :3], truth.numpy()[1:, :3], atol=1e-9)


def overshooting(function=mx.arctan, start=5.0):
    x = Parameter(np.array([[start]]))
    return x, lambda: psjac(function)(x)


@pytest.mark.parametrize("function", [mx.arctan, mx.log])
def test_a_step_that_raises_the_cost_or_gives_nan_is_undone(function):
    x, model = overshooting(function)
    optimizer = LM(model, reject=1)
    assert optimizer.step() == optimizer.last
    assert (x.tolist(), optimizer.reject_count) == ([[5.0]], 2) and optimizer.damping > 1e-3
    summary = solve(model, progress=False)
    assert summary.rejected > 0 and summary.converged and summary.final_cost < 1e-20


def test_an_interrupted_step_is_undone():
    x = Parameter(np.array([[5.0]]))

    def model():
        if x.tolist() != [[5.0]]:
            raise KeyboardInterrupt
        return x - 1

    with pytest.raises(KeyboardInterrupt):
        LM(model).step()
    assert x.tolist() == [[5.0]]


@pytest.mark.parametrize(
    ("options", "reason", "steps"),
    [
        ({"max_steps": 0}, "max_steps", 0),
        ({"max_steps": 2}, "max_steps", 2),
        ({"reject": 0}, "stalled", 0),
        ({"target_cost": 1.0}, "target_cost", 0),
    ],
)
def test_reasons_for_stopping(options, reason, steps, capsys):
    summary = solve(overshooting()[1], **options)
    assert (summary.reason, summary.steps) == (reason, steps)
    shown = capsys.readouterr()
    assert not shown.out and f"cost {summary.final_cost:.8g}" in shown.err


def test_a_tiny_slope_is_not_mistaken_for_a_minimum():
    table = Parameter(np.zeros((1, 1)))
    assert solve(lambda: 1e-9 * table - 1, progress=False).converged
    np.testing.assert_allclose(table, [[1e9]])


def test_damping_recovers_when_the_input_changes_at_a_minimum():
    table = Parameter(np.zeros((1, 1)))
    optimizer = LM(lambda: table[[0, 0]])
    for _ in range(30):
        optimizer.step(target=np.array([[1.0], [2]]))
    optimizer.step(target=np.array([[7.0], [9]]))
    np.testing.assert_allclose(table, [[8]], rtol=1e-3)


def test_a_psjac_method_of_a_module_keeps_its_self():
    class Scaled(mlx.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.table = mx.array(2.0), Parameter(np.zeros((1, 1)))

        @psjac
        def error(self, x):
            return self.scale * x - 1

        def __call__(self):
            return self.error(self.table)

    model = Scaled()
    solve(model, progress=False)
    np.testing.assert_allclose(model.table, [[0.5]])


def test_factors_and_weights_may_change_between_steps():
    table, weight = Parameter(np.zeros((2, 1))), np.array([1.0, 1, 1])
    optimizer = LM(lambda rows: table[rows], strategy=Nielsen(1e-12), weight=weight)
    optimizer.step(np.array([0, 0, 1]), np.array([[1.0], [3], [5]]))
    np.testing.assert_allclose(table, [[2], [5]])
    weight[0] = 3
    optimizer.step(np.array([1, 0, 1]), np.array([[1.0], [3], [5]]))
    np.testing.assert_allclose(table, [[3], [2]])


@pytest.mark.parametrize("solver", ["cholesky", "schur", "cg"])
def test_untouched_blocks_are_reported_or_held(solver):
    class Model:
        def __init__(self):
            self.parts = {"points": Parameter(np.ones((6, 2))), "shift": Parameter(np.ones((1, 2)))}
            self.held = Parameter(np.ones((1, 2)), sjac=False)

        def __call__(self):
            return self.parts["points"][[0, 2, 3, 5]] + self.parts["shift"] * self.held

    model = Model()
    with pytest.raises(ValueError, match=r"parts\.points at indices \[1, 4\]"):
        LM(model, solver).step()
    assert (model.parts["points"].numpy() == 1).all()
    assert solve(model, solver=solver, allow_untouched=True, progress=False).final_cost < 1e-12
    assert (model.parts["points"].numpy()[[1, 4]] == 1).all() and model.held.tolist() == [[1, 1]]


def test_singular_information_ignores_a_direction():
    table = Parameter(np.ones((1, 2)))
    solve(lambda: table - 3, weight=np.diag([1.0, 0]), progress=False)
    np.testing.assert_allclose(table, [[3, 1]])


def test_a_value_traced_in_advance_is_refused():
    table = Parameter(np.ones((2, 1)))
    early = table[[0, 1]]
    with pytest.raises(ValueError, match="inside the model's call"):
        solve(lambda: early - 3, progress=False)
    assert table.tolist() == [[1], [1]]


TABLE = Parameter(np.array([[1.0, 1], [0, 1], [2, 1]]))
MISTAKES = [
    ("Non-finite residual at factor 1", lambda: LM(lambda: psjac(mx.log)(TABLE)).step()),
    ("factor 1 of residual 1", lambda: LM(lambda: (TABLE, psjac(mx.log)(TABLE))).step()),
    ("Non-finite residual at factor 2", lambda: LM(lambda: TABLE * 5.9e153).step()),
    ("Non-finite Jacobian at factor 1", lambda: LM(lambda: psjac(mx.sqrt)(TABLE)).step()),
    ("not positive semi-definite", lambda: LM(lambda: TABLE, weight=np.diag([1e9, -1])).step()),
    ("not symmetric", lambda: LM(lambda: TABLE, weight=np.tri(2)).step()),
    (r"weight has shape \(3, 2\)", lambda: LM(lambda: TABLE, weight=np.ones((3, 2))).step()),
    ("weight has 1 items", lambda: LM(lambda: (TABLE, TABLE), weight=[1]).step()),
    ("Use the 'cholesky' solver", lambda: Schur(lambda: TABLE - TABLE[[1, 2, 0]]).step()),
    ("unit length", lambda: LM(Parameter(SE3(np.ones((1, 7)))).Log).step()),
    ("no Parameter", lambda: LM(lambda: Parameter(TABLE, sjac=False)).step()),
    ("solver is 'qr'", lambda: LM(print, "qr")),
    ("kernel is 'huber'", lambda: LM(print, kernel="huber")),
    ("needs __call__", lambda: LM(3)),
    ("delta is 0", lambda: Huber(0)),
    ("to LM itself", lambda: solve(LM(print), reject=1)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_mistakes_are_explained(message, mistake):
    with pytest.raises(ValueError, match=message):
        mistake()
