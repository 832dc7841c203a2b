"""Run a PyTorch program with mlx-lattice in place of spconv, MinkowskiEngine and TorchSparse."""

import argparse
import runpy
import sys
from pathlib import Path

from mlx_lattice.torch import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m mlx_lattice.torch", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module by name")
    parser.add_argument("program", nargs=argparse.PARSER, help="the script, and its own arguments")
    args = parser.parse_args()
    name, *_ = sys.argv[:] = args.program
    if not args.is_module:
        if not Path(name).exists():
            parser.error(f"{name} does not exist; give the path of a script, or -m and a module")
        # As under `python script.py`, its folder takes the place of the current one.
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(name).resolve().parent)
    try:
        install()
    except ImportError as error:
        parser.exit(1, f"{error}\n")
    if args.is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(str(Path(name).absolute()), run_name="__main__")


if __name__ == "__main__":
    main()
