"""Problems in map coordinates, where float32 has a step of half a metre."""

import mlx.core as mx
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from mlx_lattice.least_squares import SE2, Parameter, read_problem, solve
from tests.least_squares.graphs import graph_cost, graph_text, line, without
from tests.least_squares.scenes import bal_cost

UTM = np.array([512345.678, 5412345.678, 300.0])


def solved(path, text, dtype):
    path.write_text(text)
    problem = read_problem(path, dtype)
    summary = problem.solve(progress=False)
    assert summary.converged
    problem.save(path)
    return problem, summary.final_cost


@pytest.mark.parametrize("vertices", [True, False])
@pytest.mark.parametrize("dimension", [2, 3])
def test_a_distant_graph_with_priors(tmp_path, dimension, vertices):
    near, cost = solved(tmp_path / "a", graph_text(dimension), mx.float64)
    lines = graph_text(dimension, shift=UTM[:dimension]).splitlines(True)
    text = "".join(each for each in lines if vertices or "VERTEX" not in each)
    far, found = solved(tmp_path / "b", text, mx.float32)
    written = graph_cost((tmp_path / "b").read_text())
    assert (found, written) == pytest.approx((cost, cost), rel=1e-4)
    for ids, name in (("ids", "poses"), ("landmark_ids", "landmarks")):
        a, b = (np.asarray(getattr(x, name))[np.argsort(getattr(x, ids))] for x in (near, far))
        np.testing.assert_allclose(b[:, :dimension] - UTM[:dimension], a[:, :dimension], atol=1e-3)


def test_the_intel_graph_in_utm(shared, tmp_path):
    text = ""
    for tag, *fields in map(str.split, (shared / "optim" / "intel.g2o").read_text().splitlines()):
        if tag == "VERTEX_SE2":
            fields[1:3] = np.array(fields[1:3], float) + UTM[:2]
        text += line(tag, *fields)
    _, cost = solved(tmp_path / "a", text, mx.float32)
    assert (cost, graph_cost((tmp_path / "a").read_text())) == pytest.approx([22.50235] * 2, 1e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64])
def test_a_distant_bundle_adjustment(samples, tmp_path, dtype):
    text = (samples / "cameras.txt").read_text()
    near, cost = solved(tmp_path / "a", text, mx.float64)
    fields, (cameras, points, _) = text.split(), near.counts.values()
    start = len(fields) - 9 * cameras - 3 * points
    rig, cloud = np.split(np.array(fields[start:], float), [9 * cameras])
    rig, cloud = rig.reshape(-1, 9), cloud.reshape(-1, 3) + UTM
    rig[:, 3:6] -= Rotation.from_rotvec(rig[:, :3]).apply(UTM)
    far, found = solved(tmp_path / "b", line(*fields[:start], *rig.flat, *cloud.flat), dtype)
    written = (tmp_path / "b").read_text()
    assert (found, bal_cost(written)) == pytest.approx((cost, cost), rel=1e-3)
    np.testing.assert_allclose(np.array(written.split()[-3:], float), cloud[-1], atol=1, rtol=0)
    assert not near.origin.any() and np.abs(far.origin - UTM).max() < 10


def test_a_graph_too_wide_for_float32_is_refused(tmp_path):
    text = "".join(line("EDGE_SE2", i, i + 1, 1e6 + 0.3, 0, 0, "100 0 0 100 0 1") for i in range(9))
    text += line("EDGE_SE2 0 9", 9e6 + 2, 0, 0, "100 0 0 100 0 1")
    assert solved(tmp_path / "a", text, mx.float64)[1] == pytest.approx(50 * 0.7**2 / 10)
    with pytest.raises(ValueError, match=r"rounding hides the minimum\. Use float64"):
        solved(tmp_path / "a", text, mx.float32)


def test_so_is_one_whose_measurements_are_too_long_for_it(tmp_path):
    text = without("XY", graph_text(2, ["EDGE_SE2"], shift=UTM[:2]))
    first = text.partition("VERTEX_SE2 3")[2].partition("\n")[0]
    text += line("VERTEX_SE2 0 0 0 0\nEDGE_SE2 0 3", first, "1000 0 0 1000 0 1000")
    solved(tmp_path / "a", text, mx.float64)
    with pytest.raises(ValueError, match="Use float64"):
        solved(tmp_path / "a", text, mx.float32)


@pytest.mark.parametrize(("place", "reason"), [(5.0, "converged"), (5e6, "rounding")])
def test_a_model_of_ones_own_does_not_claim_a_minimum_that_float32_hides(place, reason):
    poses = Parameter(SE2(np.float32([[place, place, 0], [place + 2, place, 0]])))
    measured = np.array([[1.1, 0, 0], [1.3, 0, 0]])

    def model():
        return (poses[[0, 0]].Inv() @ poses[[1, 1]]).Log() - measured

    summary = solve(model, progress=False)
    assert (summary.reason, summary.converged) == (reason, reason == "converged")
