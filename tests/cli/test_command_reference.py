import re
from pathlib import Path

from mlx_lattice.cli import build_parser

PAGE = Path(__file__).parents[2] / "docs/commands.md"


def test_the_reference_has_every_command_and_flag():
    parts = re.split(r"^## (\S+)$", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    commands = next(a.choices for a in build_parser()._actions if a.dest == "command")
    fix = "run: python docs/write_commands.py"
    assert sections.keys() == commands.keys(), fix
    for name, parser in commands.items():
        flags = set(re.findall(r"--[a-z][\w-]*", parser.format_usage())) - {"--help", "--json"}
        assert flags <= set(re.findall(r"--[a-z][\w-]*", sections[name])), fix
