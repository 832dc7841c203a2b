"""The loss of class scores."""

from typing import Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of
from mlx_lattice.engine.checks import first_true, require_array, require_choice, require_float
from mlx_lattice.engine.products import channel_vector

__all__ = ["cross_entropy"]

Reduction = Literal["mean", "sum", "none"]


def _row_losses(logits: mx.array, targets: mx.array) -> mx.array:
    """``(N, 1)``, from ``(N, C)`` shares or ``(N, 1)`` labels, of which −1 adds nothing."""
    wide = backend.accumulator(logits.dtype)
    if targets.dtype == mx.int32:
        targets = mx.stop_gradient((targets == mx.arange(logits.shape[1])).astype(wide))
    # What has no share adds nothing, even if its logit is not finite.
    is_safe = mx.logical_or(targets.any(axis=1), mx.isfinite(logits).all(axis=1))
    logits = backend.mask_rows(logits, is_safe)
    shifted = logits.astype(wide) - mx.stop_gradient(logits.max(axis=1, keepdims=True))
    surprises = mx.exp(shifted).sum(axis=1, keepdims=True).log() - shifted
    surprises = mx.where(mx.logical_and(targets == 0, mx.isinf(surprises)), 0, surprises)
    return (targets * surprises).sum(axis=1, keepdims=True)


def _checked_labels(labels: mx.array, counted: mx.array, classes: int) -> mx.array:
    """As int32, with −1 in the rows that do not count."""
    is_wrong = mx.logical_and(counted, (labels < 0) | (labels >= classes))
    advice = (
        f"logits has {classes} classes, numbered from 0; correct it, or pass it as ignore_index."
    )
    row = first_true(is_wrong)
    if row is not None:
        raise ValueError(f"targets holds {labels[row].item()} in row {row}, but {advice}")
    checked = mx.where(counted, mx.clip(labels, 0, classes - 1), -1).astype(mx.int32)
    return backend.guarded(checked, is_wrong, f"targets holds a label that is no class: {advice}")


def _total(values: mx.array) -> mx.array:
    return backend.channel_sums(values)[0].sum()


def cross_entropy(
    logits: SparseTensor | mx.array,
    targets: mx.array,
    *,
    weight: mx.array | None = None,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> mx.array:
    """The cross-entropy of each row's softmax: ``−Σ weight · target · log(softmax(logits))``.

    On the CPU it is many times faster than ``mlx.nn.losses.cross_entropy``. Padding and ignored
    rows have no loss and no gradient, whatever their logits.

    Args:
        logits: A sparse tensor with a channel for each of ``C`` classes, or an ``(N, C)`` array.
        targets: ``(N,)`` integer labels, or ``(N, C)`` float probabilities or counts of points.
        weight: A ``(C,)`` weight for each class, or None.
        ignore_index: The label of rows that do not count, such as −1 or 255.
        reduction: ``"none"`` for each row's loss, ``"sum"``, or ``"mean"``, which divides the sum
            by that of ``weight · target``, and is 0 if nothing counts.

    Returns:
        A scalar, or ``(N,)`` values. They are float32 for logits of half precision too.
    """
    require_choice(reduction, get_args(Reduction), "reduction")
    require_array(targets, "targets")
    active = None
    if isinstance(logits, SparseTensor):
        active, logits = layout_of(logits).geometry.index.mask, logits.feats
    require_array(logits, "logits")
    require_float(logits, "logits")
    has_labels = mx.issubdtype(targets.dtype, mx.integer)
    expected = logits.shape[:1] if has_labels else logits.shape
    if logits.ndim != 2 or not logits.shape[1] or targets.shape != expected:
        raise ValueError(
            f"logits has shape {logits.shape} and targets is {targets.dtype} of shape "
            f"{targets.shape}; pass (N, C) logits with (N,) integer labels or (N, C) float shares."
        )
    (rows, classes), wide = logits.shape, backend.accumulator(logits.dtype)
    weight = channel_vector(weight, classes, "weight", wide)

    if has_labels:
        labels = targets if targets.dtype == mx.int32 else targets.astype(mx.int64)
        counted = mx.ones(rows, mx.bool_) if ignore_index is None else labels != ignore_index
        counted = counted if active is None else mx.logical_and(counted, active)
        labels = mx.stop_gradient(_checked_labels(labels, counted, classes))
        masses = (counted.astype(wide) if weight is None else weight[labels] * counted)[:, None]
        losses = masses * backend.by_shortcut(
            "cross_entropy", _row_losses, [logits, labels[:, None]]
        )
    else:
        if ignore_index is not None:
            raise ValueError("ignore_index needs integer labels; set a row's shares to 0 instead.")
        masses = targets.astype(wide) if weight is None else targets.astype(wide) * weight
        masses = masses if active is None else backend.mask_rows(masses, active)
        losses = backend.by_shortcut("cross_entropy", _row_losses, [logits, masses])

    if reduction == "none":
        return losses[:, 0]
    if reduction == "sum":
        return _total(losses)
    mass = _total(masses)
    return _total(losses) / mx.where(mass == 0, 1, mass)
