"""Loads a kernel variant and runs it on the compiled runtime."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_int, c_uint32, c_uint64, c_void_p

from metal.emulator import _build, _lint, errors
from metal.emulator._translate import translate

ORDERS = ("forward", "reversed", "shuffled")

_FAULTS = {
    b"alignment": errors.AlignmentFault,
    b"bounds": errors.BoundsFault,
    b"divergence": errors.DivergenceFault,
    b"overflow": errors.OverflowFault,
    b"progress": errors.ProgressFault,
    b"race": errors.RaceFault,
    b"resources": errors.ResourceFault,
    b"uninitialised": errors.UninitialisedFault,
}
# The runtime keeps the launch in progress in global variables.
_ONE_LAUNCH_AT_A_TIME = threading.Lock()


class Buffer(ctypes.Structure):
    """Mirrors `Buffer` in runtime/state.h."""

    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("bytes", c_uint64),
        ("element_bytes", c_uint32),
        ("misalignment", c_uint32),
        ("is_output", c_uint32),
        ("is_initialised", c_uint32),
    )


class Launch(ctypes.Structure):
    """Mirrors `Launch` in runtime/state.h."""

    _fields_ = (
        ("entry", c_void_p),
        ("image", c_uint64 * 2),
        ("buffers", POINTER(Buffer)),
        ("variable_names", POINTER(c_char_p)),
        ("buffer_count", c_uint32),
        ("grid", c_uint32 * 3),
        ("threadgroup", c_uint32 * 3),
        ("checked", c_uint32),
        ("order", c_uint32),
        ("has_accelerators", c_uint32),
        ("seed", c_uint64),
        ("mmas", c_uint64),
        ("tensor_ops", c_uint64),
        ("barriers", c_uint64),
        ("bytes_loaded", c_uint64),
        ("bytes_stored", c_uint64),
        ("threadgroup_bytes", c_uint64),
        ("accesses", c_uint64),
        ("longest_thread", c_uint64),
        ("fault", c_char_p),
        ("fault_address", c_uint64),
        ("fault_line", c_int),
        ("message", c_char * 512),
    )


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(_build.runtime_library()), mode=ctypes.RTLD_GLOBAL)


class Variant:
    """One kernel, compiled for one set of template arguments, dtypes and address spaces."""

    def __init__(self, name: str, source: str) -> None:
        self.name = name
        self._lines = source.splitlines()
        for line, rule in _lint.check_words(source):
            raise errors.BuildFault(name, rule, self._place(line))
        _runtime()
        try:
            self._translation = translate(source)
            self._library = ctypes.CDLL(str(_build.shader_library(self._translation)))
        except SyntaxError as error:
            raise errors.BuildFault(name, str(error)) from None
        except _build.CompileError as error:
            raise errors.BuildFault(name, str(error), self._place(error.line)) from None
        self.buffer_names = self._translation.buffers

    def run(
        self,
        buffers: Sequence[Buffer],
        grid: Sequence[int],
        threadgroup: Sequence[int],
        *,
        checked: bool,
        order: str,
        seed: int,
        has_accelerators: bool,
    ) -> Launch:
        """Run the whole grid, and return the launch with its counts filled in."""
        variables = [name.encode() for name in self._translation.variables]
        launch = Launch(
            entry=ctypes.cast(self._library.emu_entry, c_void_p),
            buffers=(Buffer * len(buffers))(*buffers),
            variable_names=(c_char_p * len(variables))(*variables),
            buffer_count=len(buffers),
            grid=tuple(grid),
            threadgroup=tuple(threadgroup),
            checked=checked,
            order=ORDERS.index(order),
            seed=seed,
            has_accelerators=has_accelerators,
        )
        self._library.emu_image(launch.image)
        with _ONE_LAUNCH_AT_A_TIME:
            _runtime().emu_run(ctypes.byref(launch))
        if launch.fault:
            line = launch.fault_line
            if launch.fault_address:
                # The address is where the check returns to, just past the call.
                offset = launch.fault_address - 1 - launch.image[0]
                line = _build.line_of(self._translation, offset)
            raise _FAULTS[launch.fault](self.name, launch.message.decode(), self._place(line))
        return launch

    def _place(self, line: int | None) -> str | None:
        if not line or line > len(self._lines):
            return None
        return f"line {line}: {self._lines[line - 1].strip()}"
