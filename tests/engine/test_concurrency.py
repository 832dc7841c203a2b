import copy
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, models, ops
from tests.oracle import normal, tensor

PRELUDE = """
import os, sys
import mlx.core as mx, numpy as np
from mlx_lattice import SparseTensor, ops
rng = np.random.default_rng(0)
coords = mx.array(rng.permutation(np.argwhere(rng.random((1, 40, 40, 40)) < 0.31)), mx.int32)
shapes = [(len(coords), 16), (27, 16, 16)]
feats, weight = (mx.array(rng.normal(size=shape), mx.float32) for shape in shapes)
def run(feats=feats, weight=weight):
    return ops.batch_norm(ops.subm_conv3d(SparseTensor(coords, feats), weight)).feats
"""


def start(program, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finish(process):
    try:
        return process.communicate(timeout=120)
    finally:
        process.kill()


@pytest.fixture
def evaluated(rng):
    model = models.MinkUNet(3, 2, planes=(8, 8, 8, 8), layers=1, stem_channels=8).eval()
    x = tensor(rng, count=3000, extent=20)
    mx.eval(model.parameters(), x)
    return model, x


@pytest.mark.parametrize("is_warm", [False, True])
def test_threads_share_a_model_and_a_tensor(evaluated, is_warm):
    model, x = evaluated
    want = np.array(model(x if is_warm else copy.deepcopy(x)).feats)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: np.array(model(x).feats), range(16)):
            np.testing.assert_array_equal(got, want)


def test_relations_built_in_a_finished_thread_stay_usable(evaluated):
    model, x = evaluated
    want = np.array(model(copy.deepcopy(x)).feats)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: model(x).shape).result()
    np.testing.assert_array_equal(model(x).feats, want)


def test_several_streams(evaluated):
    model, x = evaluated
    want, results = np.array(model(copy.deepcopy(x)).feats), []
    for stream in [mx.new_stream(mx.default_device()) for _ in range(3)] * 2:
        with mx.stream(stream):
            results.append(model(x).feats)
    mx.eval(results)
    for got in results:
        np.testing.assert_array_equal(got, want)


def test_copies_and_spawned_workers(evaluated):
    model, x = evaluated
    want, twin = np.array(model(x).feats), copy.deepcopy(model)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(twin, (x,)).feats, want)
    twin.head.weight *= 0
    np.testing.assert_array_equal(model(x).feats, want)
    assert (twin(x).feats == twin.head.bias).all()


def test_bits_do_not_depend_on_the_run_or_the_threads():
    program = """
    import hashlib
    for _ in range(10):
        out, gradients = mx.vjp(run, [feats, weight], [feats])
        print(hashlib.sha1(b"".join(np.array(a).tobytes() for a in out + gradients)).hexdigest())
    """
    processes = [start(program, MLX_LATTICE_NUM_THREADS=threads) for threads in "135"]
    digests = [digest for process in processes for digest in finish(process)[0].split()]
    assert len(digests) == 30 and len(set(digests)) == 1


def test_bits_do_not_depend_on_the_run(route, rng):
    if route == "reference" and mx.default_device() == mx.gpu:
        pytest.skip("on a GPU the reference sums with atomics")
    x, weight = tensor(rng, 8, count=200, extent=6), normal(rng, 27, 8, 8)

    def run(feats, weight):
        return ops.avg_pool3d(ops.subm_conv3d(SparseTensor(x.coords, feats), weight)).feats.sum()

    first, *others = (mx.grad(run, (0, 1))(x.feats, weight) for _ in range(3))
    assert all(mx.array_equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_a_child_forked_after_work_is_told_to_spawn():
    out, _ = finish(
        start("""
        import signal
        mx.eval(run())
        if not os.fork():
            signal.alarm(30)
            try:
                mx.eval(run())
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        """)
    )
    assert "get_context('spawn')" in out


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal never survives a fork")
def test_a_child_forked_before_any_work_runs():
    program = "import os, mlx_lattice\nif os.fork(): os._exit(os.wait()[1] and 1)\n" + PRELUDE
    subprocess.run([sys.executable, "-c", program + "mx.eval(run())"], check=True, timeout=60)


def test_ctrl_c_stops_a_long_run():
    process = start("""
    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print(flush=True)
    while True:
        mx.eval(run())
    """)
    process.stdout.readline()
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process)[1]


def test_without_the_extension_one_warning_explains_and_results_stay_right():
    program = """
    sys.modules["mlx_lattice.backend.cpu"] = None
    import mlx_lattice, warnings
    warnings.simplefilter("always")
    x = SparseTensor(mx.array([[0, 0], [0, 1]]), mx.array([[1.0], [10]]))
    with mx.stream(mx.cpu):
        for _ in range(2):
            print(ops.pool_nd(x).feats.item(), mlx_lattice.backend_info()["route"])
    """
    out, warned = finish(start(program))
    assert out.split() == ["11.0", "reference"] * 2
    assert warned.count("cannot load its C++ extension") == 1 and "mlx-lattice rebuild" in warned


def test_without_the_extension_training_on_metal_says_what_it_loses(device):
    program = """
    import contextlib, sys
    sys.modules["mlx_lattice.backend.cpu._native"] = None
    import mlx.core as mx
    from metal.emulator import emulated
    from mlx_lattice import SparseTensor, backend_info, ops

    with contextlib.nullcontext() if mx.metal.is_available() else emulated():
        x = SparseTensor(mx.array([[0, 0], [0, 1]]), mx.array([[1.0], [10]]))
        mx.eval(mx.grad(lambda f: ops.batch_norm(x.replace(feats=f)).feats[0, 0])(x.feats))
        print(backend_info()["route"])
    """
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.split() == ["metal"] and done.stderr.count("mlx-lattice rebuild") == 1
    assert "more memory" in done.stderr
