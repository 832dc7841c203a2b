"""Damaged g2o files, 2-D and 3-D."""

from tests.fuzz.problem_files import damaged_problem


def case(rng):
    return damaged_problem(rng, rng.choice(["planar.g2o", "spatial.g2o"]))
