"""Colour as 8-bit ``rgb``, whatever range and columns a file has for it."""

from dataclasses import replace

import numpy as np

from mlx_lattice.io.names import CHANNELS
from mlx_lattice.io.table import Columns, Table, standard_columns


def _colour_channels(columns: Columns) -> list[np.ndarray]:
    if set(CHANNELS) <= columns.keys():
        return [columns[name] for name in CHANNELS]
    if "rgb" in columns and columns["rgb"].shape[1:] == (3,):
        return list(columns["rgb"].T)
    return []


def with_colour_peak(table: Table) -> Table:
    """Note the largest colour value, so that every slice of the table gets the same range."""
    if table.layout.colour_peak is not None:
        return table
    channels = _colour_channels(standard_columns(table))
    peak = max((float(np.nanmax(values, initial=0)) for values in channels), default=0.0)
    return replace(table, layout=replace(table.layout, colour_peak=peak))


def merge_colour(columns: Columns, peak: float) -> np.ndarray | None:
    """Replace the file's colour columns with ``rgb``; return the 16-bit original, if any."""
    if channels := _colour_channels(columns):
        colour = np.nan_to_num(np.stack(channels, axis=1))
        for name in CHANNELS:
            columns.pop(name, None)
        if peak > 255:
            deep = colour.clip(0, 65535).astype(np.uint16)
            columns["rgb"] = (deep >> 8).astype(np.uint8)
            return deep
        if colour.dtype.kind == "f":
            colour = np.rint(colour * (255 if peak <= 1 else 1))
        columns["rgb"] = colour.clip(0).astype(np.uint8)
        return None
    for name in {"rgb", "rgba"} & columns.keys():
        packed = columns[name]
        if packed.ndim == 1 and packed.dtype.kind in "fiu":
            # A float32 holds 0xAARRGGBB in its bits, not in its value.
            bits = packed.view(np.uint32) if packed.dtype == np.float32 else packed.astype("u4")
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
