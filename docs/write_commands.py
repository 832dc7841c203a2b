"""Rewrite docs/commands.md from the commands' own help: python docs/write_commands.py"""

import argparse
import re
import textwrap
from pathlib import Path

from mlx_lattice.cli import build_parser

INTRODUCTION = """\
<!-- Written by docs/write_commands.py; change the commands' help and run that. -->
# Commands

`mlx-lattice COMMAND`, or `python -m mlx_lattice COMMAND`. Every command takes `--help`, and
`--json` to print its result as JSON. Progress goes to stderr. A mistake gets one line there and the
status 1, or 2 for a wrong option; Ctrl-C gives 130, and SIGTERM, which is treated like it, 143.

No command replaces a file unless you pass `--overwrite`. It checks that before any work, writes
each file in one piece, and writes through a symbolic link.
"""


def escape(text: str) -> str:
    text = re.sub(r"([|*<\[])", r"\\\1", text)
    return re.sub(r"(?<![\w`-])(--[a-z][a-z-]*)", r"`\1`", text)


def describe(description: str) -> list[str]:
    """Indented paragraphs of a command's help are examples."""
    paragraphs = description.strip().split("\n\n")
    return [
        f"```sh\n{textwrap.dedent(text)}\n```" if text.startswith(" ") else escape(text)
        for text in paragraphs
    ]


def option_rows(parser: argparse.ArgumentParser) -> list[str]:
    formatter = parser._get_formatter()
    rows = ["| Argument | Meaning |", "|---|---|"]
    for action in parser._actions:
        if action.dest in ("help", "json") or action.help == argparse.SUPPRESS:
            continue
        value = formatter._format_args(action, action.dest.upper()) if action.nargs != 0 else ""
        usage = f"{', '.join(action.option_strings)} {value}".strip()
        meaning = escape(formatter._expand_help(action)) if action.help else ""
        required = " (required)" if action.required and action.option_strings else ""
        rows.append(f"| `{usage}` | {meaning}{required} |")
    return rows


def page() -> str:
    commands = next(a.choices for a in build_parser()._actions if a.dest == "command")
    index, sections = ["| Command | Does |", "|---|---|"], []
    for name, parser in commands.items():
        paragraphs = describe(parser.description)
        index.append(f"| [`{name}`](#{name}) | {paragraphs[0].splitlines()[0]} |")
        rows = option_rows(parser)
        sections += [f"## {name}", *paragraphs, *["\n".join(rows)] * (len(rows) > 2)]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(index), *sections]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(page(), encoding="utf-8")
