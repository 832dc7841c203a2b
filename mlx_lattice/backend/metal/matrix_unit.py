"""Choosing between the two ways to multiply: ``simdgroup_matrix`` and the tensor operations."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

import mlx.core as mx

from mlx_lattice.backend.metal import selfcheck
from mlx_lattice.backend.metal.device import current_gpu
from mlx_lattice.backend.metal.shader import Shader

MatrixUnit = Literal["simdgroup", "tensor_ops"]

_avoided = ContextVar("tensor_ops_avoided", default=False)


def on_each_unit(family: str, name: str) -> dict[MatrixUnit, Shader]:
    """A kernel as it is written, and with ``tensor_ops.h`` in the place of ``simdgroup.h``."""
    swapped = Shader(family, name, swap=("simdgroup.h", "tensor_ops.h"))
    return {"simdgroup": Shader(family, name), "tensor_ops": swapped}


def units(dtype: mx.Dtype) -> list[MatrixUnit]:
    """Those that could multiply features of ``dtype`` on this GPU, the faster first."""
    has_both = dtype != mx.float32 and current_gpu().has_tensor_ops
    return ["tensor_ops", "simdgroup"] if has_both else ["simdgroup"]


def matrix_unit(dtype: mx.Dtype = mx.float16) -> MatrixUnit:
    """What multiplies features of ``dtype``.

    The tensor operations would round float32 to 10 bits. One failed check ends their use in this
    process, since each further variant would take a second or two to compile, and fail too.
    """
    if dtype == mx.float32 or not current_gpu().has_tensor_ops or _avoided.get():
        return "simdgroup"
    return "simdgroup" if selfcheck.has_failed_on("tensor_ops.h") else "tensor_ops"


@contextlib.contextmanager
def at_most(unit: MatrixUnit) -> Iterator[None]:
    """With "simdgroup", leave the tensor operations unused inside this block, in this thread."""
    token = _avoided.set(unit == "simdgroup")
    try:
        yield
    finally:
        _avoided.reset(token)
