"""Stands in for the GPU behind the library's launch function."""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import mlx.core as mx
import numpy as np

from metal.emulator import trace
from metal.emulator._build import unavailable_reason
from metal.emulator._limits import MAX_BUFFERS, check_buffers, check_threads, check_work, work_of
from metal.emulator._node import cause_of, lazy_node
from metal.emulator._runtime import ORDERS, Buffer, Launch, Variant
from metal.emulator._translate import TENSOR_INCLUDE
from metal.emulator.errors import BuildFault, ResourceFault
from mlx_lattice.backend import using_route
from mlx_lattice.backend.metal.device import Gpu
from mlx_lattice.backend.metal.launch import current_runner, set_runner
from mlx_lattice.backend.mlx_internals import settle

_VECTOR_BYTES = 16
_BITS = {1: mx.uint8, 2: mx.uint16, 4: mx.uint32, 8: mx.uint64}

_MACOS_26 = (25, 2)

GPUS = {
    "m1": Gpu("emulator", "applegpu_g13g", darwin=(23, 0)),
    "m4": Gpu("emulator of an M4", "applegpu_g16g", _MACOS_26),
    "m5": Gpu("emulator of an M5", "applegpu_g17g", _MACOS_26),
}
"""An M1 on macOS 14, and two later GPUs on macOS 26.2, of which the M5 has accelerators."""

_load_variant = functools.cache(Variant)
_variants: dict[int, Variant] = {}
_counting = threading.Lock()


@dataclass
class Counters:
    """What the emulated GPU has done.

    Attributes:
        launches: Kernel launches.
        by_kernel: Launches by the name given to `mx.fast.metal_kernel`.
        mmas: 8×8×8 matrix multiplications, counted once per SIMD group.
        tensor_ops: 16×32×16 tensor operations, counted likewise.
        barriers: Threadgroup barriers, counted once per threadgroup.
        bytes_loaded: Bytes read from buffers. Caches are not modelled.
        bytes_stored: Bytes written to buffers.
        threadgroup_bytes: The most threadgroup memory that one launch has used.
        longest_launch: By kernel, the most work that one launch has done; see `work_of`.
        longest_thread: By kernel, the most memory accesses that one thread has made.
    """

    launches: int = 0
    by_kernel: Counter[str] = field(default_factory=Counter)
    mmas: int = 0
    tensor_ops: int = 0
    barriers: int = 0
    bytes_loaded: int = 0
    bytes_stored: int = 0
    threadgroup_bytes: int = 0
    longest_launch: Counter[str] = field(default_factory=Counter)
    longest_thread: Counter[str] = field(default_factory=Counter)

    def reset(self) -> None:
        """Start again from zero."""
        vars(self).update(vars(Counters()))

    def _add(self, kernel: str, launch: Launch) -> None:
        self.launches += 1
        self.by_kernel[kernel] += 1
        self.mmas += launch.mmas
        self.tensor_ops += launch.tensor_ops
        self.barriers += launch.barriers
        self.bytes_loaded += launch.bytes_loaded
        self.bytes_stored += launch.bytes_stored
        self.threadgroup_bytes = max(self.threadgroup_bytes, launch.threadgroup_bytes)
        self.longest_launch |= {kernel: work_of(launch)}
        self.longest_thread |= {kernel: launch.longest_thread}


