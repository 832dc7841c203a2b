import dataclasses

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import dequantize_weight, ops, quantize_weight
from tests.oracle import assert_close, gradients, normal, tensor


@pytest.mark.parametrize(
    ("shape", "layout", "words", "groups"),
    [
        ((5, 3, 3, 3, 40), "dense_5d", (27, 8, 5), (27, 2, 5)),
        ((8, 70, 5), "kernel_major", (8, 16, 5), (8, 2, 5)),
        ((5, 3), "linear", (1, 5, 4), (1, 5, 1)),
    ],
)
def test_layouts(rng, shape, layout, words, groups):
    weight = normal(rng, *shape, dtype=mx.float16)
    packed = quantize_weight(weight)
    assert (packed.layout, packed.weight.shape, packed.scales.shape) == (layout, words, groups)
    assert packed.nbytes == 4 * np.prod(words) + 4 * np.prod(groups)
    restored = dequantize_weight(packed)
    assert restored.dtype == mx.float16 and restored.shape == shape
    assert mx.abs(restored - weight).max() <= mx.abs(packed.scales).max()
    with pytest.raises(ValueError, match="need shape"):
        dataclasses.replace(packed, bits=8)


@pytest.mark.parametrize("bits", [4, 8])
def test_values_are_those_of_mlx(rng, bits):
    weight = normal(rng, 5, 2, 1, 3, 128)
    want = mx.dequantize(*mx.quantize(weight, 64, bits), 64, bits)
    assert_close(dequantize_weight(quantize_weight(weight, bits=bits)), want)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_refused(rng, value, dtype):
    for place in (0, 1, 17, 100, 202):
        weight = rng.normal(size=(7, 29))
        weight.flat[place] = value
        with pytest.raises(ValueError, match="NaN or infinity"):
            quantize_weight(mx.array(weight).astype(dtype))


@pytest.mark.parametrize("options", [{"bits": 3}, {"bits": 4.0}, {"group_size": 32.0}])
def test_bad_packing_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        quantize_weight(mx.ones((2, 32)), **options)


@pytest.mark.parametrize("size", [1, 3])
def test_scales_and_biases_have_the_derivatives_of_the_dequantized_weight(route, rng, size):
    x = tensor(rng, 5, count=20, extent=3)
    weight = quantize_weight(normal(rng, 4, size, 1, 1, 5))

    def derivatives(prepare):
        def convolved(feats, scales, biases):
            moved = prepare(dataclasses.replace(weight, scales=scales, biases=biases))
            return ops.subm_conv3d(x.replace(feats=feats), moved, kernel_size=(size, 1, 1)).feats

        def slope(*arrays):
            return mx.grad(lambda *a: mx.sin(convolved(*a)).sum())(*arrays).sum()

        arrays = [x.feats, weight.scales, weight.biases]
        return [
            *gradients(convolved, *arrays),
            *mx.jvp(convolved, arrays, arrays)[1],
            *mx.grad(slope, argnums=(1, 2))(*arrays),
        ]

    for got, want in zip(derivatives(lambda w: w), derivatives(dequantize_weight), strict=True):
        assert_close(got, want, slack=4)
