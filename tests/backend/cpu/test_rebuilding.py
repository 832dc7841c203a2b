"""What `mlx-lattice rebuild` does when a step fails. `.ci/check-wheel` runs a real one."""

import sysconfig

import pytest

from mlx_lattice.backend import cpu
from mlx_lattice.backend.cpu import rebuilding
from mlx_lattice.cli import main


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (tmp_path / "kit").mkdir()
    monkeypatch.setattr(cpu, "__path__", [str(tmp_path)])
    extension = tmp_path / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    extension.write_text("old")
    return extension


@pytest.mark.parametrize(
    ("compiler", "said"),
    [
        ("no-such-compiler", "no-such-compiler"),
        ("sh -c 'echo error 7 >&2; false'", "error 7"),
    ],
)
def test_a_failed_compile_says_why_and_keeps_the_old_file(
    installed, monkeypatch, capsys, compiler, said
):
    monkeypatch.setenv("CXX", compiler)
    assert main(["rebuild"]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert said in message and "xcode-select --install" in message
    assert installed.read_text() == "old"


def test_a_build_that_does_not_work_is_tried_with_the_newest_nanobind_and_never_kept(
    installed, monkeypatch
):
    downloads = []
    monkeypatch.setenv("CXX", "true")
    monkeypatch.setattr(rebuilding, "_download", lambda *given: downloads.append(given) or given[0])
    with pytest.raises(OSError, match="--nanobind"):
        rebuilding.rebuild()
    assert len(downloads) == 1 and installed.read_text() == "old"


def test_a_copy_without_its_kit_is_told_to_reinstall_without_changing_mlx(installed):
    installed.with_name("kit").rmdir()
    with pytest.raises(OSError, match="--force-reinstall --no-deps"):
        rebuilding.rebuild()
