"""Build the C++ extension again, after MLX was upgraded or downgraded.

It needs a C++20 compiler, which CXX may name, but no checkout. It needs no network either, unless
this MLX was built with a newer nanobind than mlx-lattice was. No package is changed.
"""

import argparse
import sys
from typing import Any

import mlx.core as mx
from rich.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nanobind", metavar="VERSION", help="download this release of nanobind and build with it"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from mlx_lattice.backend.cpu.rebuilding import rebuild

    version = mx.__version__  # type: ignore[attr-defined]
    print(f"Compiling for MLX {version}, which takes up to a minute.", file=sys.stderr)
    return {"mlx_version": version, "extension": str(rebuild(args.nanobind))}


def show(result: dict[str, Any], console: Console) -> None:
    console.print(f"The extension now works with MLX {result['mlx_version']}.")
