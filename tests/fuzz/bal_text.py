"""Damaged BAL files."""

from tests.fuzz.problem_files import damaged_problem


def case(rng):
    return damaged_problem(rng, "cameras.txt")
