"""Building the C++ extension again, for the MLX that is installed now.

Only the thin binding depends on MLX. The package holds a *kit* of that source, nanobind's and the
compiled kernels, so a compiler is all that this needs.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from mlx_lattice._util.files import atomic_path, check_writable
from mlx_lattice.backend import cpu

# As in cpp/binding/CMakeLists.txt and nanobind's own rules.
_COMPILING = (
    *("-std=c++20", "-Os", "-fPIC", "-fvisibility=hidden", "-w"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-DNDEBUG", "-DNB_DOMAIN=mlx", "-DNB_COMPACT_ASSERTIONS"),
)
# A wrong build may crash, so another process tries it.
_TRIAL = """
import sys
sys.path.insert(0, sys.argv[1])
import mlx.core as mx, _native
_native.is_tracer(mx.array(0))
"""
_SHOWN_LINES = 6


class _OtherNanobindError(OSError):
    """The extension was built, but it does not know MLX's arrays."""


def rebuild(nanobind: str | None = None) -> Path:
    """Replace the extension with one for this MLX. If that fails, the old one stays.

    Args:
        nanobind: A release of nanobind to download and build with. By default it is the kit's, and
            the newest one if MLX has moved on from that.

    Returns:
        The new file.
    """
    kit = _find_kit()
    target = kit.parent / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    check_writable(target)
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch, target.name)
        try:
            _build(kit, _download(built.parent, nanobind) if nanobind else kit / "nanobind", built)
        except _OtherNanobindError:
            if nanobind:
                raise
            _build(kit, _download(built.parent), built)
        # Writing in place would crash a process that has the old file loaded.
        with atomic_path(target) as partial:
            shutil.copy(built, partial)
    return target


def _find_kit() -> Path:
    # An editable install has the Python files in one folder and what was built in another.
    for folder in cpu.__path__:
        if (kit := Path(folder, "kit")).is_dir():
            return kit
    raise OSError(
        "This copy of mlx-lattice was not installed whole. In your checkout, run: "
        "pip install --force-reinstall --no-deps ."
    )


def _build(kit: Path, nanobind: Path, built: Path) -> None:
    mlx, version = Path(mx.__file__).parent, mx.__version__  # type: ignore[attr-defined]
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if sys.platform == "darwin":
        compiler += ["-arch", "arm64", "-mmacosx-version-min=14.0"]
        library, linking = "libmlx.dylib", ["-bundle", "-undefined", "dynamic_lookup"]
    else:
        library, linking = "libmlx.so", ["-shared", "-pthread"]
    headers = [kit, mlx / "include", nanobind / "include", nanobind / "ext/robin_map/include"]
    flags = [*_COMPILING, *(f"-I{folder}" for folder in [*headers, sysconfig.get_path("include")])]
    flags.append(f'-DLATTICE_MLX_VERSION="{".".join(version.split(".")[:3])}"')
    advice = (
        f"The extension did not compile for MLX {version}. It needs a C++20 compiler, which on a "
        "Mac comes with 'xcode-select --install'. If you have one, update mlx-lattice and MLX"
    )

    def compiled(source: Path) -> Path:
        result = built.with_name(f"{source.stem}.o")
        _run([*compiler, *flags, "-c", source, "-o", result], advice)
        return result

    sources = [nanobind / "src/nb_combined.cpp", *sorted(kit.glob("binding/*.cpp"))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sources))
    libraries = [kit / "liblattice_kernels.a", mlx / "lib" / library]
    linking.append(f"-Wl,-rpath,{mlx / 'lib'}")
    _run([*compiler, *linking, *objects, *libraries, "-o", built], advice)
    _try(built, version)


def _try(built: Path, version: str) -> None:
    try:
        _run(
            [sys.executable, "-P", "-c", _TRIAL, built.parent],
            f"The new extension does not work with MLX {version}. Pass --nanobind with the "
            "release of nanobind that MLX's CMakeLists.txt names",
        )
    except OSError as error:
        raise _OtherNanobindError(*error.args) from None


def _download(scratch: Path, release: str | None = None) -> Path:
    # An environment that uv made has no pip.
    uv = shutil.which("uv")
    pip = [uv, "pip"] if uv else [sys.executable, "-m", "pip"]
    wanted = f"nanobind=={release}" if release else "nanobind"
    _run(
        [*pip, "install", "--quiet", "--no-deps", "--target", scratch, wanted],
        f"This needs {wanted}, which could not be downloaded. Try again when you are online",
    )
    return scratch / "nanobind"


def _run(command: Sequence[str | Path], advice: str) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise OSError(f"{advice}. ({error})") from None
    if done.returncode:
        lines = done.stderr.splitlines()
        telling = [line for line in lines if "error" in line.lower()] or lines
        raise OSError(f"{advice}. ({' '.join(telling[:_SHOWN_LINES])})")
