"""Option values as people type them."""

import pytest

from mlx_lattice.cli.commands._segmentation import memory_size, pairs


@pytest.mark.parametrize(
    "values", [["3=5", "4=5"], ["3:5,4:5"], ["3,4=5"], ["3->5 4->5"], ["3 = 5, 4 = 5"]]
)
def test_pairs(values):
    assert pairs(values, "--class-map", "3=5") == {3: "5", 4: "5"}


def test_names_keep_their_spaces():
    assert pairs(["2=class 2 roads"], "--class-names", "2=ground") == {2: "class 2 roads"}


@pytest.mark.parametrize("values", [["3", "4=5"], ["3=4,5"], ["3=4", "3=5"], ["oak=5"]])
def test_ambiguous_pairs_are_refused(values):
    with pytest.raises(ValueError, match="--class-map"):
        pairs(values, "--class-map", "3=5")


@pytest.mark.parametrize("text", ["500", "500MB", "0.5 g", "500000000", "500000000B"])
def test_memory(text):
    assert memory_size(text) == 500_000_000
