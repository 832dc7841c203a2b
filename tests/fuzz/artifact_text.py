"""A damaged graph is refused with a line and column, or runs, or says why it cannot."""

import re
from pathlib import Path

import mlx.core as mx

from mlx_lattice import artifact
from mlx_lattice.artifact.plan import plan_of
from tests.fuzz.runner import mutate

FIXTURES = Path(__file__).parents[1] / "fixtures" / "artifact"
TOKEN = re.compile(r'"[^"\n]*"|[%@#!]?[\w.$?]+|->|\s+|.')
GRAPHS = [TOKEN.findall(path.read_text()) for path in sorted(FIXTURES.glob("*/graph.mlir"))]
WEIGHTS = artifact.load_lattice_artifact(FIXTURES / "every_op").weights
INPUTS = mx.load(str(FIXTURES / "every_op" / "inputs.safetensors"))
ODDITIES = [
    *["0", "-1", "2", "2147483647", "2147483648", "9" * 19, "9" * 5000, "0xFFFFFFFFFFFFFFFFF"],
    *["0.0", "-0.0", "1.0e999", "1.0e-999", "1e5", "0x7FC00000", "٣", "1."],
    *['""', '"\\"', '"\\FF"', '"\\q"', '"\ud800"', "\0", "\r", "\ufeff", "é", "//", "%r#9"],
    *["f16", "i4", "f64", "?x?x?xf32", "f32", "0xf32", "?x0xf32", "*xf32", "(" * 50, "[[", "<>"],
]


def _shape(token):
    return "number" if token[0].isdigit() else "word" if token[0].isalpha() else token[0]


def damaged_graph(rng, tokens):
    """Half of the changes keep the syntax, so that they reach the verifier's rules."""
    spare = rng.choice([tokens, rng.choice(GRAPHS), ODDITIES])
    if rng.random() < 0.4:
        return "".join(mutate(rng, tokens, spare))
    if rng.random() < 0.2:
        lines = "".join(tokens).splitlines(keepends=True)
        return "".join(mutate(rng, lines, lines))
    old = rng.choice([token for token in tokens if len(token.strip()) > 1 or token.isalnum()])
    new = rng.choice([token for token in spare if _shape(token) == _shape(old)] or ODDITIES)
    share = rng.choice([1, 0.5, 1 / tokens.count(old)])
    return "".join(new if token == old and rng.random() < share else token for token in tokens)


def case(rng):
    text = damaged_graph(rng, rng.choice(GRAPHS))
    try:
        plan = plan_of(text)
    except ValueError as error:
        assert re.match(r"graph\.mlir, line \d+, column \d+: \S", str(error)), error
        assert len(str(error)) < 20_000
        return "refused"
    try:
        mx.eval(artifact.LatticeProgram(plan, WEIGHTS)(**INPUTS))
    except ValueError as error:
        assert re.match(r"lattice\.|.*artifact (weight|input)", str(error)), error
        return "cannot run"
    return "accepted"
