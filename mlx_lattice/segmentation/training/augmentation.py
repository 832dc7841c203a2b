"""Random changes to training crops."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mlx_lattice.segmentation.data.features import Feature, channels_of, turn_normals
from mlx_lattice.segmentation.data.scene import Patch


@dataclass(frozen=True)
class Augmentation:
    """Random changes to a crop that leave its classes true. Normals move with the points.

    The attributes from ``untouched`` on change a *site*, the wider area from which crops are cut,
    whose heights are then measured again. They need a feature ``height`` that has a ``cell``.

    Attributes:
        rotate: Turn it by any angle about the vertical.
        flip: Mirror it half of the time.
        scale: Stretch each axis by up to this fraction.
        jitter: Move each point by noise of this deviation, in voxels.
        thin: Drop up to this fraction of the points.
        shift: Add one offset of this deviation to each compressed feature (height and
            intensity), whose level differs from scan to scan.
        drop: The chance that an optional feature is left out of a crop.
        untouched: The chance that a site is left as it is.
        slope: Tilt a site by up to this gradient, and add hills of about as much.
        terraces: The chance that a site gets terraces, cliffs, embankments and cuttings.
        reshape: The chance that whatever stands on a site gets another height and sloping tops.
        foliage: The chance that a site's crowns close up and hide what is below, as in summer.
        sparsest: Keep as little as this share of a site's points.
        strays: Add up to this share of stray points to a site, most of them below the ground.
    """

    rotate: bool = True
    flip: bool = True
    scale: float = 0.15
    jitter: float = 0.02
    thin: float = 0.3
    shift: float = 0.1
    drop: float = 0.25
    untouched: float = 0.2
    slope: float = 0.5
    terraces: float = 0.5
    reshape: float = 0.5
    foliage: float = 0.4
    sparsest: float = 0.08
    strays: float = 0.004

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
        is_drifting = [f.ranked or (f.knee is not None and not f.cell) for f in features]
        drifts = np.repeat(is_drifting, [f.width for f in features])
        offsets = (rng.normal(0, self.shift, len(drifts)) * drifts).astype(np.float32)
        feats = patch.feats + offsets
        turn_normals(feats, features, matrix)
        if any(feature.optional for feature in features):
            self._drop_features(feats, features, rng)
        return replace(patch, xyz=xyz, feats=feats)

    def _drop_features(
        self, feats: np.ndarray, features: Sequence[Feature], rng: np.random.Generator
    ) -> None:
        is_bare, has_no_returns = rng.random(2) < self.drop
        for feature, channels in zip(features, channels_of(features), strict=True):
            is_dropped = has_no_returns if "return" in feature.name else rng.random() < self.drop
            if feature.optional and (is_bare or is_dropped):
                feats[:, channels] = 0
