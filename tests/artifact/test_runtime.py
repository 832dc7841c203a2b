import copy
import gc
import json
import pickle
import re
import weakref
from collections import Counter
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlx_lattice import SparseTensor, artifact, backend, dequantize_weight, ops, quantize_weight
from mlx_lattice.artifact.format import dialect
from mlx_lattice.models import MinkUNet
from tests.artifact.clouds import assert_same, cloud, trained

FIXTURES = Path(__file__).parents[1] / "fixtures" / "artifact"
GRAMMAR = (FIXTURES / "grammar" / "graph.mlir").read_text()
SAMPLES = [
    "canonical_kernel_layout",
    "generative_transpose_convolution",
    "normalized_convolution",
    "point_voxel",
    "quantized_classifier_int4",
    "sparse_classifier",
    "sparse_reindex",
    "target_branch",
    "target_transpose_convolution",
    "transpose_convolution",
    "trilinear_upsample",
]
STORED_DIVIDED = {
    "generative_transpose_convolution": "x_coords",
    "target_transpose_convolution": "source_coords",
    "trilinear_upsample": "source_coords",
}


def program_of(operations, returns, args=("x_coords", "x_features", "x_active"), weights=None):
    """A program from ``(name, operands, results, attrs)`` rows, with labels split at spaces."""
    roles = dict(zip(dialect.SPARSE_PARTS, dialect.SPARSE_ROLES, strict=True))

    def ports(names):
        return [
            {"name": n, "abi_name": n, "type": "", "role": roles.get(n.split("_")[-1], "tensor")}
            for n in names
        ]

    raw = {
        "ir_version": 2,
        "schema_digest": dialect.SCHEMA_DIGEST,
        "weight_file": "weights.safetensors",
        "name": "forward",
        "args": ports(args),
        "ops": [
            {"name": f"lattice.{n}", "operands": o.split(), "results": r.split(), "attrs": attrs}
            for n, o, r, attrs in operations
        ],
        "returns": returns.split(),
        "outputs": ports(returns.split()),
    }
    return artifact.LatticeProgram(artifact.RuntimePlan.from_native(raw), weights or {})


def make(stride):
    attrs = {"stride": [stride] * 3, "coord_order": "batch_x_y_z"}
    return ("sparse.make", "x_coords x_features x_active", "x", attrs)


def round_trip(stride):
    return program_of([make(stride), ("sparse.decompose", "x", "c f n", {})], "x c f n")


def grammar_weights():
    packed = quantize_weight(
        mx.array(np.random.default_rng(0).normal(size=(2, 3, 1, 1, 3)), mx.float16), bits=8
    )
    parts = {f"stem.weight.{part}": getattr(packed, part) for part in dialect.PACKED_PARTS}
    return packed, parts | {"stem.bias": mx.array([0.5, -0.5]), "unused": mx.zeros(3)}


def compiled(graph, weights):
    return artifact.compile_lattice_artifact(artifact.LatticeArtifact(graph, weights))


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_exported_on_cuda(shared, route, name):
    folder = shared / "artifacts" / name
    cases = json.loads((folder.parent / "manifest.json").read_text())["cases"]
    (case,) = (case for case in cases if case["name"] == name)
    program = artifact.load_lattice_program(folder)
    inputs, expected = (mx.load(str(folder / f"{n}.safetensors")) for n in ("inputs", "expected"))
    if name in STORED_DIVIDED:
        with pytest.raises(ValueError, match="exactly divisible"):
            program(**inputs)
        inputs[STORED_DIVIDED[name]] *= mx.array([1, 2, 1, 1])
    result = program(**inputs)
    if case["output_kind"] == "sparse":
        np.testing.assert_array_equal(result.physical_coords, expected["output.coords"])
        np.testing.assert_array_equal(result.active_rows, expected["output.active"])
        result, expected = result.feats, {"output": expected["output.features"]}
    np.testing.assert_allclose(result, expected["output"], rtol=case["rtol"], atol=case["atol"])


