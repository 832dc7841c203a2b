"""Normalisation: over the batch, over each batch item, and over each row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.backend import Epilogue
from mlx_lattice.backend.primitives.autodiff import Operands, differentiable
from mlx_lattice.backend.primitives.channels import widened
from mlx_lattice.core.tensor import SparseTensor, layout_of, map_feats, result_of, step_of
from mlx_lattice.engine.checks import require_batch_fits, require_eps, require_float, require_matrix
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.fusion import Known, Normalization, Scaling, Step
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.products import channel_vector

__all__ = [
    "batch_norm",
    "batch_norm_features",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "layer_norm_features",
    "rms_norm",
    "rms_norm_features",
]


class Statistics(NamedTuple):
    """The mean and biased variance of each channel, over ``count`` rows."""

    mean: mx.array
    variance: mx.array
    count: int | mx.array  # type: ignore[assignment]


def _wide_vectors(x: Any, **vectors: mx.array | None) -> list[Any]:
    require_float(x)
    wide = backend.accumulator(x.dtype)
    return [channel_vector(vector, x.shape[1], name, wide) for name, vector in vectors.items()]


def _epilogue_vectors(x: Any, **vectors: mx.array | None) -> list[Any]:
    """As `_wide_vectors`, but those of the features' dtype stay so: an epilogue widens them."""
    require_float(x)
    dtype, shape, checked = x.dtype, x.shape[1:], []
    for name, vector in vectors.items():
        if not (isinstance(vector, mx.array) and vector.shape == shape and vector.dtype == dtype):
            vector = channel_vector(vector, shape[0], name, backend.accumulator(dtype))
        checked.append(vector)
    return checked


def _scaling(source: Step, weight: Any, bias: Any, mean: Any, var: Any, eps: Any) -> Step:
    if isinstance(eps, mx.array):
        var, eps = var.astype(backend.accumulator(source.dtype)) + eps, 0
    return Scaling(source, (weight, bias, mean, var), float(eps))


def _local_statistics(values: mx.array, geometry: Geometry) -> Statistics:
    """Differentiable statistics of the active rows; ``values`` is zero in the padding."""
    count = geometry.count
    if count is None or geometry.size is not None:
        active = values[: geometry.size] if geometry.is_padded else values
        return Statistics(*backend.channel_moments(active), active.shape[0])
    rows = mx.maximum(count, 1)
    mean = backend.channel_sums(values)[0] / rows
    centered = geometry.cleared(values - mean)
    return Statistics(mean, backend.channel_sums(mx.square(centered))[0] / rows, count)


def _sum_across(values: mx.array, group: Any) -> mx.array:
    """``all_sum`` whose gradient is summed too; MLX's own passes it through unchanged."""

    def forward(_: None, operands: Operands) -> Sequence[mx.array]:
        total = mx.distributed.all_sum(operands[0], group=group, stream=mx.cpu)
        # Ranks with other row counts have other graphs, which MLX may order differently.
        # Starting each exchange at once keeps them in program order.
        backend.settle(total)
        return [total]

    return differentiable(
        forward,
        (values,),
        vjp=lambda _, __, cotangents, ___: [_sum_across(cotangents[0], group)],
        jvp=lambda _, __, tangents: [_sum_across(tangents[0], group)],
    )[0]


def _joined_statistics(local: Statistics, group: Any) -> Statistics:
    """The statistics of all ranks' rows together, by one exchange."""
    count = mx.ones_like(local.mean) * local.count
    own = (mx.arange(group.size()) == group.rank())[:, None]
    mine = mx.stack([count, local.mean, local.variance])[:, None] * own
    counts, means, variances = _sum_across(mine, group)
    total = counts.sum(axis=0)
    shares = mx.stop_gradient(counts / mx.maximum(total, 1))
    mean = (shares * means).sum(axis=0)
    return Statistics(mean, (shares * (variances + mx.square(means - mean))).sum(axis=0), total[:1])


