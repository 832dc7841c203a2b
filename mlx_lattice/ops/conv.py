"""Sparse convolutions. The ``_nd`` forms take any number of spatial axes."""

from typing import Any

import mlx.core as mx

from mlx_lattice.core.quantized import AnyWeight, taps_of
from mlx_lattice.core.tensor import SparseTensor, Target, layout_of, result_of, rows_of, step_of
from mlx_lattice.engine.checks import PerAxis, require_eps, require_float
from mlx_lattice.engine.fusion import Known, Product, Step
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.kernel import Family, KernelSpec, Region, make_spec
from mlx_lattice.engine.output_rows import link, output_stride
from mlx_lattice.engine.products import channel_vector, check_weight, grouped, normalized

__all__ = [
    "conv3d",
    "conv_nd",
    "conv_transpose3d",
    "conv_transpose_nd",
    "generative_conv_transpose3d",
    "generative_conv_transpose_nd",
    "normalized_conv_transpose3d",
    "normalized_generative_conv_transpose3d",
    "normalized_subm_conv3d",
    "subm_conv3d",
    "subm_conv_nd",
]


@interceptable
def convolve(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    family: Family,
    *,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    eps: float | None = None,
) -> SparseTensor:
    """The one convolution that every function and module calls; ``eps`` normalises it."""
    layout = layout_of(x)
    output_stride(layout.stride, spec, family)
    source = step_of(x)
    require_float(source)
    taps = taps_of(weight, spec)
    check_weight(taps, spec, source.shape[1], groups)
    bias = channel_vector(bias, taps.shape[0], "bias", source.dtype)
    if eps is not None:
        require_eps(eps)
    if spec.is_pointwise and coordinates is None and family in ("forward", "submanifold"):
        layout.geometry.require_distinct()
        result, kernel_map, eps = layout, None, None
    else:
        result, kernel_map = link(layout, spec, family, rows_of(coordinates), expand=expand)
    step: Step
    if eps is not None:
        step = Known(normalized(source.value(), taps, kernel_map, bias, groups, eps))
    elif groups > 1:
        step = Known(grouped(source.value(), taps, kernel_map, bias, groups))
    else:
        step = Product(source, taps, kernel_map, bias)
    return result_of(result, step)


def _convolve(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None,
    spec: KernelSpec,
    family: Family,
    **options: Any,
) -> SparseTensor:
    layout = layout_of(x)
    if isinstance(weight, mx.array) and weight.dtype != x.dtype:
        # A kernel that does not suit the tensor is the first thing to hear of.
        output_stride(layout.stride, spec, family)
        raise ValueError(
            f"weight has dtype {weight.dtype} and the features have {x.dtype}; they must match. "
            f"Cast one, or use a module, which casts its parameters."
        )
    return convolve(x, weight, bias, spec, family, **options)


def conv_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Convolve: tap ``t`` of output ``o`` reads input ``o·stride + (t − c)·dilation − padding``.

    ``c`` centres an odd axis and is 0 on an even one. The result has a new key and the stride
    ``x.stride · stride``, unless the kernel is pointwise, which keeps the identity.

    Args:
        x: The input, with ``C_in`` channels and ``D`` spatial axes.
        weight: ``(C_out, k₁, …, k_D, C_in / groups)``, or ``(K, C_in / groups, C_out)``, or a
            `QuantizedWeight`. A cross or custom region takes the second, and a 1-D cube the first.
            A float weight must have the features' dtype.
        bias: ``(C_out,)``.
        kernel_size: Taps per axis; never inferred from the weight.
        stride: Input cells per output cell.
        padding: Shifts the window, on top of centring. It adds and removes no rows.
        dilation: Cells between taps.
        coordinates: The whole output support, in the output's cells and in its own order.
        expand: Give an output to every cell whose window holds an input, rather than only to the
            cells ``floor(i / stride)``.
        groups: Convolve this many groups of channels apart; ``C_in`` makes it depthwise.
        region: Which taps the kernel has; see `KernelSpec`.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, layout_of(x).ndim, region)
    return _convolve(
        x, weight, bias, spec, "forward", coordinates=coordinates, expand=expand, groups=groups
    )


