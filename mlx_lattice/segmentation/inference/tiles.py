"""Cutting a scene into tiles that each fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlx_lattice.segmentation.data.ground import COLUMN
from mlx_lattice.segmentation.data.scene import Scene, column_sizes, within
from mlx_lattice.segmentation.data.voxels import bounds, unique_rows
from mlx_lattice.segmentation.inference.memory import needs_of
from mlx_lattice.segmentation.model import SegmentationModel

# The peak while a tile's points are read, scaled and voxelised.
_POINT_BYTES, _CHANNEL_BYTES = 130, 14
# Python, the libraries, the chunks of a file in flight and MLX's cache.
_BASE_BYTES = 350_000_000


@dataclass(frozen=True)
class Tile:
    """A box of voxels in x and y, from ``low`` up to but not including ``high``.

    Attributes:
        low: The first voxel that the tile labels. A multiple of the network's stride.
        high: The first voxel past those, likewise.
        halo: How many voxels around the box the network also sees.
        memory: An estimate of the bytes needed to label it.
    """

    low: tuple[int, int]
    high: tuple[int, int]
    halo: int
    memory: int


@dataclass(frozen=True)
class Tiling:
    """How to cut a cloud that is too large to label at once.

    Attributes:
        memory: The bytes that the process should stay under.
        halo: Voxels of context around each tile. By default the network's receptive field, which
            makes the result that of the whole cloud at once. A smaller one is faster.
    """

    memory: int = 1_500_000_000
    halo: int | None = None

    def __post_init__(self) -> None:
        if self.memory <= 0 or not 0 <= (self.halo or 0) < 2**30:
            raise ValueError(
                f"memory is {self.memory} and halo {self.halo}; memory must be positive, and "
                "halo from 0 to 2**30."
            )

    def tile_memory(self, model: SegmentationModel, scene: Scene) -> int:
        """The bytes left for one tile, beside the process, the weights and the predictions."""
        left = self.memory - _BASE_BYTES - 2 * model.nbytes - 6 * scene.points
        left -= needs_of(model.network).fixed
        return max(left, self.memory // 4, 1)

    def plan(self, model: SegmentationModel, scene: Scene, *, at_least: int = 1) -> list[Tile]:
        """Cover a scene with tiles of about equal work, so that each point is in exactly one.

        A tile is never cut much smaller than its halo, so it may exceed a very small ``memory``.

        Args:
            model: The model that will label the tiles. They are aligned to its stride.
            scene: The points.
            at_least: Cut this many tiles if the scene is wide enough, to share among processes.
        """
        return self._cut(model, scene, at_least) if scene.points else []

    def _cut(
        self,
        model: SegmentationModel,
        scene: Scene,
        at_least: int,
        tile: Tile | None = None,
        correction: float = 1.0,
    ) -> list[Tile]:
        network, memory = model.network, self.tile_memory(model, scene)
        halo = network.receptive_radius if self.halo is None else self.halo
        side = math.lcm(COLUMN, network.stride)
        columns, voxels, points = column_sizes(scene)
        blocks, inverse = unique_rows(columns.astype(np.int64) // (side // COLUMN))
        per_point = _POINT_BYTES + _CHANNEL_BYTES * model.in_channels
        needs = needs_of(network)
        needed = voxels * (correction * needs.per_voxel + needs.unseen) + points * float(per_point)
        costs = np.bincount(inverse, needed)
        margin = -(-halo // side)

        def split(core: np.ndarray, near: np.ndarray, parts: int) -> Iterator[Tile]:
            low, last = bounds(blocks[core])
            near = near[within(blocks[near], low - margin, last + 1 + margin)]
            cost = costs[near].sum()
            axis = int(np.argmax(last - low))
            if (cost <= memory and parts <= 1) or last[axis] - low[axis] < max(margin, 2):
                (x0, y0), (x1, y1) = (low * side).tolist(), ((last + 1) * side).tolist()
                yield Tile((x0, y0), (x1, y1), halo, int(cost))
                return
            # Halos add to the parts' cost, so aim below the limit.
            count = max(parts, math.ceil(1.3 * cost / memory), 2)
            order = core[np.argsort(blocks[core, axis], kind="stable")]
            share = np.searchsorted(
                np.cumsum(costs[order]), costs[core].sum() * (count // 2) / count
            )
            is_first = blocks[core, axis] < max(blocks[order[share], axis], low[axis] + 1)
            yield from split(core[is_first], near, parts // 2)
            yield from split(core[~is_first], near, parts - parts // 2)

        everything = np.arange(len(blocks))
        inside = (
            everything if tile is None else everything[within(blocks * side, tile.low, tile.high)]
        )
        return list(split(inside, everything, at_least))


def recut(
    tiling: Tiling, model: SegmentationModel, scene: Scene, tile: Tile, correction: float
) -> list[Tile]:
    """One of the tiles of a plan, cut again if need be, for a network that needs so much more."""
    fits = tile.memory * correction <= tiling.tile_memory(model, scene)
    return [tile] if fits or correction == 1 else tiling._cut(model, scene, 1, tile, correction)
