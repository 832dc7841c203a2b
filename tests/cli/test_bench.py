import json
import re
import shutil
from pathlib import Path

import pytest

from mlx_lattice.backend.metal import tiles, tuning
from mlx_lattice.cli import timing, workloads

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tuning" / "tiles-v1.json"
CASE = "gather_gemm/32/float32"


@pytest.fixture
def one_case(monkeypatch):
    case = tiles.CASES[CASE]
    case = case._replace(candidates=case.candidates[:2])
    monkeypatch.setattr(tiles, "CASES", {CASE: case})
    return case.candidates


def test_the_default_shell_is_the_published_one():
    shell = workloads.Shell(128)
    assert (shell.voxels, shell.pairs) == (64_160, 831_680)


def test_every_workload_is_timed_beside_its_comparisons(command):
    status, result = command("bench", "--quick", "--json")
    assert status == 0
    rows = {(row["workload"], row["channels"], row["dtype"]): row for row in result["results"]}
    assert {("relation 3³", None, "int32"), ("MinkUNet18", None, "float32")} <= set(rows)
    assert all(row["ms"] > 0 and row["reference"]["ms"] > 0 for row in rows.values())
    row = rows["convolution 3³", 256, "float16"]
    assert row["gflops"] * row["ms"] * 1e6 == pytest.approx(2 * result["shell"]["pairs"] * 256**2)
    assert row["share"] == row["gflops"] / row["matmul"]["gflops"] > 0


@pytest.mark.parametrize("gpu", ["m5"])
def test_an_m5_times_both_paths_in_a_report_that_pastes(device, command, monkeypatch):
    if device is None:
        pytest.skip("only the emulator can be an M5")
    rows = [row for row in workloads.WORKLOADS if row.channels == 32]
    monkeypatch.setattr(workloads, "WORKLOADS", rows)
    case = {"channels": 32, "voxels": workloads.Shell(4, rough=True).voxels}
    monkeypatch.setattr(timing, "_PUBLISHED", timing._PUBLISHED | case)
    monkeypatch.setenv("COLUMNS", "40")
    status, text = command("bench")
    table = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("|")]
    assert status == 0 and {len(row) for row in table} == {8}
    assert [(row[1].strip(), row[2].strip()) for row in table[2:]] == [
        ("float32", "simdgroup"),
        ("float16", "tensor_ops"),
        ("float16", "simdgroup"),
    ]
    assert re.search(r"19.6 ms .* Here: \S+ ms \(tensor_ops\) and \S+ ms \(simdgroup\)", text)
    assert "matrix_unit tensor_ops" in text and device.tensor_ops > 0


def test_a_comparison_on_a_smaller_shell_says_so(command, monkeypatch):
    monkeypatch.setattr(workloads, "WORKLOADS", workloads.WORKLOADS[:3])
    status, text = command("bench", "--quick", "--size", "16")
    assert status == 0
    for fragment in ("shell has 848 voxels", "(192)", "smaller shell", "19.6 ms"):
        assert fragment in text


def test_refusals(command, reference_route):
    assert command("bench", "--size", "0") == (
        1,
        "mlx-lattice bench: --size is 0; pass a diameter from 4 to 512.\n",
    )
    status, text = command("bench", "--tune")
    assert status == 1
    assert "nothing to tune" in text


@pytest.mark.parametrize(("rival_seconds", "winner"), [(0.5, 1), (0.99, 0), (2, 0)])
def test_tuning_keeps_a_clear_winner(device, one_case, command, monkeypatch, rival_seconds, winner):
    def seconds(clock, work):
        return 1 if tiles.chosen(CASE) == one_case[0] else rival_seconds

    monkeypatch.setattr(timing._Clock, "time", seconds)
    status, text = command("bench", "--tune", "--quick")
    assert status == 0
    assert str(tuning.tiles_path()) in text
    assert tuning.read_tiles(tuning.tiles_path()) == {CASE: one_case[winner]}
    assert tiles.chosen(CASE) == one_case[winner]


def test_tuning_never_keeps_a_tile_that_fails(device, one_case, command, break_shader):
    default, other = one_case
    sizes = f"ROWS == {default.rows} && COLUMNS == {default.columns}"
    break_shader("gemm", "packed_gemm", f'static_assert(!({sizes}), "broken");')
    status, result = command("bench", "--tune", "--quick", "--json")
    (case,) = result["tuned"]
    assert (status, case["default_ms"], case["tile"]) == (0, None, list(other))
    assert case["ms"] > 0


def test_version_1_files_open(device):
    tuning.tiles_path().parent.mkdir(parents=True)
    shutil.copy(FIXTURE, tuning.tiles_path())
    tuning._stored_for.cache_clear()
    assert tuning.stored_tiles() == {CASE: (32, 32, 32)}
    assert tiles.chosen(CASE) == tiles.CASES[CASE].candidates[0]


def test_version_2_files_open(device):
    tuning.tiles_path().parent.mkdir(parents=True)
    shutil.copy(FIXTURE.with_name("tiles-v2.json"), tuning.tiles_path())
    tuning._stored_for.cache_clear()
    assert tiles.chosen(CASE) == tiles.Tile(64, 32, 16, simds=1, packed=True)


def test_choices_belong_to_one_device_and_release(device, monkeypatch):
    tuning.store_tiles({CASE: (32, 32, 32)})
    for name, value in (("device_name", lambda: "Apple M9"), ("__version__", "99.0")):
        with monkeypatch.context() as patch:
            patch.setattr(tuning, name, value)
            tuning._stored_for.cache_clear()
            assert tuning.stored_tiles() == {}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (json.dumps({"format_version": 3}), "format version 3"),
        ('{"format_version": 1, "tiles": {"a": 3}}', "not a file of tuned tiles"),
        ("[", "not a file of tuned tiles"),
    ],
)
def test_an_unreadable_file_is_named_and_the_defaults_serve(device, contents, message):
    tuning.store_tiles({}).write_text(contents)
    with pytest.warns(RuntimeWarning, match=message):
        assert tiles.chosen(CASE) == tiles.CASES[CASE].candidates[0]