def subm_conv_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """`conv_nd` onto the input's own rows and identity. Sizes must be odd."""
    spec = make_spec(kernel_size, 1, 0, dilation, layout_of(x).ndim, region)
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups)


def conv_transpose_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """Upsample: input ``i`` adds to output ``i·stride + t·dilation − padding``, never centred.

    If ``x`` came from a convolution or pool of this stride, the result returns to that operation's
    input, with its rows and identity, and reuses its relation. Otherwise, or with ``expand``, it
    has every cell that is reached. ``stride`` must divide ``x.stride``. See `conv_nd` for the rest.
    """
    spec = make_spec(kernel_size, stride, padding, dilation, layout_of(x).ndim, region)
    return _convolve(
        x, weight, bias, spec, "transposed", coordinates=coordinates, expand=expand, groups=groups
    )


def generative_conv_transpose_nd(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    coordinates: Target | None = None,
    groups: int = 1,
    region: Region = "cube",
) -> SparseTensor:
    """`conv_transpose_nd` that always creates every cell that it reaches, in first-seen order."""
    spec = make_spec(kernel_size, stride, 0, 1, layout_of(x).ndim, region)
    return _convolve(x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups)


def conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """`conv_nd` in three dimensions."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return _convolve(
        x, weight, bias, spec, "forward", coordinates=coordinates, expand=expand, groups=groups
    )


def subm_conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> SparseTensor:
    """`subm_conv_nd` in three dimensions."""
    spec = make_spec(kernel_size, 1, 0, dilation, 3, "cube")
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups)


def conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """`conv_transpose_nd` in three dimensions."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return _convolve(
        x, weight, bias, spec, "transposed", coordinates=coordinates, expand=expand, groups=groups
    )


def generative_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """`generative_conv_transpose_nd` in three dimensions."""
    spec = make_spec(kernel_size, stride, 0, 1, 3, "cube")
    return _convolve(x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups)


def normalized_subm_conv3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 3,
    dilation: PerAxis = 1,
    eps: float = 1e-08,
    groups: int = 1,
) -> SparseTensor:
    """`subm_conv3d`, divided before the bias by the norm of the weights that each output used.

    The divisor is ``sqrt(Σ W² + eps)``, over the taps that found a row and over the input channels.
    A pointwise kernel is not normalised.
    """
    spec = make_spec(kernel_size, 1, 0, dilation, 3, "cube")
    return _convolve(x, weight, bias, spec, "submanifold", groups=groups, eps=eps)


def normalized_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    eps: float = 1e-08,
    coordinates: Target | None = None,
    expand: bool = False,
    groups: int = 1,
) -> SparseTensor:
    """`conv_transpose3d`, normalised as in `normalized_subm_conv3d` for every kernel size."""
    spec = make_spec(kernel_size, stride, padding, dilation, 3, "cube")
    return _convolve(
        x,
        weight,
        bias,
        spec,
        "transposed",
        coordinates=coordinates,
        expand=expand,
        groups=groups,
        eps=eps,
    )


def normalized_generative_conv_transpose3d(
    x: SparseTensor,
    weight: AnyWeight,
    bias: mx.array | None = None,
    *,
    kernel_size: PerAxis = 2,
    stride: PerAxis = 2,
    eps: float = 1e-08,
    coordinates: Target | None = None,
    groups: int = 1,
) -> SparseTensor:
    """`generative_conv_transpose3d`, normalised as in `normalized_conv_transpose3d`."""
    spec = make_spec(kernel_size, stride, 0, 1, 3, "cube")
    return _convolve(
        x, weight, bias, spec, "generative", coordinates=coordinates, groups=groups, eps=eps
    )
