"""Where MinkowskiEngine's layers put their output when they are told, or must find a map."""

import gc
import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_lattice.compat.minkowski as ME
from tests.compat.helpers import assert_close, by_coordinate, cloud


def taps(size):
    """The first axis runs fastest, and only odd sizes are centred."""
    cells = range(-(size // 2), size // 2 + 1) if size % 2 else range(size)
    return np.array([(0, x, y) for y, x in itertools.product(cells, repeat=2)])


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize("target_stride", [1, 2, 4, 8, 3])
@pytest.mark.parametrize(
    ("kind", "size", "stride", "step"),
    [
        ("Convolution", 3, 1, 4),
        ("Convolution", 2, 2, 4),
        ("Convolution", 1, 1, 4),
        ("ConvolutionTranspose", 3, 2, -2),
        ("ConvolutionTranspose", 2, 2, -2),
        ("SumPooling", 3, 2, 4),
        ("PoolingTranspose", 3, 2, -2),
    ],
)
def test_output_lies_on_given_coordinates_of_any_stride(
    kind, size, stride, step, target_stride, as_tensor
):
    cells, feats = cloud(2, ndim=2, side=6, share=0.6)
    x = ME.SparseTensor(feats, (cells - [0, 3, 3]) * [1, 4, 4], 4)
    rows = (cloud(ndim=2, share=0.7, seed=1)[0] - [0, 4, 4]) * [1, target_stride, target_stride]
    channels = (2, 2) if "Convolution" in kind else ()
    layer = getattr(ME, f"Minkowski{kind}")(*channels, size, stride, dimension=2)
    weight = np.reshape(layer.kernel, (-1, 2, 2)) if channels else [np.eye(2)] * size**2
    known, wanted = by_coordinate(x.C, x.F), np.zeros((len(rows), 2))
    for offset, matrix in zip(taps(size) * step, weight, strict=True):
        wanted += [known.get(tuple(row), np.zeros(2)) @ np.asarray(matrix) for row in rows + offset]
    assert np.abs(wanted).max() > 0

    target = ME.SparseTensor(wanted, rows, target_stride, coordinate_manager=x.coordinate_manager)
    y = layer(x, target if as_tensor else rows)
    assert y.C.tolist() == rows.tolist()
    assert_close(y.F, wanted)
    if as_tensor:
        assert y.coordinate_map_key == target.coordinate_map_key
    else:
        assert y.tensor_stride == [np.gcd(target_stride, 4 * stride if step > 0 else -step)] * 2


def test_a_pruned_tensor_returns_to_its_own_input_after_that_is_gone():
    first, (coords, feats) = ME.SparseTensor(*cloud()[::-1]), cloud(seed=1)
    down = ME.MinkowskiConvolution(3, 3, 2, 2, dimension=3)
    y = down(ME.SparseTensor(feats, coords, coordinate_manager=first.coordinate_manager))
    y = ME.MinkowskiPruning()(y, np.ones(len(y), bool))
    gc.collect()
    up = ME.MinkowskiConvolutionTranspose(3, 3, 2, 2, dimension=3)
    assert up(y).C.tolist() == coords.tolist()


def test_traced_coordinates_cannot_merge():
    def total(feats, coords):
        x = ME.SparseTensor(feats, coords)
        return ME.MinkowskiSumPooling(3, dimension=1)(x).slice(x).F

    feats, compiled = mx.array([[1.0], [2.0], [4.0]]), mx.compile(total)
    assert compiled(feats, mx.array([[0, 1], [0, 2], [0, 5]])).tolist() == [[3], [3], [4]]
    with pytest.raises(RuntimeError, match="duplicate rows"):
        mx.eval(compiled(feats, mx.array([[0, 1], [0, 1], [0, 2]])))
