"""Activations and dropout."""

import math
from typing import Any, Literal, get_args

import mlx.core as mx

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, map_feats, result_of, step_of
from mlx_lattice.engine.checks import (
    FLOATS,
    require_array,
    require_choice,
    require_float,
    require_probability,
)
from mlx_lattice.engine.fusion import Activate
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.replay import require_replay

__all__ = [
    "activation",
    "drop_path",
    "dropout",
    "gelu",
    "leaky_relu",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
]


Kind = Literal["relu", "sigmoid", "gelu", "silu", "leaky_relu", "tanh", "softplus"]
Approximation = Literal["none", "precise", "tanh", "fast"]

_GELU_CURVES = {
    "none": ("gelu", 0.0),
    "precise": ("gelu", 0.0),
    "tanh": ("gelu_tanh", 0.0),
    "fast": ("gated", 1.702),
}


def _gelu(v: mx.array, approximate: Approximation) -> mx.array:
    require_choice(approximate, get_args(Approximation), "approximate")
    if approximate == "fast":
        return v * mx.sigmoid(1.702 * v)
    if approximate == "tanh":
        return v / 2 * (1 + mx.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))
    return v / 2 * (1 + mx.erf(v / math.sqrt(2)))


def _softplus(v: mx.array, beta: float, threshold: float) -> mx.array:
    if not beta > 0:
        raise ValueError(f"beta is {beta!r}; it must be positive.")
    return mx.where(beta * v > threshold, v, mx.logaddexp(beta * v, 0) / beta)


@interceptable
def activation(
    x: mx.array,
    *,
    kind: Kind,
    approximate: Approximation = "none",
    alpha: float = 0.01,
    beta: float = 1.0,
    threshold: float = 20.0,
) -> mx.array:
    """Apply an activation to a plain array. Half precision is computed in float32 and rounded once.

    Args:
        x: An array of any shape.
        kind: ``"relu"``, ``"sigmoid"``, ``"gelu"``, ``"silu"``, ``"leaky_relu"``, ``"tanh"`` or
            ``"softplus"``.
        approximate: The form of `gelu`.
        alpha: The slope of `leaky_relu` below 0.
        beta: The sharpness of `softplus`.
        threshold: Where `softplus` becomes linear.
    """
    require_array(x, "x")
    require_choice(kind, get_args(Kind), "kind")
    is_float = x.dtype in FLOATS
    if is_float and x.ndim == 2 and (kind == "relu" or kind == "silu"):
        return backend.channel_affine(x, backend.Epilogue(activation=kind))
    if kind == "relu":
        return mx.maximum(x, 0)

    def composed(values: mx.array) -> mx.array:
        v = values.astype(backend.accumulator(values.dtype))
        result = {
            "sigmoid": lambda: mx.sigmoid(v),
            "tanh": lambda: mx.tanh(v),
            "silu": lambda: v * mx.sigmoid(v),
            "leaky_relu": lambda: mx.where(v >= 0, v, alpha * v),
            "gelu": lambda: _gelu(v, approximate),
            "softplus": lambda: _softplus(v, beta, threshold),
        }[kind]()
        return result.astype(values.dtype) if is_float else result

    curve: tuple[str, float] | None = None
    if kind == "gelu":
        curve = _GELU_CURVES.get(approximate)
    elif kind in ("sigmoid", "leaky_relu") and isinstance(alpha, int | float):
        curve = (kind, alpha)
    return composed(x) if curve is None else backend.by_shortcut("curve", composed, [x], *curve)


@interceptable
def activate(x: SparseTensor, *, kind: Kind, **options: Any) -> SparseTensor:
    """`activation` of a tensor's features."""
    layout = layout_of(x)
    if x.dtype in FLOATS and (kind == "relu" or kind == "silu"):
        return result_of(layout, Activate(step_of(x), kind))
    return map_feats(x, lambda feats: activation(feats, kind=kind, **options))


def activate_either(x: Any, kind: Kind, **options: Any) -> Any:
    """The activation of a tensor or of a plain array, as modules take both."""
    return (activation if isinstance(x, mx.array) else activate)(x, kind=kind, **options)


def relu(x: SparseTensor) -> SparseTensor:
    """Apply ``max(v, 0)`` to each feature ``v``.

    Args:
        x: A sparse tensor.
    """
    return activate(x, kind="relu")


