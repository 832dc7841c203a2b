"""Random changes to training crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlx_lattice.segmentation.data.features import Feature, turn_normals
from mlx_lattice.segmentation.data.scene import Patch


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a crop that leave its classes true. Normals move with the points.

    Attributes:
        rotate: Turn it by any angle about the vertical.
        flip: Mirror it half of the time.
        scale: Stretch each axis by up to this fraction.
        jitter: Move each point by noise of this deviation, in voxels.
        thin: Drop up to this fraction of the points.
        shift: Add one offset of this deviation to each compressed feature (height and
            intensity), whose level differs from scan to scan.
    """

    rotate: bool = True
    flip: bool = True
    scale: float = 0.15
    jitter: float = 0.02
    thin: float = 0.3
    shift: float = 0.1

    def __call__(
        self, patch: Patch, voxel_size: float, features: Sequence[Feature], rng: np.random.Generator
    ) -> Patch:
        """A changed copy of ``patch``, at a random place on the voxel grid."""
        if not len(patch.xyz):
            return patch
        centre = patch.xyz[0]
        patch = patch.select(rng.random(len(patch.xyz)) >= rng.uniform(0, self.thin))
        angle = rng.uniform(0, 2 * np.pi) if self.rotate else 0.0
        turn = [[np.cos(angle), np.sin(angle), 0], [-np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
        stretch = rng.uniform(1 - self.scale, 1 + self.scale, 3)
        stretch[0] *= rng.choice([-1, 1]) if self.flip else 1
        matrix = stretch[:, None] * turn
        # einsum, since a BLAS call would wake threads that compete with the training step.
        xyz = np.einsum("ni,ij->nj", patch.xyz - centre, matrix)
        xyz += voxel_size * (rng.normal(0, self.jitter, xyz.shape) + rng.uniform(0, 64, 3))
        drifts = np.repeat([f.knee is not None for f in features], [f.width for f in features])
        offsets = (rng.normal(0, self.shift, len(drifts)) * drifts).astype(np.float32)
        feats = patch.feats + offsets
        turn_normals(feats, features, matrix)
        return replace(patch, xyz=xyz, feats=feats)