@interceptable
def normalize_batch(
    x: SparseTensor, weight: mx.array | None, bias: mx.array | None, eps: float, group: Any = None
) -> tuple[SparseTensor, Statistics]:
    """Normalise by the batch's own statistics, over all ranks of ``group``, and return them."""
    layout = layout_of(x)
    require_eps(eps)
    weight, bias = _wide_vectors(x, weight=weight, bias=bias)
    values = step_of(x).value()
    statistics = _local_statistics(values, layout.geometry)
    is_shared = group is not None and group.size() > 1
    if is_shared:
        statistics = _joined_statistics(statistics, group)
    mean, variance, count = statistics
    if is_shared or layout.geometry.is_padded:
        step = _scaling(Known(values), weight, bias, mean, variance, eps)
    else:
        step = Normalization(values, (mean, variance), eps, Epilogue(weight, bias))
    return result_of(layout, step), Statistics(
        mx.stop_gradient(mean), mx.stop_gradient(variance), count
    )


@interceptable
def batch_norm(
    x: SparseTensor,
    *,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    mean: mx.array | None = None,
    var: mx.array | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise each channel over the batch: ``(v − mean) / sqrt(var + eps) · weight + bias``.

    Args:
        x: A sparse tensor with ``C`` channels.
        weight: A ``(C,)`` scale for the result, or None.
        bias: A ``(C,)`` shift for the result, or None.
        mean: ``(C,)`` means. The default is the mean over all voxels, padding excluded.
        var: ``(C,)`` variances. The default is the biased variance over the same voxels.
        eps: Added to the variance.
    """
    if mean is None and var is None:
        return normalize_batch(x, weight, bias, eps)[0]
    layout = layout_of(x)
    require_eps(eps)
    source = step_of(x)
    weight, bias, mean, var = _epilogue_vectors(
        source, weight=weight, bias=bias, mean=mean, var=var
    )
    if mean is None or var is None:
        own = _local_statistics(source.value(), layout.geometry)
        mean, var = own.mean if mean is None else mean, own.variance if var is None else var
    return result_of(layout, _scaling(source, weight, bias, mean, var, eps))


@interceptable
def batch_norm_features(
    x: mx.array,
    scale: mx.array,
    bias: mx.array,
    mean: mx.array,
    var: mx.array,
    *,
    eps: float = 1e-5,
) -> mx.array:
    """Normalise a plain array by given statistics: ``(x − mean) / sqrt(var + eps) · scale + bias``.

    Args:
        x: An ``(N, C)`` array.
        scale: A ``(C,)`` scale for the result.
        bias: A ``(C,)`` shift for the result.
        mean: ``(C,)`` means.
        var: ``(C,)`` variances.
        eps: Added to the variance.
    """
    require_matrix(x)
    require_eps(eps)
    scale, bias, mean, var = _epilogue_vectors(x, scale=scale, bias=bias, mean=mean, var=var)
    return _scaling(Known(x), scale, bias, mean, var, eps).value()


def _normalize_rows(x: mx.array, eps: float, *, centered: bool, **vectors: Any) -> mx.array:
    require_matrix(x)
    require_eps(eps)
    given = [channel_vector(vector, x.shape[1], name, x.dtype) for name, vector in vectors.items()]
    scale, bias = (widened(vector, x.dtype) for vector in (*given, None)[:2])
    # MLX sums the gradient of a parameter in the dtype of the features.
    is_mixed = any(v is not None and v.dtype != x.dtype for v in vectors.values())
    dtype = backend.accumulator(x.dtype) if is_mixed else x.dtype

    def by_mlx(values: mx.array, *wide: mx.array | None) -> mx.array:
        gain, shift = (None if v is None else v.astype(dtype) for v in wide)
        if centered:
            return mx.fast.layer_norm(values.astype(dtype), gain, shift, eps).astype(values.dtype)
        return mx.fast.rms_norm(values.astype(dtype), gain, eps).astype(values.dtype)

    if x.dtype != mx.float64 and x.size:
        return backend.by_shortcut("row_norm", by_mlx, (x, scale, bias), eps, centered)
    # MLX's fused norms work in float32.
    moved = x - x.mean(axis=1, keepdims=True) if centered else x
    unit = moved * mx.rsqrt(mx.square(moved).mean(axis=1, keepdims=True) + eps)
    return backend.channel_affine(unit, Epilogue(scale, bias))


@interceptable
def layer_norm_features(
    x: mx.array, scale: mx.array | None, bias: mx.array | None, *, eps: float = 1e-5
) -> mx.array:
    """Normalise each row of a plain array to mean 0 and variance 1 over its channels.

    Args:
        x: An ``(N, C)`` array.
        scale: A ``(C,)`` scale for the result, or None.
        bias: A ``(C,)`` shift for the result, or None.
        eps: Added to the variance.
    """
    return _normalize_rows(x, eps, centered=True, scale=scale, bias=bias)


@interceptable
def rms_norm_features(x: mx.array, scale: mx.array | None, *, eps: float = 1e-5) -> mx.array:
    """Divide each row of a plain array by the root mean square of its channels.

    Args:
        x: An ``(N, C)`` array.
        scale: A ``(C,)`` scale for the result, or None.
        eps: Added to the mean square.
    """
    return _normalize_rows(x, eps, centered=False, scale=scale)


@interceptable
def layer_norm(
    x: SparseTensor,
    *,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise each voxel to mean 0 and variance 1 over its channels.

    Args:
        x: A sparse tensor with ``C`` channels.
        weight: A ``(C,)`` scale for the result, or None.
        bias: A ``(C,)`` shift for the result, or None.
        eps: Added to the variance.
    """
    return map_feats(x, lambda v: _normalize_rows(v, eps, centered=True, weight=weight, bias=bias))


def layer_norm_either(x: Any, weight: mx.array | None, bias: mx.array | None, eps: float) -> Any:
    """The layer norm of a tensor or of a plain array, as modules take both."""
    if isinstance(x, mx.array):
        return layer_norm_features(x, weight, bias, eps=eps)
    return layer_norm(x, weight=weight, bias=bias, eps=eps)


@interceptable
def rms_norm(x: SparseTensor, *, weight: mx.array | None = None, eps: float = 1e-5) -> SparseTensor:
    """Divide each voxel's features by their root mean square.

    Args:
        x: A sparse tensor with ``C`` channels.
        weight: A ``(C,)`` scale for the result, or None.
        eps: Added to the mean square.
    """
    return map_feats(x, lambda v: _normalize_rows(v, eps, centered=False, weight=weight))


@interceptable
def group_norm(
    x: SparseTensor,
    num_groups: int,
    *,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise each group of consecutive channels, over all the voxels of each batch item.

    Args:
        x: A sparse tensor with ``C`` channels.
        num_groups: The number of groups. It must divide ``C``.
        weight: A ``(C,)`` scale for the result, or None.
        bias: A ``(C,)`` shift for the result, or None.
        eps: Added to the variance.
    """
    layout = layout_of(x)
    require_eps(eps)
    weight, bias = _wide_vectors(x, weight=weight, bias=bias)
    if not isinstance(num_groups, int) or num_groups < 1 or x.channels % num_groups:
        raise ValueError(f"num_groups is {num_groups!r}; it must divide the {x.channels} channels.")
    require_batch_fits(layout.batch_size, 64 + 16 * x.channels)
    layout.geometry.require_within_batch(layout.batch_size)
    items = layout.geometry.batch_segments(layout.batch_size)
    grouped = (items.n_out, num_groups, x.channels // num_groups)

    def group_means(values: mx.array) -> mx.array:
        means = backend.segment_reduce(values, items, "mean").reshape(grouped)
        return mx.broadcast_to(means.mean(axis=2, keepdims=True), grouped).flatten(1)

    def normalize(feats: mx.array, scale: mx.array | None, shift: mx.array | None) -> mx.array:
        values, of_rows = feats.astype(backend.accumulator(feats.dtype)), backend.transposed(items)
        centered = values - backend.gather_rows(group_means(values), of_rows)
        scales = backend.gather_rows(mx.rsqrt(group_means(mx.square(centered)) + eps), of_rows)
        return backend.channel_affine(centered * scales, Epilogue(scale, shift)).astype(feats.dtype)

    if layout.geometry.is_padded or layout.geometry.traced:
        return map_feats(x, lambda feats: normalize(feats, weight, bias))
    options = (eps, num_groups, items.offsets, items.sources)
    return map_feats(
        x, lambda v: backend.by_shortcut("group_norm", normalize, (v, weight, bias), *options)
    )


def instance_norm(
    x: SparseTensor,
    *,
    weight: mx.array | None = None,
    bias: mx.array | None = None,
    eps: float = 1e-5,
) -> SparseTensor:
    """Normalise each channel over the voxels of each batch item.

    Args:
        x: A sparse tensor with ``C`` channels.
        weight: A ``(C,)`` scale for the result, or None.
        bias: A ``(C,)`` shift for the result, or None.
        eps: Added to the variance.
    """
    layout_of(x)
    return group_norm(x, x.channels, weight=weight, bias=bias, eps=eps)
