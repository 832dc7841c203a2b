"""Turning points into voxels."""

from typing import Any

import numpy as np

from mlx_lattice.compat.arrays import floored, on_host
from mlx_lattice.compat.hosted import distinct_as_seen, library, result
from mlx_lattice.engine.points import floats_per_axis

__all__ = ["quantize", "quantize_label", "sparse_quantize", "unique_coordinate_map"]


def _like(values: np.ndarray, given: Any) -> Any:
    return values if isinstance(given, np.ndarray) else result(values)


def _voxel_labels(labels: Any, index: np.ndarray, inverse: np.ndarray, ignore_label: int) -> Any:
    values = on_host(labels)
    if values.dtype.kind not in "iu":
        raise ValueError(f"labels has dtype {values.dtype}; pass integers.")
    # A narrow or unsigned type may not hold ignore_label.
    merged = values[index].astype(np.promote_types(values.dtype, np.int32))
    rows, *columns = np.nonzero(values != merged[inverse])
    merged[(inverse[rows], *columns)] = ignore_label
    return _like(merged, labels)


def quantize(coords: Any) -> tuple[Any, Any]:
    """Find the distinct rows among some coordinates.

    Args:
        coords: ``(N, D)`` coordinates, which are floored. NumPy input gives NumPy results.

    Returns:
        The first row of each distinct coordinate, in order, and each row's place among those.
    """
    index, inverse = distinct_as_seen(floored(coords, "coords"))
    return _like(index, coords), _like(inverse, coords)


def unique_coordinate_map(coordinates: Any, tensor_stride: Any = 1) -> tuple[Any, Any]:
    """Find the distinct rows among some coordinates. This is another name for `quantize`.

    Args:
        coordinates: ``(N, D)`` coordinates, which are floored.
        tensor_stride: Has no effect.
    """
    return quantize(coordinates)


def quantize_label(coords: Any, labels: Any, ignore_label: int) -> tuple[Any, Any, Any]:
    """Find the distinct rows among some coordinates, and give each voxel a label.

    Args:
        coords: ``(N, D)`` coordinates, which are floored. NumPy input gives NumPy results.
        labels: ``(N,)`` integers.
        ignore_label: The label of a voxel whose points disagree.

    Returns:
        The two results of `quantize`, and the voxels' labels.
    """
    index, inverse = quantize(coords)
    return index, inverse, _voxel_labels(labels, on_host(index), on_host(inverse), ignore_label)


def sparse_quantize(
    coordinates: Any,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: Any = "cpu",
) -> Any:
    """Keep the first point of each voxel ``floor(point / quantization_size)``, in point order.

    Args:
        coordinates: ``(N, D)``, with no batch column.
        features: ``(N, C)``.
        labels: ``(N,)`` integers.
        ignore_label: The label of a voxel whose points disagree.
        return_index: Also return the point that each voxel keeps.
        return_inverse: Also return each point's voxel.
        return_maps_only: Return only that index and, if asked for, the inverse.
        quantization_size: One size, or one for each axis.
        device: Has no effect.

    Returns:
        The voxels, followed by those of the features, labels, index and inverse that apply. NumPy
        features and labels stay NumPy, as do the other results of NumPy points with labels.
    """
    points = on_host(coordinates)
    if quantization_size is not None and points.ndim == 2:
        sizes = floats_per_axis(
            quantization_size, points.shape[1], "quantization_size", positive=True
        )
        points = points / np.array(sizes, points.dtype if points.dtype == np.float32 else None)
    cells = floored(points, "coordinates")
    for name, values in (("features", features), ("labels", labels)):
        if values is not None and len(values) != len(cells):
            raise ValueError(
                f"coordinates has {len(cells)} rows and {name} has {len(values)}; they must match."
            )
    index, inverse = distinct_as_seen(cells)
    container = None if labels is None else coordinates
    results = []
    if not return_maps_only:
        results.append(_like(cells[index], container))
        if features is not None:
            rows = (
                features
                if isinstance(features, np.ndarray)
                else library().array(features, "features")
            )
            results.append(rows[_like(index, rows)])
        if labels is not None:
            results.append(_voxel_labels(labels, index, inverse, ignore_label))
    if return_index or return_maps_only:
        results.append(_like(index, container))
    if return_inverse:
        results.append(_like(inverse, container))
    return results[0] if len(results) == 1 else tuple(results)
