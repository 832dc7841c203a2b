"""Sparse Jacobians against dense autodiff and finite differences."""

import copy
import operator
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
from scipy.linalg import expm

from mlx_lattice.least_squares import (
    SE2,
    SE3,
    SO3,
    Parameter,
    cat,
    jacobian,
    parameter_update_shape,
    psjac,
    se3,
)
from tests.least_squares.scenes import hat, matrix, random_poses, stored

pytestmark = pytest.mark.usefixtures("cpu_stream")


def f64(values):
    return mx.array(values, mx.float64)


def dense_autodiff(function, values):
    output = function(*values)
    cotangents = f64(np.eye(output.size)).reshape(-1, *output.shape)
    rows = [mx.vjp(function, values, [cotangent])[1] for cotangent in cotangents]
    return [np.array([np.array(row[i]).ravel() for row in rows]) for i in range(len(values))]


def nudge(row, step, group):
    """Exp(step) @ row by matrices, with plain addition after the pose."""
    if group is None:
        return row + step
    if group is SO3:
        return nudge(np.r_[0, 0, 0, row], np.r_[0, 0, 0, step], SE3)[3:]
    width, freedom = (3, 3) if group is SE2 else (7, 6)
    pose = stored(expm(hat(step[:freedom])) @ matrix(row[:width]))
    if group is SE3:
        pose[3:] *= np.sign(pose[3:] @ row[3:7])
    return np.r_[pose, row[width:] + step[freedom:]]


def finite_differences(function, value, group=None):
    freedom = value.shape[1] - (group in (SO3, SE3))
    columns = []
    for row, axis in np.ndindex(len(value), freedom):
        sides = []
        for size in (1e-6, -1e-6):
            moved = value.copy()
            moved[row] = nudge(value[row], size * np.eye(freedom)[axis], group)
            sides.append(np.array(function(moved)).ravel())
        columns.append((sides[0] - sides[1]) / 2e-6)
    return np.array(columns).T


@psjac
def twist(a, b, scale):
    return mx.concatenate(
        [mx.arctan(a[..., 1:]) * b[..., :2], mx.tanh(b[..., [2]] * scale)], axis=-1
    )


@psjac
def fold(pairs):
    return mx.arctan(pairs[..., 0, :]) - pairs[..., 1, ::-1]


def random_graph(rng, sizes):
    """A function of tables of width 3, tracked or not, made of indices, maps and cats."""
    rows, steps = list(sizes), []

    def pick(count):
        source = rng.integers(len(rows))
        if rows[source] == count and rng.random() < 0.7:
            return operator.itemgetter(source)
        indices = mx.array(rng.integers(-rows[source], rows[source], count))
        return lambda values: values[source][indices]

    def make_step():
        count = rng.choice([*rows[-2:], rng.integers(1, 6)])
        a, b, constant = pick(count), pick(count), f64(rng.normal(size=(count, 3)))
        source = rng.integers(len(rows))
        pairs = mx.array(rng.integers(0, rows[source], (count, 2)))
        return [
            (count, a),
            (count, lambda v: twist(a(v), b(v), scale=constant[:, :1])),
            (count, lambda v: a(v) * b(v)),
            (count, lambda v: constant - 0.5 * a(v) + b(v)),
            (count, lambda v: fold(v[source][pairs])),
            (
                min(3 * count, 5),
                lambda v: cat([a(v), constant, b(v)])[np.arange(3 * count)[-5:].tolist()],
            ),
        ][rng.integers(6)]

    for _ in range(rng.integers(1, 9)):
        count, step = make_step()
        rows.append(count)
        steps.append(step)

    def function(*tables):
        values = list(tables)
        for step in steps:
            values.append(step(values))
        return cat(values[-2:])

    return function


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_match_dense_autodiff_and_finite_differences(seed):
    rng = np.random.default_rng(seed)
    tables = [rng.normal(size=(rng.integers(1, 5), 3)) for _ in range(2)]
    function = random_graph(rng, map(len, tables))
    parameters = [Parameter(table) for table in tables]
    residual = function(*parameters)
    sparse = jacobian(residual, parameters)

    np.testing.assert_allclose(residual, function(*map(f64, tables)), atol=1e-14)
    for J, dense in zip(sparse, dense_autodiff(function, [*map(f64, tables)]), strict=True):
        np.testing.assert_allclose(J.to_dense(), dense, atol=1e-12)
        assert J.to_scipy().has_canonical_format
    numeric = finite_differences(lambda x: function(f64(x), f64(tables[1])), tables[0])
    np.testing.assert_allclose(sparse[0].to_dense(), numeric, atol=1e-6)


