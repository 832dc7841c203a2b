"""Measuring in a process of its own. This imports no MLX, which would count in a peer's memory."""

import json
import resource
import subprocess
import sys
from collections.abc import Mapping
from typing import Any


def peak_rss() -> int:
    """This process's high-water mark, in bytes."""
    scale = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * scale


def in_fresh_process(
    module: str, function: str, *arguments: Any, environment: Mapping[str, str] | None = None
) -> Any:
    """Call a function of a benchmark in a process of its own, where peak RSS means something."""
    call = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    # The shell forks again, or the child would inherit our peak RSS as its own.
    command = ["sh", "-c", '"$@" || exit', "sh", sys.executable, "-c", call]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"This program failed:\n{call}\n{done.stderr}")
    return json.loads(done.stdout)
