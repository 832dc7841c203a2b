"""What the records of g2o and TORO mean, how a graph starts, and what saving keeps."""

import re

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.least_squares import read_problem
from tests.least_squares.graphs import EDGES, as_toro, graph_cost, graph_text, line, without
from tests.least_squares.scenes import matrix

TAGS = [(dimension, tag) for dimension, tags in EDGES.items() for tag in tags]
UNIT_2D, UNIT_3D = "1 0 0 1 0 1", " ".join(map(str, np.eye(6)[np.triu_indices(6)]))


@pytest.fixture
def read(tmp_path):
    def from_text(text, *args, **options):
        (tmp_path / "graph").write_text(text)
        return read_problem(tmp_path / "graph", *args, **options)

    return from_text


@pytest.fixture
def saved(tmp_path):
    def text_of(problem):
        problem.save(tmp_path / "saved")
        return (tmp_path / "saved").read_text()

    return text_of


def cost_of(problem):
    return problem.solve(max_steps=0, progress=False).initial_cost


def minimum_of(problem):
    summary = problem.solve(tolerance=1e-10, progress=False)
    assert summary.converged
    return summary.final_cost


@pytest.mark.parametrize("convention", ["g2o", "gtsam"])
@pytest.mark.parametrize(("dimension", "tag"), TAGS)
def test_each_kind_of_edge_has_its_cost(read, dimension, tag, convention):
    text = graph_text(dimension, [tag], noise=0.4)
    expected = graph_cost(text, convention)
    assert cost_of(read(text, convention=convention)) == pytest.approx(expected, rel=1e-10)


# g2o 2.3 computes these costs for the same text, and for our solution of it.
@pytest.mark.parametrize(
    ("dimension", "initial", "final"), [(2, 22.58346884, 0.33057282), (3, 161.2511842, 0.28160839)]
)
def test_all_kinds_together_reach_the_minimum_of_g2o(read, saved, dimension, initial, final):
    text = graph_text(dimension)
    problem = read(text)
    assert problem.counts == {"poses": 5, "landmarks": 5, "edges": 5 * len(EDGES[dimension])}
    assert (cost_of(problem), minimum_of(problem)) == pytest.approx((initial, final), rel=1e-7)
    assert graph_cost(saved(problem)) == pytest.approx(final, rel=1e-7)
    assert without("VERTEX", saved(problem)) == without("VERTEX", text)
    assert minimum_of(read(without("VERTEX", text))) == pytest.approx(final, rel=1e-7)


@pytest.mark.parametrize(("convention", "cost"), [("g2o", np.sin(0.1) ** 2 / 2), ("gtsam", 0.02)])
def test_an_error_of_a_fifth_of_a_radian(read, convention, cost):
    text = line("VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1\nVERTEX_SE3:QUAT 1 0 0 0 0 0 0 1")
    text += line("EDGE_SE3:QUAT 0 1 0 0 0 0 0", np.sin(0.1), np.cos(0.1), UNIT_3D)
    assert cost_of(read(text, convention=convention)) == pytest.approx(cost)


def test_three_edges_alone(read, saved):
    steps = (0, 1, 1), (1, 2, 1), (0, 2, 2.3)
    problem = read("".join(line("EDGE_SE2", *step, 0, 0, UNIT_2D) for step in steps))
    assert minimum_of(problem) == pytest.approx(0.015)
    np.testing.assert_allclose(problem.poses.numpy()[:, 0], [0, 1.1, 2.2])
    assert graph_cost(saved(problem)) == pytest.approx(0.015)
    assert [each[:4] for each in saved(problem).splitlines()] == ["VERT"] * 3 + ["EDGE"] * 3


