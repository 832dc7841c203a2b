"""A model of a pass's time on Apple's GPUs. It ranks variants, and is no measurement.

A launch takes its dispatch, and then the longest of these:

- issuing its matrix instructions and the others in its loops, four at a time in each core. The
  tensor operations have a unit of their own, which works meanwhile. With fewer than eight SIMD
  groups in a core, the rate falls in proportion;
- passing the bytes that it requests, with those of threadgroup memory, at 64 a cycle in each core;
- passing those that its threadgroups fetch through the second cache, at 32 a cycle;
- reading and writing memory.

The costs are those that Philip Turner's metal-benchmarks gives for the M1 and M2, and are assumed
of the later chips. Their clocks, and the rate of the tensor operations, are third parties' figures.
Latency, the epilogue's arithmetic and the host's time are left out.
"""

import math
from typing import NamedTuple

from benchmarks.gpu.instructions import listing_of
from benchmarks.gpu.recording import Launch, Recording
from benchmarks.gpu.work import PRODUCTS, simd_groups, threadgroup_bytes, uses_tensor_ops, work_of
from mlx_lattice.backend.metal.shader import SIMD_WIDTH, ceil_div


class Chip(NamedTuple):
    """``has_fixed_memories`` is true before the M3, which allots them on demand."""

    cores: int
    gigahertz: float
    gigabytes_a_second: float
    has_fixed_memories: bool = False
    has_accelerators: bool = False


CHIPS = {
    "M1": Chip(8, 1.278, 68, has_fixed_memories=True),
    "M2 Pro": Chip(16, 1.398, 200, has_fixed_memories=True),
    "M4 Pro": Chip(20, 1.58, 273),
    "M5": Chip(10, 1.58, 153, has_accelerators=True),
    "M5 Max": Chip(40, 1.62, 614, has_accelerators=True),
    "M6": Chip(12, 1.7, 160, has_accelerators=True),
}

_DISPATCH_SECONDS = 1.2e-6
_MATRIX_CYCLES, _TENSOR_CYCLES = 19.5, 64
_SCHEDULERS, _FILLING_SIMD_GROUPS = 4, 8
_FIRST_CACHE_BYTES, _SECOND_CACHE_BYTES = 64, 32
_THREADGROUP_BYTES, _REGISTERS = 60 << 10, 52 << 10


def _resident(launch: Launch, chip: Chip) -> float:
    """The SIMD groups that a core has to choose from."""
    available = simd_groups(launch) / chip.cores
    if not chip.has_fixed_memories:
        return available
    together = ceil_div(math.prod(map(min, launch.threadgroup, launch.grid)), SIMD_WIDTH)
    by_registers = _REGISTERS // (min(listing_of(launch.source).registers, 128) * SIMD_WIDTH)
    by_memory = _THREADGROUP_BYTES // max(threadgroup_bytes(launch), 1)
    return min(available, together * min(by_registers // together, by_memory))


def launch_seconds(launch: Launch, chip: Chip) -> float:
    work, issuing = work_of(launch), 0.0
    if launch.name in PRODUCTS:
        others = work.in_steps + work.around_steps
        if uses_tensor_ops(launch):
            issuing = max(_TENSOR_CYCLES * work.multiplies, others + work.multiplies)
        else:
            issuing = _MATRIX_CYCLES * work.multiplies + others
        issuing /= _SCHEDULERS * min(1, _resident(launch, chip) / _FILLING_SIMD_GROUPS)
    cycles = max(
        issuing,
        (work.requested + work.shared) / _FIRST_CACHE_BYTES,
        work.fetched / _SECOND_CACHE_BYTES,
    )
    nanoseconds = max(
        cycles / (chip.cores * chip.gigahertz), work.from_memory / chip.gigabytes_a_second
    )
    return (1 + launch.fills * len(launch.outputs)) * _DISPATCH_SECONDS + 1e-9 * nanoseconds


def seconds(recording: Recording, chip: Chip) -> float:
    """A sort counts only its dispatches, and MLX's other operations do not count."""
    launched = sum(launch_seconds(launch, chip) for launch in recording.launches)
    return launched + recording.sort_dispatches * _DISPATCH_SECONDS
