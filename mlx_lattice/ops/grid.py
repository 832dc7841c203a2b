"""Grid pooling and unpooling, as point transformers use them."""

from mlx_lattice import backend
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.checks import PerAxis, per_axis, require_float
from mlx_lattice.engine.hooks import interceptable
from mlx_lattice.engine.kernel import KernelSpec, window_of
from mlx_lattice.engine.output_rows import output_stride
from mlx_lattice.ops.pool import pool_window
from mlx_lattice.ops.segments import Reduce, reduce_segments

__all__ = ["grid_pool", "grid_unpool"]


@interceptable
def grid_pool(x: SparseTensor, stride: PerAxis = 2, *, reduce: Reduce = "max") -> SparseTensor:
    """Merge the voxels that have the same ``floor(coords / stride)``.

    Unlike the windows of `pool_nd`, the cells of an odd stride are not centred, so every voxel
    counts in the cell that holds it.

    Args:
        x: A sparse tensor with float features.
        stride: The factor by which the resolution falls, as one int or one for each axis.
        reduce: ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``. Ties share the gradient.

    Returns:
        A tensor with the channels of ``x`` and stride ``x.stride · stride``.
    """
    layout = layout_of(x)
    require_float(x)
    spec = KernelSpec(per_axis(stride, x.ndim, name="stride", minimum=1), stride, ndim=x.ndim)
    fine, cell = layout.geometry, output_stride(layout.stride, spec, "forward")
    coarse = layout.derived(fine.coarsened(spec.stride), cell, strided=True)
    # A transposed kernel's window starts at its cell's corner, whatever its size.
    links = fine.map_to(coarse.geometry, window_of(spec, transposed=True))
    return wrap(coarse, reduce_segments(x.feats, backend.segments_from_map(links), reduce))


def grid_unpool(x: SparseTensor, target: SparseTensor) -> SparseTensor:
    """Give each voxel of a finer tensor the features of the cell that holds it, or else zeros.

    Args:
        x: A sparse tensor with float features, such as `grid_pool` returns.
        target: A tensor whose stride divides that of ``x``. Its features are not read.

    Returns:
        A tensor with the channels of ``x``, on the coordinates of ``target``.
    """
    coarse, fine = layout_of(x), layout_of(target, "target")
    coarse.geometry.require_ndim(fine.geometry, "x", "target")
    ratios, rests = zip(*map(divmod, coarse.stride, fine.stride), strict=True)
    if any(rests):
        raise ValueError(
            f"target has stride {fine.stride}, which must divide the stride of x, {coarse.stride}; "
            f"pass the tensor that was pooled."
        )
    return pool_window(x, "sum", KernelSpec(ratios, ratios, ndim=x.ndim), "transposed", target)
