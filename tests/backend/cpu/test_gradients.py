"""The passes that the CPU route saves in a backward pass, against the reference route."""

import io
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import backend
from mlx_lattice.backend import Epilogue, using_route
from mlx_lattice.backend.cases import FLOATS
from mlx_lattice.backend.cpu.extension import native
from tests.backend.definitions import host

pytestmark = pytest.mark.usefixtures("cpu_route")

ROWS, CHANNELS = 50, 19


def kernels_of(array):
    drawing = io.StringIO()
    mx.export_to_dot(drawing, array)
    return Counter(re.findall(r'label ="(\w+)"', drawing.getvalue()))


def normalized(values, **epilogue):
    moments = backend.channel_moments(values)
    return backend.batch_normalize(values, moments, 1e-5, Epilogue(**epilogue))


LAYERS = {
    "norm": lambda x, w: normalized(x, scale=w[0, 0], shift=w[1, 0], activation="relu"),
    "residual norm": lambda x, w: normalized(x, residual=x[::-1], activation="relu"),
    "norm and silu": lambda x, w: normalized(x, activation="silu"),
    "product": lambda x, w: backend.gather_gemm([x], w, None, Epilogue(activation="relu")),
    "shortcut": lambda x, w: backend.concatenate([x, x]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_gradients_of_several_readers_are_added_by_our_kernel(sample, name):
    x, weight = sample.floats(ROWS, CHANNELS), sample.floats(CHANNELS, 1, CHANNELS)

    def loss(x):
        y = LAYERS[name](x, weight)
        return mx.sin(y).sum() + mx.cos(2 * y).sum() + mx.exp(-y / 4).sum()

    def derivatives():
        gradient = mx.grad(loss)
        yield gradient(x)
        yield mx.grad(lambda x: mx.square(gradient(x)).sum())(x)
        yield mx.jvp(gradient, [x], [x[::-1]])[1][0]
        yield mx.vmap(gradient)(mx.stack([x, -x]))

    ours = list(derivatives())
    assert kernels_of(ours[0])["Add"] == (name in ("residual norm", "shortcut")), "x has 2 readers"
    with using_route("reference"):
        for own, expected in zip(ours, map(host, derivatives()), strict=True):
            np.testing.assert_allclose(own, expected, atol=2e-5 * abs(expected).max())


def test_a_batch_norms_gradient_is_one_kernel(sample):
    x = sample.floats(ROWS, CHANNELS)
    _, (gradient,) = mx.vjp(lambda x: normalized(x, activation="relu"), [x], [x])
    kernels = kernels_of(gradient)
    assert kernels["BatchNormGradient"] == 1
    assert not kernels.keys() & {"Multiply", "ChannelSums", "ChannelCombine"}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("isa", native.supported_isas())
def test_the_gate_that_it_works_out_is_the_one_that_was_written(monkeypatch, sample, isa, dtype):
    """Half of the channels are scaled so far down that float16 rounds many outputs to zero."""
    monkeypatch.setenv("MLX_LATTICE_ISA", isa)
    x, size = sample.floats(500, CHANNELS).astype(dtype), 1e-7 ** (mx.arange(CHANNELS) % 2)
    scale, shift = (sample.floats(CHANNELS) * size for _ in range(2))
    (out,), (passed,) = mx.vjp(
        lambda shift: normalized(x, scale=scale, shift=shift, activation="relu"),
        [shift],
        [mx.ones_like(x)],
    )
    assert passed.tolist() == (out > 0).sum(axis=0).tolist()
