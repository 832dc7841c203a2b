"""Colour as 8-bit ``rgb``, whatever range and columns a file has for it."""

from dataclasses import replace

import numpy as np

from mlx_lattice.io.names import CHANNELS
from mlx_lattice.io.table import Columns, Layout, Table, standard_columns


def _colour_channels(columns: Columns) -> list[np.ndarray]:
    if all(name in columns and columns[name].dtype.kind in "fiu" for name in CHANNELS):
        return [columns[name] for name in CHANNELS]
    if "rgb" in columns and columns["rgb"].shape[1:] == (3,):
        return list(columns["rgb"].T)
    return []


def with_colour_range(sample: Table) -> Layout:
    """Note the range of a whole file's colour, so that every piece of it is scaled alike."""
    channels = _colour_channels(standard_columns(sample))
    peak = max((float(np.nanmax(values, initial=0)) for values in channels), default=0.0)
    least = min((float(np.nanmin(values, initial=0)) for values in channels), default=0.0)
    is_signed = -1 <= least < 0 and peak <= 1 and any(v.dtype.kind == "f" for v in channels)
    return replace(sample.layout, colour_peak=peak, signed_colour=is_signed)


def _packed_bits(packed: np.ndarray) -> np.ndarray:
    """0xAARRGGBB. A float holds it in its bits, unless it is wide enough to hold it as a number."""
    if packed.dtype.kind != "f":
        return packed.astype(np.uint32)
    with np.errstate(invalid="ignore", over="ignore"):
        bits = packed.astype(np.float32).view(np.uint32)
        is_number = (packed.itemsize > 4) & (packed == packed.astype(np.uint32))
        return np.where(is_number, packed.astype(np.uint32), bits)


def merge_colour(columns: Columns, layout: Layout) -> np.ndarray | None:
    """Replace the file's colour columns with ``rgb``; return the 16-bit original, if any."""
    peak = layout.colour_peak or 0.0
    if channels := _colour_channels(columns):
        colour = np.nan_to_num(np.stack(channels, axis=1))
        for name in CHANNELS:
            columns.pop(name, None)
        if peak > 255:
            deep = colour.clip(0, 65535).astype(np.uint16)
            columns["rgb"] = (deep >> 8).astype(np.uint8)
            return deep
        if colour.dtype == np.int8:  # A writer that says "char" for a byte.
            colour = colour.view(np.uint8)
        elif layout.signed_colour:
            colour = np.rint((colour + 1) * 127.5)
        elif colour.dtype.kind == "f":
            colour = np.rint(colour * (255 if peak <= 1 else 1))
        columns["rgb"] = colour.clip(0).astype(np.uint8)
        return None
    for name in [name for name in ("rgb", "rgba") if name in columns]:
        packed = columns[name]
        if packed.ndim == 1 and packed.dtype.kind in "fiu":
            bits = _packed_bits(packed)
            del columns[name]
            columns["rgb"] = np.stack([bits >> 16, bits >> 8, bits], axis=1).astype(np.uint8)
            if name == "rgba":
                columns["alpha"] = (bits >> 24).astype(np.uint8)
    return None


def stored_colour(rgb: np.ndarray, deep: np.ndarray | None) -> np.ndarray:
    """The colour to write: the 16-bit original if ``rgb`` still matches it, or else ``rgb``."""
    if rgb.shape[1:] != (3,) or not np.isin(rgb, np.arange(256)).all():
        raise ValueError("field 'rgb' must have shape (N, 3) and hold whole numbers from 0 to 255")
    unchanged = deep is not None and np.array_equal(deep >> 8, rgb) and rgb.any()
    return deep if deep is not None and unchanged else rgb.astype(np.uint8)