def test_the_stored_artifact_with_every_operation():
    program = artifact.load_lattice_program(FIXTURES / "every_op")
    assert {op.name for op in program.plan.ops} == set(dialect.DEFINITIONS)
    inputs, expected = (
        mx.load(str(FIXTURES / "every_op" / f"{name}.safetensors"))
        for name in ("inputs", "expected")
    )
    voxels, scores, points = program(**inputs)
    np.testing.assert_array_equal(voxels.physical_coords, expected["voxels.coords"])
    wanted = tuple(expected[name] for name in ("voxels.features", "scores", "points"))
    assert_same((voxels.feats, scores, points), wanted, atol=1e-4)


def test_a_hand_written_graph(route):
    packed, weights = grammar_weights()
    x = cloud(channels=3)
    voxels, scores = compiled(GRAMMAR, weights)(x)
    dense = dequantize_weight(packed).astype(mx.float32)
    y = ops.normalized_subm_conv3d(x, dense, weights["stem.bias"], kernel_size=(3, 1, 1))
    assert_same(voxels, ops.leaky_relu(y, negative_slope=0.1), atol=2e-3)
    assert_same(scores, mx.softmax(ops.global_avg_pool(voxels), axis=1))


def test_arrays_pass_through_at_stride_one():
    x = cloud()
    given = (x.coords, x.feats, x.active_rows)
    for _, *parts in (round_trip(1)(*given), round_trip(1)(x)):
        assert all(part is array for part, array in zip(parts, given, strict=True))


def test_arrays_are_physical_and_tensors_are_divided():
    x = cloud(stride=2)
    physical = x.coords * mx.array([1, 2, 2, 2])
    for arguments in [(physical, x.feats, x.active_rows), (x,), (SparseTensor(physical, x.feats),)]:
        y, coords, _, _ = round_trip(2)(*arguments)
        assert_same(y, x)
        np.testing.assert_array_equal(coords, physical)
    np.testing.assert_array_equal(round_trip(1)(x)[0].coords, physical)


def test_only_active_rows_must_be_divisible():
    coords, feats = mx.array([[0, -2, 0, 4], [0, -3, 0, 0]]), mx.ones((2, 1))
    program = round_trip(2)
    assert program(coords, feats, mx.array([1]))[0].coords[0].tolist() == [0, -1, 0, 2]
    for count in (2, 3):
        with pytest.raises(ValueError, match=r"exactly divisible.*row 1"):
            program(coords, feats, mx.array([count]))
    floored = program.call_with_trusted_sparse_inputs(coords, feats, mx.array([2]))[0]
    assert floored.coords[1].tolist() == [0, -2, 0, 0]


def test_padding_reaches_no_result():
    x, program = cloud(channels=3), compiled(GRAMMAR, grammar_weights()[1])
    coords = mx.concatenate([x.coords, x.coords[:5] + mx.array([7, 0, 0, 0])])
    feats = mx.concatenate([x.feats, mx.full((5, 3), float("nan"))])
    voxels, scores = program(coords, feats, x.active_rows)
    assert_same((voxels.feats[: x.capacity], scores), (program(x)[0].feats, program(x)[1]))


@pytest.mark.parametrize("stride", [1, 2])
def test_an_inferred_batch_size_keeps_empty_items(stride):
    pool = ("global_pool", "x", "y", {"mode": "sum", "batch_size": -1})
    program = program_of([make(stride), pool], "y")
    x = SparseTensor(mx.array([[1, 2, 2, 2]]), mx.array([[3.0]]), batch_counts=(0, 1, 0))
    assert program(x).tolist() == [[0], [3], [0]]
    assert program(x.coords, x.feats, x.active_rows).tolist() == [[0], [3]]


def test_dense_operations_and_weight_arguments():
    program = program_of(
        [
            ("embedding_lookup", "ids table", "rows", {}),
            ("elementwise", "rows", "rounded", {"kind": "round"}),
            ("elementwise", "rows", "exp", {"kind": "exp"}),
            ("softmax", "rows", "soft", {"axis": 1}),
        ],
        "rounded exp soft",
        args=("ids", "table"),
    )
    table = mx.array([[0.5, 1.5], [2.5, 20]], mx.float16)
    rounded, exp, soft = program(mx.array([1, 0]), table=table)
    assert rounded.tolist() == [[2, 20], [0, 2]]
    wanted = np.exp([[2.5, 20], [0.5, 1.5]])
    np.testing.assert_allclose(exp, wanted, rtol=1e-5)
    np.testing.assert_allclose(soft, wanted / wanted.sum(axis=1, keepdims=True), rtol=1e-5)
    for index in (-1, 2):
        with pytest.raises(ValueError, match=f"index {index} at row 1 is out of range"):
            program(mx.array([0, index]), table)


