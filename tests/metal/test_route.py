"""The route as a whole: what it launches, and the graphs that it builds on a Mac."""

import inspect

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import _trace
from mlx_lattice import backend
from mlx_lattice.backend import Epilogue, RowIndex, reference
from mlx_lattice.backend.metal import launch, selfcheck, shader
from mlx_lattice.backend.metal.route import ROUTE
from mlx_lattice.backend.route import Route
from mlx_lattice.backend.structures import NeighborSearch
from tests.metal.cases import cloud, cube, floats, packed, searched, submanifold

KERNELS = [
    name
    for name, member in vars(Route).items()
    if inspect.isfunction(member) and name != "describe"
]


def use_every_kernel(dtype):
    """Yield each kernel's name after calling it."""
    rng = np.random.default_rng(0)
    rows = cloud(rng, 30, 2)
    index, vector = RowIndex(rows), floats(rng, 8)
    kernel_map, feats = submanifold(rows), floats(rng, 30, 8, dtype=dtype)
    long = backend.Segments(
        mx.array([0, 400]), mx.array(rng.integers(0, 30, 400), mx.int32), None, 30
    )
    search = NeighborSearch(index, index, 2, 1)
    calls = [
        ("unique_rows", rows, None),
        ("lookup_rows", index, rows[:1]),
        ("count_distinct", index),
        ("coarsen", index, (2, 2)),
        ("search_table", kernel_map),
        ("neighbor_table", searched(index, index, cube(2, 2), 2).T),
        ("prepare", kernel_map),
        ("group_by", rows[:, 0], 2),
        ("count_entries", rows),
        ("list_entries", mx.abs(rows), mx.arange(0, 93, 3), 90),
        ("count_neighbors", search),
        ("nearest_neighbors", search, mx.arange(31), 30),
        ("gather_gemm", [feats], floats(rng, 3, 9, 8), kernel_map, Epilogue(shift=vector[:3])),
        ("gather_gemm", [feats[:, :3]], floats(rng, 20, 9, 3), kernel_map, Epilogue()),
        ("gather_gemm", [feats[:, :4]], packed(rng, (3, 9, 4), 8), kernel_map, Epilogue()),
        ("gather_gemm", [feats, feats[:, :1]], packed(rng, (3, 1, 9), 4), None, Epilogue()),
        ("weight_gradient", feats, feats, kernel_map),
        ("weight_gradient", feats[:1, :3], feats[:1], None),
        ("depthwise", feats, feats[:9], kernel_map, None),
        ("depthwise_weight_gradient", feats, feats, kernel_map),
        ("segment_reduce", feats, long, "max"),
        ("segment_match", feats, long, feats[:1], None),
        ("channel_affine", feats, vector, Epilogue()),
        ("channel_moments", feats),
        ("channel_sums", feats, None, None, None),
        ("channel_combine", feats, feats, None, None, None, None, None),
    ]
    for name, *arguments in calls:
        mx.eval(getattr(ROUTE, name)(*arguments))
        yield name


def test_every_kernel_is_a_shader_and_never_the_reference(counts, monkeypatch):
    for name in KERNELS:
        monkeypatch.setattr(reference.ROUTE, name, lambda *_, name=name: pytest.fail(name))
    used, before = set(), 0
    for name in use_every_kernel(mx.float32):
        assert counts.launches > before, name
        used.add(name)
        before = counts.launches
    assert used == set(KERNELS)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_no_variant_runs_before_a_check_has_run_it(device, dtype, monkeypatch, tmp_path):
    checked, is_checking, find_fault = set(), [], selfcheck._find_fault

    def spy_on_check(*arguments):
        is_checking.append(True)
        try:
            return find_fault(*arguments)
        finally:
            is_checking.pop()

    def spy_on_launch(kernel, **arguments):
        inputs = tuple((x.dtype, x.size < 8, x.ndim == 0) for x in arguments["inputs"])
        variant = (kernel, *arguments["template"], inputs, *arguments["output_dtypes"])
        if is_checking:
            checked.add(variant)
        assert variant in checked
        return launch.launch(kernel, **arguments)

    monkeypatch.setattr(selfcheck, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(selfcheck, "_find_fault", spy_on_check)
    monkeypatch.setattr(shader, "launch", spy_on_launch)
    selfcheck.forget()
    assert list(use_every_kernel(dtype))
    assert not selfcheck.failures()


TRANSFORMS = {
    "grad": lambda f, x: mx.grad(lambda x: f(x).sum())(x),
    "second": lambda f, x: mx.grad(lambda x: mx.grad(lambda x: (f(x) ** 2).sum())(x).sum())(x),
    "jvp": lambda f, x: mx.jvp(f, [x], [x])[1][0],
    "vmap": lambda f, x: mx.grad(lambda x: mx.vmap(f)(x).sum())(mx.stack([x, x]))[0],
    "checkpoint": lambda f, x: mx.grad(lambda x: mx.checkpoint(f)(x).sum())(x),
    "compile": lambda f, x: mx.compile(f)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_accept_the_lazy_kernels_of_a_mac(counts, transform, monkeypatch):
    """The emulator runs a launch at once, which would hide a kernel node that has no derivative."""
    rng = np.random.default_rng(0)
    kernel_map, weight = submanifold(cloud(rng, 30, 1)), floats(rng, 8, 3, 8)
    pools = backend.segments_from_map(kernel_map)
    mx.eval(backend.prepare(kernel_map), backend.transposed(backend.transposed(pools)).sources)

    def network(x):
        x = backend.gather_gemm([x], weight, kernel_map, Epilogue(activation="silu"))
        x = backend.batch_normalize(x, backend.channel_moments(x), 1e-5, Epilogue(residual=x))
        return backend.segment_reduce(backend.depthwise(x, weight[0], kernel_map), pools, "max")

    mx.enable_compile()
    with monkeypatch.context() as patch:
        patch.setattr(launch, "_runner", lambda kernel, **a: _trace.lazy_outputs(kernel, a))
        assert TRANSFORMS[transform](network, floats(rng, 30, 8)).shape == (30, 8)
