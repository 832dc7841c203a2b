"""What point-voxel networks use to go between their points and voxels, in plain PyTorch."""

from typing import Any

import numpy as np
import torch

from mlx_lattice.compat.torchsparse.older import OLDER
from mlx_lattice.compat.torchsparse.utils import make_ntuple
from mlx_lattice.convert.taps import torchsparse_cells

# FNV-1a's constants, as int64.
_BASIS, _PRIME = 14695981039346656037 - (1 << 64), 1099511628211
_LOW_BITS = (1 << 60) - 1


def get_kernel_offsets(
    size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu"
) -> torch.Tensor:
    """The ``(K, 3)`` offsets of a centred kernel, in the order of its weights."""
    sizes = make_ntuple(size, 3)
    cells = torchsparse_cells(sizes) - (np.array(sizes) - 1) // 2
    offsets = cells * make_ntuple(stride, 3) * make_ntuple(dilation, 3)
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def sphash(coords: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """A number for each ``(batch, x, y, z)``; with ``(K, 3)`` offsets, ``(K, N)`` of them."""
    if coords.shape[1:] != (4,) or coords.is_floating_point():
        raise ValueError(
            f"coords is {coords.dtype} of shape {tuple(coords.shape)}; pass (N, 4) integers."
        )
    rows = coords.long()
    if offsets is not None:
        rows = rows + torch.nn.functional.pad(offsets, (1, 0))[:, None]
    hashes = torch.full(rows.shape[:-1], _BASIS, device=rows.device)
    for column in rows.unbind(-1):
        hashes = (hashes ^ (column & 0xFFFFFFFF)) * _PRIME
    return ((hashes >> 60) & 15) ^ (hashes & _LOW_BITS)


def sphashquery(queries: torch.Tensor, references: torch.Tensor) -> torch.Tensor:
    """For each hash in ``queries``, its place in ``references``, or −1."""
    if not len(references):
        return torch.full_like(queries, -1)
    ordered, places = torch.sort(references, stable=True)
    found = torch.searchsorted(ordered, queries.contiguous()).clamp_(max=len(ordered) - 1)
    return torch.where(ordered[found] == queries, places[found], -1)


def spcount(coords: torch.Tensor, num: int) -> torch.Tensor:
    """How many points fall in each of ``num`` voxels, given each one's voxel or −1."""
    return torch.bincount(coords[coords >= 0], minlength=int(num)).int()


def spvoxelize(feats: torch.Tensor, coords: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """The mean of the points of each voxel, given each point's voxel or −1."""
    # Points with no voxel go to a spare row.
    sums = feats.new_zeros(len(counts) + 1, feats.shape[1])
    sums = sums.index_add(0, torch.where(coords < 0, len(counts), coords), feats)
    return sums[:-1] / counts.clamp(min=1)[:, None]


@torch.no_grad()
def calc_ti_weights(
    coords: torch.Tensor, idx_query: torch.Tensor, scale: float = 1
) -> torch.Tensor:
    """``(P, 8)`` trilinear weights of ``(x, y, z)``, normalised over the corners that exist."""
    if idx_query.shape != (len(coords), 8):
        raise ValueError(
            f"idx_query has shape {tuple(idx_query.shape)}; pass ({len(coords)}, 8). It is the "
            f"transpose of that in {OLDER}"
        )
    cells = coords[:, None, :3] / scale
    fractions, is_far = cells - cells.floor(), get_kernel_offsets(2, device=coords.device) > 0
    weights = torch.where(is_far, fractions, 1 - fractions).prod(dim=2) * (idx_query != -1)
    return weights / (weights.sum(dim=1, keepdim=True) + 1e-8)


def spdevoxelize(feats: torch.Tensor, coords: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each point, the sum of its ``(P, 8)`` corners' features by weight. −1 is no corner."""
    shares = (weights.detach() * (coords >= 0)).to(feats.dtype)
    return torch.nn.functional.embedding_bag(
        coords.clamp(min=0), feats, per_sample_weights=shares, mode="sum"
    )


class GPUHashTable:
    """TorchSparse's table of ``(x, y, z, batch)`` rows. A lookup gives a row plus one, or 0."""

    def __init__(self, *storage: Any) -> None:
        self._hashes = torch.zeros(0, dtype=torch.int64)

    def insert_vals(self, keys: torch.Tensor) -> None:
        self._hashes = keys.clone()

    def lookup_vals(self, keys: torch.Tensor) -> torch.Tensor:
        return sphashquery(keys, self._hashes).int() + 1

    def insert_coords(self, coords: torch.Tensor) -> None:
        self.insert_vals(sphash(coords.roll(1, dims=1)))

    def lookup_coords(
        self, coords: torch.Tensor, kernel_sizes: Any, strides: Any, kernel_volume: int
    ) -> torch.Tensor:
        """``(N, K)``: what each tap finds around ``coords · strides``."""
        rows = coords.roll(1, dims=1) * coords.new_tensor([1, *make_ntuple(strides, 3)])
        offsets = get_kernel_offsets(kernel_sizes, device=coords.device)
        return self.lookup_vals(sphash(rows, offsets).T)
