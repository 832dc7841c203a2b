import copy
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mlx_lattice import artifact
from mlx_lattice.artifact.format import dialect, limits
from mlx_lattice.artifact.plan import RuntimePlan, plan_of

GRAPH = (Path(__file__).parents[1] / "fixtures/artifact/grammar/graph.mlir").read_text()
OLD_LAYOUT = GRAPH.replace("conv3d_o_xyz_i", "conv3d_o_zyx_i")


def diagnostics(graph):
    status = artifact.lattice_graph_status(graph)
    assert not status.valid
    return status.diagnostics


def test_the_dialect_has_31_operations():
    assert len(dialect.DEFINITIONS) == 31


def test_a_plan_holds_plain_read_only_values():
    plan = plan_of(GRAPH)
    assert [argument.name for argument in plan.args] == ["arg0", "arg1", "arg2"]
    assert plan.returns == ("v11", "v13")
    assert [output.abi_name for output in plan.outputs] == ["voxels", "scores"]
    weight, conv, decompose, activation = (plan.ops[index] for index in (1, 3, 4, 5))
    assert weight.attrs == {
        "sym_name": "stem.weight",
        "storage_key": "stem.weight",
        "layout": "conv3d_o_xyz_i",
        "packing": {"kind": "int8", "group_size": 32, "scale_dtype": "f16", "mode": "affine"},
    }
    assert (conv.definition.name, conv.operands) == ("normalized_subm_conv3d", ("v3", "v4", "v5"))
    assert conv.attrs["kernel_size"] == (3, 1, 1)
    assert activation.operands == decompose.results[1:2]
    assert activation.attrs["alpha"] == float(np.float32(0.1))
    assert activation.attrs["threshold"] == math.inf
    with pytest.raises(TypeError):
        weight.attrs["packing"]["kind"] = "dense"
    assert copy.deepcopy(plan) == plan


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(", ", ' // a "comment" with {{{ and é\n\t,'),
        lambda text: text.replace(" = ", "=").replace(" : ", ":").replace(" -> ", "->"),
        lambda text: text.replace('"stem.bias"', r'"stem\2Ebias"'),
        lambda text: text.replace("%p:3", "%p0, %p1, %p2").replace("%p#1", "%p1"),
    ],
)
def test_spelling_does_not_matter(respell):
    assert plan_of(respell(GRAPH)) == plan_of(GRAPH)


@pytest.mark.parametrize(
    ("old", "new", "points_at", "cause"),
    [
        ("%x, %w, %b", "%x, %w %b", "%b {", "syntax error: found '%b', expected"),
        ("%x, %w, %b", "%x, %ww, %b", "%ww", "undefined value %ww"),
        ("%x, %w, %b", "%x, %w, %w", "%w {", "used with type !lattice.weight<bias"),
        ("%x, %w, %b", "%x", "lattice.normalized", "takes 2 or 3 SSA operands"),
        ("%s = ", "%a = ", "%a = lattice.softmax", "redefinition of value %a"),
        ("lattice.softmax", "lattice.argmax", "lattice.argmax", "unknown lattice operation"),
        ("lattice.softmax", "math.exp", "math.exp", "only lattice operations and func.return"),
        ("lattice.softmax %g", "arith.constant 1.0", "arith.c", "only lattice operations"),
        ("axis = -1", "axis = 0", "axis", "one of -1, 1"),
        ("axis = -1", "axis = -1, axis = 1", "axis = 1", "duplicate attribute axis"),
        ("axis = -1", "axis = -1, dim = 1", "lattice.softmax", "unknown attrs: dim"),
        ("{axis = -1}", "", "lattice.softmax", "missing required attrs: axis"),
        ("1.0e-08", "1e-08", "1e-08", "needs a decimal point"),
        ("1.0e-08 : f32", "1.0e-08", "eps", "must be written as 1.0 : f32"),
        ("1.0e-08", "1.0e-60", "eps", "eps must be positive"),
        ("alpha = 0.1", "alpha = -0.1", "alpha", "non-negative"),
        ("i64: 3, 1, 1", "i64: 2, 1, 1", "kernel_size", "odd"),
        ("i64: 3, 1, 1", "i64: 3, 1", "kernel_size", "exactly 3"),
        ('"canonical_f32"', '"fast"', "accumulation", "accumulation must be canonical_f32"),
        ("pool_mode<avg>", "join<avg>", "mode = #", "must be written as #lattice.pool_mode"),
        ("scale_dtype = f16", "scale_dtype = f64", "packing", "scale_dtype f16 or f32"),
        ('"stem.bias"', '""', 'storage_key = ""', "non-empty"),
        ('<"bias_c">', "<channel_c>", "lattice.weight @stem.b", "must have layout bias_c"),
        ("rank = 3", "rank = 2", "!lattice.sparse", "must have rank = 3"),
        ("weight<conv3d", "weight<conv2d", "!lattice.weight", "family conv2d"),
        ("?x4xi32", "?x4xi64", "lattice.sparse.make", "coords must be"),
        ("?x3xf32", "?x3xf16", "lattice.sparse.make", "same dtype"),
        ("?x3xf32", "?x3xfloat", "tensor<?x3", "not an element type"),
        ("?x2xf32>) {", "?x5xf32>) {", "func.return", "signature declares"),
        ("@forward", "@main", "@main", "must be named @forward"),
        ("1380f1", "000000", "lattice.schema", "unsupported lattice.schema_digest"),
        ('"scores"', '"voxels"', "lattice.output_names", "unique"),
        (', "x_active"', "", "lattice.input_names", "2 entries for 3 inputs"),
        ('"tensor"]', '"dense"]', "lattice.output_roles", "unsupported role 'dense'"),
        ("version = 2", "version = 3", "lattice.ir", "ir_version 3.*upgrade mlx-lattice"),
    ],
)
def test_a_fault_has_its_line_column_and_cause(old, new, points_at, cause):
    graph = GRAPH.replace(old, new)
    found = re.match(r"graph.mlir, line (\d+), column (\d+): (.*)", diagnostics(graph))
    assert graph.splitlines()[int(found[1]) - 1][int(found[2]) - 1 :].startswith(points_at)
    assert re.search(cause, found[3])