@dataclass
class _Runner:
    checked: bool
    order: str
    seed: int
    gpu: Gpu
    has_accelerators: bool
    at_once: bool
    counters: Counters
    outer: object = None

    def __post_init__(self) -> None:
        self._run_node = self._run

    def __call__(self, kernel: trace.Kernel, **arguments: Any) -> list[mx.array]:
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in arguments["inputs"]]
        arguments = {"template": [], "init_value": None, **arguments, "inputs": inputs}
        check_threads(arguments["grid"], arguments["threadgroup"])
        check_buffers([*(x.shape for x in inputs), *arguments["output_shapes"]])
        name, source, copies_inputs, traced = trace.kernel_text(kernel, arguments)
        if TENSOR_INCLUDE in source and self.gpu.darwin < _MACOS_26:
            raise BuildFault(name, "this macOS has no MetalPerformancePrimitives")
        variant = _load_variant(name, source)
        if len(variant.buffer_names) > MAX_BUFFERS:
            raise ResourceFault(
                name, f"binds {len(variant.buffer_names)} buffers; the limit is {MAX_BUFFERS}"
            )
        _variants[id(variant)] = variant
        fills = [_fill_bits(arguments["init_value"], output.dtype) for output in traced]
        threads = [list(map(int, arguments[key])) for key in ("grid", "threadgroup")]
        settings = [id(variant), threads, copies_inputs, fills, _allocator_offset()]
        outputs = lazy_node(traced, inputs, self._run_node, settings)
        if self.at_once:
            with _faults_by_class():
                settle(outputs)
        return outputs

    def _run(self, settings: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        number, threads, copies_inputs, fills, origin = settings
        variant = _variants[number]
        names = variant.buffer_names
        bound = _bind_inputs(names[: -len(outputs)], inputs, copies_inputs, origin)
        buffers = [_buffer(name, data, offset) for name, data, offset in bound]
        for name, data, fill in zip(names[-len(outputs) :], outputs, fills, strict=True):
            if fill is not None:
                data[...] = fill
            buffers.append(_buffer(name, data, is_output=True, is_initialised=fill is not None))
        launch = variant.run(
            buffers,
            *threads,
            checked=self.checked,
            order=self.order,
            seed=self.seed << 32 | self.counters.launches,
            has_accelerators=self.has_accelerators,
        )
        check_work(variant.name, launch)
        with _counting:
            self._count(variant.name, launch)

    def _count(self, name: str, launch: Launch) -> None:
        self.counters._add(name, launch)
        if isinstance(self.outer, _Runner):
            self.outer._count(name, launch)


@contextlib.contextmanager
def _faults_by_class() -> Iterator[None]:
    """MLX reports whatever goes wrong in an evaluation as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        raise cause_of(error) or error from None


@functools.cache
def _fill_bits(init_value: float | None, dtype: mx.Dtype) -> int | None:
    if init_value is None:
        return None
    # MLX passes init_value through float32. Read by NumPy, it is not counted as a read-back.
    return np.asarray(mx.array(float(init_value)).astype(dtype).view(_BITS[dtype.size])).item()


@functools.cache
def _allocator_offset() -> int:
    """How far past a vector boundary MLX's CPU allocator starts an array."""
    return np.asarray(mx.array([0.0])).ctypes.data % _VECTOR_BYTES


def _bind_inputs(
    names: tuple[str, ...], inputs: list[np.ndarray], copies_inputs: bool, origin: int
) -> list[tuple[str, np.ndarray, int]]:
    """Each input buffer's name, contents and misalignment, with the shapes that MLX adds."""
    bound = []
    remaining = iter(inputs)
    layout: dict[str, np.ndarray] = {}
    for name in names:
        if name in layout:
            bound.append((name, layout[name], 0))
            continue
        data = next(remaining)
        if data.flags.c_contiguous:
            # A contiguous slice reaches the GPU uncopied, at its offset into the parent.
            bound.append((name, data, (data.ctypes.data - origin) % _VECTOR_BYTES))
        else:
            # A kernel that takes any strides gets some that are not row-major.
            data = np.array(data, order="C" if copies_inputs else "F")
            bound.append((name, data, 0))
        strides = [stride // data.itemsize for stride in data.strides]
        layout = {
            f"{name}_shape": np.array(data.shape, np.int32),
            f"{name}_strides": np.array(strides, np.int64),
            f"{name}_ndim": np.array(data.ndim, np.int32),
        }
    return bound


def _buffer(
    name: str,
    data: np.ndarray,
    misalignment: int = 0,
    *,
    is_output: bool = False,
    is_initialised: bool = True,
) -> Buffer:
    return Buffer(
        name.encode(),
        data.ctypes.data,
        data.nbytes,
        data.itemsize,
        misalignment,
        is_output,
        is_initialised,
    )


@contextlib.contextmanager
def emulated(
    checked: bool = True,
    order: str = "shuffled",
    seed: int = 0,
    gpu: str | None = None,
    at_once: bool | None = None,
) -> Iterator[Counters]:
    """Take the Metal route, and run its shaders in the emulator.

    As on a Mac, a launch is a lazy node, which runs and is counted when something needs it. MLX
    reports its fault as a `RuntimeError`, which becomes a `ShaderFault` as it leaves this block.

    Args:
        checked: Whether to look for races, uninitialised reads and unwritten outputs. Every other
            check, and every counter, is always on.
        order: The order of threads and threadgroups: "forward", "reversed" or "shuffled".
        seed: Seeds the shuffles and the spurious failures of compare-and-exchange.
        gpu: "m1", "m4" or "m5"; by default that of the enclosing block, or else "m1". As in MLX,
            the variable ``MLX_METAL_GPU_ARCH`` changes what it claims to be.
        at_once: Whether to run each launch as it is made, unless it is traced, so that it is
            counted and its faults are raised there. By default as in the enclosing block, or not.

    Yields:
        The counters, which include the launches of nested blocks.
    """
    if order not in ORDERS:
        raise ValueError(f"[emulated] order is {order!r}; pass one of {', '.join(ORDERS)}.")
    if gpu is not None and gpu not in GPUS:
        raise ValueError(f"[emulated] gpu is {gpu!r}; pass one of {', '.join(GPUS)}.")
    if reason := unavailable_reason():
        raise RuntimeError(reason)
    outer = current_runner()
    if gpu is None and isinstance(outer, _Runner):
        claimed, has_accelerators = outer.gpu, outer.has_accelerators
    else:
        real = GPUS[gpu or "m1"]
        architecture = os.environ.get("MLX_METAL_GPU_ARCH") or real.architecture
        claimed, has_accelerators = replace(real, architecture=architecture), real.has_tensor_ops
    if at_once is None:
        at_once = isinstance(outer, _Runner) and outer.at_once
    runner = _Runner(checked, order, seed, claimed, has_accelerators, at_once, Counters())
    runner.outer = previous = set_runner(runner)
    try:
        # The variable reaches every thread, as the runner does.
        variable = mock.patch.dict(os.environ, MLX_LATTICE_BACKEND="metal")
        with variable, using_route(None), _faults_by_class():
            yield runner.counters
    finally:
        set_runner(previous)
