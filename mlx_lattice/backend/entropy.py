"""Moves arrays to the host and runs the C++ entropy coders, whatever MLX's device is."""

import importlib
from types import ModuleType
from typing import Literal

import mlx.core as mx
import numpy as np

__all__ = ["Array", "Coder", "cdf_table", "decode", "encode", "make_cdf", "probability_table"]

Array = mx.array | np.ndarray
Coder = Literal["range", "rans"]

_SCALE = 1 << 16


def _native() -> ModuleType:
    try:
        return importlib.import_module("mlx_lattice.backend._entropy")
    except ImportError as error:
        raise ImportError(
            f"The compiled entropy coders did not load ({error}). In your mlx-lattice checkout, "
            "run: pip install --force-reinstall --no-deps ."
        ) from error


def _on_host(array: Array) -> np.ndarray:
    if isinstance(array, mx.array):
        if array.dtype == mx.bfloat16:
            array = array.astype(mx.float32)
        # Inside a transform this raises, where the buffer protocol would abort the process.
        mx.eval(array)
    return np.asarray(array)


def _native_layout(array: np.ndarray, dtype: type) -> np.ndarray:
    return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def probability_table(prob: Array) -> np.ndarray:
    """``prob`` as an ``(N, A)`` float32 host array."""
    table = _on_host(prob)
    if table.ndim != 2:
        raise ValueError(f"prob must have shape (N, A), one row per symbol; got {table.shape}.")
    if table.dtype.kind != "f":
        raise ValueError(f"prob must be float32 or float16; got {table.dtype}.")
    return _native_layout(table, np.float32)


def cdf_table(cdf: Array) -> np.ndarray:
    """``cdf`` as an ``(N, A + 1)`` uint16 host array."""
    table = _on_host(cdf)
    if table.ndim != 2:
        raise ValueError(f"cdf must have shape (N, A + 1), one row per symbol; got {table.shape}.")
    if table.dtype.kind not in "iu":
        raise ValueError(f"cdf must be int16, as normalized_cdf returns; got {table.dtype}.")
    if table.dtype == np.int16:
        table = table.view(np.uint16)
    elif table.size and not -_SCALE // 2 <= int(table.min()) <= int(table.max()) <= _SCALE:
        raise ValueError(
            f"cdf has entries from {table.min()} to {table.max()}; its scale is 0..{_SCALE}."
        )
    return _native_layout(table, np.uint16)


def make_cdf(probabilities: np.ndarray) -> mx.array:
    """The int16 CDFs of a probability table."""
    rows, alphabet = probabilities.shape
    cdf = np.empty((rows, alphabet + 1), np.uint16)
    _native().fill_cdf(probabilities, cdf)
    return mx.array(cdf.view(np.int16))


def encode(coder: Coder, table: np.ndarray, symbols: Array) -> bytes:
    """Encode one symbol per row of a probability or CDF table."""
    given = _on_host(symbols)
    if given.shape != table.shape[:1]:
        raise ValueError(
            f"symbols must have shape ({len(table)},), one per row of the table; got {given.shape}."
        )
    if given.dtype.kind not in "biuf":
        raise ValueError(f"symbols must be integers; got {given.dtype}.")
    with np.errstate(invalid="ignore"):
        narrowed = _native_layout(given, np.int32)
    if given.dtype != np.int32 and (changed := np.flatnonzero(narrowed != given)).size:
        raise ValueError(
            f"symbols[{changed[0]}] is {given[changed[0]]}; it must be an integer in the alphabet."
        )
    return getattr(_native(), f"{coder}_encode")(table, narrowed)


def decode(coder: Coder, table: np.ndarray, stream: bytes) -> mx.array:
    """Decode one symbol per row of the table that encoded ``stream``."""
    if not isinstance(stream, bytes | bytearray | memoryview):
        raise ValueError(f"stream must be bytes; got {type(stream).__name__}.")
    symbols = np.empty(len(table), np.int32)
    getattr(_native(), f"{coder}_decode")(table, bytes(stream), symbols)
    return mx.array(symbols)
