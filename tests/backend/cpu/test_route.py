"""What is particular to the CPU route: instruction sets, threads, and laziness."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import backend, backend_info
from mlx_lattice.backend import NO_EPILOGUE, Epilogue, KernelMap, ParentLinks, RowIndex
from mlx_lattice.backend.cases import FLOATS
from mlx_lattice.backend.cpu import extension
from mlx_lattice.backend.cpu.extension import native
from mlx_lattice.backend.cpu.route import ROUTE
from tests.backend.definitions import (
    assert_close,
    cloud,
    convolved,
    finished,
    gathered,
    host,
    ints,
    make_map,
    normal,
    transpose,
)

pytestmark = pytest.mark.usefixtures("cpu_route")


@pytest.fixture(scope="module")
def large():
    """A map of several blocks, and its table."""
    return make_map("uneven", np.random.default_rng(1), 4500)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("isa", native.supported_isas())
def test_each_instruction_set_is_right_on_any_thread_count(monkeypatch, rng, large, isa, dtype):
    monkeypatch.setenv("MLX_LATTICE_ISA", isa.upper())
    kernel_map, table = large
    feats, cotangent = normal(rng, 4500, 40, dtype=dtype), normal(rng, 4500, 83, dtype=dtype)
    weight, epilogue = normal(rng, 83, 5, 40), Epilogue(None, normal(rng, 83), cotangent, "silu")
    items = backend.segments_from_keys(ints(np.arange(4500) % 2), 2)
    runs = []
    for threads in (1, 2, 5):
        monkeypatch.setenv("MLX_LATTICE_NUM_THREADS", str(threads))
        assert (backend_info()["isa"], backend_info()["threads"]) == (isa, threads)
        runs.append(
            [
                ROUTE.gather_gemm([feats], weight, kernel_map, epilogue),
                ROUTE.weight_gradient(feats, cotangent, kernel_map),
                ROUTE.segment_reduce(cotangent, items, "mean"),
                ROUTE.channel_moments(cotangent)[1],
            ]
        )
    expected = [
        finished(convolved(feats, weight, table), epilogue),
        np.tensordot(host(cotangent), gathered(feats, table), (0, 0)),
        host(cotangent).reshape(-1, 2, 83).mean(axis=0),
        host(cotangent).var(axis=0),
    ]
    for wanted, first, *others in zip(expected, *runs, strict=True):
        assert_close(first, wanted)
        assert all(mx.array_equal(first, other) for other in others)


@pytest.mark.parametrize("isa", native.supported_isas())
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_every_half_value_is_read_and_rounded_as_mlx_does(monkeypatch, isa, dtype):
    monkeypatch.setenv("MLX_LATTICE_ISA", isa)
    values = mx.arange(1 << 16).astype(mx.uint16).view(dtype).reshape(-1, 16)
    for factor in (1.0, 1.5, 0.3):
        out = ROUTE.channel_affine(values, Epilogue(mx.full(16, factor)))
        expected = (values.astype(mx.float32) * factor).astype(dtype)
        assert mx.array_equal(out, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("variable", "value"),
    [("NUM_THREADS", "0"), ("NUM_THREADS", "two"), ("NUM_THREADS", "1.5"), ("ISA", "mmx")],
)
def test_a_wrong_setting_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(f"MLX_LATTICE_{variable}", value)
    with pytest.raises(ValueError, match=f"MLX_LATTICE_{variable} is '{value}'; unset it"):
        ROUTE.channel_moments(mx.ones((2, 2)))


def test_another_mlx_is_refused_by_both_versions(monkeypatch):
    monkeypatch.setattr(mx, "__version__", "0.99.1")
    with pytest.raises(ImportError, match=rf"MLX {native.mlx_version}.*MLX 0\.99\.1"):
        extension._load()
    monkeypatch.setattr(importlib, "import_module", lambda _: __import__("no_such_extension"))
    with pytest.raises(ImportError, match=r"MLX 0\.99\.1.*no_such"):
        extension._load()


def test_an_extension_that_does_not_know_mlxs_arrays_is_refused(monkeypatch):
    monkeypatch.setattr(native, "is_tracer", lambda array: native.identity_of("no array"))
    with pytest.raises(ImportError, match="another nanobind"):
        extension._load()


def test_the_stub_names_what_the_extension_has():
    stub = Path(extension.__file__).with_name("_native.pyi").read_text()
    declared = {line[4:].split("(")[0] for line in stub.splitlines() if line.startswith("def ")}
    assert declared | {"mlx_version"} == {name for name in dir(native) if name[0] != "_"}


@pytest.mark.parametrize(
    "kind", ["submanifold", "padded", "strided", "extreme", "parents", "table"]
)
def test_plans_of_several_blocks(rng, kind):
    kernel_map, table = make_map(kind, rng, 4200)
    np.testing.assert_array_equal(ROUTE.neighbor_table(kernel_map), table)
    np.testing.assert_array_equal(
        ROUTE.neighbor_table(kernel_map.T), transpose(kernel_map, table)[1]
    )


def test_a_compiled_function_builds_its_plan_at_each_call(rng):
    kernel_map, _ = make_map("submanifold", rng)
    weight, feats = normal(rng, 3, 27, 4), normal(rng, 70, 4)

    def convolve(rows):
        traced = kernel_map.rebuilt([rows, None, rows, None])
        return ROUTE.gather_gemm([feats], weight, traced, NO_EPILOGUE)

    compiled = mx.compile(convolve)
    for _ in range(3):
        rows = ints(cloud(rng, 70))
        assert mx.array_equal(compiled(rows), convolve(rows))


def test_threads_with_their_own_streams_share_a_plan_and_the_pool(rng, large):
    kernel_map, table = large
    feats, weights = normal(rng, 4500, 48), [normal(rng, 48, 5, 48) for _ in range(4)]
    mx.eval(ROUTE.prepare(kernel_map), feats, weights)

    def convolve(weight):
        with mx.stream(mx.new_stream(mx.cpu)):
            results = [ROUTE.gather_gemm([feats], weight, kernel_map, NO_EPILOGUE) for _ in "123"]
            mx.eval(results)
        return results

    with ThreadPoolExecutor(4) as pool:
        for weight, results in zip(weights, pool.map(convolve, weights), strict=True):
            assert_close(results[0], convolved(feats, weight, table))
            assert all(mx.array_equal(results[0], other) for other in results)


def test_a_copied_handle_is_an_error_and_the_stream_survives(rng):
    index = RowIndex(ints(cloud(rng, 5)))
    table = native.hash_rows(index.rows, None)
    with pytest.raises(RuntimeError, match="was copied"):
        mx.eval(native.lookup_rows(mx.array(np.array(table)), index.rows, index.rows))
    assert native.lookup_rows(table, index.rows, index.rows).tolist() == [0, 1, 2, 3, 4]


def test_a_result_has_an_ordinary_layout(rng):
    values, other = normal(rng, 5, 3), normal(rng, 3, 5)
    out = ROUTE.channel_affine(values, Epilogue(activation="relu"))
    assert_close(out.T + other, np.maximum(host(values), 0).T + host(other))


@pytest.mark.parametrize("channels", [(1, 1), (4, 32), (32, 32), (48, 32)])
def test_a_weight_gradient_over_many_links_does_not_drift(channels):
    rows = 300_000
    links = ParentLinks(mx.arange(rows), mx.zeros(rows, mx.int32))
    feats, cotangent = mx.full((rows, channels[0]), 0.1), mx.ones((rows, channels[1]))
    gradient = ROUTE.weight_gradient(feats, cotangent, KernelMap(links, rows, rows, 1, False))
    np.testing.assert_allclose(gradient, 0.1 * rows, rtol=2e-5)


@pytest.mark.slow
def test_more_elements_than_int32_can_count():
    """About 9 GB: the input and the output have 2³¹ + 2¹⁸ elements each."""
    rows, channels = (1 << 23) + 1024, 256
    numbers = np.arange(rows, dtype=np.int32)
    # Row r holds r % 251 + c % 7, which a wrapped offset would not reproduce.
    pattern = mx.array(np.add.outer(np.arange(251), np.arange(channels) % 7), mx.float16)
    feats = backend.gather_rows(pattern, mx.array(numbers % 251))
    links = ParentLinks(mx.array(numbers)[::-1], mx.array(numbers % 2))
    kernel_map, identity = KernelMap(links, rows, rows, 2, False), mx.eye(channels)
    out = backend.gather_gemm([feats], mx.stack([identity, -2 * identity], 1), kernel_map)
    mx.eval(out)
    assert out.size > 2**31

    sources = numbers[::-1]
    for part in (slice(0, 3000), slice(rows // 2, rows // 2 + 100), slice(rows - 3000, rows)):
        expected = host(pattern)[sources[part] % 251] * (1 - 3 * (sources[part, None] % 2))
        np.testing.assert_array_equal(out[part], expected)
    mean = ROUTE.channel_moments(feats)[0]
    np.testing.assert_allclose(mean, (numbers % 251).mean() + np.arange(channels) % 7, rtol=1e-5)
    gradient = ROUTE.weight_gradient(feats[:, -1:], out[:, -1:], kernel_map)
    squares = np.square(numbers % 251 + 255 % 7, dtype=float)
    expected = [squares[::2].sum(), -2 * squares[1::2].sum()]
    np.testing.assert_allclose(gradient.flatten(), expected, rtol=1e-4)
