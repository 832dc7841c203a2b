"""Finds, without a GPU, the MLX calls that a Mac's GPU would refuse.

    python -m pytest -p tests.gpu_rules tests/ops

MLX then claims that its default device is the GPU. Unless it is sent to the CPU, a call that takes
or makes float64, scatters 64-bit values or factors a matrix raises as it would there. The work is
still done on the CPU, by the CPU route unless a test names another.

As in MLX (mlx/device.cpp and StreamContext in mlx/utils.h), the process has one default device:
``mx.stream`` sets it for every thread, and on leaving puts back the one that it found.
"""

import contextlib
import functools
import os

import mlx.core as mx
import pytest

_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge eq ne neg abs getitem setitem"
_NO_STREAM = ("item", "tolist", "eval", "async_eval", "compile", "save", "export_function")
_CPU_ONLY = (
    "cholesky cholesky_inv eig eigh eigvals eigvalsh inv lu pinv qr solve solve_triangular svd"
)


def _device_of(place):
    return mx.Device(place) if isinstance(place, mx.DeviceType) else getattr(place, "device", place)


def _dtypes(values):
    for value in values:
        if isinstance(value, mx.array):
            yield value.dtype
        elif isinstance(value, list | tuple):
            yield from (item.dtype for item in value if isinstance(item, mx.array))


def _is_scatter(name, args):
    if name != "__setitem__":
        return name in ("put_along_axis", "ArrayAt")
    index = args[1] if isinstance(args[1], tuple) else (args[1],)
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in index)


def _replaces_all(array, index, value):
    whole = isinstance(index, slice) and index == slice(None) and isinstance(value, mx.array)
    return whole and (array.shape, array.dtype) == (value.shape, value.dtype)


def _guarded(function, name):
    def call(*args, **options):
        place = options.pop("stream", None)
        result = function(*args, **options)
        if (mx.default_device() if place is None else _device_of(place)) == mx.cpu:
            return result
        # MLX returns the input itself when an operation has nothing to do.
        if name == "astype" and result.dtype == args[0].dtype:
            return result
        if name == "__setitem__" and _replaces_all(*args):
            return result
        if mx.float64 in _dtypes([result, *args]):
            raise ValueError(f"[{name}] float64 is not supported on the GPU")
        if _is_scatter(name, args) and (args[0] if result is None else result).itemsize == 8:
            raise ValueError(f"[{name}] GPU scatter does not yet support 64-bit values")
        if name in _CPU_ONLY.split():
            raise ValueError(f"[{name}] This op is not yet supported on the GPU")
        return result

    return functools.wraps(function)(call)


def _takes_a_stream(function, name):
    is_operation = callable(function) and not isinstance(function, type) and name not in _NO_STREAM
    return is_operation and "stream:" in (function.__doc__ or "").partition("\n")[0]


def _refuse_as_a_gpu(patch):
    for owner in (mx, mx.linalg, mx.fast, mx.random, mx.array):
        for name, function in list(vars(owner).items()):
            if _takes_a_stream(function, name):
                patch.setattr(owner, name, _guarded(function, name))
    for name in (f"__{side}{op}__" for op in _OPERATORS.split() for side in ("", "r", "i")):
        if name in vars(mx.array):
            patch.setattr(mx.array, name, _guarded(vars(mx.array)[name], name))
    scatters = type(mx.array([0]).at)
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        patch.setattr(scatters, name, _guarded(vars(scatters)[name], "ArrayAt"))


def pretend_gpu(patch):
    """Make the GPU the default device. Returns a list of each device that has been the default."""
    defaults = [mx.Device(mx.gpu)]

    @contextlib.contextmanager
    def stream(place):
        previous = defaults[-1]
        defaults.append(_device_of(place))
        try:
            yield
        finally:
            defaults.append(previous)

    if mx.metal.is_available():
        # The rules are real, so the changes are only noted.
        real, real_stream = mx.set_default_device, mx.stream
        patch.setattr(mx, "set_default_device", lambda d: defaults.append(d) or real(d))
        patch.setattr(mx, "stream", lambda s: defaults.append(_device_of(s)) or real_stream(s))
        return defaults
    if not hasattr(mx.add, "__wrapped__"):
        _refuse_as_a_gpu(patch)
    patch.setattr(mx, "stream", stream)
    patch.setattr(mx, "default_device", lambda: defaults[-1])
    patch.setattr(mx, "set_default_device", lambda device: defaults.append(_device_of(device)))
    return defaults


def pytest_configure():
    os.environ.setdefault("MLX_LATTICE_BACKEND", "cpu")
    pretend_gpu(pytest.MonkeyPatch())
