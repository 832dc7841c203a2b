"""Which GPU runs the shaders, and where facts about it are remembered."""

import functools
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlx_lattice.backend.metal import launch

# That of macOS 26.2. Unlike the system's own version, it is not disguised from older programs.
_FIRST_DARWIN_WITH_TENSOR_OPS = (25, 2)


@dataclass(frozen=True)
class Gpu:
    """A GPU and its system.

    Attributes:
        name: Such as "Apple M4 Pro".
        architecture: As MLX gives it, such as "applegpu_g16s".
        darwin: The version of the system's kernel.
    """

    name: str
    architecture: str
    darwin: tuple[int, ...]

    @functools.cached_property
    def has_tensor_ops(self) -> bool:
        """The rule of MLX's ``is_nax_available``, which Python cannot call."""
        found = re.search(r"(\d\d)([a-z])$", self.architecture)
        if found is None or self.darwin < _FIRST_DARWIN_WITH_TENSOR_OPS:
            return False
        return int(found[1]) >= (18 if found[2] == "p" else 17)


_NO_GPU = Gpu("emulator", "", ())


def current_gpu() -> Gpu:
    """This Mac's GPU, or the one that a runner stands in for."""
    runner = launch.current_runner()
    return _real_gpu() if runner is None else getattr(runner, "gpu", _NO_GPU)


@functools.cache
def _real_gpu() -> Gpu:
    facts = mx.device_info(mx.gpu)
    darwin = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    return Gpu(str(facts["device_name"]), str(facts["architecture"]), darwin)


def device_name() -> str:
    """The name of the `current_gpu`."""
    return current_gpu().name


def cache_folder() -> Path:
    """The folder for what can be measured again. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-lattice"
