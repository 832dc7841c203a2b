"""Importing this as ``torchsparse`` puts ours in its place."""

from mlx_lattice.torch.importing import stand_in

stand_in(__name__)
