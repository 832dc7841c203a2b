"""Check every kernel on this device against the reference.

Prints a table and the versions that a bug report needs. Exits with status 1 if a kernel fails,
disagrees or has been replaced by the reference. MLX_LATTICE_BACKEND=cpu checks a Mac's CPU route.
"""

import argparse
import os
from typing import Any

import mlx.core as mx
from rich.console import Console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none of its own."""


def run(args: argparse.Namespace) -> dict[str, Any]:
    from mlx_lattice.cli.diagnosis import diagnose

    # MLX may round float32 products to TF32 on the newest GPUs, which would look like a mismatch.
    if mx.metal.is_available():
        os.environ.setdefault("MLX_ENABLE_TF32", "0")
    return diagnose()


def show(result: dict[str, Any], console: Console) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from mlx_lattice.cli.machine import show_machine

    machine, checks = result["machine"], result["checks"]
    show_machine(machine, console)
    dtypes = list(dict.fromkeys(check["dtype"] for check in checks))
    rows: dict[str, dict[str, Text]] = {}
    for check in checks:
        passed = check["status"] == "ok"
        label = check["status"] if passed else check["status"].upper()
        error = f" {check['error']:.0e}" if check["error"] else ""
        cell = Text(label + error, style="green" if passed else "bold red")
        rows.setdefault(check["kernel"], {})[check["dtype"]] = cell
    table = Table("kernel", *dtypes, box=box.SIMPLE_HEAD, pad_edge=False)
    for kernel, cells in rows.items():
        table.add_row(kernel, *(cells.get(dtype, "") for dtype in dtypes))
    console.print(table)

    failed = [check for check in checks if check["status"] != "ok"]
    lines = ["A number is the largest difference from the reference, over the largest value."]
    lines += [f"{check['kernel']}, {check['dtype']}: {check['detail']}" for check in failed]
    lines += [*result["problems"], result["pytorch"]]
    if (machine["route"], machine["device"]) == ("reference", "cpu"):
        lines.append("The route in use is the reference, so this shows only that it runs.")
    if result["ok"]:
        lines.append(f"All {len(checks)} checks passed on the {machine['route']} route.")
    elif failed:
        lines.append(
            f"{len(failed)} of {len(checks)} checks failed on the {machine['route']} route. Please "
            "report this output. MLX_LATTICE_BACKEND=reference avoids the kernels meanwhile."
        )
    console.print("\n".join(lines), soft_wrap=True)
