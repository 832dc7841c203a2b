"""The tutorial's commands work on the tiles that it generates."""

import re
import shlex

from tests.test_docs import BLOCK, ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")


def test_the_job_runs_from_start_to_end(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(BLOCK.findall(PAGE)[0], {})
    reports = {}
    for line in re.findall(r"^\$ mlx-lattice (.*)", PAGE, re.MULTILINE):
        name, *arguments = shlex.split(line)
        quickly = ["--steps=1", "--model-size=tiny", "--no-plots"] * (name == "train")
        reports[name] = cli(name, *arguments, *quickly)
    assert f"{reports['info']['points']:,} points in 5 files" in PAGE
    centre, hill = reports["segment"]["files"]
    assert not centre["warnings"] and hill["warnings"][0] in " ".join(PAGE.split())
    assert reports["evaluate"]["files"][1]["plot"] in PAGE
