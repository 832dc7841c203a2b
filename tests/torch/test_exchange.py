"""Memory that the two libraries share. Off a Mac, the CPU stands in for MPS."""

import gc
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_lattice.cli import diagnosis
from mlx_lattice.torch import adapter, exchange, threads
from mlx_lattice.torch.adapter import Operand, call
from mlx_lattice.torch.exchange import CPU, Exchange, SharedBuffers
from tests.torch.networks import NETWORKS, features, tensor

without_metal = pytest.mark.skipif(mx.metal.is_available(), reason="the CPU stands in for MPS")


def address(array):
    return np.asarray(array.view(mx.uint8)).ctypes.data


@without_metal
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_neither_an_operand_nor_a_result_is_copied(dtype):
    values, seen = torch.rand(100, 8, dtype=dtype)[10:], []

    def double(array):
        result = 2 * array
        seen.extend(map(address, (array, result)))
        return result

    result = call(double, [Operand(values)])
    assert seen == [values.data_ptr(), result.data_ptr()]
    assert torch.equal(result, 2 * values)


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1::2, 2:], lambda x: x[0].expand(3, 6), lambda x: x[:0]]
)
@pytest.mark.parametrize("function", [lambda x: x[::1], lambda x: x.T, lambda x: x[1:], mx.exp])
def test_views_cross_both_ways_and_a_result_never_aliases_an_operand(view, function):
    values = view(torch.rand(6, 6))
    before = values.clone()
    result = call(function, [Operand(values)])
    np.testing.assert_allclose(result, function(mx.array(before.numpy())))
    result.zero_()
    assert torch.equal(values, before)


@without_metal
@pytest.mark.parametrize("way", [Exchange(CPU), SharedBuffers(CPU, lambda: None)])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_a_reversed_array_reaches_pytorch(way, dtype):
    values = mx.arange(12).reshape(4, 3).astype(dtype)
    for array in (values[::-1], values[::-1, ::-1], values[2:1:-1], values[0, 2:1:-1]):
        assert way.to_torch(array, []).tolist() == way.copied(array).tolist() == array.tolist()


@pytest.mark.skipif(mx.metal.is_available(), reason="with Metal, MLX borrows in its own way")
def test_mlx_holds_a_tensor_as_long_as_it_needs_it_and_never_writes_to_it():
    values, host = torch.ones(1000), Exchange(CPU)
    array, alive = host.to_mlx(values), weakref.ref(values.untyped_storage())
    lazy = mx.exp(host.to_mlx(values))
    mx.eval(lazy)
    assert values.sum() == 1000
    del values
    host.finish()
    torch.zeros(1000)
    assert array.sum().item() == 1000
    del array
    mx.synchronize()
    host.finish()
    gc.collect()
    assert alive() is None


@without_metal
def test_shared_buffers_wait_for_pytorch_and_outlive_its_queue():
    held = []
    shared = SharedBuffers(CPU, lambda: held.append(array() is not None))
    result = mx.ones(8)
    array = weakref.ref(result)
    shared.to_torch(result, [])
    del result
    for _ in range(2):
        shared.prepare([])
    assert held == [True, False]


@without_metal
def test_pytorch_never_writes_to_a_metal_buffer_of_mlx():
    result = mx.ones(8)
    SharedBuffers(CPU, lambda: None).to_torch(result, []).zero_()
    assert result.sum().item() == 8


class Stale(SharedBuffers):
    def to_mlx(self, prepared):
        return mx.zeros_like(super().to_mlx(prepared))


class Unsupported(SharedBuffers):
    def to_torch(self, array, taken):
        raise BufferError("no Metal")


@without_metal
@pytest.mark.parametrize(("kind", "reason"), [(Stale, "intact"), (Unsupported, "no Metal")])
def test_sharing_that_fails_its_check_gives_way_to_copying(kind, reason):
    sound = SharedBuffers(CPU, lambda: None)
    with torch.device("meta"), torch.inference_mode():
        assert exchange.checked(sound) is sound
    with pytest.warns(UserWarning, match=reason):
        fallback = exchange.checked(kind(CPU, lambda: None))
    assert type(fallback) is Exchange and reason in fallback.describe()


@pytest.mark.parametrize("library", NETWORKS)
def test_a_network_trains_alike_on_shared_buffers(library, monkeypatch):
    net, x = NETWORKS[library](), tensor(library)

    def gradient():
        return torch.autograd.grad(features(net(x)).square().mean(), next(net.parameters()))[0]

    wanted = gradient()
    if torch.backends.mps.is_available():
        net, x = net.to("mps"), tensor(library, device="mps")
    elif not mx.metal.is_available():
        shared = SharedBuffers(CPU, lambda: None)
        monkeypatch.setattr(adapter, "exchange_for", lambda device: shared)
    torch.testing.assert_close(gradient().cpu(), wanted, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("library", NETWORKS)
def test_the_backward_pass_may_run_on_another_thread_as_it_does_for_mps(library, route):
    net = NETWORKS[library]()

    def gradient(run):
        loss = features(net(tensor(library))).square().mean()
        return run(torch.autograd.grad, loss, next(net.parameters()))[0]

    with ThreadPoolExecutor(1) as pool:
        found = gradient(lambda *call: pool.submit(copy_context().run, *call).result())
    torch.testing.assert_close(found, gradient(operator.call))


@without_metal
def test_idle_threads_of_pytorch_are_rested_before_our_kernels(cpu_route, monkeypatch):
    pauses, pause = [], threads._pause()
    monkeypatch.setattr(threads, "_pause", lambda: lambda kind: pauses.append(pause(kind)))
    call(mx.exp, [Operand(torch.rand(300, 300).exp())])
    assert pauses == [0]


def test_doctor_says_how_tensors_are_passed(monkeypatch):
    monkeypatch.setattr(diagnosis, "PLAN", [])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    monkeypatch.setattr(exchange, "exchange_for", exchange.exchange_for.__wrapped__)
    line = diagnosis.diagnose()["pytorch"]
    assert "MPS tensors are copied, because PyTorch before 2.12" in line
    assert mx.metal.is_available() or "CPU tensors are shared" in line
