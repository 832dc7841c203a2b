"""The loss and its gradients, on one process or many, in any precision."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

from mlx_lattice.segmentation.distributed import Group, rank_and_size, sum_over
from mlx_lattice.segmentation.networks import PointUNet, point_scores, voxel_parts
from mlx_lattice.segmentation.training.batches import Batch

# The share of the loss that keeps the voxels' own scores useful, where points have theirs.
_VOXEL_LOSS = 0.2


class StepResult(NamedTuple):
    """What one batch gives, the same on every process.

    Attributes:
        loss: The weighted mean cross-entropy of the labelled points.
        accuracy: The share of them that are right.
        gradients: Of the loss, in the shape of the network's trainable parameters.
        norm: Their joint Euclidean norm; not finite if float16 overflowed.
    """

    loss: float
    accuracy: float
    gradients: dict[str, Any]
    norm: float


def loss_and_gradients(
    network: nn.Module,
    batch: Batch,
    *,
    weights: np.ndarray | None = None,
    dtype: mx.Dtype = mx.float32,
    loss_scale: float = 1.0,
    group: Group = None,
) -> StepResult:
    """Run a batch forward and backward.

    With a ``group``, and ``SyncBatchNorm`` in the network, the result is that of one process on
    all the batches joined, whatever their sizes. A batch may be empty.

    Args:
        network: Maps a sparse tensor to one with a channel for each class. A `PointUNet` is
            also trained on the batch's points.
        batch: This process's batch.
        weights: One for each class.
        dtype: Of the activations. Parameters, gradients and the loss stay float32.
        loss_scale: Multiplies the loss and divides the gradients, to keep float16 from underflow.
        group: The processes to average over. All of them must make this call.
    """
    points = batch.points if isinstance(network, PointUNet) else None
    counts = batch.targets if points is None else points.targets
    x, size = batch.tensor(dtype), rank_and_size(group)[1]
    voxel_shares = _shares(batch.targets, weights, group)
    point_shares = points and _shares(points.targets, weights, group)

    def scaled_loss() -> tuple[mx.array, mx.array, mx.array]:
        parts = voxel_parts(network, x)
        logits = parts[0].astype(mx.float32)
        loss = _cross_entropy(logits, voxel_shares)
        if points:
            feats = mx.array(points.feats).astype(dtype)
            logits = point_scores(network, parts, mx.array(points.voxels), feats).astype(mx.float32)
            loss = _VOXEL_LOSS * loss + (1 - _VOXEL_LOSS) * _cross_entropy(logits, point_shares)
        # Each process holds its part of a sum, and the gradients are averaged below.
        return loss * (loss_scale * size), loss, logits

    (_, loss, logits), gradients = nn.value_and_grad(network, scaled_loss)()
    # Finish the norms' exchanges before starting others, so that all processes keep one order.
    mx.eval(loss, logits, gradients, network.state)
    if size > 1:
        stream = mx.default_stream(mx.Device(mx.cpu))
        gradients = nn.average_gradients(gradients, group, communication_stream=stream)
    if loss_scale != 1:
        gradients = tree_map(lambda gradient: gradient / loss_scale, gradients)
    squares = [mx.square(gradient).sum() for gradient in dict(tree_flatten(gradients)).values()]
    norm = mx.sqrt(mx.stack(squares).sum())
    mx.eval(gradients, norm)
    predicted = np.asarray(logits).argmax(axis=1)
    right = counts[np.arange(len(predicted)), predicted].sum()
    totals = np.array([loss.item(), right, counts.sum()], np.float32)
    total_loss, right, scored = sum_over(totals, group)
    return StepResult(float(total_loss), float(right / (scored or 1)), gradients, float(norm))


def _shares(counts: np.ndarray, weights: np.ndarray | None, group: Group) -> mx.array:
    """What each row and class contributes to the mean over all processes."""
    weighted = counts if weights is None else counts * weights
    return mx.array(weighted / (sum_over(np.array([weighted.sum()], np.float32), group)[0] or 1))


def _cross_entropy(logits: mx.array, shares: Any) -> mx.array:
    # Written out, since mx.logsumexp refuses an empty batch.
    shifted = logits - mx.stop_gradient(logits.max(axis=1, keepdims=True))
    return (shares * (mx.exp(shifted).sum(axis=1, keepdims=True).log() - shifted)).sum()


@dataclass
class LossScale:
    """Dynamic loss scaling: as large a factor as float16 gradients can take.

    Attributes:
        value: The factor for the next step.
        steady: Steps since it last changed.
    """

    value: float = 2.0**14
    steady: int = 0

    def update(self, norm: float) -> bool:
        """Adapt to a step's gradient norm, and say whether that step may be applied."""
        is_finite = bool(np.isfinite(norm))
        self.steady += 1
        if not is_finite or self.steady == 200:
            self.value, self.steady = self.value * (2 if is_finite else 0.5), 0
        return is_finite
