"""Loading kernels from the shader files, and calling them. `common.h` describes their form."""

import functools
import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_lattice.backend.metal.launch import launch
from mlx_lattice.backend.mlx_internals import SMALLEST_DEVICE_INPUT, in_transform

_INSTALLED = Path(__file__).with_name("shaders")
FOLDER = _INSTALLED if _INSTALLED.is_dir() else Path(__file__).resolve().parents[3] / "metal"

# Registers lower a pipeline's limit below 1,024, by an amount that differs between GPUs.
MAX_THREADS_PER_GROUP = 256
SIMD_WIDTH = 32
SIMDS_PER_GROUP = 4
"""What kernels assume when they are launched by `Shader.by_simd_groups`."""

NARROW_BYTES = 1 << 32
"""Below this size, an array's offsets in bytes fit a ``uint``."""

# Sizes belong in the constant address space. Any other input there would be another variant.
_SIZES_PER_BUFFER = SMALLEST_DEVICE_INPUT - 1

_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)
# MLX copies and hashes a kernel's text at every launch, so comments and indentation are left out.
_UNREAD = re.compile(r"^\s*(?://.*\n\s*)*", re.MULTILINE)
_KERNEL = re.compile(
    r"^KERNEL\(\s*(?P<name>\w+),\s*inputs\((?P<inputs>[^)]*)\),\s*sizes\((?P<sizes>[^)]*)\),\s*"
    r"(?P<atomic>atomic_)?outputs\((?P<outputs>[^)]*)\)\) \{\n(?P<body>.*?)^\}$",
    re.MULTILINE | re.DOTALL,
)

_absent_ids: dict[int, mx.array] = {}

Outputs = Sequence[tuple[Sequence[int], mx.Dtype]]
Template = Mapping[str, mx.Dtype | int | bool]
Settings = tuple[list[mx.array], dict[str, Any]]
"""The buffers of a launch's sizes, and MLX's other arguments."""


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


@functools.lru_cache(maxsize=256)
def host_ints(*values: int) -> mx.array:
    """int32 values from the host, padded so that the device need not pad them. Cached."""
    return mx.array([*values, *[0] * (SMALLEST_DEVICE_INPUT - len(values))], mx.int32)


@functools.lru_cache(maxsize=1024)
def _size_buffers(*sizes: int) -> list[mx.array]:
    """Cached, since layers repeat their sizes and each new array is a buffer on the GPU."""
    if len(sizes) > _SIZES_PER_BUFFER:
        return _size_buffers(*sizes[:_SIZES_PER_BUFFER]) + _size_buffers(*sizes[_SIZES_PER_BUFFER:])
    return [mx.array(list(map(int, sizes)), mx.int32)]


@functools.cache
def absent(dtype: mx.Dtype) -> mx.array:
    """Stands in for an input that the kernel is told not to read."""
    array = mx.array([0] * SMALLEST_DEVICE_INPUT, dtype)
    _absent_ids[id(array)] = array
    return array


def optional(array: mx.array | None, dtype: mx.Dtype) -> mx.array:
    """``array`` as ``dtype``, or `absent`. Either way the variant is the same."""
    return absent(dtype) if array is None else array.astype(dtype)


