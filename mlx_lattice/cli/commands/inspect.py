"""Show an artifact's inputs, ops, weights and sizes, and verify it.

Exits with status 1 if the graph is not valid, or a weight is missing or has the wrong shape.
--json also lists every op with its attributes.

  mlx-lattice inspect model.lattice
"""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from mlx_lattice.artifact.report import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifact", metavar="ARTIFACT", help="a folder with graph.mlir")


def run(args: argparse.Namespace) -> dict[str, Any]:
    report = describe(args.artifact)
    return {"ok": report["valid"], **report}


def _show_table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        justify: Any = "right" if heading in ("count", "bytes") else "left"
        table.add_column(heading, justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*row)
    if table.row_count:
        console.print(table, "")


def show(result: dict[str, Any], console: Console) -> None:
    _show_table(
        console,
        ("weight", "shape", "dtype", "bytes"),
        ((w["key"], str(w["shape"]), w["dtype"], f"{w['bytes']:,}") for w in result["weights"]),
    )
    counts = result.get("op_counts", {})
    _show_table(console, ("op", "count"), ((name, str(count)) for name, count in counts.items()))
    for side in ("input", "output"):
        ports = result.get(f"{side}s", [])
        _show_table(console, (side, "type"), ((port["name"], port["type"]) for port in ports))
    sizes = f"{result['graph_bytes']:,} bytes of graph, {result['weight_bytes']:,} bytes of weights"
    verdict = f"valid IR version {result['ir_version']}" if result["valid"] else "invalid"
    for line in (f"{result['path']}: {verdict}; {sizes}.", *result["diagnostics"]):
        console.print(line, soft_wrap=True)
