"""Gets from MLX the text that it would hand to Metal.

Without a GPU, MLX builds a custom kernel's node only while it traces a function for export.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

Kernel = Callable[..., list[mx.array]]

# MLX appends one of these to a kernel's name per template argument, input and output.
_NAME_SUFFIX = r"(?:__?(?:(?:u?int\d+_t|b?float16_t|complex64_t|float|bool)[sc]?|\d+|[tf]))"


class KernelText(NamedTuple):
    """One variant of a kernel.

    Attributes:
        name: The kernel's own.
        source: The variant's whole text.
        copies_inputs: Whether MLX makes its inputs row-major.
        outputs: Those of the node that MLX made, over stand-ins for the inputs.
    """

    name: str
    source: str
    copies_inputs: bool
    outputs: list[mx.array]


def kernel_text(kernel: Kernel, arguments: dict[str, Any]) -> KernelText:
    """The variant that `arguments` select."""
    events: list[dict[str, Any]] = []
    outputs: list[mx.array] = []

    def call(*inputs: mx.array) -> list[mx.array]:
        outputs.extend(kernel(**{**arguments, "inputs": list(inputs)}))
        return outputs

    mx.export_function(events.append, call, *arguments["inputs"])
    node = next(event for event in events if event.get("name") == "CustomKernel")
    variant, source = node["arguments"][:2]
    suffixes = sum(len(arguments[key]) for key in ("template", "inputs", "output_dtypes"))
    name = re.fullmatch(rf"custom_kernel_(\w+?){_NAME_SUFFIX}{{{suffixes}}}", variant)
    copies_inputs = next(each for each in node["arguments"] if isinstance(each, bool))
    return KernelText(name[1] if name else variant, source, copies_inputs, outputs)
