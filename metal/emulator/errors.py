"""The faults that the emulator reports."""

__all__ = [
    "AlignmentFault",
    "BoundsFault",
    "BuildFault",
    "DivergenceFault",
    "OverflowFault",
    "ProgressFault",
    "RaceFault",
    "ResourceFault",
    "ShaderFault",
    "UninitialisedFault",
]


class ShaderFault(RuntimeError):
    """A shader did something that a GPU would refuse, or would get wrong without a word.

    Attributes:
        kernel: The name given to `mx.fast.metal_kernel`.
        fault: What went wrong.
        place: The line number and text of the statement, where it is known.
    """

    def __init__(self, kernel: str, fault: str, place: str | None = None) -> None:
        super().__init__(kernel, fault, place)
        self.kernel = kernel
        self.fault = fault
        self.place = place

    def __str__(self) -> str:
        return f"[{self.kernel}] {self.fault}" + (f"\n  at {self.place}" if self.place else "")


class BuildFault(ShaderFault):
    """The text does not compile, or breaks one of Metal's language rules."""


class BoundsFault(ShaderFault):
    """An access outside a buffer or an array, or a write to an input."""


class AlignmentFault(ShaderFault):
    """A vector access at an address that is no multiple of its size."""


class UninitialisedFault(ShaderFault):
    """A read of memory that nothing has written, or an output left partly unwritten."""


class RaceFault(ShaderFault):
    """Two threads touch one element, at least one writes it, and no barrier orders them."""


class DivergenceFault(ShaderFault):
    """Only some of the threads that must reach a barrier or a matrix operation do."""


class ProgressFault(ShaderFault):
    """A spin-wait, or a thread or a launch that runs so long that macOS could end it."""


class OverflowFault(ShaderFault):
    """Signed integer overflow, or integer division by zero."""


class ResourceFault(ShaderFault):
    """More threadgroup memory or buffers than Metal allows."""