def test_an_index_alone_has_identity_blocks():
    table = Parameter(np.zeros((4, 2), np.float32))
    (J,) = jacobian(table[[3, 1, 3]][np.array([2, 1, 1, 0])], [table])
    assert (J.crow_indices.tolist(), J.col_indices.tolist()) == ([0, 1, 2, 3, 4], [3, 1, 1, 3])
    np.testing.assert_array_equal(J.values, np.tile(np.eye(2), (4, 1, 1)))
    assert J.dtype == mx.float32


@psjac
def between(a, b, measured):
    return (measured.Inv() @ a.Inv() @ b).Log()


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("group", [SO3, SE3, SE2])
def test_pose_graph_with_a_fixed_pose_and_a_split_state(group, inline):
    rng = np.random.default_rng(0)
    columns = {SO3: slice(3, 7), SE3: slice(7), SE2: slice(3)}[group]
    poses, measured = random_poses(rng, 5)[:, columns], group(random_poses(rng, 7)[:, columns])
    edges = np.array([(0, 1), (1, 2), (3, 2), (3, 4), (4, 0), (2, 2), (1, 2)])

    def residual(middle, last):
        table = cat([group(poses[:1]), middle, last])
        function = between.__wrapped__ if inline else between
        return function(table[edges[:, 0]], table[edges[:, 1]], measured)

    middle, last = Parameter(group(poses[1:3])), Parameter(group(poses[3:]))
    first, second = jacobian(residual(middle, last), [middle, last])
    assert first.blocksize == ((6, 6) if group is SE3 else (3, 3))
    numeric = finite_differences(lambda x: residual(group(x), poses[3:]), poses[1:3], group)
    np.testing.assert_allclose(first.to_dense(), numeric, atol=1e-6)
    numeric = finite_differences(lambda x: residual(poses[1:3], group(x)), poses[3:], group)
    np.testing.assert_allclose(second.to_dense(), numeric, atol=1e-6)


@pytest.mark.parametrize("width", [7, 10])
def test_trimmed_cameras_with_shared_intrinsics(width):
    @psjac
    def project(camera, point, lens):
        local = SE3(camera[..., :7]).Act(point)
        return lens * local[..., :2] / (9 + local[..., 2:]) * 2 ** camera[..., -1:]

    rng = np.random.default_rng(1)
    values = np.hstack([random_poses(rng, 3), rng.normal(size=(3, width - 7))])
    points, seen, focal = rng.normal(size=(5, 3)), np.array([0, 2, 1, 2, 0]), np.array([[2.0, 3]])
    cameras, lens = Parameter(values), Parameter(focal)
    cameras.trim_SE3_grad = True
    assert parameter_update_shape(cameras) == (3, width - 1)

    by_camera, by_lens = jacobian(project(cameras[seen], points, lens), [cameras, lens])
    numeric = finite_differences(lambda x: project(x[seen], points, focal), values, SE3)
    np.testing.assert_allclose(by_camera.to_dense(), numeric, atol=1e-7)
    numeric = finite_differences(lambda x: project(values[seen], points, x), focal)
    np.testing.assert_allclose(by_lens.to_dense(), numeric, atol=1e-7)


def assign_column(x):
    y = mx.zeros_like(x)
    y[..., 1] = x[..., 0] * x[..., 2]
    return y


@mx.custom_function
def cube(x):
    return x**3


