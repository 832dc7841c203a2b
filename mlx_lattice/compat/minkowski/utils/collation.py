"""Joining samples into one batch."""

import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlx_lattice._util.checkpoints import is_array
from mlx_lattice.compat.arrays import as_cells, dtype_name, floored, on_host
from mlx_lattice.compat.hosted import library, result, with_batch_column

__all__ = ["SparseCollation", "batch_sparse_collate", "batched_coordinates", "sparse_collate"]


def _samples(values: Any, name: str) -> Sequence[Any]:
    if not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name} must be a non-empty list with one array for each batch item.")
    return values


def _cast(sample: Any, dtype: str, name: str) -> Any:
    # An MLX array may be traced, so it stays off the host.
    if isinstance(sample, mx.array):
        return as_cells(sample, name) if dtype == "int32" else sample.astype(mx.float32)
    return result(floored(sample, name) if dtype == "int32" else on_host(sample).astype(dtype))


def batched_coordinates(
    coords: Sequence[Any], dtype: Any = mx.int32, device: Any = None
) -> mx.array:
    """Concatenate the coordinates of samples, with each one's list position as its batch index.

    Args:
        coords: One ``(n, D)`` array of coordinates for each sample.
        dtype: ``mx.int32``, which floors the coordinates, or ``mx.float32`` for a `TensorField`.
        device: Has no effect.

    Returns:
        An ``(N, 1 + D)`` array, the batch index first.
    """
    name = dtype_name(dtype)
    if name not in ("int32", "float32"):
        raise ValueError(f"dtype is {dtype!r}; pass mx.int32 or mx.float32.")
    samples = enumerate(_samples(coords, "coords"))
    return with_batch_column([_cast(sample, name, f"coords[{item}]") for item, sample in samples])


def _joined(samples: Sequence[Any], name: str) -> mx.array:
    arrays = [library().array(sample, name) for sample in samples]
    arrays = [array if array.ndim else array[None] for array in arrays]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise ValueError(f"{name} has the shapes {[a.shape for a in arrays]}; all need one width.")
    return library().concatenate(arrays)


def sparse_collate(
    coords: Sequence[Any] | None = None,
    feats: Sequence[Any] | None = None,
    labels: Sequence[Any] | None = None,
    dtype: Any = mx.int32,
    device: Any = None,
    *,
    coordinates: Sequence[Any] | None = None,
    features: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    """Join the coordinates, features and labels of samples into one batch.

    Args:
        coords: One ``(n, D)`` array of coordinates for each sample.
        feats: One ``(n, C)`` array of features for each sample.
        labels: One entry for each sample. Arrays are concatenated, and anything else stays a list.
        dtype: ``mx.int32``, which floors the coordinates, or ``mx.float32`` for a `TensorField`.
        device: Has no effect.
        coordinates: Another name for ``coords``.
        features: Another name for ``feats``.

    Returns:
        The ``(N, 1 + D)`` coordinates, the ``(N, C)`` features and, if there are any, the labels.
    """
    if (coords is None) == (coordinates is None) or (feats is None) == (features is None):
        raise ValueError("Pass coords or coordinates, and feats or features, each once.")
    coords = _samples(coordinates if coords is None else coords, "coords")
    feats = _samples(features if feats is None else feats, "feats")
    rows = [[len(sample) for sample in each] for each in (coords, feats)]
    if rows[0] != rows[1]:
        raise ValueError(
            f"coords has the row counts {rows[0]} and feats has {rows[1]}; they must be the same."
        )
    batch = batched_coordinates(coords, dtype), _joined(feats, "feats")
    if labels is None:
        return batch
    if len(labels) != len(coords):
        raise ValueError(f"labels has {len(labels)} items and coords has {len(coords)}.")
    return *batch, _joined(labels, "labels") if is_array(labels[0]) else list(labels)


def batch_sparse_collate(
    data: Sequence[Sequence[Any]], dtype: Any = mx.int32, device: Any = None
) -> tuple[Any, ...]:
    """Join a data loader's samples into one batch, as `sparse_collate` does.

    Args:
        data: A list of ``(coords, feats)`` or of ``(coords, feats, labels)``.
        dtype: ``mx.int32``, which floors the coordinates, or ``mx.float32`` for a `TensorField`.
        device: Has no effect.
    """
    return sparse_collate(*zip(*_samples(data, "data"), strict=True), dtype=dtype)  # type: ignore[misc]


class SparseCollation:
    """A collate function like `batch_sparse_collate`, which can limit the size of a batch.

    Args:
        limit_numpoints: If positive, the samples that do not fit in this many points are dropped,
            with a warning.
        dtype: ``mx.int32``, which floors the coordinates, or ``mx.float32`` for a `TensorField`.
        device: Has no effect.
    """

    def __init__(
        self, limit_numpoints: int = -1, dtype: Any = mx.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype = limit_numpoints, dtype

    def __call__(self, list_data: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        totals = accumulate(len(sample[0]) for sample in list_data)
        kept = sum(not 0 < self.limit_numpoints < total for total in totals)
        if kept < len(list_data):
            warnings.warn(
                f"Only {kept} of {len(list_data)} samples fit in {self.limit_numpoints} points.",
                stacklevel=2,
            )
        return batch_sparse_collate(list_data[:kept], self.dtype)
