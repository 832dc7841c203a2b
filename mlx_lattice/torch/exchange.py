"""Passing values between PyTorch and MLX, without a copy where the device allows it.

The libraries take turns. PyTorch's work is complete before MLX reads a tensor, and MLX's is
complete before PyTorch gets a result. So MLX never needs a tensor after its turn, and PyTorch may
write to its tensors or free them as it likes.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np
import torch

from mlx_lattice.backend.mlx_internals import borrow, return_borrowed
from mlx_lattice.compat.arrays import dtype_name

CPU = torch.device("cpu")
SHARES_MPS_SINCE = "2.12"
"""From this release, PyTorch keeps MPS tensors in shared storage, which MLX can read."""


def _mlx_dtype(tensor: torch.Tensor) -> mx.Dtype:
    name = "bool_" if tensor.dtype == torch.bool else dtype_name(tensor.dtype)
    if tensor.is_complex() or not hasattr(mx, name):
        raise ValueError(f"A tensor has dtype {tensor.dtype}; pass real numbers, such as float32.")
    return getattr(mx, name)


def _borrowed(tensor: torch.Tensor) -> mx.array:
    """A contiguous CPU tensor as an array."""
    dtype = _mlx_dtype(tensor)
    if not tensor.numel():
        return mx.zeros(tensor.shape, dtype)
    array = borrow(tensor.data_ptr(), tensor.shape, dtype, tensor)
    return mx.asarray(tensor, dtype) if array is None else array


def _unreversed(array: mx.array) -> mx.array:
    """PyTorch has no negative strides, which a reversed view has."""
    if min(memoryview(array).strides or [0]) >= 0:  # type: ignore[arg-type]
        return array
    # `mx.contiguous` would keep such a stride on an axis of length 1.
    places = mx.array(np.arange(array.size).reshape(array.shape))
    return mx.take(array, places, stream=mx.cpu)


def _on_host(array: mx.array) -> torch.Tensor:
    """An array as a CPU tensor in the same memory."""
    array = _unreversed(array)
    if array.dtype != mx.bfloat16:
        return torch.from_numpy(np.asarray(array))
    bits = np.asarray(array.view(mx.int16, stream=mx.cpu))
    return torch.from_numpy(bits).view(torch.bfloat16).detach()


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    start, end = one.data_ptr(), one.data_ptr() + one.nbytes
    return start < other.data_ptr() + other.nbytes and other.data_ptr() < end


class Exchange:
    """Goes through host memory. For the CPU that is no copy, and for any other device it is one."""

    def __init__(self, device: torch.device, reason: str = "") -> None:
        self.device, self.reason = device, reason

    def describe(self) -> str:
        return f"copied, because {self.reason}" if self.reason else "shared"

    def prepare(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors as MLX can read them, with all PyTorch's work on them done."""
        return [tensor.detach().to(CPU).resolve_neg().contiguous() for tensor in tensors]

    def to_mlx(self, prepared: torch.Tensor) -> mx.array:
        return _borrowed(prepared)

    def to_torch(self, array: mx.array, taken: Sequence[torch.Tensor]) -> torch.Tensor:
        """An evaluated array as a contiguous tensor that shares no memory with those ``taken``."""
        tensor = _on_host(array).contiguous()
        return tensor.to(self.device, copy=any(_overlap(tensor, other) for other in taken))

    def copied(self, array: mx.array) -> torch.Tensor:
        """A tensor with memory of its own, for an array that MLX keeps."""
        return _on_host(array).to(self.device, copy=True, memory_format=torch.contiguous_format)

    def finish(self) -> None:
        """Let go of the tensors that MLX has read."""
        return_borrowed()


