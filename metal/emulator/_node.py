"""Puts a launch into MLX's lazy graph, by way of ``node.cpp``."""

import ctypes
import functools
import json
import threading
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from metal.emulator import _build

Run = Callable[[Any, list[np.ndarray], list[np.ndarray]], None]
"""Takes a node's settings, inputs and outputs, as unsigned integers. It cannot call MLX."""

# A compiled function keeps its nodes for as long as it likes, so these are never dropped.
_runs: dict[int, Run] = {}
_latest = threading.local()


class _View(ctypes.Structure):
    """Mirrors `View` in node.cpp."""

    _fields_ = (
        ("data", c_void_p),
        ("shape", POINTER(c_int)),
        ("strides", POINTER(c_int64)),
        ("ndim", c_int),
        ("element_bytes", c_int),
    )


def _memory_of(view: _View) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (view.data, False),
        "typestr": f"<u{view.element_bytes}",
        "shape": tuple(view.shape[: view.ndim]),
        "strides": tuple(step * view.element_bytes for step in view.strides[: view.ndim]),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


@ctypes.CFUNCTYPE(c_void_p, c_char_p, POINTER(_View), c_int, c_int)
def _evaluate(launch: bytes, views: Any, n_inputs: int, n_outputs: int) -> int | None:
    try:
        number, settings = json.loads(launch)
        arrays = [_memory_of(views[index]) for index in range(n_inputs + n_outputs)]
        _runs[number](settings, arrays[:n_inputs], arrays[n_inputs:])
    except BaseException as error:
        _latest.error = error
        _latest.message = ctypes.create_string_buffer(_message_of(error).encode())
        return ctypes.addressof(_latest.message)
    return None


def _message_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def cause_of(error: RuntimeError) -> BaseException | None:
    """What a `Run` raised, if ``error`` is how MLX has reported that."""
    cause = getattr(_latest, "error", None)
    return cause if cause is not None and str(error) == _message_of(cause) else None


@functools.cache
def _library() -> ctypes.PyDLL:
    return ctypes.PyDLL(str(_build.node_library()))


def lazy_node(
    traced: Sequence[mx.array], inputs: Sequence[mx.array], run: Run, settings: Any
) -> list[mx.array]:
    """The outputs of a node on this thread's CPU stream, which calls ``run`` when it is evaluated.

    Args:
        traced: The outputs of the node that MLX would make for a GPU, over any inputs.
        inputs: Those of the new node.
        run: Fills the outputs.
        settings: For ``run``, in the types of JSON.
    """
    _runs[id(run)] = run
    outputs = [output.__copy__() for output in traced]
    arrays: list[Any] = [*inputs, *outputs]
    objects = (py_object * len(arrays))(*arrays)
    launch = json.dumps([id(run), settings]).encode()
    _library().emu_make_node(py_object(traced[0]), objects, len(inputs), launch, _evaluate)
    return outputs
