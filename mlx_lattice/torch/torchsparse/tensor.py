"""TorchSparse's tensor. As there, its attributes may be set freely, and a layer checks them."""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import mlx.core as mx
import torch

from mlx_lattice.compat import torchsparse as compat
from mlx_lattice.compat.output_rows import restrided
from mlx_lattice.compat.torchsparse.older import OLDER, require_batch_first
from mlx_lattice.compat.torchsparse.utils import make_ntuple
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.torch.adapter import Operand, Sparse, lifted, raised
from mlx_lattice.torch.rows import Rows

__all__ = ["PointTensor", "SparseTensor", "set_allow_negative_coordinates"]


def set_allow_negative_coordinates(allow_negative_coordinates: bool) -> None:
    """Do nothing, since negative coordinates are always kept."""


class TensorCache:
    """What a network's tensors share. Programs hand it on, and add attributes of their own.

    Attributes:
        cmaps: The first coordinates and spatial range that were seen at each stride.
        kmaps: What each strided layer has left, so that its transposed layer can undo it.
        is_batch_first: Whether the coordinates are known to be in 2.1's order, as when collated.
    """

    is_batch_first = False

    def __init__(self) -> None:
        self.cmaps: dict[Any, Any] = {}
        self.kmaps: dict[Any, Any] = {}
        self.hashmaps: dict[Any, Any] = {}


class SparseTensor(Sparse):
    """Features on integer coordinates; see `mlx_lattice.compat.torchsparse.SparseTensor`."""

    def __init__(self, feats: Any, coords: Any, stride: Any = 1, spatial_range: Any = None) -> None:
        self.feats, self.coords, self.s = feats, coords, stride
        self.spatial_range = None if spatial_range is None else tuple(map(int, spatial_range))
        self._caches = TensorCache()

    def __repr__(self) -> str:
        return f"SparseTensor(shape={tuple(self.feats.shape)}, stride={self.stride})"

    @property
    def coords(self) -> Any:
        return self._rows.tensor

    @coords.setter
    def coords(self, coords: Any) -> None:
        self._rows = Rows.of(coords)

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def s(self) -> tuple[int, ...]:
        return self.stride

    @s.setter
    def s(self, stride: Any) -> None:
        self.stride = make_ntuple(stride, 3)

    def _refuse_older(self) -> NoReturn:
        raise AttributeError(f"A tensor has maps of its own only in {OLDER}")

    C = coords
    cmaps = kmaps = coord_maps = kernel_maps = check = property(_refuse_older)

    def operand(self) -> Operand:
        on_rows, shape = self._rows.dresser("coords"), tuple(self.coords.shape)
        if shape[1] != 4:
            raise ValueError(
                f"coords has shape {shape}; a layer needs (N, 4), the batch index first. "
                f"sparse_collate adds the batch index."
            )
        stride, limits = make_ntuple(self.stride, 3), self.spatial_range
        descents = dict(self._caches.kmaps)
        # Only 2.1 has a spatial range.
        is_in_doubt = limits is None and not self._caches.is_batch_first

        def dress(feats: mx.array) -> compat.SparseTensor:
            native = on_rows(feats)
            if is_in_doubt:
                require_batch_first(layout_of(native))
            x = compat.SparseTensor.from_native(restrided(native, stride), limits)
            x._caches = descents
            return x

        return Operand(self.feats, dress)

    def replace_feature(self, feats: torch.Tensor) -> "SparseTensor":
        """The same rows with other features."""
        other = SparseTensor(feats, self.coords, self.stride, self.spatial_range)
        other._caches = self._caches
        return other

    def to(self, device: Any, non_blocking: bool = True) -> Self:
        self.feats = self.feats.to(device)
        if not isinstance(device, torch.dtype):
            self.coords = self.coords.to(device)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self) -> Self:
        return self.to("cuda")

    def half(self) -> Self:
        return self.to(torch.float16)

    def detach(self) -> Self:
        self.feats = self.feats.detach()
        return self

    dense = lifted(compat.SparseTensor.dense, is_linear=True)

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        return self.replace_feature(self.feats + other.feats)


@raised.register
def _(hollow: compat.SparseTensor, feats: torch.Tensor, source: Any) -> SparseTensor:
    rows = source._rows.after(layout_of(hollow.payload))
    result = SparseTensor(feats, rows.tensor, hollow.stride, hollow.spatial_range)
    caches = result._caches = source._caches
    caches.is_batch_first = True
    caches.kmaps.update(hollow._caches)
    caches.cmaps.setdefault(result.stride, (result.coords, result.spatial_range))
    return result


def cat(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """Concatenate the channels of tensors, row by row."""
    return inputs[0].replace_feature(torch.cat([x.feats for x in inputs], dim=1))


generative_add = lifted(compat.generative_add, is_linear=True)


class PointTensor:
    """Features ``F`` at float positions ``C``, with room for what voxelising them has found."""

    def __init__(self, feats: Any, coords: Any, idx_query: Any = None, weights: Any = None) -> None:
        self.F, self.C = feats, coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def to(self, device: Any, non_blocking: bool = True) -> Self:
        self.F, self.C = self.F.to(device), self.C.to(device)
        return self

    def detach(self) -> Self:
        self.F, self.C = self.F.detach(), self.C.detach()
        return self

    def __add__(self, other: "PointTensor") -> "PointTensor":
        total = PointTensor(self.F + other.F, self.C, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total
