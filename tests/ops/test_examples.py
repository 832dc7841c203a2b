import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def output_of(name):
        monkeypatch.setattr("sys.argv", [name])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return output_of


def figure(text, label):
    return float(re.search(rf"{label} +([\d.]+)", text)[1])


def test_tensor_basics(run):
    text = run("tensor_basics_2d")
    assert " 4  4  3  .  .  .\n 4  4  3  3  3  3\n 2  2  2  6  9  9\n" in text
    assert "[13.0, 9.0]" in text


@pytest.mark.parametrize("name", ["shape_classification", "cross_kernel_4d"])
def test_classifiers_learn(run, name):
    assert figure(run(name), "accuracy") >= 0.9


def test_completion_fills_holes(run):
    text = run("shape_completion")
    assert figure(text, "the output") > figure(text, "the input") + 0.1


def test_the_point_transformer_learns_and_survives_quantisation(run):
    text = run("point_transformer")
    assert figure(text, "accuracy") > max(figure(text, "class has") + 0.2, 0.85)
    assert figure(text, "int8 weights") > figure(text, "accuracy") - 0.01
