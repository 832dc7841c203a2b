"""Choosing the tensor operations, and doing without them where they fail."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from metal.emulator import emulated
from metal.emulator.errors import BuildFault
from mlx_lattice import backend
from mlx_lattice.backend import NO_EPILOGUE
from mlx_lattice.backend.cases import Sample
from mlx_lattice.backend.metal import device as metal_device, selfcheck, shader
from mlx_lattice.backend.metal.device import Gpu
from mlx_lattice.backend.metal.products import convolution
from tests.backend.agreement import agree


@pytest.fixture(autouse=True)
def first_contact(device, tmp_path, monkeypatch):
    if device is None:
        pytest.skip("only the emulator can be each GPU")
    monkeypatch.setattr(selfcheck, "cache_folder", lambda: tmp_path)
    selfcheck.forget()
    yield
    selfcheck.forget()


def multiply(kernel, dtype=mx.float16):
    sample = Sample(dtype)
    kernel_map, feats = sample.kernel_map(3, 40), sample.floats(40, 8)
    if kernel == "weight_gradient":
        return agree(kernel, feats, feats, kernel_map)
    return agree(kernel, [feats], sample.floats(8, 3, 8), kernel_map, NO_EPILOGUE)


@pytest.mark.parametrize(
    ("architecture", "release", "expected"),
    [
        ("applegpu_g17g", "25.2.0", True),
        ("applegpu_g17s", "25.10.0", True),
        ("applegpu_g18g", "27.0.0", True),
        ("applegpu_g18p", "25.2.0", True),
        ("applegpu_g17p", "25.2.0", False),
        ("applegpu_g17g", "25.1.0", False),
        ("applegpu_g16s", "27.0.0", False),
        ("air64_v27", "25.2.0", False),
    ],
)
def test_the_system_and_the_gpu_decide(monkeypatch, architecture, release, expected):
    facts = {"device_name": "Apple", "architecture": architecture}
    monkeypatch.setattr(mx, "device_info", lambda _: facts)
    monkeypatch.setattr(metal_device.platform, "release", lambda: release)
    gpu = metal_device._real_gpu.__wrapped__()
    assert isinstance(gpu, Gpu) and gpu.has_tensor_ops == expected


@pytest.mark.parametrize("kernel", ["gather_gemm", "weight_gradient"])
@pytest.mark.parametrize(
    ("name", "unit"), [("m1", "simdgroup"), ("m4", "simdgroup"), ("m5", "tensor_ops")]
)
def test_only_half_precision_on_an_m5_takes_them(kernel, name, unit):
    with emulated(gpu=name, at_once=True) as counts:
        multiply(kernel, mx.float32)
        assert counts.tensor_ops == 0
        multiply(kernel)
        assert backend.backend_info()["matrix_unit"] == unit
    assert (counts.tensor_ops > 0) == (unit == "tensor_ops")


@pytest.mark.parametrize("kernel", ["gather_gemm", "weight_gradient"])
def test_the_check_finds_out_an_older_gpus_lanes(monkeypatch, kernel):
    monkeypatch.setenv("MLX_METAL_GPU_ARCH", "applegpu_g17g")
    with emulated(gpu="m4", at_once=True) as counts:
        assert backend.backend_info()["matrix_unit"] == "tensor_ops"
        with selfcheck.disabled(), pytest.raises(AssertionError, match="values differ"):
            multiply(kernel)
        with pytest.warns(selfcheck.ShaderWarning, match="with simdgroup.h takes over") as caught:
            multiply(kernel)
        counts.reset()
        for other in ("gather_gemm", "weight_gradient"):
            multiply(other, mx.bfloat16)
        facts = backend.backend_info()
    assert len(caught) == len(facts["failed_shaders"]) == 1 and "disagrees" in str(
        caught[0].message
    )
    assert facts["matrix_unit"] == "simdgroup" and counts.mmas > 0 and counts.tensor_ops == 0


def test_an_older_system_could_not_compile_their_header(monkeypatch):
    monkeypatch.setattr(convolution, "matrix_unit", lambda _: "tensor_ops")
    with emulated(gpu="m1"), selfcheck.disabled(), pytest.raises(BuildFault, match="macOS has no"):
        multiply("gather_gemm")


def test_the_calls_and_the_lanes_are_those_of_the_installed_mlx():
    def squeezed(path):
        return re.sub(r"//.*|\s", "", path.read_text(encoding="utf-8"))

    kernels = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    theirs, ours = squeezed(kernels / "steel/gemm/nax.h"), squeezed(shader.FOLDER / "tensor_ops.h")
    names = set(re.findall(r"(?:mpp|metal)::[\w:]+|get_\w+|#include<.*?>", ours))
    assert len(names) >= 8 and [name for name in names if name not in theirs] == []
    assert "descriptor(16,32,16,transpose_a,transpose_b,true," in theirs
    assert "fm=((qid&4)|((simd_lane_id>>1)&3))+(idx>>2)*8" in theirs
    assert "fn=((qid&2)|(simd_lane_id&1))*4+idx%4" in theirs
