"""Joining samples into one batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from mlx_lattice import ops
from mlx_lattice.compat.arrays import as_array
from mlx_lattice.compat.torchsparse.tensor import SparseTensor
from mlx_lattice.convert.reading import is_array

__all__ = ["sparse_collate", "sparse_collate_fn"]


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Join tensors of ``(n, 3)`` coordinates, with the list position as the first column."""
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
    """Join dicts key by key: tensors are collated, arrays stacked and the rest listed."""
    if not (inputs and isinstance(inputs[0], Mapping)):
        return inputs
    return {name: _collated([sample[name] for sample in inputs], name) for name in inputs[0]}
