"""Argument parsing, output and error reporting, shared by every command.

A command is a module in ``mlx_lattice.cli.commands``. Its docstring is its help, and it defines
``add_arguments(parser)``, ``run(args) -> dict`` and ``show(result, console)``. With ``--json`` the
result is printed in place of ``show``. A result with ``"ok": False`` exits with status 1, and
``None`` prints nothing.
"""

import argparse
import importlib
import io
import json
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from rich.console import Console

from mlx_lattice._util.extras import MissingExtraError
from mlx_lattice._util.signals import Stopped, stops_handled
from mlx_lattice._util.version import __version__
from mlx_lattice.cli import commands

_USER_ERRORS = (ValueError, OSError, MemoryError, MissingExtraError)
_INTERRUPTED = 130


class _OneLineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see '{self.prog} --help'\n")


def build_parser() -> argparse.ArgumentParser:
    """The parser of every command."""
    parser = _OneLineParser(prog="mlx-lattice", description="Sparse convolution for MLX.")
    parser.add_argument("--version", action="version", version=f"mlx-lattice {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        if found.name.startswith("_"):
            continue
        command = importlib.import_module(f"{commands.__name__}.{found.name}")
        description = command.__doc__ or ""
        subparser = subparsers.add_parser(
            found.name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
        subparser.set_defaults(handler=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    args = build_parser().parse_args(argv)
    try:
        with stops_handled():
            result = args.handler.run(args)
    except _USER_ERRORS as error:
        print(f"mlx-lattice {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"mlx-lattice {args.command}: interrupted. {interrupt}".strip(), file=sys.stderr)
        return interrupt.status if isinstance(interrupt, Stopped) else _INTERRUPTED
    if result is None:
        return 0
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # A name from a file may keep bytes that are not UTF-8.
            sys.stdout.reconfigure(errors="backslashreplace")
        # File and class names are users' text, never markup.
        args.handler.show(result, Console(markup=False, emoji=False, highlight=False))
    return 0 if result.get("ok", True) else 1
