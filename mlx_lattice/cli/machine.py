"""What `doctor` and `bench` share: the facts about this machine."""

import os
import platform
from typing import Any

import mlx.core as mx
import numpy as np
from rich.console import Console

from mlx_lattice.backend import backend_info
from mlx_lattice.backend.metal.launch import has_runner


def describe_machine() -> dict[str, Any]:
    """`backend_info`, with the system's versions and the variables that steer MLX and us."""
    facts = backend_info()
    for reported_elsewhere in ("capabilities", "failed_shaders"):
        facts.pop(reported_elsewhere, None)
    return {
        **facts,
        "emulated": has_runner(),
        "hardware": mx.device_info().get("device_name") or platform.machine(),
        "system": platform.platform(),
        "python_version": platform.python_version(),
        "numpy_version": np.__version__,
        "variables": {
            k: v for k, v in sorted(os.environ.items()) if k.startswith(("MLX_", "MTL_"))
        },
    }


def show_machine(machine: dict[str, Any], console: Console) -> None:
    """Print `describe_machine` in a few lines."""
    facts = dict(machine)
    versions = {"mlx-lattice": "", "mlx": "mlx_", "numpy": "numpy_", "Python": "python_"}
    emulated, variables = facts.pop("emulated"), facts.pop("variables")
    lines = [
        ", ".join(f"{name} {facts.pop(f'{key}version')}" for name, key in versions.items()),
        f"{facts.pop('system')}, {facts.pop('hardware')}",
        ", ".join(f"{key} {value}" for key, value in facts.items())
        + (", shaders emulated on the CPU" if emulated else ""),
        " ".join(f"{name}={value}" for name, value in variables.items()),
    ]
    console.print("\n".join(filter(None, lines)), soft_wrap=True)
