"""The list of shader variants for Apple's compiler, and how that compiler is called."""

import os
import re

import mlx.core as mx
import pytest

from metal import variants
from metal.emulator import TENSOR_INCLUDE, emulated, trace
from mlx_lattice.backend.cases import CASES, Sample
from mlx_lattice.backend.metal import launch, selfcheck, shader
from mlx_lattice.backend.metal.route import ROUTE


@pytest.fixture(scope="module")
def listed():
    return variants.variants()


def test_every_kernel_is_listed_as_mlx_writes_it(listed):
    files = "".join(file.read_text(encoding="utf-8") for file in shader.FOLDER.glob("*.metal"))
    kernels = set(re.findall(r"^KERNEL\(\s*(\w+)", files, re.MULTILINE))
    assert {name.split("-")[0] for name in listed} == kernels
    for name, text in listed.items():
        assert f"[[kernel]] void custom_kernel_{name.split('-')[0]}_" in text and text.isascii()
    on_tensor_ops = {name.split("-")[0] for name, text in listed.items() if TENSOR_INCLUDE in text}
    assert on_tensor_ops == {"packed_gemm", "slab_gemm", "few_channel_gemm", "weight_gradient"}
    assert (variants.HEADERS / variants.PREAMBLE.split('"')[1]).is_file()


@pytest.mark.parametrize("gpu", ["m1", "m5"])
def test_no_other_variant_is_ever_launched(listed, gpu, rng):
    texts = set(listed.values())

    def check(kernel, **arguments):
        name, source, *_ = trace.kernel_text(kernel, arguments)
        assert source in texts, (name, arguments["template"])
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    problems = [(k, d, sizes) for k, c in CASES.items() for d in c.dtypes for sizes in c.sizes]
    for dtype in CASES["gather_gemm"].dtypes * 12:
        c_in, c_out = map(int, 2 ** rng.uniform(0, 9.3, 2))
        problems.append(("gather_gemm", dtype, (5, (c_in,), c_out, (3, None))))
        problems.append(("weight_gradient", dtype, (5, c_in, c_out)))
    with emulated(gpu=gpu), selfcheck.disabled():
        check.gpu = launch.set_runner(check).gpu
        for kernel, dtype, sizes in problems:
            for arguments in CASES[kernel].arguments(Sample(dtype), *sizes):
                getattr(ROUTE, kernel)(*arguments)


@pytest.fixture
def compile_with(tmp_path, monkeypatch):
    """Compiles texts with a stand-in for xcrun, and gives the status and the commands."""
    program, log = tmp_path / "xcrun", tmp_path / "log"
    program.write_text(
        f'#!/bin/sh\ncase "$*" in *sdk-version) echo $SDK; exit;; esac\necho "$*" >> {log}\n'
        'case "$*" in *faulty.metal*) echo "error: no such type" >&2; exit 1;; esac\n'
    )
    program.chmod(0o755)
    log.touch()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def run(sdk, require_tensor_ops=False, **texts):
        monkeypatch.setenv("SDK", sdk)
        for name, text in texts.items():
            (tmp_path / f"{name}.metal").write_text(text)
        status = variants.compile_files(list(tmp_path.glob("*.metal")), require_tensor_ops)
        return status, set(re.findall(r"-std=metal(\S+) .*/(\w+)\.metal", log.read_text()))

    return run


@pytest.mark.parametrize(
    ("sdk", "calls"),
    [
        ("15.5", {("3.1", "plain"), ("3.2", "plain")}),
        ("26.0", {("3.1", "plain"), ("4.0", "plain")}),
        ("26.2", {("3.1", "plain"), ("4.0", "plain"), ("4.0", "tensor")}),
    ],
)
def test_each_variant_is_compiled_in_the_languages_that_have_it(compile_with, sdk, calls):
    assert compile_with(sdk, plain="", tensor=TENSOR_INCLUDE) == (0, calls)


def test_a_refusal_or_an_old_sdk_fails(compile_with, capsys):
    assert compile_with("26.0", require_tensor_ops=True, plain="")[0] == 1
    assert compile_with("26.2", faulty="")[0] == 1
    assert "no such type" in capsys.readouterr().out
