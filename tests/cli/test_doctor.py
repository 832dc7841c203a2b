import re

import mlx.core as mx
import pytest

import mlx_lattice
from metal.emulator import emulated
from mlx_lattice.backend.cases import CASES
from mlx_lattice.backend.metal import selfcheck, shader
from mlx_lattice.cli import diagnosis


@pytest.fixture
def only(monkeypatch):
    def keep(*kernels):
        plan = [row for row in diagnosis.PLAN if row[0] in kernels and "16" not in row[1]]
        monkeypatch.setattr(diagnosis, "PLAN", plan)

    return keep


def statuses(result):
    return {check["kernel"]: check["status"] for check in result["checks"]}


def test_the_cpu_route_passes_and_the_report_has_versions(cpu_route, command):
    status, text = command("doctor")
    assert status == 0
    for fact in (mlx_lattice.__version__, mx.__version__, "route cpu", "bfloat16", "gather_gemm"):
        assert fact in text
    assert all(kernel in text for kernel in CASES)
    assert f"All {len(diagnosis.PLAN)} checks passed" in text


def test_the_metal_route_passes_and_every_shader_runs(device, command):
    with selfcheck.disabled():
        status, result = command("doctor", "--json")
    assert (status, result["machine"]["route"]) == (0, "metal")
    if device is not None:
        text = "".join(path.read_text() for path in shader.FOLDER.glob("*.metal"))
        assert set(device.by_kernel) == set(re.findall(r"^KERNEL\(\s*(\w+)", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("spoil", "status", "detail"),
    [
        (lambda y: y.at[3, 1].add(0.01), "mismatch", "1 values differ, from [3, 1]"),
        (lambda y: y.at[0, 0].add(mx.nan), "mismatch", "from [0, 0]"),
        (lambda y: y.astype(mx.float16), "mismatch", "float16"),
        (lambda y: y.reshape(-1, 1, 1, 9999), "error", "ValueError"),
    ],
)
def test_a_broken_kernel_fails(cpu_route, only, command, monkeypatch, spoil, status, detail):
    only("depthwise", "group_by")
    depthwise = cpu_route.depthwise
    monkeypatch.setitem(vars(cpu_route), "depthwise", lambda *operands: spoil(depthwise(*operands)))
    code, result = command("doctor", "--json")
    assert (code, statuses(result)) == (1, {"group_by": "ok", "depthwise": status})
    code, text = command("doctor")
    assert code == 1
    assert status.upper() in text
    assert detail in text


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("if (all(thread_position_in_grid == 0)) out[0] += 1;", "mismatch"),
        ("this does not compile;", "error"),
    ],
)
def test_the_fallback_does_not_hide_a_broken_shader(
    device, only, command, break_shader, statement, status
):
    only("depthwise", "depthwise_weight_gradient")
    break_shader("depthwise", "depthwise", statement)
    code, result = command("doctor", "--json")
    assert (code, statuses(result)) == (1, {"depthwise": status, "depthwise_weight_gradient": "ok"})


def test_a_shader_that_fails_only_its_first_use_check_fails(device, only, command, monkeypatch):
    only("lookup_rows")
    monkeypatch.setattr(selfcheck, "_find_fault", lambda *_: "disagrees.")
    code, result = command("doctor", "--json")
    assert (code, statuses(result)) == (1, {"lookup_rows": "fell back"})


@pytest.mark.parametrize(
    ("name", "status", "unit"), [("m5", "ok", "tensor_ops"), ("m4", "mismatch", "simdgroup")]
)
def test_the_matrix_unit_is_the_one_that_programs_get(
    device, command, monkeypatch, name, status, unit
):
    if device is None:
        pytest.skip("only the emulator can be each GPU")
    plan = [row for row in diagnosis.PLAN if row[:2] == ("weight_gradient", "float16")]
    monkeypatch.setattr(diagnosis, "PLAN", plan)
    monkeypatch.setenv("MLX_METAL_GPU_ARCH", "applegpu_g17g")
    with emulated(gpu=name):
        _, result = command("doctor", "--json")
    assert statuses(result) == {"weight_gradient": status}
    assert result["machine"]["matrix_unit"] == unit


def test_a_missing_extension_fails_on_any_route(route, only, command, monkeypatch):
    only("group_by")
    monkeypatch.setattr("mlx_lattice.backend.mlx_internals._graph_probe", lambda: None)
    status, text = command("doctor")
    assert status == 1
    assert "extension did not load" in text and "mlx-lattice rebuild" in text
