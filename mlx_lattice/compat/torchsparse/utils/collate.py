"""Joining samples into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice._util.checkpoints import is_array
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.torchsparse.tensor import SparseTensor

__all__ = ["sparse_collate", "sparse_collate_fn"]


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Join samples into one batch, with each one's list position as its batch index.

    Args:
        inputs: Tensors of one stride, whose ``(n, 3)`` coordinates have no batch column.
    """
    strides = {x.stride for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"inputs has the strides {sorted(strides)}; pass samples of one stride.")
    for item, x in enumerate(inputs):
        if x.coords.shape != (len(x), 3):
            raise ValueError(
                f"inputs[{item}] has coords of shape {x.coords.shape}; a sample needs "
                f"({len(x)}, 3), one row for each feature and no batch column."
            )
    coords = ops.batched_coordinates([x.coords for x in inputs])
    return SparseTensor(mx.concatenate([x.feats for x in inputs]), coords, inputs[0].stride)


def _collated(values: list[Any], name: Any) -> Any:
    if isinstance(values[0], SparseTensor):
        return sparse_collate(values)
    if is_array(values[0]):
        return mx.stack([as_array(value, str(name)) for value in values])
    return sparse_collate_fn(values)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Join a data loader's samples into one batch, key by key.

    Args:
        inputs: One dict for each sample. Sparse tensors in them are collated, arrays are stacked,
            and anything else becomes a list.
    """
    if not (inputs and isinstance(inputs[0], Mapping)):
        return inputs
    return {name: _collated([sample[name] for sample in inputs], name) for name in inputs[0]}