class SharedBuffers(Exchange):
    """Passes Metal buffers by DLPack, which orders nothing between the two libraries' queues.

    MLX reads PyTorch's buffers where they lie, but PyTorch copies each result on the GPU. It counts
    on Metal's hazard tracking to order its kernels, and MLX allocates without that. So a write in
    place to one of MLX's buffers, as by ``relu_``, could race with the kernel that reads it next.
    """

    def __init__(self, device: torch.device, synchronize: Callable[[], None]) -> None:
        super().__init__(device)
        self._synchronize = synchronize
        # MLX would reuse a freed result's buffer at once, while its copy may still be queued.
        self._being_copied: list[mx.array] = []

    def prepare(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        ready = [tensor.detach().resolve_neg().contiguous() for tensor in tensors]
        # Not every release of PyTorch exports the offset of a view into a Metal buffer.
        ready = [tensor.clone() if tensor.storage_offset() else tensor for tensor in ready]
        self._synchronize()
        self._being_copied.clear()
        return ready

    def to_mlx(self, prepared: torch.Tensor) -> mx.array:
        dtype = _mlx_dtype(prepared)
        return mx.asarray(prepared, dtype) if prepared.numel() else mx.zeros(prepared.shape, dtype)

    def to_torch(self, array: mx.array, taken: Sequence[torch.Tensor]) -> torch.Tensor:
        if not array.size:
            return self.copied(array)
        array = _unreversed(array)
        tensor = torch.from_dlpack(array).clone(memory_format=torch.contiguous_format)
        self._being_copied.append(array)
        return tensor


def fault_of(exchange: Exchange) -> str | None:
    """What goes wrong when values cross both ways, with work queued on either side."""
    try:
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            # Small enough for every result to be exact in bfloat16.
            wanted = (torch.arange(4096, device=CPU) % 61).to(dtype).reshape(64, 64)
            tensors = [wanted.to(exchange.device) + 1 for _ in range(2)]
            prepared = exchange.prepare([tensors[0][3:].T, tensors[1].mul_(2)])
            first, second = map(exchange.to_mlx, prepared)
            arrays = [(first + 1).T, (second - 1)[5:], second]
            mx.eval(arrays)
            results = [exchange.to_torch(array, prepared).add_(1) for array in arrays]
            doubled = 2 * wanted + 2
            right = [wanted[3:] + 3, doubled[5:], doubled + 1, doubled]
            for found, values in zip([*results, tensors[1]], right, strict=True):
                if found.device != tensors[0].device or not torch.equal(found.cpu(), values):
                    return f"{dtype} values did not arrive intact"
    except Exception as error:
        return f"sharing raised {type(error).__name__}: {error}"
    return None


def checked(shared: Exchange) -> Exchange:
    """``shared`` if it works here, and otherwise an exchange that copies."""
    if fault := fault_of(shared):
        warnings.warn(
            f"{shared.device.type} tensors cannot be shared with MLX, as {fault}. They are copied "
            f"instead, which is slower. Please report the output of `mlx-lattice doctor`.",
            stacklevel=2,
        )
        return Exchange(shared.device, fault)
    return shared


@functools.cache
def exchange_for(device: torch.device) -> Exchange:
    if device.type == "cpu":
        return Exchange(device)
    if device.type != "mps":
        return Exchange(device, f"MLX cannot read {device.type} memory")
    if torch.__version__ < SHARES_MPS_SINCE:
        return Exchange(device, f"PyTorch before {SHARES_MPS_SINCE} keeps its buffers private")
    return checked(SharedBuffers(device, torch.mps.synchronize))


def describe_devices() -> str:
    """For ``mlx-lattice doctor``."""
    mps = "MPS is not available"
    if torch.backends.mps.is_available():
        mps = f"MPS tensors are {exchange_for(torch.device('mps', 0)).describe()}"
    values = torch.ones(1 << 16, device=CPU)
    is_shared = np.asarray(_borrowed(values)).ctypes.data == values.data_ptr()
    cpu = "shared with" if is_shared else "copied to"
    return f"PyTorch {torch.__version__}: CPU tensors are {cpu} MLX, and {mps}."
