"""Other inputs made from an example: a small one to trace on, and a different one to check on."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.artifact.export.recording import is_count
from mlx_lattice.core import SparseTensor

Inputs = dict[str, Any]

# A trace holds every activation at once.
_TRACED_ROWS = 2048


def _rebuilt(
    inputs: Inputs,
    choose: Callable[[int, np.ndarray], np.ndarray],
    change: Callable[[np.ndarray, int, np.ndarray], np.ndarray],
) -> Inputs:
    """Each input's rows ``choose(count, batches)``, passed through ``change``.

    Inputs of equal length get the same rows, since they may describe the same points.
    """
    chosen: dict[int, np.ndarray] = {}
    rebuilt: Inputs = {}
    length = 0
    for name, given in inputs.items():
        is_sparse = isinstance(given, SparseTensor)
        if not is_sparse and is_count(given) and length:
            active = int(given.item())
            rebuilt[name] = mx.array([int((chosen[length] < active).sum())])
            continue
        length = int(given.active_rows.item()) if is_sparse else given.shape[0]
        arrays = [
            np.array(a)[:length] for a in ((given.coords, given.feats) if is_sparse else [given])
        ]
        rows = chosen.setdefault(
            length, choose(length, arrays[0][:, 0] if is_sparse else arrays[0][:0])
        )
        parts = [change(array, length, rows) for array in arrays]
        rebuilt[name] = _tensor(given, *parts) if is_sparse else mx.array(parts[0])
    return rebuilt


def _tensor(like: SparseTensor, coords: np.ndarray, feats: np.ndarray) -> SparseTensor:
    counts = None
    if like.batch_counts is not None:
        counts = np.bincount(coords[:, 0], minlength=like.batch_size).tolist()
    return SparseTensor(mx.array(coords), mx.array(feats), like.stride, batch_counts=counts)


def copied(inputs: Inputs) -> Inputs:
    """The same values in new arrays, without the padding or history that no artifact sees."""
    return _rebuilt(inputs, lambda count, _: np.arange(count), lambda array, *_: array)


def thinned(inputs: Inputs) -> Inputs:
    """A few thousand rows of each input, from every batch item."""

    def choose(count: int, batches: np.ndarray) -> np.ndarray:
        spread = np.arange(0, count, -(-count // _TRACED_ROWS))
        return np.union1d(spread, np.unique(batches, return_index=True)[1])

    return _rebuilt(inputs, choose, lambda array, _, rows: array[rows])


def altered(inputs: Inputs) -> Inputs:
    """Other values on mirrored coordinates, with more rows and more batch items."""
    random = np.random.default_rng(0)

    def choose(count: int, _: np.ndarray) -> np.ndarray:
        return np.concatenate([np.arange(count), np.arange(count // 3 + 1)])

    def change(array: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
        result = array[rows]
        if array.dtype.kind == "f":
            return (random.uniform(0.1, 0.4, result.shape) - 0.75 * result).astype(array.dtype)
        if array.shape[1:] == (4,):
            # In place, since some tensors have bounds.
            result[:, 1] = (
                int(array[:, 1].min()) + int(array[:, 1].max()) - result[:, 1].astype(int)
            )
            new_items = np.unique(result[count:, 0], return_inverse=True)[1]
            result[count:, 0] = array[:, 0].max() + 1 + new_items
        return result

    return _rebuilt(inputs, choose, change)
