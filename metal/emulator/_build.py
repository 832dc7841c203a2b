"""Compiles the runtime and the shaders with the clang in the ziglang wheel, and caches them."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from metal.emulator import _lint
from metal.emulator._translate import Translation

_HERE = Path(__file__).resolve().parent
_MACHINE = platform.machine()
_PROCESSORS = {"x86_64": ["-target-cpu", "x86-64-v3"], "aarch64": ["-target-feature", "+neon"]}
_COMMON = ["-triple", f"{_MACHINE}-unknown-linux-gnu", *_PROCESSORS.get(_MACHINE, [])]
_COMMON += ["-mrelocation-model", "pic", "-pic-level", "2", "-relaxed-aliasing"]
_COMMON += ["-ffp-contract=off", "-fgnuc-version=4.2.1", "-fno-rtti", "-ferror-limit", "5"]
_RUNTIME = [*_COMMON, "-x", "c++", "-std=c++20", "-O2", "-fwrapv", "-fvisibility=hidden"]
_SANITIZERS = "thread,array-bounds,signed-integer-overflow,integer-divide-by-zero"
_SHADER = [*_COMMON, "-x", "clcpp", "-cl-std=clc++2021", "-cl-single-precision-constant"]
_SHADER += ["-cl-ext=+all"]  # Only the x86 target has half without being told.
_SHADER += ["-O1", "-fno-unroll-loops", "-flax-vector-conversions=none", "-discard-value-names"]
_SHADER += ["-fbfloat16-excess-precision=none", "-ftrivial-auto-var-init=pattern"]
_SHADER += [f"-fsanitize={_SANITIZERS}", "-mllvm", "-tsan-instrument-func-entry-exit=0"]
_SHADER += ["-mllvm", "-tsan-instrument-read-before-write", "-Wno-everything"]
_SHADER += ["-Werror=return-type", "-Werror=c++11-narrowing", "-disable-llvm-verifier"]
_SHADER += ["-disable-free", "-fno-validate-pch"]
# On Arm this pass narrows loads to 12 bytes, a size that has no hook.
_SHADER += ["-mllvm", "-disable-vector-combine"]
# Shaders run once or twice, so quick code generation pays better than quick code.
_SHADER += ["-mllvm", "-fast-isel", "-mllvm", "-optimize-regalloc=0", "-mllvm", "-disable-lsr"]
_SOURCE_NAME = "shader.clcpp"
_DIAGNOSTIC_LINE = re.compile(rf"^{_SOURCE_NAME}:(\d+):", re.MULTILINE)


class CompileError(Exception):
    """The compiler or the lint refused a text."""

    def __init__(self, message: str, line: int | None) -> None:
        super().__init__(message)
        self.line = line


def unavailable_reason() -> str | None:
    """Why the emulator cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "the Metal emulator runs on Linux only; a Mac runs the shaders themselves"
    if _MACHINE not in _PROCESSORS:
        return f"the Metal emulator runs on x86-64 and aarch64, and this is {_MACHINE}"
    if _MACHINE == "x86_64" and not _has_avx2():
        return "the Metal emulator needs AVX2, which this processor lacks"
    if importlib.util.find_spec("ziglang") is None:
        return "the Metal emulator needs a compiler: pip install ziglang==0.17.1"
    if shutil.which("c++") is None:
        return "the Metal emulator needs the system's C++ compiler, as c++"
    return None


@functools.cache
def _has_avx2() -> bool:
    return b"avx2" in Path("/proc/cpuinfo").read_bytes().split()


def runtime_library() -> Path:
    """The compiled runtime."""

    def build(folder: Path) -> None:
        source = str(_HERE / "runtime" / "runtime.cpp")
        _clang(folder, *_RUNTIME, "-emit-obj", source, "-o", "out.o")
        _link(folder)

    return _cached("runtime.so", build)


def node_library() -> Path:
    """``node.cpp``, compiled against the installed MLX, and so with the system's C++ library."""
    root, source = Path(mx.__file__).parent, _HERE / "node.cpp"

    def build(folder: Path) -> None:
        flags = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{root}/include"]
        _run(folder, "c++", *flags, str(source), f"{root}/lib/libmlx.so", "-o", "out")

    version = importlib.metadata.version("mlx").encode()
    return _cached(f"node-{_digest(version + source.read_bytes())}.so", build)


def shader_library(translation: Translation) -> Path:
    """The compiled variant, which has passed the lint."""

    def build(folder: Path) -> None:
        clang = _shader_compiler(folder, translation)
        with ThreadPoolExecutor(1) as other_core:
            compiled = other_core.submit(clang, "-emit-obj", "-o", "out.o")
            for line, rule in _lint.check_tree(clang("-ast-dump")):
                raise CompileError(rule, line)
            compiled.result()
        _link(folder)

    return _cached(f"{_digest(translation.text.encode())}.so", build)


def line_of(translation: Translation, offset: int) -> int | None:
    """The line that compiled to the code at `offset`, if binutils is there to tell."""
    if shutil.which("addr2line") is None:
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        debug = ["-debug-info-kind=line-tables-only", "-dwarf-version=4"]
        _shader_compiler(folder, translation)(*debug, "-emit-obj", "-o", "out.o")
        _link(folder)
        frames = _run(folder, "addr2line", "--inlines", "--exe=out", hex(offset))
    lines = re.findall(rf"{_SOURCE_NAME}:([1-9]\d*)", frames)
    return int(lines[0]) if lines else None


def _shader_compiler(folder: Path, translation: Translation) -> Callable[..., str]:
    """Writes the text into `folder`, and returns a function that runs clang on it."""

    def precompile(scratch: Path) -> None:
        _clang(scratch, *_SHADER, "-emit-pch", str(_HERE / "shim" / "metal.h"), "-o", "out")

    (folder / _SOURCE_NAME).write_text(translation.text, encoding="utf-8")
    shim = str(_cached("shim.pch", precompile))
    return functools.partial(_clang, folder, *_SHADER, "-include-pch", shim, _SOURCE_NAME)


def _clang(folder: Path, *arguments: str) -> str:
    return _run(folder, zig(), "clang", "-cc1", *arguments)


def _link(folder: Path) -> None:
    _run(folder, zig(), "ld.lld", "-shared", "-Bsymbolic", "--threads=1", "out.o", "-o", "out")


def _run(folder: Path, *command: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        line = _DIAGNOSTIC_LINE.search(done.stderr)
        raise CompileError(done.stderr.strip(), int(line[1]) if line else None)
    return done.stdout


@functools.cache
def zig() -> str:
    """The program in the ziglang wheel, which holds clang and lld."""
    return str(importlib.metadata.distribution("ziglang").locate_file("ziglang/zig"))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


@functools.cache
def _toolchain_digest() -> str:
    files = [*_HERE.glob("shim/*.h"), *_HERE.glob("runtime/*"), Path(__file__), _HERE / "_lint.py"]
    # The precompiled shim refers to its sources by path.
    identity = f"{importlib.metadata.version('ziglang')} {_MACHINE} {_HERE}".encode()
    return _digest(b"".join([identity, *(file.read_bytes() for file in sorted(files))]))


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    """The cache's file `name`. If it is missing, `build` makes it as "out" in a scratch folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    target = cache / "mlx-lattice" / "emulator" / _toolchain_digest() / name
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    # The lock only saves a second process the work; the rename is what keeps the file whole.
    lock_path = target.with_suffix(".lock")
    with lock_path.open("w") as lock, tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if not target.exists():
                build(Path(scratch))
                Path(scratch, "out").replace(target)
        finally:
            lock_path.unlink(missing_ok=True)
    return target
