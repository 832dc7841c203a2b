"""Checks a graph against IR version 2, reporting every fault with its place."""

from collections.abc import Iterator
from itertools import islice

from mlx_lattice._util import folders
from mlx_lattice.artifact.format import dialect
from mlx_lattice.artifact.format.syntax import (
    Function,
    GraphError,
    Module,
    Name,
    Operation,
    Type,
    WeightType,
    brief,
)
from mlx_lattice.artifact.format.type_rules import TYPE_RULES

Faults = Iterator[GraphError]
_MAX_FAULTS = 20
_SPELLINGS = {
    "f32": "1.0 : f32",
    "i64": "an integer",
    "string": "a quoted string",
    "array<i64>": "array<i64: x, y, z>",
    "array<f64>": "array<f64: x, y, z>",
}


def verified(graph: str) -> Module:
    """Parse and verify, or raise a ValueError with one line per fault."""
    from mlx_lattice.artifact.format.parser import parse

    if not isinstance(graph, str):
        raise ValueError(f"graph must be MLIR text; got {type(graph).__name__}.")
    try:
        module = parse(graph)
        faults = list(islice(_module_faults(module), _MAX_FAULTS + 1))
    except GraphError as error:
        faults = [error]
    if not faults:
        return module
    lines = [f"{folders.GRAPH}, {fault}" for fault in faults[:_MAX_FAULTS]]
    raise ValueError("\n".join(lines + ["More faults follow."] * (len(faults) > _MAX_FAULTS)))


def _module_faults(module: Module) -> Faults:
    for name, form, expected in (
        ("lattice.ir_version", "i64", dialect.IR_VERSION),
        ("lattice.schema_digest", "string", dialect.SCHEMA_DIGEST),
        ("lattice.weight_file", "string", folders.WEIGHTS),
    ):
        found = module.attributes.get(name)
        if found is None:
            yield GraphError(module.position, f"the module needs {name} = {expected!r}.")
        elif name == "lattice.ir_version" and found.value != expected:
            yield GraphError(found.position, dialect.version_fault(found.value))
            # Another version has other rules; only a legacy layout is worth naming too.
            yield from _legacy_layouts(module)
            return
        elif (found.form, found.value) != (form, expected):
            shown = brief(repr(found.value))
            yield GraphError(found.position, f"unsupported {name} {shown}; expected {expected!r}.")

    if not module.functions:
        yield GraphError(module.position, "the module needs exactly one func.func entry.")
        return
    entry, *others = module.functions
    if others:
        yield GraphError(
            others[0].name.position,
            f"an artifact supports exactly one func.func entry; found {len(module.functions)}.",
        )
    at = entry.name.position
    if entry.name.text != f"@{dialect.ENTRY}":
        yield GraphError(at, f"the entry must be named @forward, not {brief(entry.name.text)}.")
    if not entry.result_types:
        yield GraphError(at, "the entry must return at least one value.")
    if entry.returns is None:
        yield GraphError(at, "the entry needs a body that ends in a return.")
    yield from _abi_faults(module, "input", len(entry.arguments), dialect.INPUT_ROLES)
    yield from _abi_faults(module, "output", len(entry.result_types), dialect.OUTPUT_ROLES)
    yield from _body_faults(entry)


def _legacy_layouts(module: Module) -> Faults:
    layouts = (op.attributes.get("layout") for each in module.functions for op in each.operations)
    for layout in layouts:
        if layout and layout.value == "conv3d_o_zyx_i":
            yield GraphError(layout.position, "found the legacy weight layout conv3d_o_zyx_i.")
            return


def _abi_faults(module: Module, side: str, count: int, roles: tuple[str, ...]) -> Faults:
    for name in (f"lattice.{side}_names", f"lattice.{side}_roles"):
        found = module.attributes.get(name)
        if found is None or found.form != "string list":
            at = found.position if found else module.position
            yield GraphError(at, f"the module needs {name}, a list of one string per {side}.")
        elif len(found.value) != count:
            yield GraphError(
                found.position, f"{name} has {len(found.value)} entries for {count} {side}s."
            )
        elif name.endswith("names"):
            if "" in found.value or len(set(found.value)) < count:
                shown = brief(list(found.value))
                yield GraphError(found.position, f"{name} must be non-empty and unique: {shown}.")
        elif unknown := [role for role in found.value if role not in roles]:
            yield GraphError(
                found.position,
                f"{name} has unsupported role {brief(unknown[0])!r}; use {', '.join(roles)}.",
            )