PLACING = [
    (2, ["EDGE_SE2", "EDGE_SE2_XY"], "FIX 5\n"),
    (2, ["EDGE_SE2_OFFSET", "EDGE_SE2_POINTXY_OFFSET", "EDGE_BEARING_SE2_XY"], ""),
    (2, ["EDGE_PRIOR_SE2", "EDGE_PRIOR_XY", "EDGE_POINTXY"], ""),
    (3, ["EDGE_SE3_OFFSET", "EDGE_SE3_TRACKXYZ"], ""),
    (3, ["EDGE_SE3:QUAT", "EDGE_SE3_PRIOR"], ""),
]


@pytest.mark.parametrize("dropped", ["VERTEX", "VERTEX_XY", "VERTEX_SE"])
@pytest.mark.parametrize(("dimension", "tags", "fix"), PLACING)
def test_exact_measurements_place_missing_vertices_exactly(read, dimension, tags, fix, dropped):
    if dropped == "VERTEX_SE" and "PRIOR" not in tags[0] + tags[1]:
        dropped = "VERTEX"
    problem = read(fix + without(dropped, graph_text(dimension, tags, noise=0)))
    assert cost_of(problem) < 1e-20


def test_a_long_chain_and_a_separate_pair_start_from_their_roots(read):
    text = "".join(line("EDGE_SE2", i + 1, i, -1, 0, 0, UNIT_2D) for i in range(3000))
    problem = read("VERTEX_SE2 7 0 5 0\nFIX 7\n" + text + line("EDGE_SE2 4000 4001 1 0 0", UNIT_2D))
    places = dict(zip(problem.ids, problem.poses.tolist(), strict=True))
    assert [places[i] for i in (0, 3000, 4001)] == [[-7, 5, 0], [2993, 5, 0], [1, 0, 0]]


@pytest.mark.parametrize(
    ("fix", "held"), [("", [3]), ("FIX 9\nFIX 0 1\n", [0, 1, 9]), ("FIX 3 4 5 6 7\n", range(3, 8))]
)
def test_fixed_vertices_or_else_the_lowest_pose_stay(read, saved, fix, held):
    text = graph_text(2, ["EDGE_SE2", "EDGE_SE2_XY"]) + fix
    problem = read(text, mx.float32)
    minimum_of(problem)
    kept = set(text.splitlines()) & set(saved(problem).splitlines())
    assert sorted(int(each.split()[1]) for each in kept if "VERTEX" in each) == list(held)


def test_an_isolated_vertex_does_not_take_the_gauge(read):
    problem = read("VERTEX_SE2 0 9 9 0\n" + without("XY", graph_text(2, ["EDGE_SE2"])))
    before = problem.poses.numpy()
    minimum_of(problem)
    assert (problem.poses.numpy() == before).all(axis=1).tolist() == [True] * 2 + [False] * 4


@pytest.mark.parametrize("suffix", ["2", ""])
def test_planar_toro_lists_the_information_in_its_own_order(read, saved, suffix):
    text = graph_text(2, ["EDGE_SE2"])
    problem = read("".join(as_toro(text, suffix)) + "EQUIV 3 4\n")
    assert problem.format == "toro" and cost_of(problem) == pytest.approx(graph_cost(text))
    assert minimum_of(problem) == pytest.approx(minimum_of(read(text)))
    assert cost_of(read(saved(problem))) == pytest.approx(cost_of(problem))
    assert {x.split()[0] for x in saved(problem).splitlines()} == {
        f"VERTEX{suffix}",
        f"EDGE{suffix}",
        "EQUIV",
    }


def test_spatial_toro_has_roll_pitch_and_yaw(read, saved):
    text = graph_text(3, ["EDGE_SE3:QUAT"])
    toro = "".join(as_toro(text))
    poses = [list(map(matrix, read(each).poses.numpy())) for each in (text, toro)]
    np.testing.assert_allclose(*poses, atol=1e-12)
    problem = read(without("VERTEX", toro))
    final = minimum_of(problem)
    assert final == pytest.approx(minimum_of(read(toro)))
    assert saved(problem).startswith("VERTEX3 3 ")
    assert cost_of(read(saved(problem))) == pytest.approx(final)


