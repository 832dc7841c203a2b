"""Prints the folder of the MLX to build against.

pip builds beside a fresh copy of the newest MLX, but leaves the user's own in place if we accept
it. The extension must match that one. pip hides it by environment variables, which -E ignores.
"""

import re
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2] / "pyproject.toml"
QUESTION = "import mlx.core as mx; print(mx.__version__, mx.__file__)"


def numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:3]]


oldest = re.findall(r'"mlx>=([\d.]+)', PROJECT.read_text(encoding="utf-8"))[0]
for options in (["-E"], []):
    asked = [sys.executable, *options, "-P", "-c", QUESTION]
    answer = subprocess.run(asked, capture_output=True, text=True)
    version, _, module = answer.stdout.strip().partition(" ")
    if numbers(version) >= numbers(oldest) and Path(module).with_name("include").is_dir():
        print(Path(module).parent)
        break
else:
    sys.exit(f"mlx-lattice needs MLX {oldest} or later, with its headers.\n{answer.stderr}")