@functools.cache
def sources_digest(folder: Path) -> str:
    """Changes whenever a shader does."""
    files = sorted([*folder.glob("*.metal"), *folder.glob("*.h")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _names(listed: str) -> list[str]:
    return re.findall(r"\w+", listed)


@functools.cache
def _load(folder: Path, family: str, name: str, swap: tuple[str, str] | None) -> Any:
    included: set[str] = set()

    def read(file: str) -> str:
        """The file with its includes, each once."""
        file = swap[1] if swap and file == swap[0] else file
        if file in included:
            return ""
        included.add(file)
        text = (folder / file).read_text(encoding="utf-8")
        return _INCLUDE.sub(lambda found: read(found[1]), text)

    text = read(f"{family}.metal")
    kernel = next((found for found in _KERNEL.finditer(text) if found["name"] == name), None)
    if kernel is None:
        raise ValueError(f"{folder / family}.metal has no well-formed KERNEL({name}, ...).")
    sizes = _names(kernel["sizes"])
    buffers = [f"sizes{index}" for index in range(ceil_div(len(sizes), _SIZES_PER_BUFFER))]
    places = itertools.product(buffers, range(_SIZES_PER_BUFFER))
    declarations = "".join(
        f"  const int {size} = {buffer}[{index}];\n"
        for size, (buffer, index) in zip(sizes, places, strict=False)
    )
    return mx.fast.metal_kernel(
        name=name,
        input_names=_names(kernel["inputs"]) + buffers,
        output_names=_names(kernel["outputs"]),
        source=_UNREAD.sub("", declarations + kernel["body"]),
        header=_UNREAD.sub("", _KERNEL.sub("", text)) + "\n",
        ensure_row_contiguous="_strides" not in kernel["body"],
        atomic_outputs=bool(kernel["atomic"]),
    )


def _in_device_memory(arrays: Sequence[mx.array]) -> list[mx.array]:
    if not all(array.size for array in arrays):
        raise ValueError("An input of a shader is empty; return before launching.")
    least = SMALLEST_DEVICE_INPUT
    return [x if x.size >= least else mx.broadcast_to(x, (least, *x.shape)) for x in arrays]


def launch_settings(
    sizes: Sequence[int],
    threads: Sequence[int],
    outputs: Outputs,
    template: Template | None = None,
    group: int | None = None,
    fill: int | None = None,
) -> Settings:
    """All of a launch but its inputs. `Shader.__call__` describes the arguments."""
    width, height = threads if len(threads) > 1 else (threads[0], 1)
    across = group or (width if width < MAX_THREADS_PER_GROUP else MAX_THREADS_PER_GROUP)
    shapes, dtypes = [], []
    for shape, dtype in outputs:
        shapes.append(shape)
        dtypes.append(dtype)
    return _size_buffers(*sizes), {
        "template": [*template.items()] if template else [],
        "grid": (width, height, 1),
        "threadgroup": (across, 1 if group else MAX_THREADS_PER_GROUP // across, 1),
        "output_shapes": shapes,
        "output_dtypes": dtypes,
        "init_value": fill,
    }


class Shader:
    """One kernel of ``FAMILY.metal``, read at its first use.

    Its variants depend only on the template and on the dtypes, never on a size. ``swap`` names a
    header, and another to include in its place.
    """

    def __init__(self, family: str, name: str, swap: tuple[str, str] | None = None) -> None:
        self.swap = swap
        self.family = family
        self.name = name
        self._kernel: Any = None
        self._folder: Path | None = None

    def __str__(self) -> str:
        header = f" with {self.swap[1]}" if self.swap else ""
        return f"{self.name} ({self.family}.metal{header})"

    def __call__(
        self,
        *,
        inputs: Sequence[mx.array],
        sizes: Sequence[int],
        threads: Sequence[int],
        outputs: Outputs,
        template: Template | None = None,
        group: int | None = None,
        fill: int | None = None,
    ) -> list[mx.array]:
        """Launch the kernel.

        Args:
            inputs: Its arrays, none of them empty.
            sizes: Its ints.
            threads: Exactly how many run, along x and optionally y.
            outputs: The shape and dtype of each.
            template: Its template arguments.
            group: Threads per group, along x. By default a group takes whole lines of x.
            fill: What the outputs hold first. Without it the kernel must write all of them.
        """
        return self.run(inputs, launch_settings(sizes, threads, outputs, template, group, fill))

    def run(self, inputs: Sequence[mx.array], settings: Settings) -> list[mx.array]:
        """Launch the kernel with settings that are kept from call to call."""
        if self._folder is not FOLDER:
            self._kernel, self._folder = _load(FOLDER, self.family, self.name, self.swap), FOLDER
        if in_transform():
            # A kernel has no derivative of its own, so no transform may find a path through it.
            inputs = [x if id(x) in _absent_ids else mx.stop_gradient(x) for x in inputs]
        for array in inputs:
            if array.size < SMALLEST_DEVICE_INPUT:
                inputs = _in_device_memory(inputs)
                break
        return launch(self._kernel, inputs=[*inputs, *settings[0]], **settings[1])

    def by_simd_groups(self, count: int, **arguments: Any) -> list[mx.array]:
        """Launch ``count`` whole SIMD groups, `SIMDS_PER_GROUP` to a threadgroup."""
        return self(threads=(count * SIMD_WIDTH,), group=SIMDS_PER_GROUP * SIMD_WIDTH, **arguments)
