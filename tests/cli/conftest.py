import json
import re
import shutil

import pytest

from mlx_lattice.backend.metal import selfcheck, shader, tuning
from mlx_lattice.cli import main


@pytest.fixture(autouse=True)
def _own_records(tmp_path, monkeypatch):
    """Keep verdicts and tuned tiles out of the user's cache, and out of other tests."""
    for module in (selfcheck, tuning):
        monkeypatch.setattr(module, "cache_folder", lambda: tmp_path / "cache")
    yield
    selfcheck.forget()
    tuning._stored_for.cache_clear()


@pytest.fixture
def command(capsys):
    """Run a command; gives its exit status and its output, parsed if it is JSON."""

    def run(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + err

    return run


@pytest.fixture
def break_shader(tmp_path, monkeypatch):
    """Put `statement` at the end of one kernel, in a copy of the shaders."""

    def edit(family, kernel, statement):
        folder = tmp_path / "shaders"
        shutil.copytree(shader.FOLDER, folder, ignore=shutil.ignore_patterns("emulator"))
        path = folder / f"{family}.metal"
        text = path.read_text()
        end = text.index("\n}\n", re.search(rf"KERNEL\(\s*{kernel},", text).start())
        path.write_text(f"{text[:end]}\n{statement}{text[end:]}")
        monkeypatch.setattr(shader, "FOLDER", folder)

    return edit
