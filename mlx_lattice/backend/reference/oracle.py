"""The reference as the judge of other routes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import mlx.core as mx

from mlx_lattice.backend.route import using_route

_product_device: ContextVar[mx.DeviceType | None] = ContextVar("product_device", default=None)


@contextmanager
def as_oracle() -> Iterator[None]:
    """In this thread, compute on the reference route, to judge another route by.

    Its matrix products go to the CPU, since a GPU may round their operands to fewer bits. The rest
    stays on the default device, which belongs to all threads.
    """
    token = _product_device.set(mx.cpu)
    try:
        with using_route("reference"):
            yield
    finally:
        _product_device.reset(token)


def matmul(left: mx.array, right: mx.array) -> mx.array:
    return mx.matmul(left, right, stream=_product_device.get())
