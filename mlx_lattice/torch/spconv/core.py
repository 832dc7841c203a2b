"""spconv's tensor. As there, its attributes may be set freely, and a layer checks that they fit."""

import copy
from collections.abc import Sequence
from math import prod
from typing import Any, Self

import mlx.core as mx
import torch

from mlx_lattice.compat import spconv as compat
from mlx_lattice.core.tensor import layout_of
from mlx_lattice.torch.adapter import Operand, Sparse, call, raised
from mlx_lattice.torch.exchange import exchange_for
from mlx_lattice.torch.rows import Rows

__all__ = ["IndiceData", "SparseConvTensor"]


class IndiceData:
    """What a layer leaves under its ``indice_key``. It has spconv's coordinates, but no pairs."""

    def __init__(self, ported: compat.IndiceData, device: torch.device) -> None:
        self.ported, self.device = ported, device
        self.spatial_shape, self.is_subm = ported.spatial_shape, ported.family == "submanifold"

    @property
    def indices(self) -> torch.Tensor:
        return exchange_for(self.device).copied(self.ported.indices)

    @property
    def out_indices(self) -> torch.Tensor:
        return exchange_for(self.device).copied(self.ported.out_indices)


class SparseConvTensor(Sparse):
    """A batch of voxels inside a box; see `mlx_lattice.compat.spconv.SparseConvTensor`."""

    thrust_allocator = _timer = int8_scale = None
    is_quantized = False

    def __init__(
        self,
        features: torch.Tensor,
        indices: torch.Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Any = None,
        voxel_num: Any = None,
        indice_dict: dict[Any, IndiceData] | None = None,
        benchmark: bool = False,
        permanent_thrust_allocator: bool = False,
        enable_timer: bool = False,
        force_algo: Any = None,
    ) -> None:
        self._features, self.indices = features, indices
        self.spatial_shape, self.batch_size = [int(n) for n in spatial_shape], batch_size
        self.indice_dict = {} if indice_dict is None else indice_dict
        self.grid, self.voxel_num, self.force_algo = grid, voxel_num, force_algo
        self.benchmark = benchmark
        self.benchmark_record: dict[str, Any] = {}

    @classmethod
    def from_dense(cls, x: torch.Tensor) -> "SparseConvTensor":
        """The cells of a ``(B, n₁, …, n_D, C)`` tensor that have a non-zero channel."""
        return call(compat.SparseConvTensor.from_dense, [Operand(x)])

    def __repr__(self) -> str:
        return f"SparseConvTensor[shape={self._features.shape}]"

    @property
    def features(self) -> torch.Tensor:
        return self._features

    @features.setter
    def features(self, features: torch.Tensor) -> None:
        self._features = features

    @property
    def indices(self) -> torch.Tensor:
        return self._rows.tensor

    @indices.setter
    def indices(self, indices: torch.Tensor) -> None:
        self._rows = Rows.of(indices)

    @property
    def spatial_size(self) -> int:
        return prod(self.spatial_shape)

    def operand(self) -> Operand:
        on_rows, pairs = self._rows.dresser("indices"), self.indice_dict.items()
        box = [int(n) for n in self.spatial_shape], int(self.batch_size)
        ported = {key: data.ported for key, data in pairs if isinstance(data, IndiceData)}

        def dress(features: mx.array) -> compat.SparseConvTensor:
            return compat.SparseConvTensor.from_native(on_rows(features), *box, ported)

        return Operand(self._features, dress)

    def shadow_copy(self) -> Self:
        """Another tensor with the same contents."""
        other = copy.copy(self)
        other.spatial_shape = list(self.spatial_shape)
        return other

    def replace_feature(self, feature: torch.Tensor) -> Self:
        """A tensor with other features. If their number of rows differs, set `indices` next."""
        other = self.shadow_copy()
        other._features = feature
        return other

    def find_indice_pair(self, key: Any) -> IndiceData | None:
        return self.indice_dict.get(key)

    def select_by_index(self, valid_indices: torch.Tensor) -> Self:
        """The rows that are listed, or where a mask is true."""
        other = self.replace_feature(self.features[valid_indices])
        other.indices, other.indice_dict = self.indices[valid_indices], {}
        return other

    def dense(self, channels_first: bool = True) -> torch.Tensor:
        """The tensor as ``(B, C, n₁, …, n_D)``, or with the channels last."""
        return call(compat.SparseConvTensor.dense, [self, channels_first], is_linear=True)

    def minus(self) -> Self:
        return self.replace_feature(-self.features)

    def __add__(self, other: Any) -> Self:
        return self.replace_feature(self.features + getattr(other, "features", other))

    def __iadd__(self, other: Any) -> Self:
        self._features += getattr(other, "features", other)
        return self

    __radd__ = __add__


@raised.register
def _(hollow: compat.SparseConvTensor, features: torch.Tensor, source: Any) -> SparseConvTensor:
    layout, device = layout_of(hollow.payload), features.device
    if source is None:
        rows = Rows.exported(layout, device)
        return SparseConvTensor(features, rows.tensor, hollow.spatial_shape, hollow.batch_size)
    result = source.replace_feature(features)
    result._rows, result.spatial_shape = source._rows.after(layout), hollow.spatial_shape
    # Programs also keep things of their own there.
    own = {k: v for k, v in source.indice_dict.items() if not isinstance(v, IndiceData)}
    result.indice_dict = own | {k: IndiceData(v, device) for k, v in hollow.indice_dict.items()}
    return result
