"""Checking each shader variant against the reference before its first use.

Metal compiles a variant on the user's machine, when it first runs. One that does not compile there,
or gives other numbers, is replaced by the reference. A pass is remembered on disk. A failure is
not, so every process that suffers one says so.
"""

import contextlib
import hashlib
import os
import platform
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_lattice._util.version import __version__
from mlx_lattice.backend import reference
from mlx_lattice.backend.cases import solve
from mlx_lattice.backend.comparison import compare
from mlx_lattice.backend.metal import shader
from mlx_lattice.backend.metal.device import cache_folder, current_gpu, device_name
from mlx_lattice.backend.metal.shader import Shader

Kernel = Callable[..., Any]

_enabled = ContextVar("self_check_enabled", default=True)
_lock = threading.RLock()
_verdicts: dict[Hashable, bool] = {}
_failures: dict[str, str] = {}
_reported: set[Shader] = set()
_failed_headers: set[str] = set()


class ShaderWarning(RuntimeWarning):
    """A Metal shader failed its first-use check, and a slower kernel has taken its place."""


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


def has_failed_on(header: str) -> bool:
    """Whether a shader has failed that had this header swapped in. Its caller then does without."""
    return header in _failed_headers and _enabled.get()


def forget() -> None:
    """Drop this process's verdicts. Passes on disk stay."""
    with _lock:
        _verdicts.clear()
        _failures.clear()
        _reported.clear()
        _failed_headers.clear()


class Check:
    """The first-use check of one variant.

    Args:
        kernel: The name of the method of `Route`, and so of its case.
        shaders: Those that ``run`` launches, the main one first.
        run: Computes that kernel with the shaders.
        dtype: Of the features.
        variant: Whatever else it takes to tell all the variants of the shaders apart.
        sizes: For the case.
    """

    def __init__(
        self,
        kernel: str,
        shaders: Sequence[Shader],
        run: Kernel,
        dtype: mx.Dtype = mx.int32,
        variant: Hashable = None,
        **sizes: Hashable,
    ) -> None:
        self.shaders, self.run, self.sizes = shaders, run, sizes
        self.key: tuple[Any, ...] = (kernel, dtype, variant, *sizes.values())

    def trusted(self) -> Kernel:
        """``run`` if it agrees with the reference on this device, and otherwise the reference."""
        if not _enabled.get() or _verdicts.get(self.key):
            return self.run
        with _lock:
            if self.key not in _verdicts:
                _judge(self.key, self.shaders, self.run, self.sizes)
            return self.run if _verdicts[self.key] else getattr(reference.ROUTE, self.key[0])


def trusted(
    kernel: str, shaders: Sequence[Shader], run: Kernel, dtype: mx.Dtype = mx.int32, **sizes: Any
) -> Kernel:
    """`Check.trusted`, for a variant that takes little to describe."""
    if not _enabled.get() or _verdicts.get((kernel, dtype, None, *sizes.values())):
        return run
    return Check(kernel, shaders, run, dtype, **sizes).trusted()


def _judge(
    key: tuple[Any, ...], shaders: Sequence[Shader], run: Kernel, sizes: dict[str, Hashable]
) -> None:
    kernel, dtype, variant = key[:3]
    named = "".join(f", {name}={size}" for name, size in sizes.items())
    named += "" if variant is None else f", variant={variant}"
    label = f"{kernel}({dtype}{named})".replace("mlx.core.", "")
    record = _record_of(f"{shaders[0]} {label}")
    fault = None if os.path.exists(record) else _find_fault(run, kernel, dtype, sizes)
    _verdicts[key] = fault is None
    if fault is None:
        # Where nothing can be written, the check just runs once in each process.
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
        return
    _failures[label] = fault
    if swap := shaders[0].swap:
        is_new, heir = swap[1] not in _failed_headers, f"the slower one with {swap[0]}"
        _failed_headers.add(swap[1])
    else:
        is_new, heir = _reported.isdisjoint(shaders), "the slower reference route"
        _reported.update(shaders)
    if is_new:
        helpers = f", with {', '.join(map(str, shaders[1:]))}," if shaders[1:] else ""
        warnings.warn(
            f"The Metal shader {shaders[0]}{helpers} failed its first-use check on "
            f"{device_name()}, so {heir} takes over its work. Please report "
            f"this with the output of `mlx-lattice doctor`. The check {label} {fault}",
            ShaderWarning,
            stacklevel=2,
        )


def _record_of(label: str) -> Path:
    """An empty file, whose name stands for all that a pass depends on."""
    # The shader compiler comes with the operating system.
    setting = (
        __version__,
        mx.__version__,  # type: ignore[attr-defined]
        platform.version(),
        device_name(),
        current_gpu().architecture,
        shader.sources_digest(shader.FOLDER),
    )
    folder, name = (hashlib.sha256(repr(x).encode()).hexdigest()[:20] for x in (setting, label))
    return cache_folder() / "checked" / folder / name


def _find_fault(run: Kernel, kernel: str, dtype: mx.Dtype, sizes: dict[str, Any]) -> str | None:
    with reference.as_oracle():
        expected = solve(getattr(reference.ROUTE, kernel), kernel, dtype, **sizes)
    try:
        actual = solve(run, kernel, dtype, **sizes)
    except Exception as error:
        return f"failed to compile or run: {error}"
    fault = compare(actual, expected).fault
    return fault and f"disagrees with the reference: {fault}."
