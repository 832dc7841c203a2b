"""Which GPU runs the shaders, and where facts about it are remembered."""

import functools
import os
from pathlib import Path

import mlx.core as mx

from mlx_lattice.backend.metal.launch import has_runner


def device_name() -> str:
    """The GPU's name, such as "Apple M4 Pro", or "emulator"."""
    return "emulator" if has_runner() else _gpu_name()


@functools.cache
def _gpu_name() -> str:
    return str(mx.device_info(mx.gpu)["device_name"])


def cache_folder() -> Path:
    """The folder for what can be measured again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-lattice"
