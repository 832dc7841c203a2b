"""A verified graph as plain, read-only records: what a program executes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from mlx_lattice._util import folders
from mlx_lattice.artifact.format import dialect, syntax
from mlx_lattice.artifact.format.verifier import verified

__all__ = ["PlanArgument", "PlanOperation", "PlanOutput", "RuntimePlan"]


@dataclass(frozen=True)
class _Port:
    name: str
    abi_name: str
    type: str
    role: str


@dataclass(frozen=True)
class PlanArgument(_Port):
    """One input of a graph.

    Attributes:
        name: The label by which operations refer to it, such as ``arg0``.
        abi_name: The keyword by which a caller passes it.
        type: Its type, as MLIR text.
        role: ``tensor``, ``sparse_coords``, ``sparse_features`` or ``sparse_active``.
    """


@dataclass(frozen=True)
class PlanOutput(_Port):
    """A result, with the fields of `PlanArgument`; its role is ``tensor`` or ``sparse_tensor``."""


@dataclass(frozen=True)
class PlanOperation:
    """One operation.

    Attributes:
        name: The full name, such as ``lattice.conv3d``.
        definition: The dialect's entry, whose ``name`` lacks the prefix.
        operands: Labels of the values that it reads.
        results: Labels of the values that it defines.
        attrs: Read-only. Enums are strings, arrays are tuples and ``packing`` is a mapping.
        operand_types: MLIR text; empty if a hand-built plan left it out.
        result_types: Likewise.
    """

    name: str
    definition: dialect.OpDefinition
    operands: tuple[str, ...]
    results: tuple[str, ...]
    attrs: Mapping[str, Any]
    operand_types: tuple[str, ...] = ()
    result_types: tuple[str, ...] = ()


@dataclass(frozen=True)
class RuntimePlan:
    """The entry function of a graph, as a `LatticeProgram` runs it.

    Attributes:
        ir_version: The format's version, which is 2.
        schema_digest: The constant that identifies that version's operations.
        weight_file: The name of the weights file.
        name: The function's name, which is ``forward``.
        args: The inputs, in order.
        ops: The operations, in the order in which they run.
        returns: The labels of the values that are returned.
        outputs: The name, type and role of each of those values.
    """

    ir_version: int
    schema_digest: str
    weight_file: str
    name: str
    args: tuple[PlanArgument, ...]
    ops: tuple[PlanOperation, ...]
    returns: tuple[str, ...]
    outputs: tuple[PlanOutput, ...]

    @classmethod
    def from_native(cls, raw: Mapping[str, Any]) -> "RuntimePlan":
        """Build a plan without graph text.

        Args:
            raw: Nested dicts and lists, with the field names of the plan and of its records.

        Raises:
            KeyError: A field is missing. Only ``attrs``, ``operand_types`` and ``result_types``
                are optional.
            ValueError: The plan is not valid IR version 2.
        """
        if raw["ir_version"] != dialect.IR_VERSION:
            raise ValueError(dialect.version_fault(raw["ir_version"]))
        for key, expected in (
            ("schema_digest", dialect.SCHEMA_DIGEST),
            ("weight_file", folders.WEIGHTS),
        ):
            if raw[key] != expected:
                raise ValueError(f"unsupported {key} {raw[key]!r}; expected {expected!r}.")
        if raw["name"] != dialect.ENTRY:
            raise ValueError(f"the plan's entry must be forward; got {raw['name']!r}.")
        plan = cls(
            raw["ir_version"],
            raw["schema_digest"],
            raw["weight_file"],
            raw["name"],
            tuple(PlanArgument(*_port_fields(port)) for port in raw["args"]),
            tuple(_operation(op) for op in raw["ops"]),
            tuple(raw["returns"]),
            tuple(PlanOutput(*_port_fields(port)) for port in raw["outputs"]),
        )
        _check_labels(plan)
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        # Read-only mappings do not pickle, so copies and workers rebuild the plan.
        raw = vars(self) | {
            "args": [vars(port) for port in self.args],
            "outputs": [vars(port) for port in self.outputs],
            "ops": [vars(op) | {"definition": None, "attrs": thawed(op.attrs)} for op in self.ops],
        }
        return self.from_native, (raw,)


def _port_fields(raw: Mapping[str, str]) -> tuple[str, str, str, str]:
    return raw["name"], raw["abi_name"], raw["type"], raw["role"]


def _frozen(value: Any) -> Any:
    if isinstance(value, Mapping):
        return MappingProxyType({key: _frozen(entry) for key, entry in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def thawed(value: Any) -> Any:
    """Read-only attributes as plain dicts."""
    if isinstance(value, Mapping):
        return {key: thawed(entry) for key, entry in value.items()}
    return value


def _operation(raw: Mapping[str, Any]) -> PlanOperation:
    name = raw["name"]
    if name not in dialect.DEFINITIONS:
        raise ValueError(f"unknown lattice operation {name!r}.")
    op = PlanOperation(
        name,
        dialect.DEFINITIONS[name],
        tuple(raw["operands"]),
        tuple(raw["results"]),
        _frozen(raw.get("attrs", {})),
        tuple(raw.get("operand_types", ())),
        tuple(raw.get("result_types", ())),
    )
    for fault in filter(None, _operation_faults(op)):
        raise ValueError(f"{name} {fault}.")
    return op


def _operation_faults(op: PlanOperation) -> Iterable[str | None]:
    definition = op.definition
    yield definition.operand_fault(len(op.operands))
    if len(op.results) != len(definition.results):
        yield f"has {len(definition.results)} SSA results, got {len(op.results)}"
    for field, types, values in (
        ("operand_types", op.operand_types, op.operands),
        ("result_types", op.result_types, op.results),
    ):
        if types and len(types) != len(values):
            yield f"has {len(types)} {field} for {len(values)} values"
    attrs = dict(op.attrs)
    if definition.name == "weight":
        attrs.pop("sym_name", None)
    yield from definition.name_faults(attrs)
    yield from (definition.value_fault(key, value) for key, value in attrs.items())


def _check_labels(plan: RuntimePlan) -> None:
    defined: set[str] = set()

    def define(labels: Iterable[str]) -> None:
        for label in labels:
            if label in defined:
                raise ValueError(f"duplicate runtime value label {label!r}.")
            defined.add(label)

    def use(user: str, labels: Iterable[str]) -> None:
        for label in labels:
            if label not in defined:
                raise ValueError(f"{user} uses undefined value {label!r}.")

    define(argument.name for argument in plan.args)
    for op in plan.ops:
        use(op.name, op.operands)
        define(op.results)
    use("return", plan.returns)


def plan_of(graph: str) -> RuntimePlan:
    """Parse and verify the text of a graph, and return its plan."""
    module = verified(graph)
    (entry,) = module.functions
    assert entry.returns is not None
    labels = {name.text: f"arg{index}" for index, (name, _) in enumerate(entry.arguments)}

    def labelled(names: Iterable[syntax.Name]) -> list[str]:
        return [labels.setdefault(name.text, f"v{len(labels)}") for name in names]

    def ports(side: str, values: list[str], types: Iterable[syntax.Type]) -> list[dict[str, str]]:
        names, roles = (module.attributes[f"lattice.{side}_{k}"].value for k in ("names", "roles"))
        return [
            {"name": value, "abi_name": name, "type": str(type_), "role": role}
            for value, name, type_, role in zip(values, names, types, roles, strict=True)
        ]

    args = ports("input", list(labels.values()), (type_ for _, type_ in entry.arguments))
    ops = [
        {
            "name": op.name.text,
            "operands": labelled(op.operands),
            "results": labelled(op.results),
            "attrs": {key: literal.value for key, literal in op.attributes.items()}
            | ({"sym_name": op.symbol.text[1:]} if op.symbol else {}),
            "operand_types": map(str, op.operand_types),
            "result_types": map(str, op.result_types),
        }
        for op in entry.operations
    ]
    returns = labelled(entry.returns.values)
    return RuntimePlan.from_native(
        {
            "ir_version": dialect.IR_VERSION,
            "schema_digest": dialect.SCHEMA_DIGEST,
            "weight_file": folders.WEIGHTS,
            "name": dialect.ENTRY,
            "args": args,
            "ops": ops,
            "returns": returns,
            "outputs": ports("output", returns, entry.result_types),
        }
    )
