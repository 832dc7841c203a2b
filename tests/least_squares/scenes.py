"""Small synthetic problems, and their costs in NumPy and SciPy alone."""

import numpy as np
from scipy.linalg import logm
from scipy.spatial.transform import Rotation


def random_poses(rng, count, spread=1.0):
    quaternions = rng.normal(size=(count, 4))
    quaternions /= np.linalg.norm(quaternions, axis=1, keepdims=True)
    return np.hstack([spread * rng.normal(size=(count, 3)), quaternions])


def matrix(element):
    """The homogeneous matrix of a stored SE2, SO3 or SE3 element."""
    if len(element) == 3:
        x, y, angle = element
        cos, sin = np.cos(angle), np.sin(angle)
        return np.array([[cos, -sin, x], [sin, cos, y], [0, 0, 1]])
    result = np.eye(4)
    result[:3, :3] = Rotation.from_quat(element[-4:]).as_matrix()
    result[:3, 3] = element[:3] if len(element) == 7 else 0
    return result


def stored(transform):
    """The inverse of `matrix`, for SE2 and SE3."""
    if len(transform) == 3:
        return np.array([*transform[:2, 2], np.arctan2(transform[1, 0], transform[0, 0])])
    return np.array([*transform[:3, 3], *Rotation.from_matrix(transform[:3, :3]).as_quat()])


def hat(twist):
    """The generator of a planar or spatial twist."""
    if len(twist) == 3:
        return np.array([[0, -twist[2], twist[0]], [twist[2], 0, twist[1]], [0, 0, 0]])
    a, b, c, x, y, z = twist
    return np.array([[0, -z, y, a], [z, 0, -x, b], [-y, x, 0, c], [0, 0, 0, 0]])


def twist_of(transform):
    log = logm(transform).real
    if len(log) == 3:
        return np.array([log[0, 2], log[1, 2], log[1, 0]])
    return np.array([*log[:3, 3], log[2, 1], log[0, 2], log[1, 0]])


def pose_graph_cost(poses, edges, measured, information):
    cost = 0.0
    for (i, j), measurement, omega in zip(edges, measured, information, strict=True):
        error = twist_of(np.linalg.solve(matrix(poses[i]) @ matrix(measurement), matrix(poses[j])))
        cost += 0.5 * error @ omega @ error
    return cost


def project(cameras, points):
    """BAL's camera model, for rows [w, t, f, k1, k2]."""
    local = Rotation.from_rotvec(cameras[:, :3]).apply(points) + cameras[:, 3:6]
    plane = -local[:, :2] / local[:, 2:]
    radius = (plane**2).sum(axis=1, keepdims=True)
    return cameras[:, 6:7] * (1 + cameras[:, 7:8] * radius + cameras[:, 8:] * radius**2) * plane


def bal_cost(text):
    numbers = np.array(text.split(), float)
    cameras, _, observations = numbers[:3].astype(int)
    seen, camera_rows, points = np.split(numbers[3:], np.cumsum([4 * observations, 9 * cameras]))
    seen = seen.reshape(-1, 4)
    links = seen[:, :2].astype(int)
    pixels = project(camera_rows.reshape(-1, 9)[links[:, 0]], points.reshape(-1, 3)[links[:, 1]])
    return 0.5 * ((pixels - seen[:, 2:]) ** 2).sum()
