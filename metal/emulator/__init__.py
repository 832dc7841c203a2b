"""Runs Metal shaders on the CPU, and checks what a GPU would let pass. See docs/emulator.md."""

from metal.emulator._build import unavailable_reason, zig
from metal.emulator._session import GPUS, Counters, emulated
from metal.emulator._translate import TENSOR_INCLUDE, translate
from metal.emulator.errors import ShaderFault

__all__ = [
    "GPUS",
    "TENSOR_INCLUDE",
    "Counters",
    "ShaderFault",
    "emulated",
    "translate",
    "unavailable_reason",
    "zig",
]
