"""Choosing a layer's output rows the way the other libraries do."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice.core.coords.manager import CoordinateManager
from mlx_lattice.core.tensor import SparseTensor, layout_of, wrap
from mlx_lattice.engine.coordinate_set import Geometry
from mlx_lattice.engine.kernel import Family, KernelSpec, window_of
from mlx_lattice.engine.layout import Layout, layout_for
from mlx_lattice.engine.output_rows import output_stride

# spconv and TorchSparse have no managers. Under this one, which keeps nothing alive, a tensor that
# is rebuilt from another's coordinates finds that one's relations.
SHARED_MANAGER = CoordinateManager()

Box = tuple[tuple[int, ...], tuple[int, ...]]
"""The lowest and the highest cell, both included."""


def restrided(x: SparseTensor, stride: tuple[int, ...]) -> SparseTensor:
    """The same cells under another stride."""
    layout = layout_of(x)
    if layout.stride == stride:
        return x
    identity = layout.identity.derived(layout.geometry, stride)
    return wrap(layout_for(identity, layout.declared_batch_size), x.feats)


def host_cells(geometry: Geometry) -> np.ndarray:
    if geometry.traced:
        raise ValueError(
            "This layer needs the values of the coordinates, which mx.compile is tracing; build "
            "the tensor outside the compiled function."
        )
    return np.asarray(geometry.rows)[: geometry.size]


def _extent(geometry: Geometry) -> Box:
    columns = host_cells(geometry).T
    if not columns.size:
        return (0,) * len(columns), (-1,) * len(columns)
    return tuple(int(c.min()) for c in columns), tuple(int(c.max()) for c in columns)


def extent(geometry: Geometry) -> Box:
    """The box around the rows, batch column included."""
    return geometry.cached(_extent)


def _cropped(geometry: Geometry, box: Box) -> Geometry:
    def build() -> Geometry:
        rows = host_cells(geometry)
        inside = ((rows[:, 1:] >= box[0]) & (rows[:, 1:] <= box[1])).all(axis=1)
        return Geometry.of_distinct(mx.array(rows[inside]))

    return geometry.derive(("cropped", box), build)


def reached_within(layout: Layout, spec: KernelSpec, family: Family, box: Box) -> Layout:
    """Every cell inside ``box`` that the kernel links to an input."""
    stride, window = output_stride(layout.stride, spec, family), window_of(spec)
    if family == "forward":
        geometry = layout.geometry.expanded(window)
    else:
        geometry = layout.geometry.generated(window_of(spec, transposed=True))
    low, high = (np.array(corner[1:]) for corner in extent(geometry))
    if (low < box[0]).any() or (high > box[1]).any():
        geometry = _cropped(geometry, box)
    return layout.derived(geometry, stride, strided=family == "forward")


def onto(source: Layout, target: Layout) -> Any:
    """``target`` as the ``coordinates`` of a native operation on ``source``."""
    if target.identity.manager is source.identity.manager:
        return target.identity.key
    return wrap(target, mx.zeros((target.geometry.capacity, 0)))


def back_onto(source: Layout, target: Layout) -> Any:
    """`onto` for a transposed convolution, which returns to its ancestor unasked."""
    is_ancestor = source.ancestor is not None and source.ancestor.identity is target.identity
    return None if is_ancestor else onto(source, target)