@pytest.mark.parametrize(
    ("convention", "diagonal", "cost"),
    [("g2o", None, 0.02), ("g2o", [1, 2, 3, 4, 5, 6], 0.12), ("gtsam", [1, 2, 3, 4, 5, 6], 0.06)],
)
def test_spatial_toro_weighs_whole_angles(read, convention, diagonal, cost):
    triangle = np.diag(diagonal)[np.triu_indices(6)] if diagonal else []
    text = line("VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 0 0 0 0 0 0.2\nEDGE3 0 1 0 0 0 0 0 0", *triangle)
    assert cost_of(read(text, convention=convention)) == pytest.approx(cost)


@pytest.mark.parametrize("pitch", [np.pi / 2, -np.pi / 2, 1.5])
def test_a_pose_that_points_straight_up_is_saved_exactly(read, saved, pitch):
    assert cost_of(read(saved(read(line("EDGE3 0 1 1 2 3 0.3", pitch, -2))))) < 1e-28


def test_saving_changes_only_the_vertices_that_moved(tmp_path):
    lines = [
        b"# caf\xe9, in Latin-1",
        b"VERTEX_SE2   0 0.10 0 0",
        b"ROBOTLASER1 0 -1.57 3.14 0.01 80 0.1 0 2 1.5 1.6",
        b"",
        b"VERTEX_SE2 1 5 0 0 # the door",
        b"PARAMS_CAMERACALIB 0 0 0 0 0 0 0 1 500 500 320 240",
        b"EDGE_SE2 0 1 1.000 0 0 1 0 0 1 0 1 # odometry",
        b"FIX 0",
    ]
    (tmp_path / "a").write_bytes(b"\n".join(lines))
    problem = read_problem(tmp_path / "a")
    minimum_of(problem)
    problem.save(tmp_path / "a")
    written = (tmp_path / "a").read_bytes().splitlines()
    assert re.fullmatch(rb"VERTEX_SE2 1 1\.(1|0999)\d* 0\.0 0\.0 # the door", written.pop(4))
    assert written == lines[:4] + lines[5:]


PAIR = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 0 0\n"
EDGE = line("EDGE_SE2 0 1 1 0 0", UNIT_2D)
FAULTS = [
    (PAIR + "EDGE_SE2_XY 0 1 1 0 1 0 1\n", "line 3: vertex 1 must be a landmark, but line 2"),
    (
        "EDGE_SE3_TRACKXYZ 0 1 4 1 0 0 1 0 0 1 0 1\n",
        "line 1: missing offset 4: no PARAMS_SE3OFFSET",
    ),
    ("PARAMS_SE2OFFSET 0 0 0 0\n" * 2, "line 2: duplicate offset 0"),
    (PAIR + "VERTEX_XY 1 0 0\n", "line 3: duplicate vertex 1"),
    (EDGE + "EDGE_BEARING_SE2_XY 0 5 1 1\n", "line 2: no edge says where landmark 5 is"),
    (EDGE + EDGE.replace("0 1", "1 2", 1) + "FIX 0 2\n", "line 3: vertex 2 is fixed, but no"),
    (
        EDGE + "EDGE_SE2_XY 0 5 1 0 1 3 1\n",
        "line 2: .* semi-definite at the edge from vertex 0 to 5",
    ),
    (PAIR + EDGE + "EDGE_PRIOR_SE2_XY 1 1e200 0 1 0 1\n", "line 4: Non-finite .* prior"),
    (line("EDGE2 0 1 1 0 0", UNIT_2D), "line 1: .*TORO lists"),
    (EDGE + "EDGE_PROJECT_DEPTH 0 1\n", "line 2: unknown record 'EDGE_PROJECT_DEPTH'"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS)
def test_faults_are_named_with_their_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        minimum_of(read(text))


def test_an_unknown_convention_is_refused(read):
    with pytest.raises(ValueError, match="convention is 'ceres'"):
        read(EDGE, convention="ceres")