def sigmoid(x: SparseTensor) -> SparseTensor:
    """Apply ``1 / (1 + exp(−v))`` to each feature ``v``.

    Args:
        x: A sparse tensor.
    """
    return activate(x, kind="sigmoid")


def tanh(x: SparseTensor) -> SparseTensor:
    """Apply ``tanh(v)`` to each feature ``v``.

    Args:
        x: A sparse tensor.
    """
    return activate(x, kind="tanh")


def silu(x: SparseTensor) -> SparseTensor:
    """Apply ``v · sigmoid(v)`` to each feature ``v``.

    Args:
        x: A sparse tensor.
    """
    return activate(x, kind="silu")


def gelu(x: SparseTensor, *, approximate: Approximation = "none") -> SparseTensor:
    """Apply ``v · Φ(v)`` to each feature ``v``, where ``Φ`` is the standard normal CDF.

    Args:
        x: A sparse tensor.
        approximate: ``"none"`` and ``"precise"`` are exact. ``"tanh"`` is the tanh form, and
            ``"fast"`` is ``v · sigmoid(1.702·v)``.
    """
    return activate(x, kind="gelu", approximate=approximate)


def leaky_relu(x: SparseTensor, *, negative_slope: float = 0.01) -> SparseTensor:
    """Multiply the negative features by a slope, and keep the others.

    Args:
        x: A sparse tensor.
        negative_slope: The slope below 0.
    """
    return activate(x, kind="leaky_relu", alpha=negative_slope)


def softplus(x: SparseTensor, *, beta: float = 1.0, threshold: float = 20.0) -> SparseTensor:
    """Apply ``log(1 + exp(beta · v)) / beta`` to each feature ``v``.

    Args:
        x: A sparse tensor.
        beta: The sharpness of the bend. It must be positive.
        threshold: Where ``beta · v`` exceeds this, the result is ``v`` itself.
    """
    return activate(x, kind="softplus", beta=beta, threshold=threshold)


def dropout(x: SparseTensor, *, p: float = 0.5, training: bool = True) -> SparseTensor:
    """Zero features at random, by MLX's global random state, and scale the rest by ``1 / (1 − p)``.

    Args:
        x: A sparse tensor.
        p: The probability of zeroing each element, at least 0 and below 1.
        training: If false, ``x`` is returned as it is.
    """
    layout_of(x)
    require_probability(p, "p")
    return random_dropout(x, p) if training and p else x


@interceptable
def random_dropout(x: SparseTensor, p: float) -> SparseTensor:
    require_replay("Dropout")
    return map_feats(
        x, lambda v: mx.where(mx.random.bernoulli(1 - p, v.shape), v * (1 / (1 - p)), 0)
    )


def drop_path(
    x: SparseTensor, *, p: float = 0.0, training: bool = True, per_item: bool = False
) -> SparseTensor:
    """Zero whole voxels at random, and scale the rest by ``1 / (1 − p)``.

    Applied to a residual branch, this is stochastic depth. It uses MLX's global random state.

    Args:
        x: A sparse tensor.
        p: The probability of zeroing, at least 0 and below 1.
        training: If false, ``x`` is returned as it is.
        per_item: Draw once for each batch item. The default draws for each voxel, as timm's
            ``DropPath`` does on the features of Point Transformer V3.
    """
    layout_of(x)
    require_probability(p, "p")
    return random_drop_path(x, p, per_item) if training and p else x


@interceptable
def random_drop_path(x: SparseTensor, p: float, per_item: bool) -> SparseTensor:
    require_replay("DropPath")
    require_float(x)
    geometry, count = layout_of(x).geometry, x.batch_size if per_item else x.capacity
    kept = mx.random.bernoulli(1 - p, (count,))
    if per_item:
        geometry.require_within_batch(count)
        kept = mx.pad(kept, (0, 1))[geometry.batch_keys(count)]
    # A weighted gather reads only the rows that are kept.
    rows = geometry.cleared(mx.where(kept, mx.arange(x.capacity), -1), -1)
    gather = backend.segments_from_table(rows, x.capacity, mx.full(rows.shape, 1 / (1 - p)))
    return map_feats(x, lambda feats: backend.gather_rows(feats, gather))
