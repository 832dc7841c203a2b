"""BAL and g2o files, through the command."""

import bz2
import gzip
import json
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice.cli import main
from mlx_lattice.least_squares import read_problem
from tests.fuzz import bal_text, g2o_text
from tests.fuzz.runner import run_case
from tests.least_squares.graphs import graph_cost
from tests.least_squares.scenes import bal_cost

NAMES = ["planar.g2o", "spatial.g2o", "cameras.txt"]


@pytest.fixture
def solved(capsys):
    def run(*args):
        assert main(["solve", *map(str, args), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("name", NAMES)
def test_costs_of_the_input_and_of_the_written_solution(samples, solved, tmp_path, name):
    cost = graph_cost if name.endswith("g2o") else bal_cost
    out = tmp_path / f"{name}.bz2"
    result = solved(samples / name, "--out", out)
    assert result["initial_cost"] == pytest.approx(cost((samples / name).read_text()), rel=1e-10)
    written = bz2.decompress(out.read_bytes()).decode()
    assert result["final_cost"] == pytest.approx(cost(written), rel=1e-10)
    assert result["converged"] and result["final_cost"] < 0.1 * result["initial_cost"]
    assert solved(out)["initial_cost"] == pytest.approx(result["final_cost"], rel=1e-10)


@pytest.mark.parametrize("name", NAMES[1:])
def test_plot_and_plain_output(samples, tmp_path, capsys, name):
    source, picture = tmp_path / f"$[b]_{{${name}", tmp_path / "plot.png"
    source.write_text((samples / name).read_text())
    assert main(["solve", str(source), "--plot", str(picture), "--loss", "huber"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"initial_cost: \d.*\nfinal_cost: +\d", shown) and source.name in shown
    assert picture.read_bytes().startswith(b"\x89PNG")


RESTYLED = {
    "windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
    "tabs": lambda text: text.replace(" ", " \t").rstrip().encode(),
    "comments": lambda text: ("# a title\n\n" + text.replace("\n", " # é\n\n")).encode(),
    "lower case": lambda text: text.lower().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("style", RESTYLED)
@pytest.mark.parametrize("name", NAMES[1:])
def test_restyled_files_read_alike(samples, solved, tmp_path, name, style):
    path = tmp_path / ("problem.GZ" if style == "gzip" else "problem")
    path.write_bytes(RESTYLED[style]((samples / name).read_text()))
    assert (
        solved(path, "--max-steps=0")["costs"] == solved(samples / name, "--max-steps=0")["costs"]
    )


def test_bal_is_a_stream_of_numbers(samples, solved, tmp_path):
    text = (samples / "cameras.txt").read_text()
    (tmp_path / "line").write_text(" ".join(text.split()))
    assert solved(tmp_path / "line")["initial_cost"] == pytest.approx(bal_cost(text))


@pytest.mark.parametrize(("fix", "held"), [("", [0]), ("FIX 3000000000000000007 7\n", [0, 3])])
def test_any_ids_in_any_order_and_held_poses(samples, tmp_path, fix, held):
    lines = []
    for tag, *fields in map(str.split, (samples / "planar.g2o").read_text().splitlines()):
        count = 2 if tag == "EDGE_SE2" else 1
        ids = [str(int(field) * 10**18 + 7) for field in fields[:count]]
        lines.insert(0, " ".join([tag, *ids, *fields[count:]]) + "\n")
    path = tmp_path / "graph.g2o"
    path.write_text(fix + "".join(lines))
    problem, original = read_problem(path), read_problem(samples / "planar.g2o")
    summary = problem.solve(progress=False)
    assert summary.initial_cost == pytest.approx(graph_cost((samples / "planar.g2o").read_text()))
    same = (problem.poses.numpy()[::-1] == original.poses.numpy()).all(axis=1)
    assert np.flatnonzero(same).tolist() == held
    problem.save(path)
    assert path.read_text().count("FIX") == len(fix.split()[1:])


def test_an_isolated_vertex_is_reported_and_kept(samples, tmp_path, capsys):
    path = tmp_path / "graph.g2o"
    path.write_text((samples / "planar.g2o").read_text() + "VERTEX_SE2 77 1.5 2.5 0.5\n")
    assert main(["solve", str(path), "--out", str(path), "--overwrite"]) == 0
    assert re.search("no factor touches these vertices.*: 77", capsys.readouterr().err)
    assert "VERTEX_SE2 77 1.5 2.5 0.5\n" in path.read_text()


PAIR = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 0 0\n"
EDGE = "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n"
CAMERA = "0 0 0 0 0 0 500 0 0\n"
FAULTS = [
    (PAIR + "VERTEX_CAM 2 0 0\n", "line 3: unknown record 'VERTEX_CAM'"),
    ("my problem\n1 1 1\n", "line 1: unknown record 'my'"),
    (PAIR + "\nEDGE_SE2 0 1 1 0\n", "line 4: EDGE_SE2 needs 11 values .* has 4"),
    (PAIR + "VERTEX_SE2 2 0 1,5 0\n", "line 3: '1,5' is not a number"),
    (PAIR + "VERTEX_SE2 2 0 1_5 0\n", "line 3: '1_5' is not a number"),
    (PAIR + "VERTEX_SE2 2.5 0 0 0\n", "line 3: a vertex id must be an integer"),
    (PAIR + "VERTEX_SE2 2 nan 0 0\n", "line 3: 'nan' is a non-finite number"),
    (PAIR + "VERTEX_SE2 1 0 0 0\n", "line 3: duplicate vertex 1, already defined on line 2"),
    (PAIR + EDGE + EDGE.replace("0 1", "0 9", 1), "line 4: missing vertex 9"),
    (PAIR + EDGE + "FIX 5\n", "line 4: missing vertex 5"),
    (PAIR + EDGE + "FIX 0 1\n", "no free vertex"),
    (PAIR + "VERTEX_SE3:QUAT 2 0 0 0 0 0 0 1\n", "line 3: .* mixes 2-D and 3-D"),
    ("VERTEX_SE3:QUAT 2 0 0 0 0 0 0 0\n", "line 1: the quaternion has length 0"),
    (PAIR + EDGE + "EDGE_SE2 1 0 1 0 0 1 2 0 1 0 1\n", "line 4: .* not positive semi-definite"),
    (PAIR + "EDGE_SE2 1 0 1e200 0 0 1 0 0 1 0 1\n", "line 3: Non-finite residual .* vertex 1 to 0"),
    (PAIR, "has no edges"),
    ("\n# nothing\n", "is empty"),
    ("1 1\n0 0 1 1\n" + CAMERA + "1 1 1\n", "line 1: a BAL file starts with"),
    ("1 1 2000000000\n0 0 1 1\n", "line 2: the file ends early"),
    ("1 1 2\n0 0 1\n0 0 1 1\n" + CAMERA + "1 1 1\n", "line 2: observation 0 .* has 3"),
    ("1 1 1\n0 0 1 1\n" + CAMERA + "1 1 1\n7\n8\n", "line 5: the file goes on"),
    ("1 1 2\n0 0 1 1\n0 4 1 1\n" + CAMERA + "1 1 1\n", "line 3: .* missing point 4"),
    ("1 1 1\n-1 0 1 1\n" + CAMERA + "1 1 1\n", "line 2: .* missing camera -1"),
    ("1 1 1\n0 0 1 1\n1e200" + CAMERA[1:] + "1 1 1\n", "line 3: camera 0 turns by"),
    ("1 2 2\n0 0 1 1\n0 1 1 1\n" + CAMERA + "1 1 1 1 1 0\n", "line 3: Non-finite .* observation 1"),
    pytest.param("\n" * 100_002, "line 100001: over 100000 empty", id="empty lines"),
    pytest.param("1" * (2**24 + 1), "line 1: longer than", id="long line"),
]


@pytest.mark.parametrize(("text", "message"), FAULTS)
def test_faults_are_named_with_their_place(tmp_path, capsys, text, message):
    path = tmp_path / "problem.txt"
    path.write_text(text)
    assert main(["solve", str(path), "--out", str(tmp_path / "out")]) == 1
    assert re.search(f"problem.txt.*{message}", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_outputs_that_would_be_lost_or_unreadable_are_refused(samples, tmp_path, capsys):
    picture, graph = str(tmp_path / "a.png"), str(tmp_path / "a.g2o")
    for flags, message in [
        (["--out", picture, "--plot", picture], "its own file"),
        (["--out", graph], "would hold a BAL problem"),
    ]:
        assert main(["solve", str(samples / "cameras.txt"), *flags]) == 1
        assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flag", "name"), [("--out", "a.g2o"), ("--out", "b"), ("--plot", "b.png")]
)
def test_no_file_is_replaced_unasked(tmp_path, capsys, flag, name):
    source, target = tmp_path / "a.g2o", tmp_path / name
    # The refusal comes before the input is even read.
    for path in (source, target):
        path.write_text("precious")
    assert main(["solve", str(source), flag, str(target)]) == 1
    assert "--overwrite" in capsys.readouterr().err and target.read_text() == "precious"
    source.write_text(PAIR + EDGE)
    assert main(["solve", str(source), flag, str(target), "--overwrite"]) == 0
    assert target.read_bytes().startswith((b"VERTEX", b"\x89PNG"))


def test_a_toro_graph_is_not_saved_under_the_name_of_g2o(tmp_path, capsys):
    (tmp_path / "a.graph").write_text("EDGE2 0 1 1 0 0 1 0 1 1 0 0\n")
    assert main(["solve", str(tmp_path / "a.graph"), "--out", str(tmp_path / "a.g2o")]) == 1
    assert "would hold a TORO graph" in capsys.readouterr().err


def test_bal_keeps_its_comments_and_the_digits_of_what_did_not_move(tmp_path):
    text = (
        "# a title\n1 2 1\n0 0 1.1 1 # seen\n" + CAMERA + "# points\n1 1 -9\n0.1 0.2 0.3\n# end\n"
    )
    (tmp_path / "a").write_text(text)
    problem = read_problem(tmp_path / "a", mx.float32)
    problem.solve(progress=False)
    problem.save(tmp_path / "a")
    lines = (tmp_path / "a").read_text().splitlines()
    assert lines[:4] == ["# a title", "1 2 1", "# seen", "0 0 1.1 1.0"] and lines[13] == "# points"
    assert lines[-4:] == ["0.1", "0.2", "0.3", "# end"]


def test_damaged_bytes_and_numbers_beyond_float32(tmp_path):
    for name, data, message in [
        ("a.bz2", bz2.compress((PAIR + EDGE).encode())[:-9], "cut short"),
        ("a.g2o", (PAIR + EDGE).encode("utf-16"), "not UTF-8"),
        ("b.g2o", b"VERTEX_SE2 0 1e39 0 0", "line 1: .* in float32; use float64"),
    ]:
        (tmp_path / name).write_bytes(data)
        with pytest.raises(ValueError, match=message):
            read_problem(tmp_path / name, mx.float32)


@pytest.mark.parametrize("target", [bal_text, g2o_text])
def test_fuzzed_files_get_only_clear_errors(target):
    outcomes = Counter(run_case(target.case, seed) for seed in range(150))
    assert outcomes["refused"] > outcomes["accepted"] > 0


# The initial and converged costs of g2o, GTSAM and Ceres.
REFERENCE = [
    ("intel.g2o", 275.8678654, 22.5023479),
    ("parking-garage.g2o", 8360.009085, 0.61935),
    ("problem-49-7776-pre.txt.bz2", 850912.46068, 13344.3184),
]
GTSAM = [("intel.g2o", 276.9978978, 22.50211654), ("parking-garage.g2o", 8363.601948, 0.6341923996)]


@pytest.mark.parametrize(("name", "initial", "converged"), GTSAM)
def test_reference_problems_as_gtsam_reads_them(shared, solved, name, initial, converged):
    costs = solved(shared / "optim" / name, "--convention=gtsam")["costs"]
    assert (costs[0], costs[-1]) == pytest.approx((initial, converged), rel=1e-8)


@pytest.mark.parametrize(("name", "initial", "converged"), REFERENCE)
def test_reference_problems(shared, solved, name, initial, converged):
    result = solved(shared / "optim" / name)
    assert result["initial_cost"] == pytest.approx(initial, rel=1e-9)
    assert result["final_cost"] == pytest.approx(converged, rel=1e-5) and result["converged"]


@pytest.mark.parametrize("solver", ["auto", pytest.param("cg", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "initial", "converged"), REFERENCE)
def test_reference_problems_in_float32(shared, solved, name, initial, converged, solver):
    result = solved(shared / "optim" / name, "--dtype=float32", "--max-steps=8", "--solver", solver)
    assert result["costs"][0] == pytest.approx(initial, rel=1e-2)
    assert result["final_cost"] == pytest.approx(converged, rel=1e-2)
