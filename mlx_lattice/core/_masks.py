"""Turning a mask into row numbers."""

import mlx.core as mx
import numpy as np

from mlx_lattice import backend


def true_rows(mask: mx.array) -> tuple[mx.array, mx.array | None]:
    """Where a vector is true. If it is traced, the rows are padded with −1 and have a count."""
    known = backend.read_back(mask)
    if known is not None:
        # Going through the host also cuts the rows loose from the features that made the mask.
        return mx.array(np.flatnonzero(known), mx.int32), None
    offsets, rows = backend.group_by(mx.stop_gradient(mask).astype(mx.int32) - 1, 1)
    return mx.stop_gradient(rows), mx.stop_gradient(offsets[1:])
