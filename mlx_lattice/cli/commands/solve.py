"""Solve a bundle adjustment (BAL) or a pose graph (g2o, TORO) with Levenberg-Marquardt.

Costs are half the sum of the squared, weighted residuals. FILE may be compressed as .bz2 or .gz.

  mlx-lattice solve problem-49-7776-pre.txt.bz2
  mlx-lattice solve intel.g2o --out solved.g2o --plot solved.png
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
from rich.console import Console

from mlx_lattice._util.extras import require
from mlx_lattice._util.files import check_outputs
from mlx_lattice.cli.commands._outputs import add_overwrite_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a BAL, g2o or TORO file")
    parser.add_argument(
        "--out", metavar="FILE", type=Path, help="write the solved problem, in the same format"
    )
    parser.add_argument(
        "--plot", metavar="PNG", type=Path, help="draw the problem before and after, and the costs"
    )
    add_overwrite_option(parser)
    parser.add_argument(
        "--convention",
        choices=("g2o", "gtsam"),
        default="g2o",
        help="whose errors the edges of a pose graph have (default: g2o)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float64", "float32"),
        default="float64",
        help="float64 runs on the CPU, float32 on the GPU if there is one (default: float64)",
    )
    parser.add_argument(
        "--solver",
        choices=("auto", "cholesky", "schur", "cg"),
        default="auto",
        help="the linear solver (default: the one that should finish first)",
    )
    parser.add_argument("--loss", choices=("huber", "cauchy"), help="a robust loss (default: none)")
    parser.add_argument(
        "--loss-scale",
        metavar="DELTA",
        type=float,
        help="the weighted residual at which --loss sets in (default: 1)",
    )
    parser.add_argument(
        "--max-steps", metavar="N", type=int, default=100, help="stop after N steps (default: 100)"
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=1e-6,
        help="stop when a step changes the cost by less than this share (default: 1e-6)",
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    from mlx_lattice import least_squares
    from mlx_lattice.least_squares.errors import list_some

    kernel = None
    if args.loss:
        loss = {"huber": least_squares.Huber, "cauchy": least_squares.Cauchy}[args.loss]
        kernel = loss() if args.loss_scale is None else loss(args.loss_scale)
    elif args.loss_scale is not None:
        raise ValueError("--loss-scale needs --loss huber or --loss cauchy.")
    _check_outputs(args)
    dtype = getattr(mx, args.dtype)
    problem = least_squares.read_problem(args.file, dtype, convention=args.convention)
    if args.out:
        _check_name(args.out, args.file, problem.format)
    for kind, indices in problem.untouched.items():
        print(
            f"mlx-lattice solve: warning: no factor touches these {kind}, so they stay where they "
            f"are: {list_some(indices)}",
            file=sys.stderr,
        )
    summary = problem.solve(
        solver=args.solver,
        kernel=kernel,
        max_steps=args.max_steps,
        tolerance=args.tolerance,
    )
    if args.out:
        problem.save(args.out)
    if args.plot:
        problem.plot(args.plot, summary)
    return {
        "file": str(args.file),
        "format": problem.format,
        "convention": getattr(problem, "convention", None),
        **problem.counts,
        "dtype": args.dtype,
        "solver": summary.solver,
        "initial_cost": summary.initial_cost,
        "final_cost": summary.final_cost,
        "steps": summary.steps,
        "rejected": summary.rejected,
        "reason": summary.reason,
        "converged": summary.converged,
        "seconds": round(summary.seconds, 3),
        "out": args.out and str(args.out),
        "plot": args.plot and str(args.plot),
        "untouched": problem.untouched,
        "costs": summary.costs,
    }


def _check_outputs(args: argparse.Namespace) -> None:
    """Fail before a long solve, not after it."""
    check_outputs([args.out, args.plot], overwrite=args.overwrite)
    if args.plot:
        check_outputs([args.plot], overwrite=True, inputs=[args.file])
        require("matplotlib", extra="plot")
        if args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--plot is {args.plot}; end its name in .png, .pdf or .svg.")


def _check_name(out: Path, source: Path, format: str) -> None:
    """The solution has the format of the input, so its name must not promise another."""
    gained = set(Path(out.name.lower()).suffixes) - set(Path(source.name.lower()).suffixes)
    if format == "bal" and gained & {".g2o", ".graph"}:
        raise ValueError(f"--out {out} would hold a BAL problem; end its name in .txt or .bz2.")
    if format == "toro" and ".g2o" in gained:
        raise ValueError(f"--out {out} would hold a TORO graph; end its name in .graph.")


def show(result: dict[str, Any], console: Console) -> None:
    for key, value in result.items():
        if value is not None and key not in ("untouched", "costs", "converged"):
            text = f"{value:.12g}" if isinstance(value, float) else value
            console.print(f"{key + ':':<14}{text}", soft_wrap=True)
