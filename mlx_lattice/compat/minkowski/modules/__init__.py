"""Residual blocks."""

from mlx_lattice.compat.minkowski.modules import resnet_block, senet_block
from mlx_lattice.compat.minkowski.modules.resnet_block import BasicBlock, Bottleneck

__all__ = ["BasicBlock", "Bottleneck", "resnet_block", "senet_block"]
