"""Every name and signature of the API that we are source-compatible with."""

import ast
import importlib
import inspect
import re

import mlx.core as mx
import pytest

import mlx_lattice
from mlx_lattice import core, nn, ops

OPS_SUBMODULES = {
    4: "conv",
    5: "pool",
    6: "feature",
    8: "tensor",
    9: "quantization",
    10: "coords",
    11: "relations",
    12: "entropy",
}
NOT_IN_OPS = "build_target_transposed_implicit_gemm_view"
Parameter = inspect.Parameter


@pytest.fixture(scope="module")
def sections(shared):
    parts = re.split(r"^## (\d+)\. .*$", (shared / "api.md").read_text("utf-8"), flags=re.M)
    return dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))


def quoted(text):
    return re.findall(r"`([^`\n]+)`", text)


def table_rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def calls(texts):
    """Each text of the form name(parameters), as those two."""
    return [
        found.groups() for text in texts if (found := re.match(r"(\w+)\((.*)\)(?: +->|$)", text))
    ]


def declared(section):
    """The signatures in a section's code blocks and in the first column of its tables."""
    blocks = re.findall(r"^```\n(.*?)^```", section, re.S | re.M)
    lines = [line.split("  ->")[0].strip() for block in blocks for line in block.splitlines()]
    cells = [text for row in table_rows(section) for text in quoted(row[0])]
    return calls(lines + cells)


def functions(section):
    return [(name, parameters) for name, parameters in declared(section) if name.islower()]


def check_signature(function, parameters):
    """Every call that the sheet allows binds in the same way. We may accept more."""
    wanted = ast.parse(f"def f({parameters}): pass").body[0].args
    ours = inspect.signature(function).parameters
    positional = [name for name, p in ours.items() if p.kind is Parameter.POSITIONAL_OR_KEYWORD]
    assert positional[: len(wanted.args)] == [arg.arg for arg in wanted.args], function
    defaults = [None] * (len(wanted.args) - len(wanted.defaults)) + wanted.defaults
    listed = zip(wanted.args + wanted.kwonlyargs, defaults + wanted.kw_defaults, strict=True)
    rest = dict(ours)
    for arg, default in listed:
        parameter = rest.pop(arg.arg)
        if default is not None:
            assert parameter.default == ast.literal_eval(default), (function, arg.arg)
    assert all(p.default is not Parameter.empty for p in rest.values()), function


def exported(path, name):
    module = importlib.import_module(f"mlx_lattice{path}")
    assert name in module.__all__, f"{name} is not in {module.__name__}.__all__"
    return getattr(module, name)


def test_the_checker_notices_a_changed_signature():
    def function(x, size=3, *, mode="sum", more=None): ...

    check_signature(function, "x, size=3, *, mode='sum'")
    for other in ("size, x", "x, size=2", "x, size=3, mode='sum'", "x, *, absent=1", ""):
        with pytest.raises((AssertionError, KeyError)):
            check_signature(function, other)


def test_functions(sections):
    names = set()
    for number, submodule in OPS_SUBMODULES.items():
        for name, parameters in functions(sections[number]):
            if name == NOT_IN_OPS:
                check_signature(exported(".core.coords", name), parameters)
                continue
            assert exported(".ops", name) is exported(f".ops.{submodule}", name)
            check_signature(getattr(ops, name), parameters)
            names.add(name)
    (row,) = [row for row in table_rows(sections[2]) if row[0] == "`.ops`"]
    records = {name for name in quoted(row[1]) if name[0].isupper()}
    for name in records:
        assert exported(".ops", name) is exported(".ops.coords", name) is getattr(core, name)
    assert len(names | records) == int(row[1].split()[0])
    assert len(set(ops.__all__)) == len(ops.__all__)
    for name, parameters in declared(sections[7]):
        assert exported("", name) is exported(".core.quantized", name)
        check_signature(getattr(mlx_lattice, name), parameters)


