"""Run a script or a module with the Metal route emulated."""

import argparse
import runpy
import sys
from pathlib import Path

from metal.emulator import emulated, unavailable_reason
from metal.emulator._runtime import ORDERS
from metal.emulator._session import GPUS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m metal.emulator", description=__doc__)
    parser.add_argument(
        "--gpu", choices=GPUS, default="m1", help="the GPU; m5 has the tensor operations"
    )
    parser.add_argument("--order", choices=ORDERS, default="shuffled", help="the order of threads")
    parser.add_argument("--seed", type=int, default=0, help="seed of the shuffles")
    parser.add_argument(
        "--unchecked", action="store_true", help="skip the checks of races and unwritten memory"
    )
    parser.add_argument("--counts", action="store_true", help="print the counters to stderr")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
    return parser


def main() -> None:
    """Run the script as `python` would; its exit status becomes ours."""
    parser = _parser()
    args = parser.parse_args()
    if reason := unavailable_reason():
        parser.exit(1, f"{reason}\n")
    if not args.is_module and not Path(args.script).exists():
        parser.error(f"there is no script at {args.script}")
    sys.argv = [args.script, *args.arguments]
    with emulated(not args.unchecked, args.order, args.seed, args.gpu) as counters:
        try:
            if args.is_module:
                runpy.run_module(args.script, run_name="__main__", alter_sys=True)
            else:
                sys.path.insert(0, str(Path(args.script).resolve().parent))
                runpy.run_path(args.script, run_name="__main__")
        finally:
            if args.counts:
                print(counters, file=sys.stderr)


if __name__ == "__main__":
    main()
