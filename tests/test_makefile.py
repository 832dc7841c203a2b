"""How `make demo` finds an interpreter, on a PATH that holds only what each test puts there."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHELL = "#!/bin/sh\n"
# It gives a version of its own to the Makefile's question, and only reports anything else.
PYTHON = """[ "$1" = -c ] && exec {real} -c "import sys; sys.version_info = {version}; $2"
echo "${{0##*/}} $*"
"""


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        (tmp_path / name).touch()
    (tmp_path / "cpp").mkdir()
    (tmp_path / "find").symlink_to(shutil.which("find"))

    def run(programs, *arguments):
        for name, version in programs.items():
            script = PYTHON.format(real=sys.executable, version=version)
            (tmp_path / name).write_text(SHELL + script)
            (tmp_path / name).chmod(0o755)
        command = [shutil.which("make"), *arguments]
        options = {"cwd": tmp_path, "env": {"PATH": str(tmp_path)}, "text": True}
        return subprocess.run(command, capture_output=True, **options)

    return run


def test_a_newer_python_beside_the_stock_one_is_taken(make):
    done = make({"python3": (3, 9), "python3.12": (3, 12), "uv": None}, ".venv/bin/python")
    assert done.stdout == "python3.12 -m venv .venv\n"


@pytest.mark.skipif(Path("/opt/homebrew/bin/python3").exists(), reason="Homebrew's would be found")
def test_uv_supplies_one_or_else_one_line_says_how(make):
    done = make({"python3": (3, 9)}, "demo")
    advice, _ = done.stderr.splitlines()
    assert done.returncode and "3.11" in advice and "brew install python" in advice
    assert make({"uv": None}, ".venv/bin/python").stdout.startswith("uv venv --seed --python")


def test_a_named_python_is_never_replaced_by_another(make):
    done = make({"python3": (3, 12), "old": (3, 10), "uv": None}, "PYTHON=old", "demo")
    assert done.returncode and not done.stdout


def test_the_demo_installs_only_what_it_draws_with(make):
    assert '".[plot]"' in (plan := make({}, "--dry-run", "demo").stdout) and "[all]" not in plan
