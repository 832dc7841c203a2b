"""What a network needs for one tile, on the route and the system in use, and measuring that."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn

from mlx_lattice import backend
from mlx_lattice.models import MinkUNet

# MLX keeps freed buffers for reuse, and every tile needs other sizes.
_CACHE_BYTES = 64 << 20
# Metal's buffers take whole pages. A layer has a few: its result, its weight and its kernel map.
_PAGE_BYTES, _BUFFERS_PER_LAYER = 16 << 10, 6
# The share of a level's voxels that the next has: a quarter on a dense surface, more on a sparse.
_COARSER = 0.55
# For each voxel of a level: its rows and hash table, the table and the packed links of the 3³
# kernel, and those of the ways down and up.
_METAL_WORDS = 95
# The CPU route's kernel maps for all levels, beside that of the stem.
_CPU_WORDS = 60
# The CPU route allocates a smaller result without waiting.
_WAITS_FROM_BYTES = 1 << 20


class Needs(NamedTuple):
    """The peak memory of inference, in bytes.

    Attributes:
        fixed: Whatever the tile's size.
        per_voxel: For each input voxel, in MLX's arrays.
        unseen: For each input voxel too, in the C++ route's own memory, which MLX does not count.
    """

    fixed: int
    per_voxel: int
    unseen: int


def _weighted_layers(*parts: Any) -> list[Any]:
    roots = mlx.nn.Sequential(*parts).modules()
    return [module for module in roots if hasattr(module, "out_channels") and "weight" in module]


def _words_of_all_results(network: MinkUNet) -> float:
    """For each input voxel, what all the layers write."""
    coarsest = len(network.encoder)
    stages: list[tuple[int, list[Any]]] = [(0, [network.stem])]
    stages += [(i + 1, [network.down[i], *network.encoder[i]]) for i in range(coarsest)]
    stages += [(coarsest - 1 - i, [network.up[i], *network.decoder[i]]) for i in range(coarsest)]
    widths = ((level, each) for level, parts in stages for each in _weighted_layers(*parts))
    heads = network.num_classes + getattr(network, "point_channels", 0)
    return heads + sum(_COARSER**level * layer.out_channels for level, layer in widths)


def needs_of(network: MinkUNet) -> Needs:
    """An estimate, by the rules of MLX's allocator.

    Without a GPU, a kernel waits for the buffers that earlier ones free, so few results are alive
    at once. Beside one, on either route, MLX allocates a result when it queues the kernel, and
    frees an operand only when a whole batch of kernels has ended. A pass may then hold them all.
    """
    widest = max(network.stem_channels, network.decoder[-1][-1].out_channels)
    stem_taps, is_metal = network.stem_kernel_size**3, backend.current_route().name == "metal"
    unseen = 0 if is_metal else 4 * (stem_taps + _CPU_WORDS)
    layers = _weighted_layers(network)
    if not (is_metal or mx.metal.is_available()):
        alive = 6 * widest + network.in_channels + 2 * network.num_classes
        return Needs(len(layers) * _WAITS_FROM_BYTES, 4 * alive, unseen)
    # The cache of freed buffers may exceed its limit by one of them.
    words = network.in_channels + _words_of_all_results(network) + widest
    fixed = len(layers) * _BUFFERS_PER_LAYER * _PAGE_BYTES
    if is_metal:
        levels = sum(_COARSER**level for level in range(len(network.encoder) + 1))
        words += _METAL_WORDS * levels + (2 * stem_taps if network.stem_kernel_size != 3 else 0)
        # Each weight is also laid out for its shader, unpacked.
        fixed += sum(32 * each.weight.nbytes // getattr(each, "bits", 32) for each in layers)
    return Needs(fixed, math.ceil(4 * words), unseen)


class Gauge:
    """Measures the network's passes over tiles. That resets ``mx.get_peak_memory``.

    Attributes:
        correction: The most by which a tile has exceeded `Needs.per_voxel`, as a factor.
    """

    def __init__(self, network: MinkUNet) -> None:
        self._needs = needs_of(network)
        self.correction = 1.0

    @contextmanager
    def watching(self, n_voxels: int) -> Iterator[None]:
        """Around one pass, which must be evaluated inside."""
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        yield
        grown = mx.get_peak_memory() - before - self._needs.fixed
        self.correction = max(self.correction, grown / (max(n_voxels, 1) * self._needs.per_voxel))


@contextmanager
def small_cache() -> Iterator[None]:
    """Limit MLX's cache of freed buffers for a while."""
    limit = mx.set_cache_limit(_CACHE_BYTES)
    try:
        yield
    finally:
        mx.set_cache_limit(limit)
