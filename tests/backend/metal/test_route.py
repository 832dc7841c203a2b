"""The route as a whole: what it launches, and the graphs that it builds on a Mac."""

import mlx.core as mx
import pytest

from mlx_lattice.backend import reference
from mlx_lattice.backend.cases import CASES, Sample, solve
from mlx_lattice.backend.metal import launch, selfcheck, shader
from mlx_lattice.backend.metal.route import ROUTE

KERNELS = [*CASES, "prepare"]
# Variants that the cases' own sizes do not reach.
OTHER_SIZES = {
    "unique_rows": [(30, 3)],
    "lookup_rows": [(30, 3)],
    "search_table": [(30, 3)],
    "count_neighbors": [(30, 3)],
    "nearest_neighbors": [(30, 3)],
    "gather_gemm": [
        (30, (8,), 3, (9,), False, mx.float32),
        (30, (3,), 20, (9,), False, mx.float32),
        (30, (4,), 3, (9,), True, mx.float32),
        (30, (8, 1), 3, (None,), True, mx.float32),
    ],
    "weight_gradient": [(30, 8, 8), (1, 3, 8)],
}


def use_every_kernel(dtype):
    """Yield each kernel's name after calling it."""
    for kernel, case in CASES.items():
        for sizes in (*case.sizes, *OTHER_SIZES.get(kernel, ())):
            solve(getattr(ROUTE, kernel), kernel, dtype, *sizes)
        yield kernel
    mx.eval(ROUTE.prepare(Sample().kernel_map("submanifold", 30)))
    yield "prepare"


def test_every_kernel_is_a_shader_and_never_the_reference(counts, monkeypatch):
    for name in KERNELS:
        monkeypatch.setattr(reference.ROUTE, name, lambda *_, name=name: pytest.fail(name))
    used, before = set(), 0
    for name in use_every_kernel(mx.float32):
        assert counts.launches > before, name
        used.add(name)
        before = counts.launches
    assert used == set(KERNELS)


@pytest.mark.parametrize(("gpu", "dtype"), [("m1", mx.float32), ("m5", mx.bfloat16)], ids=str)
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


def test_offsets_do_not_wrap_at_32_bits(shaders):
    kernel = mx.fast.metal_kernel(
        name="far_offset",
        input_names=["place"],
        output_names=["out"],
        header=(shader.FOLDER / "common.h").read_text(encoding="utf-8"),
        source="out[thread_position_in_grid.x] = offset_of(place[0], place[1], place[2]);",
    )
    (offset,) = launch.launch(
        kernel,
        inputs=[mx.array([2**31 - 1, 256, 255])],
        template=[],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        output_shapes=[(1,)],
        output_dtypes=[mx.int64],
    )
    assert offset.item() == 2**39 - 1