cube.vjp(lambda x, cotangent, _: 3 * x**2 * cotangent)
MATRICES = np.random.default_rng(0).normal(size=(3, 3, 3))
ROW_WISE = {
    "matmul": lambda x: (f64(MATRICES) @ x[..., None])[..., 0],
    "right matmul": lambda x: x @ f64(MATRICES[0]),
    "einsum": lambda x: mx.einsum("nij,nj,nk->nik", f64(MATRICES), x, x),
    "norm": lambda x: mx.linalg.norm(x, axis=-1),
    "cross": lambda x: mx.linalg.cross(x, mx.arctan(x)),
    "gather": lambda x: x[..., [2, 0, 0, -1]],
    "strides": lambda x: x[..., ::-2] * x[..., ::2],
    "split": lambda x: mx.split(x, [1], axis=-1)[1] ** 2,
    "stack": lambda x: mx.stack([x[..., 0], x[..., 1] * x[..., 2]], axis=-1),
    "along": lambda x: mx.take_along_axis(x, mx.array([[0, 0], [2, 1], [1, 1]]), axis=1),
    "cumsum": lambda x: mx.cumsum(x * x, axis=-1),
    "max": lambda x: mx.max(x, axis=-1, keepdims=True) * x,
    "pad": lambda x: mx.pad(x, ((0, 0), (1, 2))),
    "roll": lambda x: mx.roll(x, 1, axis=-1) * x,
    "tile": lambda x: mx.tile(x, (1, 2)) * mx.repeat(x, 2, axis=1),
    "where": lambda x: mx.where(x > 0, x * x, -x),
    "unit": lambda x: mx.linalg.norm(x / mx.linalg.norm(x, axis=-1, keepdims=True), axis=-1),
    "assign": assign_column,
    "custom": cube,
    "constant": mx.ones_like,
    "nested": lambda x: twist(x, x, 2.0),
    "tangent": lambda x: se3(cat([x, x * x], axis=-1)).Exp().Inv().Log().tensor(),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_any_row_wise_mlx_code_differentiates(name):
    values = np.random.default_rng(2).normal(size=(3, 3))
    table, function = Parameter(values), psjac(ROW_WISE[name])
    (J,) = jacobian(function(table), [table])
    np.testing.assert_allclose(J.to_dense(), finite_differences(function, values), atol=1e-7)


def test_tuple_results_and_nested_arguments():
    @psjac
    def both(pair, *, scale):
        return pair[0] * pair[1] * scale, SO3.Exp(pair[0])

    table = Parameter(np.array([[1.0, 2, 3], [4, 5, 6]]))
    product, rotation = both([table[[0]], table[[1]]], scale=np.float64(2))
    assert type(rotation) is SO3
    expected = 2 * np.hstack([np.diag([4, 5, 6]), np.diag([1, 2, 3])])
    np.testing.assert_array_equal(jacobian(product, [table])[0].to_dense(), expected)


@pytest.mark.parametrize("wrap", [np.asarray, f64, lambda x: float(x[0, 0]), lambda x: x[0, 0]])
@pytest.mark.parametrize(
    ("sign", "slope"),
    [(operator.add, 1), (operator.sub, -1), (operator.mul, 3)],
)
def test_a_constant_on_the_left(wrap, sign, slope):
    table = Parameter(np.ones((2, 2), np.float32))
    residual = sign(wrap(np.full((2, 2), 3.0)), table)
    assert residual.dtype == mx.float32
    np.testing.assert_array_equal(jacobian(residual, [table])[0].to_dense(), slope * np.eye(4))


@pytest.mark.parametrize("sign", [operator.sub, operator.isub])
def test_an_untracked_logarithm_on_the_left(sign):
    poses = Parameter(SE3.identity(2))
    (J,) = jacobian(sign(SE3.identity(2).Log(), poses.Log()), [poses])
    np.testing.assert_array_equal(J.to_dense(), -np.eye(12))


def test_in_place_arithmetic_makes_a_new_tracked_value():
    table = total = Parameter(np.ones((2, 1), np.float32))
    total *= 3
    total -= table
    total += 1
    assert (table.tolist(), total.tolist()) == ([[1], [1]], [[3], [3]])
    np.testing.assert_array_equal(jacobian(total, [table])[0].to_dense(), 2 * np.eye(2))


def test_a_tracked_value_can_be_shown_and_looked_up():
    table, other = Parameter(np.ones((2, 3), np.float32)), Parameter(np.ones(2))
    assert f"{table}" == repr(table) and table and (table.size, table.nbytes) == (6, 24)
    assert [other, table].index(table) == 1 and copy.copy(table).tolist() == table.tolist()


def test_empty_groups_and_unused_parameters_have_no_blocks():
    table, unused = Parameter(np.ones((3, 3))), Parameter(SE3.identity(2))
    none = table[np.zeros(0, int)]
    J, empty = jacobian(cat([twist(none, none, 1.0), table[[1]]]), [table, unused])
    assert (J.col_indices.tolist(), empty.values.shape, empty.shape) == ([1], (0, 3, 6), (3, 12))
    assert not np.array(empty @ np.ones(12)).any()


def test_long_runs_of_a_joined_table_and_deep_chains():
    table = Parameter(np.ones((600, 1)))
    rows = np.r_[1:301, 0, 301:601]
    residual = cat([np.ones((1, 1)), table])[rows] * rows[:, None]
    np.testing.assert_array_equal(jacobian(residual, [table])[0].values.flatten(), np.r_[1:601])

    start = value = Parameter(np.ones((2, 1)))
    for _ in range(1100):
        value = 0.5 * (value + value)
    np.testing.assert_array_equal(jacobian(value, [start])[0].to_dense(), np.eye(2))


def test_the_record_is_a_snapshot():
    indices, table = np.array([1, 0]), Parameter(np.array([[2.0], [3.0]]))
    residual = table[indices] * table[indices]
    indices[:] = 0
    table.data = np.zeros((2, 1))
    np.testing.assert_array_equal(jacobian(residual, [table])[0].to_dense(), [[0, 6], [4, 0]])


def test_a_copied_parameter_is_its_own():
    poses = Parameter(SE3.identity(2))
    twin = copy.deepcopy(poses)
    of_twin, of_original = jacobian(twin.Log(), [twin, poses])
    assert isinstance(twin, SE3) and (len(of_twin.values), len(of_original.values)) == (2, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_products_match_scipy(route, dtype):
    rng = np.random.default_rng(3)
    table = Parameter(rng.normal(size=(6, 3)).astype(dtype))
    a, b = rng.integers(0, 5, (2, 9))
    (J,) = jacobian(psjac(lambda x, y: x[:, :2] * mx.arctan(y[:, 1:]))(table[a], table[b]), [table])
    expected = J.to_scipy()
    assert expected.format == "bsr" and expected.blocksize == (2, 3) and expected.dtype == dtype
    x, y = rng.normal(size=(18, 2)).astype(dtype), rng.normal(size=18).astype(dtype)
    close = {"atol": 20 * np.finfo(dtype).eps}
    np.testing.assert_allclose(J @ x, expected @ x, **close)
    np.testing.assert_allclose(J.matvec(x[:, 0]), expected @ x[:, 0], **close)
    np.testing.assert_allclose(J.rmatvec(y), expected.T @ y, **close)
    np.testing.assert_allclose(J.T @ y, expected.T @ y, **close)
    np.testing.assert_array_equal(J.values(), expected.data)
    with pytest.raises(ValueError, match=r"shape \(5,\); pass \(18,\)"):
        J @ np.ones(5)


def test_a_function_may_assign_to_its_arguments():
    @psjac
    def scaled_square(x, gain, pose):
        shift = pose.tensor()
        gain *= 2
        shift += 1
        x[..., 0] = x[..., 0] * x[..., 0]
        return x * gain * shift

    start = np.array([[3.0, 5.0, 7.0]])
    table, gain, pose = Parameter(start), f64(np.ones(3)), SE2(np.ones(3))
    residual = scaled_square(table, gain, pose)
    (J,) = jacobian(residual, [table])
    np.testing.assert_array_equal(residual.numpy(), [[36, 20, 28]])
    np.testing.assert_array_equal(J.to_dense(), np.diag([24, 4, 4]))
    assert (table.tolist(), gain.tolist(), pose.tolist()) == (start.tolist(), [1] * 3, [1] * 3)


def test_mlx_is_left_alone():
    program = """
import mlx.core as mx
original = dict(vars(mx.array))
from mlx_lattice.least_squares import Parameter, Tracked
x = mx.ones((1, 3))
assert isinstance(x - Parameter(x), Tracked) and vars(mx.array) == original
"""
    subprocess.run([sys.executable, "-c", program], check=True)
