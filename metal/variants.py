"""Write the text of every shader variant, and compile each with Apple's compiler.

    python -m metal.variants FOLDER [--compile]

A user's Mac compiles a variant only when it first runs, so one that Apple's compiler refuses could
go unseen for long. The text is what MLX itself generates. Writing it needs no GPU.
"""

import argparse
import hashlib
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from metal.emulator import GPUS, TENSOR_INCLUDE, trace
from mlx_lattice.backend import NO_EPILOGUE, Epilogue
from mlx_lattice.backend.cases import CASES, FLOATS, Sample
from mlx_lattice.backend.metal import launch, matrix_unit, selfcheck, tiles
from mlx_lattice.backend.metal.products import weight_gradient
from mlx_lattice.backend.metal.route import ROUTE

HEADERS = Path(mx.__file__).with_name("include")
# MLX puts this file, with its includes expanded, before the text of each custom kernel.
PREAMBLE = '#include "mlx/backend/metal/kernels/utils.h"\n'
# Rows may have any width, and these are those of one to four spatial axes.
_WIDTHS = (2, 3, 4, 5)
_WITH_WIDTH = (
    "unique_rows",
    "lookup_rows",
    "count_distinct",
    "search_table",
    "count_neighbors",
    "nearest_neighbors",
)
_FIRST_SDK_WITH_TENSOR_OPS = (26, 2)


class _Collector:
    """Stands in for the GPU, and keeps the text of each launch. Every result is zero."""

    gpu = GPUS["m5"]

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._seen: set[Any] = set()

    def __call__(self, kernel: trace.Kernel, **arguments: Any) -> list[mx.array]:
        shapes, dtypes = arguments["output_shapes"], arguments["output_dtypes"]
        inputs = [(x.dtype, min(x.size, 8), x.ndim > 0) for x in arguments["inputs"]]
        if (key := (kernel, str(arguments["template"]), *inputs, *dtypes)) not in self._seen:
            self._seen.add(key)
            name, source, *_ = trace.kernel_text(kernel, arguments)
            self.texts[f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:12]}"] = source
        return list(map(mx.zeros, shapes, dtypes))


def _cases() -> Iterator[tuple[str, mx.Dtype, tuple[Any, ...], dict[str, Any]]]:
    for kernel, case in CASES.items():
        yield from ((kernel, dtype, case.sizes[0], {}) for dtype in case.dtypes)
    for kernel, width in itertools.product(_WITH_WIDTH, _WIDTHS):
        yield kernel, mx.int32, (), {"width": width}
    for dtype in FLOATS:
        yield "segment_match", dtype, (), {}
        yield "channel_affine", dtype, (), {"vectors": mx.float32}
        for kernel in ("channel_sums", "channel_combine"):
            yield from (
                (kernel, dtype, (), {"others": o}) for o in itertools.product(FLOATS, FLOATS)
            )


def _attend(sample: Sample) -> None:
    for widest, less, extras in itertools.product(range(16, 129, 16), (0, 1), (False, True)):
        width = widest - less
        for problem in CASES["attention"].arguments(sample, ((1, 1),), width, width, extras):
            queries, keys, values, groups, scoring = problem
            attended = ROUTE.attention_forward(queries, keys, values, groups, scoring)
            ROUTE.attention_gradient(queries, keys, values, groups, scoring, attended, attended.out)


def _multiply(sample: Sample) -> None:
    """Every tile, at each number of channels that could cut it short."""
    kernel_map, rows = sample.kernel_map(3, 9), sample.floats(9, 256)
    enough_to_split = sample.floats(600, 8)
    ROUTE.weight_gradient(enough_to_split, enough_to_split, None)
    for stored in FLOATS:
        for weight in (sample.floats(8, 3, 8, dtype=stored), sample.packed((8, 3, 8), 4, stored)):
            ROUTE.gather_gemm([rows[:, :8]], weight, kernel_map, NO_EPILOGUE)
    for turn in range(max(len(case.candidates) for case in tiles.CASES.values())):
        choices = {n: c.candidates[turn % len(c.candidates)] for n, c in tiles.CASES.items()}
        with tiles.override(choices):
            for channels in range(16, 257, 16):
                for vectors in {sample.dtype, mx.float32}:
                    epilogue = Epilogue(shift=mx.zeros(channels, vectors))
                    for c_in, links in ((3, kernel_map), (8, kernel_map), (8, None)):
                        weight = mx.zeros((channels, 3 if links else 1, c_in), sample.dtype)
                        ROUTE.gather_gemm([rows[:, :c_in]], weight, links, epilogue)
                for narrow_bytes in (weight_gradient.NARROW_BYTES, 0):
                    with mock.patch.object(weight_gradient, "NARROW_BYTES", narrow_bytes):
                        ROUTE.weight_gradient(rows[:, :channels], rows, kernel_map)


