"""Damaged g2o and TORO files, 2-D and 3-D, with and without vertices."""

from functools import cache

from tests.fuzz.problem_files import damaged_problem
from tests.least_squares.graphs import EDGES, as_toro, graph_text, without


@cache
def _graphs():
    texts = []
    for dimension, (plain, *others) in EDGES.items():
        texts += [graph_text(dimension, [plain, tag]) for tag in others]
        texts.append("".join(as_toro(graph_text(dimension, [plain]))))
    return texts + [without("VERTEX", text) for text in texts]


def case(rng):
    if rng.random() < 0.5:
        return damaged_problem(rng, "any.graph", rng.choice(_graphs()))
    return damaged_problem(rng, rng.choice(["planar.g2o", "spatial.g2o"]))
