"""Turning the hang that awaits a forked child into an error.

MLX computes in worker threads, which a fork does not copy. In the child, any array that belongs to
one of the parent's streams waits for ever.
"""

import os
import sys

import mlx.core as mx

_is_stranded = False


def _after_fork() -> None:
    global _is_stranded
    if sys.platform == "darwin":
        # Even a new stream would touch Metal, which does not survive a fork.
        _is_stranded = True
        return
    # The child's own arrays get a live stream. Streams are numbered from 0, so its number also
    # tells whether the parent had any.
    stream = mx.new_stream(mx.cpu)
    mx.set_default_stream(stream)
    _is_stranded = not repr(stream).endswith(", 0)")


os.register_at_fork(after_in_child=_after_fork)


def require_unforked() -> None:
    if _is_stranded:
        raise RuntimeError(
            "This process was forked after MLX had started, and MLX's threads do not survive a "
            "fork. Start workers with multiprocessing.get_context('spawn')."
        )
