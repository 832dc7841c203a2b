import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest

from mlx_lattice import backend
from mlx_lattice.backend import Epilogue, reference, using_route
from mlx_lattice.backend.cases import FLOATS, Sample
from mlx_lattice.backend.metal import selfcheck, shader
from mlx_lattice.backend.metal.selfcheck import ShaderWarning
from tests.backend.agreement import assert_close

WRONG = ("gemm.metal", "int(links[group] >> kSlotBits)", "int(links[0] >> kSlotBits)")
REFUSED = ("gemm.metal", "const int later_job =", "const int later_job = undeclared +")
OTHER_LANES = (
    "fragments.h",
    "((lane >> 2) & 2) + (lane & 1)",
    "((lane >> 3) & 1) + 2 * (lane & 1)",
)


@pytest.fixture
def gpu():
    return "m1"


@pytest.fixture(autouse=True)
def first_contact(device, tmp_path, monkeypatch):
    """A machine on which no shader has been checked."""
    monkeypatch.setattr(selfcheck, "cache_folder", lambda: tmp_path / "cache")
    selfcheck.forget()
    yield
    selfcheck.forget()


@pytest.fixture
def edit(tmp_path, monkeypatch):
    def replace(file, old, new):
        folder = tmp_path / "shaders"
        shutil.copytree(shader.FOLDER, folder, ignore=shutil.ignore_patterns("emulator"))
        text = (folder / file).read_text()
        assert old in text
        (folder / file).write_text(text.replace(old, new))
        monkeypatch.setattr(shader, "FOLDER", folder)

    return replace


def convolution(dtype=mx.float32):
    """A function, its input, and what the reference makes of that."""
    sample = Sample()
    kernel_map = sample.kernel_map("submanifold", 30, 1)
    feats, weight = sample.floats(30, 8, dtype=dtype), sample.floats(8, 3, 8, dtype=dtype)
    with mx.stream(mx.cpu):
        expected = reference.ROUTE.gather_gemm([feats], weight, kernel_map, Epilogue())
    return lambda x: backend.gather_gemm([x], weight, kernel_map), feats, expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [(WRONG, "disagrees"), (OTHER_LANES, "disagrees"), (REFUSED, "compile")],
    ids=["wrong", "other-lanes", "refused"],
)
def test_a_broken_shader_warns_once_and_the_reference_takes_over(edit, fault, message):
    edit(*fault)
    with pytest.warns(ShaderWarning) as caught:
        for dtype in (mx.float32, mx.float32, mx.float16):
            convolve, feats, expected = convolution(dtype)
            assert_close(convolve(feats), expected)
    (text,) = (str(warning.message) for warning in caught)
    assert "packed_gemm (gemm.metal)" in text and message in text and "mlx-lattice doctor" in text
    assert len(backend.backend_info()["failed_shaders"]) == 2


def test_a_gpu_that_sums_float16_in_float16_is_found_out(edit):
    last = "  simdgroup_multiply_accumulate(sums[1], left, high, sums[1]);"
    element = "sums[1].thread_elements()[0]"
    edit("fragments.h", last, f"{last} {element} = O({element});")
    convolve, feats, _ = convolution(mx.float16)
    with pytest.warns(ShaderWarning, match="disagrees"):
        mx.eval(mx.grad(lambda x: convolve(x).sum())(feats))
    assert {label.split("(")[0] for label in selfcheck.failures()} == {
        "gather_gemm",
        "weight_gradient",
    }


def test_sound_shaders_go_on_beside_a_broken_one(edit, device):
    edit(*WRONG)
    convolve, feats, _ = convolution()
    with pytest.warns(ShaderWarning):
        mx.eval(backend.channel_moments(convolve(feats)))
    assert [label.split("(")[0] for label in selfcheck.failures()] == ["gather_gemm"]


def test_with_the_check_disabled_a_fault_shows(edit):
    edit(*WRONG)
    convolve, feats, expected = convolution()
    with selfcheck.disabled():
        assert not mx.allclose(convolve(feats), expected, atol=1e-2)


@pytest.mark.parametrize("broken", [False, True])
def test_first_use_inside_grad(edit, broken, monkeypatch):
    if broken:
        edit(*WRONG)
    convolve, feats, _ = convolution()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradient = mx.grad(lambda x: mx.square(convolve(x)).sum())(feats)
    assert len(caught) == broken
    with using_route("reference"), mx.stream(mx.cpu):
        assert_close(gradient, mx.grad(lambda x: mx.square(convolve(x)).sum())(feats))


def test_first_use_while_mx_compile_traces(edit):
    edit(*REFUSED)
    convolve, feats, expected = convolution()
    # The emulator switches compiling off, but the fallback needs no emulator.
    traced = []

    def function(x):
        traced.append(backend.read_back(x) is None)
        mx.eval(backend.channel_moments(mx.ones((3, 2))))
        return convolve(x)

    with pytest.warns(ShaderWarning) as caught:
        result = mx.compile(function)(feats)
    assert traced == [True] and len(caught) == 1
    assert_close(result, expected, slack=50)


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_a_check_can_read_a_count_back_while_mlx_traces(transform):
    index = backend.RowIndex(Sample().cloud(20))
    transform(lambda x: x + backend.coarsen(index, (2, 2, 2)).count)(mx.ones(2))
    assert not selfcheck.failures()


@pytest.fixture
def checks(monkeypatch):
    """Grows by one whenever a check really runs."""
    ran, find_fault = [], selfcheck._find_fault
    monkeypatch.setattr(selfcheck, "_find_fault", lambda *a: ran.append(1) or find_fault(*a))
    return ran


def use_a_shader(dtype=mx.float32):
    mx.eval(backend.channel_affine(mx.ones((3, 4), dtype), Epilogue(activation="relu")))


def test_each_variant_is_checked_once(checks):
    for dtype in FLOATS * 2:
        use_a_shader(dtype)
    assert len(checks) == len(FLOATS)


def test_a_pass_is_remembered_per_version_device_and_source(checks, monkeypatch, edit):
    def checks_in_a_new_process():
        checks.clear()
        selfcheck.forget()
        use_a_shader()
        return len(checks)

    assert [checks_in_a_new_process(), checks_in_a_new_process()] == [1, 0]
    monkeypatch.setattr(selfcheck, "__version__", "99")
    assert checks_in_a_new_process() == 1
    monkeypatch.setattr(selfcheck, "device_name", lambda: "Apple M99")
    assert checks_in_a_new_process() == 1
    edit("common.h", "// Shared", "//  Shared")
    assert checks_in_a_new_process() == 1


def test_a_failure_is_reported_in_every_process(edit):
    edit(*WRONG)
    convolve, feats, _ = convolution()
    for _ in range(2):
        selfcheck.forget()
        with pytest.warns(ShaderWarning):
            convolve(feats)


def test_a_cache_that_cannot_be_written_is_no_error(tmp_path, checks):
    (tmp_path / "cache").write_text("a file where the folder should be")
    use_a_shader()
    use_a_shader()
    assert len(checks) == 1 and not selfcheck.failures()


def test_first_use_in_another_thread(checks):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(use_a_shader).result()
    use_a_shader()
    assert len(checks) == 1 and not selfcheck.failures()


def test_a_check_leaves_the_random_state_alone():
    mx.random.seed(0)
    expected = mx.random.uniform().item()
    mx.random.seed(0)
    use_a_shader()
    assert mx.random.uniform().item() == expected
