"""Cutting a scene into tiles that each fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlx_lattice.segmentation._ground import COLUMN
from mlx_lattice.segmentation._scene import Scene, within
from mlx_lattice.segmentation._voxels import bounds, unique_rows

# The peak while a tile's points are read, scaled and voxelised.
_POINT_BYTES = 150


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


def plan_tiles(
    scene: Scene, *, memory: int, voxel_bytes: int, halo: int, stride: int, at_least: int = 1
) -> list[Tile]:
    """Cover a scene with tiles of about equal work, so that each point is in exactly one.

    A tile is never cut much smaller than its halo, so it may exceed a very small ``memory``.

    Args:
        scene: The points.
        memory: The bytes that one tile, with its halo, may take.
        voxel_bytes: The bytes that the network needs for each voxel.
        halo: Voxels of context around each tile.
        stride: The network's largest stride, to which tiles are aligned.
        at_least: Cut this many tiles if the scene is wide enough, to share among processes.
    """
    if halo < 0 or memory <= 0:
        raise ValueError(f"halo is {halo} and memory {memory}; neither can be negative.")
    runs = scene._runs
    if not len(runs):
        return []
    side = math.lcm(COLUMN, stride)
    blocks, inverse = unique_rows(runs["column"].astype(np.int64) // (side // COLUMN))
    run_bytes = runs["voxels"] * float(voxel_bytes) + runs["points"] * float(_POINT_BYTES)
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
        share = np.searchsorted(np.cumsum(costs[order]), costs[core].sum() * (count // 2) / count)
        is_first = blocks[core, axis] < max(blocks[order[share], axis], low[axis] + 1)
        yield from split(core[is_first], near, parts // 2)
        yield from split(core[~is_first], near, parts - parts // 2)

    costs = np.bincount(inverse, run_bytes)
    everything = np.arange(len(blocks))
    return list(split(everything, everything, at_least))
