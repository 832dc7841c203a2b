"""Checking each shader variant against the reference before its first use.

Metal compiles a variant on the user's machine, when it first runs. One that does not compile there,
or gives other numbers, is replaced by the reference. A pass is remembered on disk. A failure is
not, so every process that suffers one says so.
"""

import contextlib
import hashlib
import platform
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlx_lattice._util.version import __version__
from mlx_lattice.backend.metal import shader
from mlx_lattice.backend.metal.device import cache_folder, device_name
from mlx_lattice.backend.metal.shader import Shader

__all__ = ["ShaderWarning", "disabled", "failures", "forget", "trusted"]

Kernel = Callable[..., Any]
Cases = Callable[..., Iterable[Sequence[Any]]]

# Relative to the largest expected value.
_TOLERANCES = {mx.float32: 1e-4, mx.float16: 4e-3, mx.bfloat16: 2e-2}

_enabled = ContextVar("self_check_enabled", default=True)
_lock = threading.RLock()
_verdicts: dict[Hashable, bool] = {}
_failures: dict[str, str] = {}
_reported: set[Shader] = set()


class ShaderWarning(RuntimeWarning):
    """A Metal shader failed its first-use check, and the reference has taken its place."""


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run the shaders with no check and no fallback, so that their faults show."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def failures() -> dict[str, str]:
    """Each variant that has failed in this process, and how."""
    return dict(_failures)


def forget() -> None:
    """Drop this process's verdicts. Passes on disk stay."""
    with _lock:
        _verdicts.clear()
        _failures.clear()
        _reported.clear()


def trusted(
    shaders: Sequence[Shader], run: Kernel, reference: Kernel, cases: Cases, *variant: Hashable
) -> Kernel:
    """``run`` if it agrees with ``reference`` on this device, and otherwise ``reference``.

    Args:
        shaders: Those that ``run`` launches, the main one first.
        run: Computes with the shaders.
        reference: Computes the same arrays from the same arguments without them.
        cases: ``cases(*variant)`` gives tiny arguments, the same on each call.
        variant: Whatever selects the shaders' templates and dtypes. Its ``repr`` names it.
    """
    if not _enabled.get():
        return run
    key = (cases, *variant)
    if key not in _verdicts:
        with _lock:
            if key not in _verdicts:
                _judge(shaders, run, reference, cases, variant)
    return run if _verdicts[key] else reference


def _judge(
    shaders: Sequence[Shader],
    run: Kernel,
    reference: Kernel,
    cases: Cases,
    variant: tuple[Hashable, ...],
) -> None:
    label = f"{cases.__name__}({', '.join(map(repr, variant))})".replace("mlx.core.", "")
    record = _record_of(f"{shaders[0]} {label}")
    fault = None if _exists(record) else _find_fault(run, reference, lambda: cases(*variant))
    _verdicts[(cases, *variant)] = fault is None
    if fault is None:
        # Where nothing can be written, the check just runs once in each process.
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        return
    _failures[label] = fault
    is_new = _reported.isdisjoint(shaders)
    _reported.update(shaders)
    if is_new:
        helpers = f", with {', '.join(map(str, shaders[1:]))}," if shaders[1:] else ""
        warnings.warn(
            f"The Metal shader {shaders[0]}{helpers} failed its first-use check on "
            f"{device_name()}, so the slower reference route takes over its work. Please report "
            f"this with the output of `mlx-lattice doctor`. The check {label} {fault}",
            ShaderWarning,
            stacklevel=2,
        )


def _exists(record: Path) -> bool:
    with contextlib.suppress(OSError):
        return record.exists()
    return False


def _record_of(label: str) -> Path:
    """An empty file, whose name stands for all that a pass depends on."""
    # The shader compiler comes with the operating system.
    setting = (
        __version__,
        mx.__version__,  # type: ignore[attr-defined]
        platform.version(),
        device_name(),
        shader.sources_digest(shader.FOLDER),
    )
    folder, name = (hashlib.sha256(repr(x).encode()).hexdigest()[:20] for x in (setting, label))
    return cache_folder() / "checked" / folder / name


def _find_fault(
    run: Kernel, reference: Kernel, cases: Callable[[], Iterable[Sequence[Any]]]
) -> str | None:
    # The CPU is independent of the GPU's compiler, and never rounds a product to fewer bits.
    with mx.stream(mx.cpu):
        expected = [_leaves(reference(*arguments)) for arguments in cases()]
    try:
        actual = [_leaves(run(*arguments)) for arguments in cases()]
    except Exception as error:
        return f"failed to compile or run: {error}"
    for ours, theirs in zip(actual, expected, strict=True):
        for got, wanted in zip(ours, theirs, strict=True):
            if difference := _difference(got, wanted):
                return f"disagrees with the reference: {difference}."
    return None


def _leaves(result: Any) -> list[mx.array]:
    named: Any = tree_flatten(result)
    arrays = [leaf for _, leaf in named]
    mx.eval(arrays)
    return arrays


def _difference(actual: mx.array, expected: mx.array) -> str | None:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"it gives {actual.dtype} {actual.shape} for {expected.dtype} {expected.shape}"
    ours, theirs = (
        np.asarray(x.astype(mx.float32) if x.dtype == mx.bfloat16 else x, np.float64)
        for x in (actual, expected)
    )
    largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    tolerance = _TOLERANCES.get(expected.dtype, 0) * largest
    wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=True)
    return f"{wrong.sum()} of {wrong.size} values differ" if wrong.any() else None
