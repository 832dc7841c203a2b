"""Runs Metal shaders on the CPU, and checks what a GPU would let pass. See docs/emulator.md."""

from metal.emulator._build import unavailable_reason, zig
from metal.emulator._session import Counters, emulated
from metal.emulator._translate import translate
from metal.emulator.errors import ShaderFault

__all__ = ["Counters", "ShaderFault", "emulated", "translate", "unavailable_reason", "zig"]
