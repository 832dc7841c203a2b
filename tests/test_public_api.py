import subprocess
import sys

import pytest

from tests import public_api


def test_nothing_released_is_lost_and_everything_public_is_recorded():
    stored = public_api.stored()
    assert public_api.lost(stored, public_api.current()) == []
    assert public_api.current(brief=True) == stored, "record it with python -m tests.public_api"


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        (["x", "bias=None", "extra=1", ":stride=1", ":groups=1"], False),
        (["x", "bias=None", "stride=1"], False),
        (["x", "bias=None"], True),
        (["x", "bias=None", ":stride=2"], True),
        (["x", ":bias=None", ":stride=1"], True),
        (["x", "extra=1", "bias=None", ":stride=1"], True),
        (["x", "bias=None", ":stride=1", ":groups"], True),
    ],
)
def test_what_counts_as_a_break(new, is_break):
    assert public_api.breaks(["x", "bias=None", ":stride=1"], new) == is_break


def test_importing_loads_no_heavy_library():
    program = "import sys, mlx_lattice.cli as cli; cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"laspy", "plyfile", "pypcd4", "pandas", "matplotlib", "scipy", "torch", "lark"}
    assert not heavy & set(loaded)
