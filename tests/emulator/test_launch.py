import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import _limits, emulated, errors
from mlx_lattice.backend.metal.launch import has_runner, launch, metal_available
from tests.emulator.kernels import launch_body, run

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (0, 1, 1)}, "grid is"),
        ({"grid": (2**31, 1, 1)}, "grid is"),
        ({"threadgroup": (32, 9, 1)}, "at most 256"),
        ({"inputs": [1] * 31}, "at most 31"),
        ({"inputs": [mx.zeros((0, 3))]}, "buffer 0 is empty"),
        ({"output_shapes": [(4, 0)]}, "buffer 1 is empty"),
    ],
)
def test_launch_refuses_what_only_a_device_would(change, message):
    arguments = {
        "inputs": [1],
        "grid": (1, 1, 1),
        "threadgroup": (1, 1, 1),
        "output_shapes": [(1,)],
        "output_dtypes": [mx.int32],
    }
    with emulated(), pytest.raises(ValueError, match=message):
        launch(None, **arguments | change)


def test_scalars_shapes_strided_inputs_and_three_axes():
    source = """
        uint3 p = thread_position_in_grid;
        long at = p.z * x_strides[0] + p.y * x_shape[x_ndim - 1] + p.x;
        y[at] = x[at] * scale + (flag ? N : 0);
        groups[at] = threadgroup_position_in_grid.y + 10 * threadgroups_per_grid.x;"""
    kernel = mx.fast.metal_kernel("a_t_3", ["x", "scale", "flag"], ["y", "groups"], source)
    x = mx.arange(105.0).reshape(7, 5, 3).T
    with emulated() as counters:
        y, groups = launch(
            kernel,
            inputs=[x, 0.5, True],
            template=[("N", 3), ("B", False)],
            grid=(7, 5, 3),
            threadgroup=(4, 2, 8),
            output_shapes=[x.shape, x.shape],
            output_dtypes=[mx.float32, mx.int64],
        )
    np.testing.assert_array_equal(y, x * 0.5 + 3)
    np.testing.assert_array_equal(groups[2, :, 6], [20, 20, 21, 21, 22])
    assert counters.by_kernel == {"a_t_3": 1}


def test_neighbouring_bytes_of_one_element_do_not_race():
    y = run("((device uchar*)y)[i] = i;", size=16, dtype=mx.uint32)
    np.testing.assert_array_equal(y.view(np.uint8), np.arange(64))


def test_blocks_nest_and_restore(monkeypatch):
    monkeypatch.setenv("MLX_LATTICE_BACKEND", "cpu")
    with emulated(at_once=True) as outer:
        with emulated() as inner:
            launch_body("y[i] = x[i];")
        launch_body("y[i] = x[i];")
        assert metal_available()
        assert os.environ["MLX_LATTICE_BACKEND"] == "metal"
    assert (inner.launches, outer.launches) == (1, 2)
    assert not has_runner()
    assert os.environ["MLX_LATTICE_BACKEND"] == "cpu"


@mx.custom_function
def square(x):
    return launch_body("y[i] = x[i] * x[i];", x.flatten(), threads=x.size).reshape(x.shape)


square.vjp(lambda x, cotangent, _: 2 * x * cotangent)
square.vmap(lambda x, axis: (square(x), axis))


def test_transforms():
    x = mx.arange(24.0).reshape(3, 8)
    with emulated():
        np.testing.assert_array_equal(mx.compile(square)(x), x * x)
        np.testing.assert_array_equal(mx.grad(lambda x: square(square(x)).sum())(x), 4 * x * x * x)
        np.testing.assert_array_equal(
            mx.vmap(lambda x: square(square(x + 1)))(x - 1), x * x * x * x
        )
        np.testing.assert_array_equal(mx.grad(lambda x: mx.vmap(square)(x).sum())(x), 2 * x)
        np.testing.assert_array_equal(mx.vmap(mx.grad(lambda x: square(x).sum()))(x), 2 * x)
        with pytest.raises(ValueError, match="vmap"):
            mx.vmap(lambda x: launch_body("y[i] = x[i];", x, threads=8))(x)


def test_a_launch_runs_only_when_it_is_needed():
    with emulated() as counters:
        launch_body("y[i] = x[i];")
        needed = launch_body("y[i] = 2 * x[i];")
        assert counters.launches == 0
    assert needed[3].item() == 6 and counters.launches == 1


def test_a_compiled_function_keeps_its_launches_and_merges_none():
    traces = []

    @mx.compile
    def twice(x):
        traces.append(None)
        return launch_body("y[i] = x[i];", x), launch_body("y[i] = x[i];", x)

    with emulated() as counters:
        for value in (1.0, 2.0):
            np.testing.assert_array_equal(twice(mx.full((64,), value)), np.full((2, 64), value))
    assert (len(traces), counters.launches) == (1, 4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f, x: mx.vmap(f)(x[None]), "vmap.*Not implemented for CustomKernel"),
        (lambda f, x: mx.vjp(f, [x], [x]), "vjp.*Not implemented for CustomKernel"),
        (lambda f, x: mx.jvp(f, [x], [x]), "jvp.*Not implemented for CustomKernel"),
        (lambda f, x: mx.compile(f, shapeless=True)(x), "CustomKernel cannot infer output shapes"),
    ],
)
def test_a_launch_has_no_rule_for_any_transform(transform, message):
    with emulated(), pytest.raises(ValueError, match=message):
        transform(lambda x: launch_body("y[i] = x[i];", x), mx.ones(64))


def test_a_launch_waits_for_other_streams():
    streams, x = [mx.new_stream(mx.cpu) for _ in range(2)], mx.ones((64, 512))
    with emulated():
        for step in range(6):
            with mx.stream(streams[step % 2]):
                x = launch_body("y[i] = x[i] + 1;", mx.broadcast_to(x, (512, 64, 512)).max((0, 2)))
                x = x[:, None]
        np.testing.assert_array_equal(x[:, 0], np.full(64, 7))


def test_a_lazy_fault_has_its_class_when_it_leaves_the_block():
    with pytest.raises(errors.BoundsFault, match="64"), emulated():
        mx.eval(launch_body("y[i] = x[i + 1];"))


def test_work_is_counted_and_limited(monkeypatch):
    body = "float s = 0; for (uint n = 0; n <= i; ++n) s += x[n]; y[i] = s;"
    with emulated(at_once=True) as counters:
        launch_body(body)
        assert counters.longest_thread == {"probe": 65}
        assert counters.longest_launch == {"probe": 32 * sum(range(2, 66))}
        monkeypatch.setattr(_limits, "MAX_WORK", counters.longest_launch["probe"] - 1)
        with pytest.raises(errors.ProgressFault, match="several launches"):
            launch_body(body)
        endless = "float s = 0; for (uint n = 0; n < 1 << 24; ++n) s += x[n % 64]; y[i] = s;"
        with pytest.raises(errors.ProgressFault, match="still running"):
            launch_body(endless)


def test_a_script_gets_its_arguments_its_folder_and_its_exit_status(tmp_path):
    (tmp_path / "sibling.py").write_text("from tests.emulator.kernels import launch_body")
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, sibling\n"
        "print(__name__, sys.argv[1:], sibling.launch_body('y[i] = x[i];')[5].item())\n"
        "sys.exit(3)"
    )
    command = [sys.executable, "-m", "metal.emulator", "--counts", script, "--seed", "-h"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "__main__ ['--seed', '-h'] 5.0\n")
    assert "launches=1" in done.stderr
