"""Stopping a compiled function from leaking memory over ever-new clouds.

``mx.compile`` traces again for each coordinate set and for each number of rows. It keeps every
trace, with its kernel maps, for as long as the function lives, and offers no way to drop one. So we
estimate what the traces of abandoned clouds hold, and refuse another once that is too much.
"""

import gc
import threading
import weakref
from collections.abc import Callable

# Measured on training steps of U-Nets on the CPU route.
_BYTES_PER_ROW = 250
_BYTES_PER_KERNEL = 12_000
# Kernels that are built after a trace has ended count towards it, so the count is capped.
_MOST_KERNELS = 500
_MOST_LOST_BYTES = 40 << 20
_MOST_LOST_ANYWAY = 2


class Trace:
    """Lives as long as the graph of one trace does, because that graph's kernels refer to it.

    Attributes:
        clouds: For each tensor that was passed in, its rows, and a function that returns None once
            the caller has dropped it.
    """

    def __init__(self) -> None:
        self.kernels = 0
        self.clouds: list[tuple[int, Callable[[], object]]] = []

    def lost_bytes(self) -> int:
        dropped = [rows for rows, owner in self.clouds if owner() is None]
        if not self.kernels or (self.clouds and not dropped):
            return 0
        return sum(dropped) * _BYTES_PER_ROW + min(self.kernels, _MOST_KERNELS) * _BYTES_PER_KERNEL


class _Latest(threading.local):
    """This thread's latest trace, which is held until its first kernel takes over."""

    unused: Trace | None = None
    trace: Callable[[], Trace | None] = staticmethod(lambda: None)


_latest = _Latest()
_traces: weakref.WeakSet[Trace] = weakref.WeakSet()


def _has_lost_too_much() -> bool:
    losses = list(filter(None, (trace.lost_bytes() for trace in list(_traces))))
    return len(losses) > _MOST_LOST_ANYWAY and sum(losses) > _MOST_LOST_BYTES


def begin(rows: int = 0, owner: Callable[[], object] | None = None) -> None:
    """Note that a tensor, or else bare coordinates, has entered a function that is being traced."""
    if _has_lost_too_much():
        # A compiled function that nobody uses may be waiting for the cycle collector.
        gc.collect()
    if _has_lost_too_much():
        raise ValueError(
            "mx.compile is tracing yet another cloud. It keeps every trace with its kernel maps, "
            "so memory would grow at each step. Leave the network uncompiled, and compile only the "
            "loss and the optimiser. Or keep the tensors of a few fixed scenes, and pass those."
        )
    if _latest.unused is None:
        _latest.unused = Trace()
        _latest.trace = weakref.ref(_latest.unused)
        _traces.add(_latest.unused)
    if owner is not None:
        _latest.unused.clouds.append((rows, owner))


def witness() -> Trace | None:
    """What a kernel that is built under a transform must keep a reference to."""
    trace = _latest.trace()
    if trace is not None:
        trace.kernels += 1
        _latest.unused = None
    return trace
