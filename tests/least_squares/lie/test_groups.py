"""Lie groups against matrices."""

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
from tests.least_squares.scenes import hat, matrix

pytestmark = pytest.mark.usefixtures("cpu_stream")
GROUPS = [SO3, SE3, SE2]
# Both sides of the switch to series, at 0.1, are among them.
ANGLES = [0, 1e-30, 1e-9, 1e-4, 0.01, 0.0998, 0.0999, 0.1001, 0.2, 2, np.pi - 1e-3, np.pi - 2e-6]
PRECISIONS = [(np.float64, 1e-13), (np.float32, 2e-5)]


def tangents(group, angles, seed=0):
    rng = np.random.default_rng(seed)
    axes = rng.normal(size=(len(angles), 1 if group is SE2 else 3))
    axes *= (np.array(angles) / np.linalg.norm(axes, axis=1))[:, None]
    return np.hstack([rng.normal(size=(len(angles), {SO3: 0, SE3: 3, SE2: 2}[group])), axes])


def generator(group, tangent):
    return hat(np.r_[0, 0, 0, tangent] if group is SO3 else tangent)


def matrices(elements):
    return np.array([matrix(element) for element in np.array(elements, float)])


def left_jacobian(group, tangent):
    """Σ adᵏ / (k + 1)!, from commutators."""
    basis = np.array([generator(group, axis) for axis in np.eye(len(tangent))])
    own, size = generator(group, tangent), len(tangent)
    brackets = (own @ basis - basis @ own).reshape(size, -1)
    adjoint = np.linalg.pinv(basis.reshape(size, -1).T) @ brackets.T
    return expm(np.block([[adjoint, np.eye(size)], [np.zeros((size, 2 * size))]]))[:size, size:]


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("group", GROUPS)
def test_exp_and_log_near_zero_and_pi(group, dtype, tolerance):
    vectors = tangents(group, ANGLES)
    elements = group.Exp(vectors.astype(dtype))
    assert elements.numpy().dtype == dtype
    expected = [expm(generator(group, vector)) for vector in vectors]
    np.testing.assert_allclose(matrices(elements), expected, atol=tolerance, rtol=0)
    np.testing.assert_allclose(elements.Log(), vectors, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("group", GROUPS)
def test_derivatives_near_zero_and_pi(group, dtype, tolerance):
    vectors = tangents(group, ANGLES)
    expected = np.array([left_jacobian(group, vector) for vector in vectors])
    elements, table = Parameter(group.Exp(vectors.astype(dtype))), Parameter(vectors.astype(dtype))
    (of_log,) = jacobian(elements.Log(), [elements])
    np.testing.assert_allclose(of_log.values, np.linalg.inv(expected), atol=tolerance, rtol=0)
    (of_exp,) = jacobian((group.Exp(table) @ group(elements.detach()).Inv()).Log(), [table])
    np.testing.assert_allclose(of_exp.values, expected, atol=tolerance, rtol=0)


def test_half_turns_and_both_signs_of_a_quaternion():
    rotations = Parameter(SO3([[0.0, 1, 0, 0], [0, 0, 0, -1], [0.6, 0, 0, -0.8]]))
    expected = np.array([[0, np.pi, 0], [0, 0, 0], [-2 * np.arcsin(0.6), 0, 0]])
    np.testing.assert_allclose(rotations.Log(), expected, atol=1e-15)
    inverses = [np.linalg.inv(left_jacobian(SO3, vector)) for vector in expected]
    np.testing.assert_allclose(
        jacobian(rotations.Log(), [rotations])[0].values, inverses, atol=1e-13
    )
    angles = SE2([[0, 0, np.pi], [0, 0, -np.pi], [0, 0, 7.0]]).Log()[:, 2]
    np.testing.assert_allclose(angles, [np.pi, np.pi, 7 - 2 * np.pi])


@pytest.mark.parametrize("group", GROUPS)
def test_composition_inverse_and_action(group):
    a, b = (group.Exp(tangents(group, [0.3, 3, 5], seed)) for seed in (1, 2))
    np.testing.assert_allclose(matrices(a @ b), matrices(a) @ matrices(b), atol=1e-14)
    np.testing.assert_allclose(matrices(a[0] * b), matrices(a)[0] @ matrices(b), atol=1e-14)
    np.testing.assert_allclose(matrices(a.Inv()), np.linalg.inv(matrices(a)), atol=1e-14)
    points = np.random.default_rng(0).normal(size=(3, 2 if group is SE2 else 3))
    expected = np.einsum("nij,nj->ni", matrices(a), np.c_[points, np.ones(3)])[:, :-1]
    np.testing.assert_allclose(a.Act(points), expected, atol=1e-14)
    np.testing.assert_allclose(a @ points, expected, atol=1e-14)
    assert (a[:, None] @ b).shape == (3, *a.shape)


@pytest.mark.parametrize(("group", "freedom"), [(SO3, 3), (SE3, 6), (SE2, 3)])
def test_types_survive_tracking_indexing_and_cat(group, freedom):
    fixed = group.identity(2)
    free = Parameter(fixed)
    assert isinstance(free, group) and isinstance(free, Parameter)
    assert parameter_update_shape(free) == parameter_update_shape(fixed) == (2, freedom)
    results = [
        *[free[[1, 0]][[0]], cat([fixed, free])[[3]], cat([fixed.tensor(), free]), cat([fixed])],
        *[free.Inv(), fixed @ free, free.Log()[[0]].Exp(), psjac(lambda x: x.Inv())(free)],
        *[fixed[0], fixed[1:], fixed[np.array([0])], fixed[..., None, :], next(iter(fixed))],
    ]
    assert [type(result) for result in results] == [group] * len(results)
    assert [type(x) for x in (fixed[..., :2], fixed[:, 0], fixed[0][1:])] == [mx.array] * 3


def test_untracked_elements_work_as_arrays():
    poses = SE3.identity(2)
    assert mx.abs(poses).sum().item() == mx.maximum(poses, 0).sum().item() == 2
    assert (mx.ones(7) - poses).sum().item() == 12
    assert (poses / 2).sum().item() == 1


def test_a_parameter_of_twists_moves_by_addition():
    twists = Parameter(se3(np.zeros((2, 6))))
    (J,) = jacobian(twists[[1]].Exp().Log().tensor(), [twists])
    np.testing.assert_allclose(J.to_dense(), np.eye(12)[6:], atol=1e-15)


@pytest.mark.parametrize(
    "use",
    [
        lambda numbers: SE3(numbers).Act(np.ones(3)),
        lambda numbers: SO3(mx.array(numbers[:, 3:])).Inv(),
        lambda numbers: Parameter(SE3.identity(2)) @ SE3(numbers),
        lambda numbers: psjac(lambda x: SE3(x).Log())(Parameter(numbers)),
    ],
)
def test_quaternions_of_another_length_are_refused(use):
    numbers = np.array([[0.0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 1, 1]])
    with pytest.raises(ValueError, match="not of unit length, in rows 1"):
        use(numbers)


def test_a_quaternion_with_few_digits_is_normalised():
    turned = SO3(np.array([0, 0, 0.71, 0.71])).Act(np.array([100.0, 0, 0]))
    np.testing.assert_allclose(turned, [0, 100, 0], atol=1e-12)
