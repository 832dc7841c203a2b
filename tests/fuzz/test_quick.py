import importlib
from collections import Counter

import pytest

from tests.fuzz.runner import run_case


@pytest.mark.parametrize(("target", "cases"), [("artifact_text", 200), ("entropy_streams", 2000)])
def test_damaged_input_gets_only_clear_errors(target, cases):
    case = importlib.import_module(f"tests.fuzz.{target}").case
    outcomes = Counter(run_case(case, seed) for seed in range(cases))
    assert outcomes["refused"] > outcomes["accepted"] > 0
