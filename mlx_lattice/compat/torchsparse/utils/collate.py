"""Joining samples into one batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mlx_lattice._util.checkpoints import is_array
from mlx_lattice.compat.hosted import library, with_batch_column
from mlx_lattice.compat.torchsparse.tensor import SparseTensor

__all__ = ["sparse_collate", "sparse_collate_fn"]


def collated_as(kind: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`sparse_collate`, whose result ``kind`` makes of features, coordinates and a stride."""
    strides = {x.stride for x in inputs}
    if len(strides) != 1:
        raise ValueError(f"inputs has the strides {sorted(strides)}; pass samples of one stride.")
    for item, x in enumerate(inputs):
        if tuple(x.coords.shape) != (len(x.feats), 3):
            raise ValueError(
                f"inputs[{item}] has coords of shape {x.coords.shape}; a sample needs "
                f"({len(x.feats)}, 3), one row for each feature and no batch column."
            )
    arrays = library()
    coords = with_batch_column([arrays.array(x.coords, "coords") for x in inputs])
    feats = arrays.concatenate([arrays.array(x.feats, "feats") for x in inputs])
    return kind(feats, coords, inputs[0].stride)


def collated_by_key(
    kind: type, join: Callable[..., Any], inputs: list[Any], name: Any = None
) -> Any:
    """`sparse_collate_fn`, for tensors of the class ``kind``, which ``join`` collates."""
    first = inputs[0] if inputs else None
    if isinstance(first, Mapping):
        return {
            key: collated_by_key(kind, join, [each[key] for each in inputs], key) for key in first
        }
    if name is not None and isinstance(first, kind):
        return join(inputs)
    if name is not None and is_array(first):
        return library().stack([library().array(each, str(name)) for each in inputs])
    return inputs


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Join samples into one batch, with each one's list position as its batch index.

    Args:
        inputs: Tensors of one stride, whose ``(n, 3)`` coordinates have no batch column.
    """
    return collated_as(SparseTensor, inputs)


def sparse_collate_fn(inputs: list[Any]) -> Any:
    """Join a data loader's samples into one batch, key by key.

    Args:
        inputs: One dict for each sample. Sparse tensors in them are collated, arrays are stacked,
            and anything else becomes a list.
    """
    return collated_by_key(SparseTensor, sparse_collate, inputs)
