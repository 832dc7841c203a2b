"""Atomic writes, and the check that every command makes before it writes."""

import os

import pytest

from mlx_lattice._util.files import atomic_path, check_outputs, write_text


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(tmp_path, exists):
    real, link = tmp_path / "store/blob", tmp_path / "link.txt"
    if exists:
        write_text(real, "old")
    link.symlink_to("store/blob")
    with atomic_path(link) as scratch:
        assert (scratch.parent, scratch.suffix) == (real.parent.resolve(), ".txt")
        scratch.write_text("new")
    assert link.is_symlink() and real.read_text() == "new"


def test_a_private_file_stays_private_and_the_longest_name_works(tmp_path):
    path = tmp_path / ("a" * 251 + ".txt")
    path.touch(0o600)
    write_text(path, "new")
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_pipe_and_a_loop_are_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in ("pipe", "loop"):
        with pytest.raises(ValueError, match="ordinary file"):
            write_text(tmp_path / name, "")


def test_outputs_that_exist_are_inputs_or_repeat_are_refused(tmp_path):
    old, new, alias = tmp_path / "old", tmp_path / "new", tmp_path / "alias"
    old.touch()
    alias.hardlink_to(old)
    check_outputs([new, None], overwrite=False, inputs=[old, None])
    check_outputs([old], overwrite=True)
    with pytest.raises(FileExistsError, match="--overwrite"):
        check_outputs([new, old], overwrite=False)
    with pytest.raises(ValueError, match="the input"):
        check_outputs([alias], overwrite=True, inputs=[old])
    with pytest.raises(ValueError, match="its own file"):
        check_outputs([new, tmp_path / "x/../new"], overwrite=True)
    with pytest.raises(ValueError, match="Cannot write"):
        check_outputs([old / "inside"], overwrite=True)


@pytest.mark.parametrize("names", [("Tile.laz", "tile.LAZ"), ("\u00e9.laz", "e\u0301.laz")])
def test_new_outputs_that_are_one_file_on_a_mac_are_refused_there(tmp_path, monkeypatch, names):
    outputs = [tmp_path / name for name in names]
    monkeypatch.setattr("sys.platform", "linux")
    check_outputs(outputs, overwrite=False)
    monkeypatch.setattr("sys.platform", "darwin")
    with pytest.raises(ValueError, match="its own file"):
        check_outputs(outputs, overwrite=False)
