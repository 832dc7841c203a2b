"""``spconv.pytorch.utils``: gathering points into voxels."""

from typing import Any

import torch

from mlx_lattice.compat.spconv import utils as compat
from mlx_lattice.torch.adapter import Operand, call, on_the_host

__all__ = ["PointToVoxel", "gather_features_by_pc_voxel_id"]

_generate = on_the_host(compat.PointToVoxel.generate_voxel_with_id, __name__)


class PointToVoxel(compat.PointToVoxel):
    """`mlx_lattice.compat.spconv.utils.PointToVoxel`, with results on the device of the points."""

    def generate_voxel_with_id(
        self, pc: Any, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Any, ...]:
        return tuple(part.to(pc.device) for part in _generate(self, pc, clear_voxels, empty_mean))


def gather_features_by_pc_voxel_id(
    seg_res_features: torch.Tensor, pc_voxel_id: torch.Tensor, invalid_value: float = 0
) -> torch.Tensor:
    """Give each point the result of its voxel, or ``invalid_value`` if it has none."""
    arguments = Operand(seg_res_features), pc_voxel_id, invalid_value
    return call(compat.gather_features_by_pc_voxel_id, arguments, is_linear=True)
