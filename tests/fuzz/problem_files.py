"""A damaged problem file is refused by name, or solves to a finite cost and can be read back."""

import bz2
import gzip
import math
import re
import tempfile
import warnings
from pathlib import Path

import mlx.core as mx

from mlx_lattice.least_squares import read_problem
from tests.fuzz.runner import mutate

FIXTURES = Path(__file__).parents[1] / "fixtures" / "least_squares"
ODDITIES = [
    *["0", "-0", "-1", "1", "3", "2147483647", "2147483648", "9" * 19, "9" * 5000, "0x10", "1_0"],
    *["1e308", "-1e308", "1e154", "1e39", "1e20", "1e-30", "5e-324", "1e999", "nan", "-inf", "1.5"],
    *["1,5", "٣", "²", "+", "-", ".", "#", "\0", "\r", "\n", "\t", "\ufeff", "\x85", "é", "[b]"],
    *["FIX", "\nFIX 0 1\n", "\nFIX 2\n", "EDGE_SE2", "VERTEX_SE2", "VERTEX_SE3:QUAT", "VERTEX_XY"],
]


def _damaged(rng, text):
    tokens = re.findall(r"\S+|\s", text)
    kind = rng.random()
    if kind < 0.2:
        lines = text.splitlines(keepends=True)
        return "".join(mutate(rng, lines, lines))
    if kind < 0.5:
        return "".join(mutate(rng, tokens, rng.choice([tokens, ODDITIES])))
    # Other numbers in the same places keep the syntax, so that they reach the solver.
    places = [i for i, token in enumerate(tokens) if token[-1].isdigit()]
    start, value = rng.randrange(len(places)), rng.choice(ODDITIES[:18])
    for place in places[start : start + rng.choice([1, 1, 3, 9])]:
        tokens[place] = value
    return "".join(tokens)


def damaged_problem(rng, name, text=None):
    """One case on ``text``, or else on the fixture ``name``."""
    data = _damaged(rng, text or (FIXTURES / name).read_text()).encode()
    suffix, pack = rng.choice([("", bytes)] * 6 + [(".bz2", bz2.compress), (".gz", gzip.compress)])
    data = pack(data)
    if rng.random() < 0.15:
        data = bytes(mutate(rng, data, range(256)))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "mlx-lattice cannot load")
        path = Path(folder, name + suffix)
        path.write_bytes(data)
        dtype = rng.choice([mx.float64, mx.float64, mx.float32])
        try:
            problem = read_problem(path, dtype)
            summary = problem.solve(max_steps=2, reject=2, solver="cholesky", progress=False)
        except ValueError as error:
            assert str(error).startswith(str(path)) and len(str(error)) < 1000, error
            return "refused"
        assert 0 <= summary.final_cost <= summary.initial_cost < math.inf
        problem.save(path)
        assert read_problem(path).counts == problem.counts
        return "accepted"
