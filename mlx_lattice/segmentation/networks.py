"""The sizes of network that training offers."""

from typing import Any

import mlx.core as mx
import mlx.nn

from mlx_lattice import backend, nn, ops
from mlx_lattice.core import SparseTensor
from mlx_lattice.models import MinkUNet

_SHALLOW = {"layers": 1, "stem_channels": 16, "stem_kernel_size": 3}
_SIZES: dict[str, dict[str, Any]] = {
    "tiny": {**_SHALLOW, "planes": (16, 32, 32, 16)},
    "small": {**_SHALLOW, "planes": (32, 32, 64, 32, 32, 16)},
    "medium": {"layers": 1, "planes": (32, 64, 96, 128, 96, 64, 48, 32)},
    "large": {},
}
MODEL_SIZES = tuple(_SIZES)
_POINT_CHANNELS = 24


class PointUNet(MinkUNet):
    """A U-Net that can also tell the points of one voxel apart.

    Calling it gives the scores of voxels. :meth:`point_scores` corrects those for each point, by a
    small perceptron that sees the point's own features beside those of its voxel.

    Args:
        in_channels: The number of features of a voxel, and of a point.
        num_classes: The number of scores.
        point_channels: The width of the perceptron.
        **options: Other arguments of `MinkUNet`.
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        point_channels: int = _POINT_CHANNELS,
        **options: Any,
    ) -> None:
        super().__init__(in_channels, num_classes, **options)
        self.point_channels = point_channels
        self.voxel_input = nn.Linear(self.head.weight.shape[1], point_channels)
        self.point_input = nn.Linear(in_channels, point_channels, bias=False)
        self.point_head = nn.Linear(point_channels, num_classes, bias=False)

    @property
    def config(self) -> dict[str, Any]:
        """JSON-ready arguments from which ``PointUNet(**config)`` builds this architecture."""
        return super().config | {"point_channels": self.point_channels}

    def voxel_parts(self, x: SparseTensor) -> tuple[SparseTensor, SparseTensor]:
        """Each voxel's scores, and what it tells the perceptron."""
        features = self.features(x)
        return self.head(features), self.voxel_input(features)

    def point_scores(self, scores: Any, context: Any, feats: Any) -> Any:
        """The ``(P, classes)`` scores of points. All are arrays, or all are sparse tensors.

        Args:
            scores: For each point, its voxel's row of the first of :meth:`voxel_parts`.
            context: Likewise of the second.
            feats: The points' own ``(P, in_channels)`` features.
        """
        mixed = context + self.point_input(feats)
        # On a CPU, MLX's own relu would start a C++ compiler at its first call.
        hidden = ops.relu(mixed) if isinstance(mixed, SparseTensor) else mx.maximum(mixed, 0)
        return scores + self.point_head(hidden)


def voxel_parts(network: mlx.nn.Module, x: SparseTensor) -> tuple[mx.array, ...]:
    """Run any network on voxels: their scores, and what else :func:`point_scores` needs."""
    parts = network.voxel_parts(x) if isinstance(network, PointUNet) else (network(x),)
    return tuple(part.feats for part in parts)


def point_scores(
    network: mlx.nn.Module, parts: tuple[mx.array, ...], voxel_of: mx.array, feats: mx.array
) -> mx.array:
    """The scores of points, from their features and the rows of their voxels in ``parts``."""
    rows = backend.segments_from_table(voxel_of, len(parts[0]))
    scores, *context = (backend.gather_rows(part, rows) for part in parts)
    return network.point_scores(scores, *context, feats) if context else scores


def build_network(size: str, in_channels: int, num_classes: int) -> PointUNet:
    """Build an untrained U-Net of one of the sizes that ``train`` offers.

    Args:
        size: ``tiny``, ``small``, ``medium`` or ``large``, which is MinkUNet18.
        in_channels: The total width of the features.
        num_classes: The number of output channels.
    """
    if size not in _SIZES:
        raise ValueError(f"size is {size!r}; use one of {', '.join(MODEL_SIZES)}.")
    return PointUNet(in_channels, num_classes, **_SIZES[size])


def with_new_head(network: MinkUNet, num_classes: int) -> MinkUNet:
    """A network that shares every layer of this one but those that give the scores."""
    fresh = type(network)(**{**network.config, "num_classes": num_classes})
    shared = {k: v for k, v in network.children().items() if not k.endswith("head")}
    fresh.update_modules(shared)
    return fresh
