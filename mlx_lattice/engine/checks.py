"""Checks on a caller's arguments, and the limits on what may be asked for."""

from __future__ import annotations

import math
import numbers
import operator
import os
import resource
from collections.abc import Sequence
from math import inf
from numbers import Real
from typing import Any

import mlx.core as mx

from mlx_lattice import backend

PerAxis = int | Sequence[int]
"""One int for every axis, or one for each."""

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1

FLOATS = (mx.float32, mx.float16, mx.bfloat16, mx.float64)


def require_float(values: Any, name: str = "feats") -> None:
    """Refuse an array or tensor whose dtype the kernels do not take."""
    if values.dtype not in FLOATS:
        raise ValueError(
            f"{name} has dtype {values.dtype}; this takes float32 and float16, bfloat16 and "
            f"float64. Cast with astype."
        )


def require_choice(value: object, choices: tuple[str, ...], name: str) -> None:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_array(value: Any, name: str) -> None:
    if not isinstance(value, mx.array):
        raise ValueError(f"{name} is a {type(value).__name__}; pass an mx.array.")


def require_instance(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise ValueError(f"{name} is a {type(value).__name__}; pass a {kind.__name__}.")


def validate_coords(coords: mx.array, *, name: str = "coords", ndim: int | None = 3) -> None:
    """Raise ``ValueError`` unless ``coords`` is an int32 or int64 array of shape ``(N, 1 + D)``.

    Args:
        coords: The array to check.
        name: The name by which an error refers to it.
        ndim: The number of spatial axes ``D``, or None to accept any.
    """
    require_array(coords, name)
    if coords.ndim != 2 or coords.shape[1] < 2 or ndim not in (None, coords.shape[1] - 1):
        width = "1 + D" if ndim is None else 1 + ndim
        raise ValueError(
            f"{name} must have shape (N, {width}), with the batch index first; got {coords.shape}."
        )
    if coords.dtype not in (mx.int32, mx.int64):
        raise ValueError(
            f"{name} must be int32 or int64, got {coords.dtype}; cast integers with astype, and "
            f"turn float points into voxels with voxelize."
        )


def validate_count(count: Any, name: str = "active_rows") -> None:
    require_array(count, name)
    if count.shape != (1,) or count.dtype != mx.int32:
        raise ValueError(
            f"{name} must have shape (1,) and dtype int32, as mx.array([n]) has; "
            f"got shape {count.shape} and {count.dtype}."
        )


def read_count(count: mx.array | None, capacity: int, name: str = "active_rows") -> int | None:
    """The checked value of an active count: ``capacity`` for None, and None if it is traced."""
    if count is None:
        return capacity
    validate_count(count, name)
    value = backend.read_back(count)
    if value is not None and not 0 <= value[0] <= capacity:
        raise ValueError(f"{name} is {value[0]}; it must be between 0 and the {capacity} rows.")
    return None if value is None else int(value[0])


def first_true(mask: mx.array) -> int | None:
    """Where a vector is first true; None if nowhere, or if it is traced and cannot be checked."""
    found = backend.read_back(mask.any()) if mask.size else None
    return int(mx.argmax(mask).item()) if found else None  # type: ignore[arg-type]


def narrow(coords: mx.array, name: str = "coords", size: int | None = None) -> mx.array:
    """Integer rows as int32, whose range the first ``size`` of them must fit."""
    rows = coords.astype(mx.int32)
    if coords.dtype != mx.int32:
        wrong = (rows != coords)[:size].any(axis=1)
        rows = backend.guarded(rows, wrong, f"{name} overflows the int32 range; move the origin.")
        row = first_true(wrong)
        if row is not None:
            raise ValueError(
                f"{name} row {row} is {coords[row].tolist()}, which overflows the int32 range; "
                f"move the origin closer or use larger voxels."
            )
    return rows


def checked_rows(rows: mx.array, limit: int, name: str, *, absent: bool = False) -> mx.array:
    """A caller's row numbers as int32, refused unless below ``limit``.

    Args:
        rows: Integers of any shape.
        limit: The number of rows that they index.
        name: The argument that an error blames.
        absent: Whether negative numbers mean "no row". They become −1.
    """
    require_array(rows, name)
    if not mx.issubdtype(rows.dtype, mx.integer):
        raise ValueError(f"{name} must be int32 row numbers, got {rows.dtype}.")
    wide = rows if rows.dtype == mx.int32 else rows.astype(mx.int64)
    outside = (wide < 0) | (wide >= limit)
    wrong = wide >= limit if absent else outside
    position = first_true(wrong.flatten())
    if position is not None:
        raise ValueError(
            f"{name} holds {rows.flatten()[position].item()}, which is out of range: there are "
            f"{limit} active rows, numbered from 0."
        )
    checked = mx.where(outside, -1, wide).astype(mx.int32)
    return backend.guarded(checked, wrong, f"{name} is out of range for {limit} rows.")


def per_axis(value: Any, ndim: int, *, name: str, minimum: int = INT32_MIN) -> tuple[int, ...]:
    """``value`` as one int32 for each of ``ndim`` axes."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        values = tuple(
            map(operator.index, plain if isinstance(plain, Sequence) else [plain] * ndim)
        )
    except TypeError:
        raise ValueError(f"{name} is {value!r}; pass an int or {ndim} ints.") from None
    if len(values) != ndim:
        raise ValueError(
            f"{name} is {value!r}, with {len(values)} values; pass an int or {ndim} ints."
        )
    if min(values) < minimum or max(values) > INT32_MAX:
        wanted = {0: "non-negative and ", 1: "positive and "}.get(minimum, "")
        raise ValueError(f"{name} is {value!r}; its values must be {wanted}within int32.")
    return values


def check_vector(value: Any, length: int | None, name: str) -> None:
    """Refuse all but an int32 vector, of ``length`` unless that is None."""
    require_array(value, name)
    if value.dtype != mx.int32 or value.ndim != 1 or length not in (None, value.shape[0]):
        raise ValueError(
            f"{name} must be int32 with shape ({'N' if length is None else length},), "
            f"got {value.dtype} with shape {value.shape}."
        )


def check_feats(feats: Any, rows: int) -> None:
    require_array(feats, "feats")
    if feats.ndim != 2:
        raise ValueError(f"feats must have shape (N, C), got {feats.shape}; add a channel axis.")
    if feats.shape[0] != rows:
        raise ValueError(
            f"coords and feats must have the same row count, got {rows} and {feats.shape[0]}."
        )


def require_eps(eps: float) -> None:
    if not (isinstance(eps, (float, Real, mx.array)) and 0 < eps < inf):
        raise ValueError(f"eps is {eps!r}; it must be positive.")


def require_probability(value: Any, name: str) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) < 1):
        raise ValueError(f"{name} must be at least 0 and below 1, got {value!r}.")


def require_matrix(x: Any) -> None:
    require_array(x, "x")
    if x.ndim != 2:
        raise ValueError(f"x must have shape (N, C), got {x.shape}.")
    require_float(x, "x")


def positive_count(value: Any, name: str) -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name} must be positive, and an int; got {value!r}.")
    return int(value)


def require_channels(**counts: Any) -> None:
    """Refuse a layer's channel or group count unless it is a positive int, of any library."""
    for name, value in counts.items():
        if not (hasattr(value, "__index__") and value > 0):
            raise ValueError(f"{name} is {value!r}; it must be a positive int.")


def require_sizes(volume: int = 1, **counts: Any) -> None:
    """`require_channels` for the sides of a weight of ``volume`` taps, which must fit memory."""
    require_channels(**counts)
    sides = " × ".join(f"{name} {value:,}" for name, value in counts.items())
    taps = f" × {volume:,} taps" if volume > 1 else ""
    # Drawing random values takes a few times their own size.
    values = volume * math.prod(map(int, counts.values()))
    check_fits(f"A weight of {sides}{taps}", values, 16, "use fewer channels or a smaller kernel")


def require_feats_fit(rows: int, channels: int, value_bytes: int) -> None:
    what = f"A result of {rows:,} rows × {channels:,} channels"
    check_fits(what, max(rows, 1), channels * value_bytes, "use fewer channels or fewer rows")


def require_batch_fits(size: int, item_bytes: int = 64) -> None:
    remedy = "number the batch items from 0, and pass their count as batch_size"
    check_fits("batch_size", size, item_bytes, remedy)


def head_width(channels: int, num_heads: int, name: str) -> int:
    if not hasattr(num_heads, "__index__") or not 0 < num_heads <= channels or channels % num_heads:
        raise ValueError(
            f"num_heads is {num_heads!r}; it must divide the {channels} channels of {name}."
        )
    return channels // num_heads


_MACHINE_BYTES = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _most_bytes() -> int:
    """The machine's memory, or what this process is limited to."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min(_MACHINE_BYTES, *(limit if limit > 0 else _MACHINE_BYTES for limit in limits))


def check_fits(what: str, entries: int, entry_bytes: int, remedy: str) -> None:
    """Refuse an array with more entries than int32 numbers, or more bytes than the machine has."""
    needed = entries * entry_bytes
    if entries > INT32_MAX or needed > _most_bytes():
        raise ValueError(
            f"{what} is too large: {entries:,} entries need {needed / 2**30:,.1f} GiB, and the "
            f"limits are {INT32_MAX:,} entries and the {_most_bytes() / 2**30:.0f} "
            f"GiB of memory that this process may use; {remedy}."
        )