def variants() -> dict[str, str]:
    """The text that MLX generates for each variant, by a name that starts with its kernel's."""
    collector = _Collector()
    previous = launch.set_runner(collector)
    try:
        with selfcheck.disabled():
            for kernel, dtype, sizes, named in _cases():
                for arguments in CASES[kernel].arguments(Sample(dtype), *sizes, **named):
                    getattr(ROUTE, kernel)(*arguments)
            for dtype in FLOATS:
                _attend(Sample(dtype))
                for unit in matrix_unit.units(dtype):
                    with matrix_unit.at_most(unit):
                        _multiply(Sample(dtype))
    finally:
        launch.set_runner(previous)
    return dict(sorted(collector.texts.items()))


def _xcrun(*arguments: Any) -> subprocess.CompletedProcess[str]:
    command = ["xcrun", "--sdk", "macosx", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def _languages(sdk: tuple[int, ...], needs_tensor_ops: bool) -> list[tuple[str, str]]:
    """The versions of Metal and of macOS to compile for: our oldest, and MLX's for this system."""
    if needs_tensor_ops and sdk < _FIRST_SDK_WITH_TENSOR_OPS:
        return []
    newest = "4.1" if sdk[0] >= 27 else "4.0" if sdk[0] >= 26 else "3.2" if sdk[0] >= 15 else "3.1"
    own = (newest, ".".join(map(str, sdk[:2])))
    return [own] if needs_tensor_ops or newest == "3.1" else [("3.1", "14.0"), own]


def compile_files(files: list[Path], require_tensor_ops: bool = False) -> int:
    """Compile these with ``xcrun metal``, print what it refuses, and return the exit status."""
    sdk = tuple(map(int, _xcrun("--show-sdk-version").stdout.split(".")))
    if require_tensor_ops and sdk < _FIRST_SDK_WITH_TENSOR_OPS:
        print(f"The SDK is {sdk}, and the tensor operations need that of macOS 26.2.")
        return 1
    jobs = [
        (file, *versions)
        for file in files
        for versions in _languages(sdk, TENSOR_INCLUDE in file.read_text(encoding="ascii"))
    ]

    def is_refused(job: tuple[Path, str, str]) -> bool:
        file, language, system = job
        flags = [f"-std=metal{language}", f"-mmacosx-version-min={system}", "-fno-fast-math"]
        compiled = file.with_suffix(f".{language}.air")
        done = _xcrun("metal", *flags, "-I", HEADERS, "-c", file, "-o", compiled)
        if done.returncode:
            print(f"{file}, as Metal {language}:\n{done.stderr}")
        return bool(done.returncode)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        refused = sum(pool.map(is_refused, jobs))
    left_out = len(files) - len({job[0] for job in jobs})
    print(f"{refused} of {len(jobs)} compilations failed; {left_out} variants need a newer SDK.")
    return int(refused > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="where the texts go")
    parser.add_argument("--compile", action="store_true", help="compile them; this needs Xcode")
    parser.add_argument(
        "--require-tensor-ops", action="store_true", help="fail if Xcode is too old for those"
    )
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    files = []
    for name, text in variants().items():
        files.append(options.folder / f"{name}.metal")
        # MLX tells Metal that the text is ASCII.
        files[-1].write_text(PREAMBLE + text, encoding="ascii")
    print(f"Wrote {len(files)} variants to {options.folder}.")
    return compile_files(files, options.require_tensor_ops) if options.compile else 0


if __name__ == "__main__":
    sys.exit(main())
