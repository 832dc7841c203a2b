"""Keeping PyTorch's idle threads off the cores while our CPU kernels run."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

_SOFT_PAUSE = 1


@functools.cache
def _pause() -> Callable[[int], int] | None:
    """OpenMP's request to its threads to stand down, from the runtime that PyTorch has loaded."""
    for path in (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*"):
        return getattr(ctypes.CDLL(str(path)), "omp_pause_resource_all", None)
    return None


def rest_idle_threads() -> None:
    """After each operation they spin for milliseconds, which would take a core from each of ours.

    PyTorch's next parallel operation starts them again.
    """
    if pause := _pause():
        pause(_SOFT_PAUSE)