def test_sums_are_formed_in_float32(route):
    window = {"kernel_size": [3, 1, 1], "dilation": [1, 1, 1], "accumulation": "canonical_f32"}
    stored = {"storage_key": "w", "layout": "conv3d_o_xyz_i", "packing": {"kind": "dense"}}
    program = program_of(
        [make(1), ("weight", "", "w", stored), ("subm_conv3d", "x w", "y", window)],
        "y",
        weights={"w": mx.ones((1, 3, 1, 1, 1), mx.float16)},
    )
    coords = mx.array([[0, x, 0, 0] for x in range(3)])
    y = program(SparseTensor(coords, mx.array([[2048], [1], [1]], mx.float16)))
    assert (y.dtype, y.feats[1].item()) == (mx.float16, 2050)


def test_calling_conventions():
    x, program = cloud(), round_trip(1)
    assert_same(program(x.coords, x_active=x.active_rows, x_features=x.feats)[0], x)
    assert_same(program(x=x)[0], x)
    assert program_of([], "features", args=dialect.SPARSE_PARTS)(input=x) is x.feats
    for call, error, message in [
        (lambda: program(*[x.feats] * 4), ValueError, "too many positional"),
        (lambda: program(x, x), ValueError, "too many positional"),
        (lambda: program(x.coords, x.feats), ValueError, "missing artifact input: x_active"),
        (lambda: program(x, extra=x.feats), ValueError, "unexpected artifact inputs: extra"),
        (lambda: program(x, x_features=x.feats), ValueError, "cannot be combined"),
        (lambda: program_of([], "a", args="abc")(x), ValueError, "SparseTensor shorthand requires"),
        (lambda: program([1], x.feats, x.active_rows), TypeError, "artifact inputs"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("key", "array", "message"),
    [
        ("stem.bias", None, r"artifact weight not found: 'stem.bias'.*shape \(2,\)"),
        ("stem.weight.scales", None, r"quantized artifact weight requires .*scales.*\(3, 1, 2\)"),
        ("stem.weight.scales", mx.zeros((3, 1, 2)), "scales dtype mismatch"),
        ("stem.bias", mx.zeros(1), r"'stem.bias' has shape \(1,\).*needs shape \(2,\)"),
        ("stem.bias", mx.zeros(2, mx.int32), "'stem.bias' is .*int32"),
        (
            "stem.weight.weight",
            mx.zeros((3, 8, 5), mx.uint32),
            r"'stem.weight.weight' has shape \(3, 8, 5\).*needs shape \(3, 8, 2\)",
        ),
    ],
)
def test_bad_weights_get_their_key_and_shapes(key, array, message):
    weights = {k: v for k, v in (grammar_weights()[1] | {key: array}).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        compiled(GRAMMAR, weights)(cloud(channels=3))


def test_dense_kernels_must_have_the_declared_axes():
    packing = "<int8, group_size = 32, scale_dtype = f16, mode = affine>"
    graph, x = GRAMMAR.replace(packing, "<dense>"), cloud(channels=3)
    weight, bias = dequantize_weight(grammar_weights()[0]), {"stem.bias": mx.zeros(2)}
    program = compiled(graph, bias | {"stem.weight": weight})
    mapped = weight.reshape(2, 3, 3).transpose(1, 2, 0)
    assert_same(compiled(graph, bias | {"stem.weight": mapped})(x), program(x))
    with pytest.raises(ValueError, match=r"\(2, 1, 1, 3, 3\).*needs shape \(2, 3, 1, 1, 3\)"):
        compiled(graph, bias | {"stem.weight": weight.swapaxes(1, 3)})(x)
    with pytest.raises(ValueError, match=r"'stem.weight'.*on 5 input channels"):
        program(cloud(channels=5))


def test_an_argument_of_sparse_type():
    sparse = re.search(r"!lattice.sparse_tensor<.*?>", GRAMMAR)[0]
    graph = re.sub(r"%x = .*", "", GRAMMAR).replace("%c: tensor<?x4xi32>", f"%x: {sparse}")
    program = compiled(re.sub(r'"sparse_[cfa]\w+"', '"tensor"', graph), grammar_weights()[1])
    x = cloud(channels=3)
    assert_same(program(x, x.feats, x.active_rows), compiled(GRAMMAR, grammar_weights()[1])(x))
    with pytest.raises(ValueError, match="x_coords is declared sparse"):
        program(x.coords, x.feats, x.active_rows)


def test_each_key_is_read_once():
    reads = Counter()

    class Counting(dict):
        def __getitem__(self, key):
            reads[key] += 1
            return super().__getitem__(key)

    program = compiled(GRAMMAR, Counting(grammar_weights()[1]))
    program(cloud(channels=3))
    assert list(reads.values()) == [1] * 4


@pytest.fixture(scope="module")
def unet(tmp_path_factory):
    model = trained(MinkUNet(4, 3, planes=(8, 16, 8, 8), stem_channels=8))
    saved = artifact.export_lattice_artifact(model, cloud(), tmp_path_factory.mktemp("unet"))
    return model, artifact.compile_lattice_artifact(saved)


def test_norms_residuals_and_concatenations_cost_no_kernel(unet, monkeypatch):
    _, program = unet
    calls = Counter()

    def count(name):
        function = getattr(backend, name)

        def counted(first, *args, **kwargs):
            calls[name, len(first) if name == "gather_gemm" else 0] += 1
            return function(first, *args, **kwargs)

        monkeypatch.setattr(backend, name, counted)

    count("gather_gemm")
    count("channel_affine")
    mx.eval(program(cloud(1)))
    products = sum("conv" in op.name or "linear" in op.name for op in program.plan.ops)
    # Each of the two skips is read in place by a convolution and by its block's shortcut.
    assert calls == {("gather_gemm", 1): products - 4, ("gather_gemm", 2): 4}


def test_every_call_sees_its_own_cloud_and_keeps_none(unet):
    model, program = unet
    gc.disable()
    try:
        for seed in range(3):
            x = cloud(seed, extent=5 + seed)
            coords, feats, active = mx.array(x.coords), mx.array(x.feats), mx.array([x.capacity])
            assert_same(program(coords, feats, active), model(x))
            coords[:, 1] *= -1
            y = program(coords, feats, active)
            assert_same(y, model(SparseTensor(mx.array(coords), feats)))
            held = [weakref.ref(each) for each in (coords, feats, y.coord_manager)]
            del coords, feats, y
            assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


def test_programs_copy_compile_and_differentiate(unet):
    model, program = unet
    x = cloud(1)
    for clone in (copy.deepcopy(program), pickle.loads(pickle.dumps(program))):
        assert_same(clone(x), program(x))

    def gradient(network):
        return mx.grad(lambda feats: network(x.replace(feats=feats)).feats.sum())(x.feats)

    assert_same(gradient(program), gradient(model), atol=1e-4)
    on_features = mx.compile(lambda feats: program(x.coords, feats, x.active_rows).feats)
    assert_same(on_features(x.feats), program(x).feats)


def test_no_rows(unet):
    nothing = (mx.zeros((0, 4), mx.int32), mx.zeros((0, 4)), mx.array([0]))
    assert unet[1](*nothing).feats.shape == (0, 3)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's /proc")
def test_memory_stays_flat_over_2000_clouds(unet):
    resident = {}
    for call in range(2200):
        x = cloud(call, extent=10 + call % 7)
        mx.eval(unet[1](x.coords, x.feats, x.active_rows))
        resident[call] = int(Path("/proc/self/statm").read_text().split()[1])
    print(f"resident pages: {resident[199]} after warm-up, {resident[2199]} at the end")
    assert resident[2199] <= 1.05 * resident[199]