@pytest.mark.parametrize(
    ("graph", "found"),
    [
        ('{"schema_version": "0.1", "nodes": []}', "legacy JSON manifest"),
        (GRAPH.replace("version = 2", "version = 1"), "unsupported lattice.ir_version 1"),
        (GRAPH.replace("version = 2", "version = 0").replace("%g =", "~"), "ir_version 0"),
        (OLD_LAYOUT, "conv3d_o_zyx_i"),
        (OLD_LAYOUT.replace("version = 2", "version = 1"), "conv3d_o_zyx_i"),
    ],
)
def test_legacy_graphs_are_told_how_to_convert(graph, found):
    assert found in diagnostics(graph)
    assert "To convert, re-export" in diagnostics(graph)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (lambda: GRAPH + " " * limits.MAX_GRAPH_BYTES, "size limit of 16 MiB"),
        (lambda: GRAPH + "%a = b\n" * limits.MAX_OPERATIONS, "operations, over the limit"),
        (lambda: GRAPH.replace("3, 1, 1", "1," * limits.MAX_LIST_ENTRIES), "list entries"),
        (lambda: GRAPH.replace('["voxels"', "[" * 100_000), "line 7.*nesting limit of 32"),
        (lambda: GRAPH.replace("3, 1, 1", "9" * 100_000), "at most 18 digits"),
        (lambda: GRAPH + '"\\' * 100_000, "syntax error"),
    ],
)
def test_limits(graph, cause):
    message = diagnostics(graph())
    assert re.search(cause, message)
    assert len(message) < 300


def test_valid_samples(shared):
    paths = sorted((shared / "artifacts/dialect/valid").glob("*.mlir"))
    assert len(paths) == 11
    for path in paths:
        written = re.findall(r"= (lattice\.[\w.]+)", path.read_text())
        assert artifact.lattice_graph_operation_names(path.read_text()) == tuple(written)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("activation_bad_kind", "mish"),
        ("conv_bad_bias_family", "operand 3 must be a bias weight"),
        ("devoxelize_bad_interpolation", "cubic"),
        ("empty_entry_return", "must return at least one value"),
        ("global_pool_bad_batch_size", "batch_size"),
        ("missing_ir_version", "lattice.ir_version"),
        ("multiple_entry_functions", "supports exactly one func.func entry"),
        ("non_lattice_entry_op", "may contain only lattice operations and func.return"),
        ("norm_bad_eps", "eps"),
        ("pool_transpose_bad_stride", "stride"),
        ("quantized_conv_op_rejected", "lattice.quantized_conv3d"),
        ("sparse_make_bad_coords", "coords"),
        ("sparse_reindex_bad_result_dtype", "same dtype"),
        ("subm_with_stride", "stride, padding"),
        ("unsupported_weight_file", "unsupported lattice.weight_file"),
    ],
)
def test_invalid_samples(shared, name, cause):
    with pytest.raises(ValueError, match=cause):
        artifact.validate_lattice_graph(
            (shared / f"artifacts/dialect/invalid/{name}.mlir").read_text()
        )


def native_plan(op=(), **fields):
    port = {"name": "x", "abi_name": "x", "type": "tensor<?x2xf32>", "role": "tensor"}
    softmax = {"name": "lattice.softmax", "operands": ["x"], "results": ["y"], "attrs": {"axis": 1}}
    return {
        "ir_version": 2,
        "schema_digest": dialect.SCHEMA_DIGEST,
        "weight_file": "weights.safetensors",
        "name": "forward",
        "args": [port],
        "ops": [softmax | dict(op)],
        "returns": ["y"],
        "outputs": [port | {"name": "y"}],
    } | fields


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (native_plan(ir_version=1), "ir_version"),
        (native_plan(schema_digest="0"), "schema_digest"),
        (native_plan(weight_file="w"), "weight_file"),
        (native_plan(name="main"), "entry must be forward"),
        (native_plan(returns=["z"]), "return uses undefined value"),
        (native_plan({"name": "lattice.argmax"}), "unknown lattice operation"),
        (native_plan({"operands": []}), "SSA operands"),
        (native_plan({"operands": ["y"]}), "uses undefined value"),
        (native_plan({"results": ["x"]}), "duplicate runtime value label"),
        (native_plan({"operand_types": ["a", "b"]}), "operand_types"),
        (native_plan({"attrs": {}}), "missing required attrs"),
        (native_plan({"attrs": {"axis": 1, "dim": 1}}), "unknown attrs"),
        (native_plan({"attrs": {"axis": [1]}}), "axis"),
    ],
)
def test_hand_built_plans_are_checked(raw, cause):
    with pytest.raises(ValueError, match=cause):
        RuntimePlan.from_native(raw)


def test_a_hand_built_plan_needs_every_field():
    raw = native_plan()
    assert RuntimePlan.from_native(raw).ops[0].definition.name == "softmax"
    del raw["outputs"]
    with pytest.raises(KeyError):
        RuntimePlan.from_native(raw)


def test_importing_the_package_builds_no_parser():
    script = "import sys, mlx_lattice.artifact; sys.exit('lark' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
