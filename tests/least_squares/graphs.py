"""Pose graphs with every kind of record, and their costs from NumPy and SciPy alone."""

import numpy as np
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from tests.least_squares.scenes import hat, matrix, stored, twist_of

# Each edge's ids (pose, landmark, offset), and the width of its measurement and of its error.
EDGES = {
    2: {
        "EDGE_SE2": ("pp", 3, 3),
        "EDGE_SE2_OFFSET": ("ppoo", 3, 3),
        "EDGE_SE2_XY": ("pl", 2, 2),
        "EDGE_SE2_POINTXY_OFFSET": ("plo", 2, 2),
        "EDGE_BEARING_SE2_XY": ("pl", 1, 1),
        "EDGE_POINTXY": ("ll", 2, 2),
        "EDGE_PRIOR_SE2": ("p", 3, 3),
        "EDGE_PRIOR_SE2_XY": ("p", 2, 2),
        "EDGE_PRIOR_XY": ("l", 2, 2),
    },
    3: {
        "EDGE_SE3:QUAT": ("pp", 7, 6),
        "EDGE_SE3_OFFSET": ("ppoo", 7, 6),
        "EDGE_SE3_TRACKXYZ": ("plo", 3, 3),
        "EDGE_POINTXYZ": ("ll", 3, 3),
        "EDGE_SE3_PRIOR": ("po", 7, 6),
        "EDGE_SE3_XYZ_PRIOR": ("po", 3, 3),
        "EDGE_POINTXYZ_PRIOR": ("l", 3, 3),
    },
}
DEFINITIONS = {
    2: {"o": "PARAMS_SE2OFFSET", "p": "VERTEX_SE2", "l": "VERTEX_XY"},
    3: {"o": "PARAMS_SE3OFFSET", "p": "VERTEX_SE3:QUAT", "l": "VERTEX_TRACKXYZ"},
}
IDS = {"o": [0, 1], "p": [3, 4, 5, 6, 7], "l": [0, 1, 2, 8, 9]}


def predicted(tag, kinds, width, things):
    """What an edge would measure: a matrix for a pose, and else a vector."""
    first, *rest = things
    if kinds.startswith("pp"):
        a, b = rest[1:] or [np.eye(len(first))] * 2
        return np.linalg.inv(first @ a) @ rest[0] @ b
    if kinds.startswith("pl"):
        sensor = first @ rest[1] if tag == "EDGE_SE3_TRACKXYZ" else first
        local = np.linalg.solve(sensor, [*rest[0], 1])[:-1]
        return np.arctan2(local[1:], local[:1]) if width == 1 else local
    if kinds[0] == "l":
        return rest[0] - first if rest else first
    if width == len(first) - 1:
        return first[:-1, -1]
    return first @ rest[0] if rest else first


def line(*fields):
    return " ".join(map(str, fields)) + "\n"


def graph_text(dimension, tags=None, noise=0.05, shift=0.0):
    """Five poses and five landmarks, with five edges of each tag."""
    rng, freedom = np.random.default_rng(dimension), 3 * dimension - 3
    text, truth = "", {}

    def motion(scale):
        return expm(hat(scale * rng.normal(size=freedom)))

    for kind, tag in DEFINITIONS[dimension].items():
        for number in IDS[kind]:
            pose = motion(1) @ motion(1)
            pose[:-1, -1] = pose[:-1, -1] if kind == "o" else 3 * pose[:-1, -1] + shift
            guess = stored(pose @ motion(2 * noise * (kind != "o")))
            truth[kind, number] = pose[:-1, -1] if kind == "l" else pose
            text += line(tag, number, *guess[: dimension if kind == "l" else None])
    for tag in tags or EDGES[dimension]:
        kinds, width, size = EDGES[dimension][tag]
        for turn in range(5):
            ids = [IDS[kind][(turn + i) % len(IDS[kind])] for i, kind in enumerate(kinds)]
            exact = predicted(tag, kinds, width, [truth[x] for x in zip(kinds, ids, strict=True)])
            if exact.ndim == 2:
                measured = stored(exact @ motion(noise))
                # Both signs of a quaternion are one rotation.
                measured[3:] *= (-1) ** turn
            else:
                measured = exact + noise * rng.normal(size=width)
            root = rng.normal(size=(size, size))
            information = (root @ root.T + np.eye(size))[np.triu_indices(size)]
            text += line(tag, *ids, *measured, *information)
    return text


def without(word, text):
    return "".join(each for each in text.splitlines(True) if word not in each)


def as_toro(text, suffix="2"):
    for tag, *fields in map(str.split, text.splitlines()):
        count = 1 + tag.startswith("EDGE")
        if tag.endswith("SE2"):
            order = [5, 6, 8, 10, 7, 9] * (count - 1)
            yield line(tag[:-4] + suffix, *fields[: count + 3], *(fields[i] for i in order))
        elif tag.endswith("QUAT"):
            angles = Rotation.from_quat(fields[count + 3 : count + 7]).as_euler("xyz")
            yield line(tag[:-9] + "3", *fields[: count + 3], *angles, *fields[count + 7 :])


def chart(transform, convention):
    if convention == "gtsam":
        return twist_of(transform)
    if len(transform) == 3:
        return stored(transform)
    quaternion = Rotation.from_matrix(transform[:3, :3]).as_quat(canonical=True)
    return np.r_[transform[:3, 3], quaternion[:3]]


def graph_cost(text, convention="g2o"):
    records = [fields for each in text.splitlines() if (fields := each.split("#")[0].split())]
    kind_of = {tag: kind for tags in DEFINITIONS.values() for kind, tag in tags.items()}
    things, cost = {}, 0.0
    for tag, number, *values in (record for record in records if record[0] in kind_of):
        value = np.array(values, float)
        things[kind_of[tag], number] = value if kind_of[tag] == "l" else matrix(value)
    for tag, *fields in (record for record in records if record[0].startswith("EDGE")):
        kinds, width, size = (EDGES[2] | EDGES[3])[tag]
        measured, triangle = np.split(np.array(fields[len(kinds) :], float), [width])
        exact = predicted(tag, kinds, width, [things[x] for x in zip(kinds, fields, strict=False)])
        if exact.ndim == 2:
            error = chart(np.linalg.solve(matrix(measured), exact), convention)
        else:
            error = np.angle(np.exp(1j * (exact - measured))) if width == 1 else exact - measured
        information, (rows, cols) = np.zeros((size, size)), np.triu_indices(size)
        information[rows, cols] = information[cols, rows] = triangle
        cost += 0.5 * error @ information @ error
    return cost