def test_import_paths(sections):
    listed = {row[0]: quoted(row[1]) for row in table_rows(sections[2])}
    top = listed["`mlx_lattice`"]
    for name in top:
        exported("", name)
    for name in top[:5] + listed["`.core`"]:
        exported(".core", name)
    related = [name for name, _ in functions(sections[11]) if name.startswith("build_")]
    of_coords = {name for name, _ in functions(sections[10])}
    places = {
        ".core.tensor": top[:2],
        ".core.quantized": [*top[2:5], "QuantizedWeightLayout"],
        ".core.types": ["Triple", "triple"],
        ".core.relations.specs": ["KernelSpec"],
        ".core.relations.views": set(
            re.findall(r"`((?:Kernel|Neighbor|Relation|Sparse)[A-Z]\w+)[`(]", sections[11])
        )
        | {"NeighborRelation"},
        ".core.coords.manager": ["CoordinateManager", "CoordinateMapKey"],
        ".core.coords.builders": ["kernel_offsets", *related],
        ".core.coords.ordering": ["CoordinateOrdering", *(n for n in of_coords if "morton" in n)],
        ".core.coords.occupancy": ["SparseOccupancy", "OccupancyExpansion"]
        + [name for name in of_coords if re.match("occupancy|child", name)],
        ".core.coords.set_ops": ["CoordinateSet"]
        + [name for name in of_coords if not re.match("occupancy|child|morton", name)],
    }
    for submodule, names in re.findall(
        r"`(alignment|quantization|validation)` \((`.*?)\)", sections[2]
    ):
        places[f".core.coords.{submodule}"] = quoted(names)
    assert len(places) == 13 and len(places[".core.relations.views"]) == 10
    for path, names in places.items():
        for name in names:
            assert exported(path, name) is exported(path.rpartition(".")[0], name)
    check_signature(core.triple, "value, *, name")
    check_signature(core.coords.validate_coords, "coords, *, name='coords'")
    assert set(mlx_lattice.backend_info()["capabilities"]) == {"cpu", "metal", "mlir"}


def test_records(sections):
    text = "\n".join(sections[number] for number in (3, 8, 9, 10, 11))
    found = calls(quoted(text)) + declared(sections[11])
    records = [(name, parameters) for name, parameters in found if name[0].isupper()]
    assert len({name for name, _ in records}) == 20
    for name, parameters in records:
        check_signature(getattr(core, name, None) or getattr(core.relations, name), parameters)


def test_members(sections):
    x = mlx_lattice.SparseTensor(mx.zeros((1, 4), mx.int32), mx.ones((1, 1)))
    _, of_tensor, _, of_manager = sections[3].split("### ")
    of_relation = sections[11].split("| `KernelRelation` member")[1]
    attributes = of_tensor.split("Attributes:")[1].split(". ")[0]
    neighbors = sections[11].split("Members:")[1].split("Hand-built")[0]
    # Remarks in brackets name other things.
    neighbors = re.sub(r" \((?:[^()]|\([^()]*\))*\)", "", neighbors)
    for owner, texts in (
        (x, [row[0] for row in table_rows(of_tensor)] + [attributes.replace("`None`", "")]),
        (x.coord_manager, [row[0] for row in table_rows(of_manager)]),
        (ops.kernel_relation(x), [row[0] for row in table_rows(of_relation)]),
        (ops.knn_relation(x, k=1), [neighbors]),
    ):
        members = [member for text in texts for member in quoted(text)]
        assert len(members) > 8
        for name in filter(str.isidentifier, members):
            assert hasattr(owner, name), (owner, name)
        for name, parameters in calls(members):
            check_signature(getattr(owner, name), parameters)


def test_modules(sections):
    convolutions, features, pools = sections[13].split("### ")[1:]
    submodules = {}

    def module(name, submodule):
        submodules[name] = f"quantized_{submodule}" if name.startswith("Quantized") else submodule
        assert exported(".nn", name) is exported(f".nn.{submodules[name]}", name)
        return getattr(nn, name)

    plain = {}
    for row in table_rows(convolutions)[1:]:
        for name in quoted(row[0]):
            prefix, base = re.match("(Normalized|Quantized|)(.*)", name).groups()
            keywords, call = plain.setdefault(base, (quoted(row[1])[0], quoted(row[2])[:1]))
            more = f", {quoted(row[1])[0]}" if prefix else ""
            layer = module(name, "conv")
            check_signature(layer, f"in_channels, out_channels, *, {keywords}{more}")
            check_signature(layer(32, 2).__call__, call[0][1:-1])
            assert issubclass(layer, getattr(nn, base)) == (prefix != "Quantized")
    for text, submodule in ((features, "feature"), (pools, "pool")):
        for name, parameters in calls(quoted(text)):
            if name[0].isupper():
                layer = module(name, submodule)
                check_signature(layer, parameters)
    (keywords,) = [parameters for name, parameters in declared(pools) if name == "Pool3d"]
    for name in re.findall(r"`(\w+Pool3d)`", pools):
        check_signature(module(name, "pool"), keywords.replace("mode='sum', ", ""))
        assert issubclass(getattr(nn, name), nn.Pool3d)
    assert f"the {len(submodules)} classes" in sections[2]

    hooks = [call for call in calls(quoted(sections[13])) if call[0].startswith(("to_", "from_"))]
    owners = (nn.Conv3d(32, 2), nn.QuantizedConv3d, nn.Linear(32, 2), nn.QuantizedLinear)
    for owner, (name, parameters) in zip(owners, hooks, strict=True):
        check_signature(getattr(owner, name), parameters)
