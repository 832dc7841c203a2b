"""Records what a computation would ask of a GPU, at a size that the emulator could not multiply.

Shaders that make integers, and so all tables and schedules, run in the emulator. The others give
lazy zeros that depend on their inputs, and nothing evaluates them.
"""

import contextlib
import io
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np

from metal.emulator import emulated, trace
from mlx_lattice.backend import mlx_internals, structures
from mlx_lattice.backend.metal import launch, selfcheck

_VECTORS = ("bias", "center", "variance", "scale", "shift")


class Launch(NamedTuple):
    """One launch. ``given`` has its inputs, sizes and template arguments by their names."""

    name: str
    source: str
    given: dict[str, Any]
    grid: tuple[int, ...]
    threadgroup: tuple[int, ...]
    outputs: list[mx.array]
    fills: bool


@dataclass
class Recording:
    """What a computation has asked for.

    Attributes:
        launches: Those that its results need.
        sorts: The shape of each sort's keys.
        read_backs: How often the host has fetched values, and so has waited for the GPU.
        submitted: The features that it has started the GPU on.
    """

    launches: list[Launch] = field(default_factory=list)
    sorts: list[tuple[int, ...]] = field(default_factory=list)
    read_backs: int = 0
    submitted: list[mx.array] = field(default_factory=list)

    @property
    def sort_dispatches(self) -> int:
        """MLX takes one to sort runs of keys, two for each round of merging, and one to copy."""
        runs = [math.ceil(shape[-1] / mlx_internals.LONGEST_SINGLE_SORT) for shape in self.sorts]
        return sum(1 if count == 1 else 2 + 2 * (count - 1).bit_length() for count in runs)

    @property
    def folding_operations(self) -> int:
        """MLX's own operations that lead to the vectors of the epilogues."""
        vectors = [each.given.get(name) for each in self.launches for name in _VECTORS]
        return _drawing([vector for vector in vectors if vector is not None]).count("rectangle")


def _drawing(results: Any, **named: mx.array) -> str:
    drawing = io.StringIO()
    mx.export_to_dot(drawing, results, **named)
    return drawing.getvalue()


def _needed_for(results: Any, launches: list[Launch]) -> list[Launch]:
    named = {f"made{i}": each.outputs[0] for i, each in enumerate(launches)}
    reached = set(re.findall(r'-> "made(\d+)"', _drawing(results, **named)))
    return [each for i, each in enumerate(launches) if str(i) in reached]


def _given(source: str, arguments: dict[str, Any]) -> dict[str, Any]:
    names = re.findall(r"[*&] (\w+) \[\[buffer", source)
    names = [name for name in names if not name.endswith(("_strides", "_ndim"))]
    given = dict(zip(names, arguments["inputs"], strict=False))
    for size, buffer, index in re.findall(r"const int (\w+) = (sizes\d+)\[(\d)\]", source):
        given[size] = int(np.asarray(given[buffer])[int(index)])
    return given | dict(arguments["template"])


@contextlib.contextmanager
def _spying(recording: Recording, unstarted: list[Launch]) -> Iterator[None]:
    """Sorts and launches of integers count once the library has started them."""
    sorts: list[tuple[int, ...]] = []

    def settle(*trees: Any) -> bool:
        recording.sorts += sorts
        recording.launches += unstarted
        del sorts[:], unstarted[:]
        return mlx_internals.settle(*trees)

    def waiting(function: Any) -> Any:
        def call(*arguments: Any) -> Any:
            recording.read_backs += 1
            return function(*arguments)

        return call

    def argsort(keys: mx.array, argsort: Any = mx.argsort, **options: Any) -> mx.array:
        sorts.append(keys.shape)
        return argsort(keys, **options)

    patches = [
        *(
            mock.patch.object(mx.array, name, waiting(getattr(mx.array, name)))
            for name in ("item", "tolist", "__bool__", "__int__", "__float__")
        ),
        mock.patch.object(mlx_internals, "np", mock.Mock(asarray=waiting(np.asarray))),
        mock.patch.object(mx, "argsort", argsort),
        mock.patch.object(structures, "settle", settle),
        mock.patch.object(launch, "mx", mock.Mock(wraps=mx, async_eval=recording.submitted.append)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def record(compute: Callable[[], Any], gpu: str = "m1") -> Recording:
    """Call ``compute`` on the Metal route of one of the emulator's GPUs."""
    recording = Recording()
    of_integers: list[Launch] = []
    of_floats: list[Launch] = []

    def run(kernel: Any, **arguments: Any) -> list[mx.array]:
        name, source, *_ = trace.kernel_text(kernel, arguments)
        shapes, dtypes = arguments["output_shapes"], arguments["output_dtypes"]
        makes_integers = not mx.issubdtype(dtypes[0], mx.floating)
        if makes_integers:
            outputs = emulator(kernel, **arguments)
        else:
            outputs = [
                mx.depends(mx.zeros(shape, dtype), arguments["inputs"])
                for shape, dtype in zip(shapes, dtypes, strict=True)
            ]
        threads = arguments["grid"], arguments["threadgroup"]
        fills = arguments["init_value"] is not None
        made = Launch(name, source, _given(source, arguments), *threads, outputs, fills)
        (of_integers if makes_integers else of_floats).append(made)
        return outputs

    with emulated(checked=False, order="forward", gpu=gpu, at_once=True), selfcheck.disabled():
        emulator: Any = launch.set_runner(run)
        run.gpu = emulator.gpu  # type: ignore[attr-defined]
        with _spying(recording, of_integers):
            results = compute()
    recording.launches += _needed_for(results, of_floats)
    return recording
