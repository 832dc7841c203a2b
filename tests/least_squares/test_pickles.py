"""The fixture was written by the first release, with the results that it computed.

MLX opens a pickled float64 array as float32, hence the tolerances.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

from mlx_lattice import least_squares
from mlx_lattice.least_squares import jacobian, parameter_update_shape

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pickles" / "least_squares_1.pickle"


@pytest.fixture(params=["version 1", "stored again"])
def stored(request):
    loaded = pickle.loads(FIXTURE.read_bytes())
    return loaded if request.param == "version 1" else pickle.loads(pickle.dumps(loaded))


def test_parameters_and_jacobians_come_back_whole(stored):
    for value, numbers in stored["values"]:
        np.testing.assert_allclose(value, numbers, rtol=1e-6)
    widths = [parameter_update_shape(value)[1] for value, _ in stored["values"]]
    assert widths == [2, 3, 6, 3, 6, 7, 6, 3, 2]
    tracked, table = stored["tracked"]
    assert jacobian(tracked, [table])[0].col_indices.tolist() == [2, 0]
    J, values, dense = stored["jacobian"]
    np.testing.assert_array_equal(J @ np.eye(6), dense)
    np.testing.assert_array_equal(values, J.values)


def test_problems_solve_as_they_did(stored):
    for problem, summary in stored["problems"]:
        cost = problem.solve(progress=False).final_cost
        assert cost == pytest.approx(summary.final_cost, rel=1e-3)


def test_every_public_name_is_found(stored):
    assert all(value is getattr(least_squares, name) for name, value in stored["names"].items())
    assert stored["options"][0] == least_squares.Huber(2.0)
    assert stored["errors"][1].factors.tolist() == [0, 1, 2]