def _body_faults(entry: Function) -> Faults:
    # None stands for a value whose definition is at fault: its uses are not reported again.
    scope: dict[str, Type | None] = {}

    def define(name: Name, type_: Type | None) -> Faults:
        if name.text in scope:
            yield GraphError(name.position, f"redefinition of value {brief(name.text)}.")
        scope[name.text] = type_

    def use(names: list[Name], written: list[Type]) -> Faults:
        for index, name in enumerate(names):
            if name.text not in scope:
                yield GraphError(name.position, f"use of undefined value {brief(name.text)}.")
            elif len(names) == len(written) and scope[name.text] not in (None, written[index]):
                yield GraphError(
                    name.position,
                    f"{brief(name.text)} is used with type {written[index]}, but was defined "
                    f"as {scope[name.text]}.",
                )

    for name, type_ in entry.arguments:
        yield from define(name, type_)
    for op in entry.operations:
        yield from _operation_faults(op)
        yield from use(op.operands, op.operand_types)
        for index, name in enumerate(op.results):
            is_typed = len(op.results) == len(op.result_types)
            yield from define(name, op.result_types[index] if is_typed else None)
    if entry.returns is not None:
        values, types, at = entry.returns
        yield from use(values, types)
        if len(values) != len(types):
            yield GraphError(at, f"return has {len(values)} values but {len(types)} types.")
        elif types != entry.result_types:
            yield GraphError(
                at,
                f"return gives ({_listed(types)}), but the function's signature declares "
                f"({_listed(entry.result_types)}).",
            )


def _listed(types: list[Type]) -> str:
    return brief(", ".join(map(str, types)), 400)


def _operation_faults(op: Operation) -> Faults:
    name, at = brief(op.name.text), op.name.position
    definition = dialect.DEFINITIONS.get(op.name.text)
    if not name.startswith(dialect.PREFIX):
        yield GraphError(at, f"{name}: {dialect.FOREIGN_OPERATION}.")
        return
    if definition is None:
        yield GraphError(at, f"unknown lattice operation {name}.")
        return

    faults = [(at, fault) for fault in _signature_faults(op, definition)]
    faults += [(at, fault) for fault in definition.name_faults(op.attributes)]
    for key, literal in op.attributes.items():
        attribute = definition.attributes.get(key)
        if attribute and literal.form != attribute.form:
            spelling = _SPELLINGS.get(attribute.form, f"{attribute.form}<...>")
            fault = f"{key} must be written as {spelling}, not as {brief(literal.form)}"
            faults.append((literal.position, fault))
        elif attribute and (bad_value := definition.value_fault(key, literal.value)):
            faults.append((literal.position, bad_value))
    if not faults and definition.name in TYPE_RULES:
        faults = [(at, fault) for fault in TYPE_RULES[definition.name](op)]
    for position, fault in faults:
        yield GraphError(position, f"{name}: {fault}.")


def _signature_faults(op: Operation, definition: dialect.OpDefinition) -> Iterator[str]:
    is_weight = definition.name == "weight"
    if is_weight != (op.symbol is not None):
        yield "needs an @symbol" if is_weight else "takes no @symbol"
    if not (op.functional or is_weight or definition.name == "sparse.decompose"):
        yield "its types must be written as (operands) -> results"
    elif fault := definition.operand_fault(len(op.operands)):
        yield fault
    elif len(op.operand_types) != len(op.operands):
        yield f"has {len(op.operands)} operands but {len(op.operand_types)} operand types"
    elif not len(op.results) == len(op.result_types) == len(definition.results):
        yield (
            f"has {len(definition.results)} results; found {len(op.results)} names and "
            f"{len(op.result_types)} types"
        )
    else:
        for role, kinds, types in (
            ("operand", definition.operands, op.operand_types),
            ("result", definition.results, op.result_types),
        ):
            for index, (kind, found) in enumerate(zip(kinds, types, strict=False), start=1):
                if found.kind != kind and not (kind == "weight" and isinstance(found, WeightType)):
                    noun = "weight (by family)" if kind in dialect.LAYOUTS else "value"
                    yield f"{role} {index} must be a {kind} {noun}, got {found}"
