"""Finds, without a GPU, the MLX calls that a Mac's GPU would refuse.

    python -m pytest -p tests.gpu_rules tests/ops

MLX then claims that its default device is the GPU. Outside ``mx.stream(mx.cpu)``, a call that takes
or makes float64, scatters 64-bit values or factors a matrix raises as it would there. The work is
still done on the CPU, by the CPU route unless a test names another.
"""

import contextlib
import functools
import os
import threading

import mlx.core as mx

_OPERATORS = "add sub mul truediv floordiv mod pow matmul lt le gt ge eq ne neg abs getitem setitem"
_NO_STREAM = ("item", "tolist", "eval", "async_eval", "compile", "save", "export_function")
_CPU_ONLY = (
    "cholesky cholesky_inv eig eigh eigvals eigvalsh inv lu pinv qr solve solve_triangular svd"
)
_state = threading.local()
_default = [mx.Device(mx.gpu)]


def _device():
    return getattr(_state, "device", None) or _default[0]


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


def _guarded(function, name):
    def call(*args, **options):
        place = options.pop("stream", None)
        result = function(*args, **options)
        if (_device() if place is None else _device_of(place)) == mx.cpu:
            return result
        # MLX returns the input itself when an operation has nothing to do.
        if name == "astype" and result.dtype == args[0].dtype:
            return result
        if mx.float64 in _dtypes([result, *args]):
            raise ValueError(f"[{name}] float64 is not supported on the GPU")
        if _is_scatter(name, args) and (args[0] if result is None else result).itemsize == 8:
            raise ValueError(f"[{name}] GPU scatter does not yet support 64-bit values")
        if name in _CPU_ONLY.split():
            raise ValueError(f"[{name}] This op is not yet supported on the GPU")
        return result

    return functools.wraps(function)(call)


@contextlib.contextmanager
def _stream(place):
    previous, _state.device = getattr(_state, "device", None), _device_of(place)
    try:
        yield
    finally:
        _state.device = previous


def _takes_a_stream(function, name):
    is_operation = callable(function) and not isinstance(function, type) and name not in _NO_STREAM
    return is_operation and "stream:" in (function.__doc__ or "").partition("\n")[0]


def pytest_configure():
    os.environ.setdefault("MLX_LATTICE_BACKEND", "cpu")
    for owner in (mx, mx.linalg, mx.fast, mx.random, mx.array):
        for name, function in list(vars(owner).items()):
            if _takes_a_stream(function, name):
                setattr(owner, name, _guarded(function, name))
    for name in (f"__{side}{op}__" for op in _OPERATORS.split() for side in ("", "r", "i")):
        if name in vars(mx.array):
            setattr(mx.array, name, _guarded(vars(mx.array)[name], name))
    scatters = type(mx.array([0]).at)
    for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum"):
        setattr(scatters, name, _guarded(vars(scatters)[name], "ArrayAt"))
    mx.stream, mx.default_device = _stream, _device
    mx.set_default_device = lambda device: _default.__setitem__(0, _device_of(device))
