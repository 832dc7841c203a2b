"""Fixture 1 was written by the first release, with the results that it computed.

MLX opens its float64 arrays as float32, hence the tolerances.
"""

import copy
import io
import pickle
from itertools import chain
from pathlib import Path

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest

from mlx_lattice import least_squares
from mlx_lattice.core import pickling
from mlx_lattice.least_squares import (
    PCG,
    SE3,
    Cauchy,
    Huber,
    Nielsen,
    Parameter,
    TrustRegion,
    cat,
    jacobian,
    parameter_update_shape,
    read_problem,
    se3,
)
from tests import public_api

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


class Weights(Parameter):
    """A user's own class."""


def precise_objects(samples):
    """One of each kind, with numbers that float32 cannot hold."""
    twists = np.arange(1, 13).reshape(2, 6) / 70
    table, poses = Parameter(twists), Parameter(SE3.Exp(twists))
    (J,) = jacobian(poses[[1, 0]].Log(), [poses])
    values = [table, poses, Parameter(se3(twists)), table[[1]], cat([twists, table])]
    values += [SE3.Exp(twists), SE3(poses.numpy()), SE3.Exp(twists).Log(), J.values]
    problems = [read_problem(samples / x) for x in ("cameras.txt", "planar.g2o", "spatial.g2o")]
    summary = read_problem(samples / "planar.g2o").solve(progress=False)
    options = [Huber(0.1), Cauchy(0.1), PCG(0.1), Nielsen(0.1), TrustRegion(0.1), summary]
    return {"values": values, "jacobian": J, "problems": problems, "options": options}


COPIES = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "deepcopy": copy.deepcopy,
    "version 2": lambda _: pickle.loads(FIXTURE.with_name("least_squares_2.pickle").read_bytes()),
}


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_float64(samples, tmp_path, how):
    original = precise_objects(samples)
    copied = COPIES[how](original)
    for a, b in zip(copied["values"], original["values"], strict=True):
        assert a.dtype == mx.float64
        np.testing.assert_allclose(a, b, rtol=1e-13, atol=1e-15)
    assert list(map(type, copied["values"][:-1])) == list(map(type, original["values"][:-1]))
    table, _, twists, picked, *_ = copied["values"]
    assert isinstance(twists.Exp(), SE3) and jacobian(picked, [table])[0].shape == (6, 12)
    dense = (each["jacobian"].to_dense() for each in (copied, original))
    np.testing.assert_allclose(*dense, rtol=1e-13, atol=1e-15)
    assert copied["options"][:-1] == original["options"][:-1]
    for pair in zip(copied["problems"], original["problems"], strict=True):
        a, b = (problem.solve(max_steps=2, progress=False).costs for problem in pair)
        assert a == pytest.approx(b, rel=1e-10)
        pair[0].save(tmp_path / "saved")
        cost = read_problem(tmp_path / "saved").solve(max_steps=0, progress=False).final_cost
        assert cost == pytest.approx(a[-1], rel=1e-10)


def test_a_shallow_copy_and_a_module_keep_float64():
    module = mlx.nn.Module()
    module.table = Parameter(np.array([[0.1]]))
    for table in (copy.copy(module.table), COPIES["pickle"](module).table):
        assert table.tolist() == [[0.1]] and table is not module.table


def test_a_subclass_comes_back_as_itself():
    assert type(COPIES["pickle"](Weights(np.zeros((1, 1))))) is Weights


def test_new_pickles_name_only_public_paths(samples, stored):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    del stored["names"]
    Recorder(io.BytesIO(pickle.dumps([stored, precise_objects(samples)]))).load()
    ours = {name for name in named if name.startswith("mlx_lattice")}
    assert ours and ours <= public_api.current().keys()


def test_a_newer_version_is_refused(samples, monkeypatch):
    objects = precise_objects(samples)
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", 99)
        written = [pickle.dumps(x) for x in (objects.pop("jacobian"), *chain(*objects.values()))]
    for data in written:
        with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
            pickle.loads(data)
