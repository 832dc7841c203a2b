"""How the CPU route saves memory and cache misses. No result depends on any of it."""

import gc

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, TensorField, backend
from mlx_lattice.backend import NO_EPILOGUE, Epilogue
from mlx_lattice.backend.cpu.extension import native
from mlx_lattice.backend.cpu.route import ROUTE

pytestmark = pytest.mark.usefixtures("cpu_route")

ROWS, CHANNELS = 64, 16


def ones(*shape):
    return mx.ones(shape or CHANNELS)


def group_norm(values):
    items = (mx.array([0, ROWS]), mx.arange(ROWS))
    return native.group_norm(None, values, None, None, 1e-5, 2, *items)[0]


# Each kernel, given the operand that it may overwrite and another array of that shape.
OVERWRITERS = {
    "gather_gemm, residual": lambda a, b: ROUTE.gather_gemm(
        [b], ones(CHANNELS, 1, CHANNELS), None, Epilogue(residual=a)
    ),
    "channel_affine, values": lambda a, b: ROUTE.channel_affine(a, Epilogue(residual=b)),
    "channel_affine, residual": lambda a, b: ROUTE.channel_affine(b, Epilogue(residual=a)),
    "curve, values": lambda a, b: native.curve(None, a, "gelu", 0.0)[0],
    "row_norm, values": lambda a, b: native.row_norm(None, a, None, None, 1e-5, True)[0],
    "group_norm, values": lambda a, b: group_norm(a),
}


def address(array):
    return np.asarray(array).ctypes.data


@pytest.mark.parametrize("name", OVERWRITERS)
def test_an_operand_is_overwritten_only_if_nothing_else_holds_it(sample, name):
    operand, other = sample.floats(ROWS, CHANNELS), sample.floats(ROWS, CHANNELS)
    before, place = np.array(operand), address(operand)
    expected = OVERWRITERS[name](operand, other)
    assert address(expected) != place
    np.testing.assert_array_equal(operand, before)

    mx.synchronize()
    result = OVERWRITERS[name](operand, other)
    del operand
    assert address(result) == place
    np.testing.assert_array_equal(result, expected)


@pytest.mark.skipif(mx.is_available(mx.gpu), reason="beside a GPU, a kernel never waits")
def test_a_large_result_is_allocated_only_when_its_turn_comes(sample):
    out, weight = sample.floats(4096, 256), sample.floats(256, 1, 256) / 16
    mx.eval(out, weight)
    mx.synchronize()
    mx.reset_peak_memory()
    resident = mx.get_active_memory()
    for _ in range(8):
        out = ROUTE.gather_gemm([out], weight, None, NO_EPILOGUE)
    mx.eval(out)
    assert mx.get_peak_memory() - resident < 2.5 * out.nbytes


@pytest.mark.skipif(mx.is_available(mx.gpu), reason="beside a GPU, MLX keeps the buffers")
def test_a_freed_buffer_is_kept_only_while_a_waiting_kernel_can_use_it(sample):
    small, weight = sample.floats(4096, 1), sample.floats(256, 1, 1)
    mx.eval(small, weight)

    def large(rows=4096):
        return ROUTE.gather_gemm([small[:rows]], weight, None, NO_EPILOGUE)

    def spared(array):
        """Where a result lay, and how many bytes are spare when it has been freed."""
        place = address(array.pop())
        mx.synchronize()
        return place, native.spare_bytes()

    gc.collect()
    assert spared([large()])[1] == 0
    waiting = large()
    place, spare = spared([large()])
    assert spare >= waiting.nbytes
    assert address(waiting) == place and native.spare_bytes() == 0

    waiting = large()
    assert spared([large()])[1] and not spared([large(2048)])[1], "it makes way for another size"
    assert spared([large()])[1]
    del waiting
    assert native.spare_bytes() == 0

    compiled = mx.compile(lambda x: ROUTE.gather_gemm([x], weight, None, NO_EPILOGUE))
    assert spared([compiled(small)])[1] == spared([compiled(small)])[1] == 0


def test_a_large_result_can_still_be_overwritten(sample):
    first = ROUTE.channel_affine(sample.floats(4096, 256), Epilogue(activation="relu"))
    place = address(first)
    mx.synchronize()
    second = -first
    del first
    assert address(second) == place


@pytest.fixture
def orderings(monkeypatch):
    """Grows whenever segments are copied into the order of their places."""
    calls, order = [], native.order_segments
    monkeypatch.setattr(native, "order_segments", lambda *a: calls.append(1) or order(*a))
    return calls


@pytest.mark.parametrize("kind", ["submanifold", "transposed"])
def test_large_segments_are_visited_in_order_with_the_same_result(sample, orderings, kind):
    kernel_map = sample.kernel_map(kind, 4500, ndim=2)
    values, segments = sample.floats(kernel_map.n_in, 480), backend.segments_from_map(kernel_map)
    unordered = backend.segments_from_table(backend.neighbor_table(kernel_map), kernel_map.n_in)
    ROUTE.segment_reduce(values[:, :8], segments, "sum")
    assert not orderings
    for mode in ("sum", "max"):
        out = ROUTE.segment_reduce(values, segments, mode)
        assert mx.array_equal(out, ROUTE.segment_reduce(values, unordered, mode))
    matches = [ROUTE.segment_match(values, over, out, values) for over in (segments, unordered)]
    assert mx.array_equal(*matches)
    assert len(orderings) == 1


def test_points_read_a_large_tensor_in_order(sample, orderings):
    x = SparseTensor(sample.cloud(4500), sample.floats(4500, 240))
    TensorField(x.coords[:9].astype(mx.float32), x.feats[:9]).interpolate(x)
    assert len(orderings) == 1
