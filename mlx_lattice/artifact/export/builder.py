"""Writing a graph: operations are added in order, and what no output needs is left out."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_lattice._util import folders
from mlx_lattice.artifact.format import dialect
from mlx_lattice.artifact.format.syntax import Type, WeightType
from mlx_lattice.artifact.io import LatticeArtifact
from mlx_lattice.core import QuantizedWeight

_ELEMENTS = {mx.float32: "f32", mx.float16: "f16", mx.int32: "i32"}


class InexpressibleError(Exception):
    """The format has no way to say this. The message is a noun phrase that names it."""


def element_of(dtype: mx.Dtype) -> str:
    """MLIR's name for ``dtype``."""
    if dtype not in _ELEMENTS:
        raise InexpressibleError(f"an array of {dtype} (artifacts hold float32, float16 and int32)")
    return _ELEMENTS[dtype]


def same_values(one: mx.array, other: mx.array) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=True)


@dataclass(frozen=True, eq=False)
class Value:
    """An SSA value. ``hint`` becomes its name in the text."""

    hint: str
    type: Type


@dataclass(frozen=True)
class _Statement:
    name: str
    operands: Sequence[Value]
    results: Sequence[Value]
    attributes: str
    tensors: Mapping[str, mx.array] = field(default_factory=dict)


class _Names:
    """Hands out names that differ from all earlier ones."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] = 0
        return name


def _identifier(hint: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.]", "_", hint)
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"


def _quoted(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\{ord(match[0]):02X}", text) + '"'


def _float(value: float | np.floating) -> str:
    """The shortest text that reads back as ``value``, always with a decimal point."""
    mantissa, marker, exponent = str(value).partition("e")
    return f"{mantissa}{'' if '.' in mantissa else '.0'}{marker}{exponent}"


def _literal(form: str, value: Any) -> str:
    if form == "f32":
        single = np.float32(value)
        text = _float(single) if math.isfinite(single) else f"0x{struct.pack('>f', single).hex()}"
        return f"{text} : f32"
    if form.startswith("array"):
        entries = (_float(float(entry)) if "f64" in form else str(entry) for entry in value)
        return f"{form[:-1]}: {', '.join(entries)}>"
    if form == "#lattice.packing":
        details = "".join(f", {key} = {entry}" for key, entry in value.items() if key != "kind")
        return f"{form}<{value['kind']}{details}>"
    if form.startswith("#"):
        return f"{form}<{value}>"
    return _quoted(value) if form == "string" else str(value)


def _types(values: Sequence[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def _results(values: Sequence[Value]) -> str:
    return _types(values) if len(values) == 1 else f"({_types(values)})"


class GraphBuilder:
    """Collects arguments, weights and operations, and prints them as an artifact."""

    def __init__(self) -> None:
        self._arguments: list[tuple[Value, str]] = []
        self._statements: list[_Statement] = []
        self._input_names = _Names()
        self._keys = _Names()
        self._weights: dict[tuple[str, str], list[_Statement]] = {}
        self._results: dict[tuple[Any, ...], list[Value]] = {}

    def is_argument(self, value: Value) -> bool:
        return any(value is argument for argument, _ in self._arguments)

    def argument(self, name: str, type_: Type, role: str = "tensor") -> Value:
        """Append an input. The value's ``hint`` is its name, made unique."""
        value = Value(self._input_names.fresh(name), type_)
        self._arguments.append((value, role))
        return value

    def weight(self, name: str, family: str, weight: mx.array | QuantizedWeight) -> Value:
        """Store a weight, which must be in its family's layout, once under about that name."""
        if isinstance(weight, QuantizedWeight):
            element = element_of(weight.scales.dtype)
            parts = {f".{part}": getattr(weight, part) for part in dialect.PACKED_PARTS}
            packing = {
                "kind": f"int{weight.bits}",
                "group_size": weight.group_size,
                "scale_dtype": element,
                "mode": "affine",
            }
        else:
            element, parts, packing = element_of(weight.dtype), {"": weight}, {"kind": "dense"}
        namesakes = self._weights.setdefault((name, family), [])
        for earlier in namesakes:
            if all(map(same_values, earlier.tensors.values(), parts.values())):
                return earlier.results[0]

        key = self._keys.fresh(name)
        value = Value(key, WeightType(family, element))
        attributes = {"storage_key": key, "layout": dialect.LAYOUTS[family], "packing": packing}
        tensors = {key + suffix: array for suffix, array in parts.items()}
        statement = _Statement(
            "weight", [], [value], self._attributes("weight", attributes), tensors
        )
        namesakes.append(statement)
        self._statements.append(statement)
        return value

    def add(
        self, name: str, operands: Sequence[Value], *types: Type, **attributes: Any
    ) -> list[Value]:
        """Append an operation, unless it repeats one. Attributes that it lacks are ignored."""
        text = self._attributes(name, attributes)
        signature = (name, *operands, text, *types)
        if signature not in self._results:
            hints = dialect.SPARSE_PARTS if len(types) > 1 else [name.rpartition(".")[2]]
            results = [Value(hint, type_) for hint, type_ in zip(hints, types, strict=True)]
            self._results[signature] = results
            self._statements.append(_Statement(name, operands, results, text))
        return self._results[signature]

    @staticmethod
    def _attributes(name: str, values: Mapping[str, Any]) -> str:
        definition = dialect.DEFINITIONS[dialect.PREFIX + name]
        entries = []
        for key, attribute in definition.attributes.items():
            if fault := definition.value_fault(key, values[key]):
                raise InexpressibleError(f"this {name} (in an artifact, {fault})")
            entries.append(f"{key} = {_literal(attribute.form, values[key])}")
        return f" {{{', '.join(entries)}}}" if entries else ""

    def _needed(self, outputs: Sequence[Value]) -> list[_Statement]:
        live, kept = set(outputs), []
        for statement in reversed(self._statements):
            if live.intersection(statement.results):
                live.update(statement.operands)
                kept.append(statement)
        return kept[::-1]

    def finish(self, outputs: Mapping[str, Value]) -> LatticeArtifact:
        """The artifact that returns ``outputs``."""
        returned = list(outputs.values())
        statements = self._needed(returned)
        arguments = [value for value, _ in self._arguments]
        names = _Names()
        labels = {
            value: names.fresh(_identifier(value.hint))
            for value in (*arguments, *(each for step in statements for each in step.results))
        }

        def listed(values: Sequence[Value]) -> str:
            return ", ".join(f"%{labels[value]}" for value in values)

        def line(step: _Statement) -> str:
            operands = listed(step.operands)
            types = f"({_types(step.operands)}) -> {_results(step.results)}"
            if step.name == "weight":
                operands, types = f"@{labels[step.results[0]]}", _types(step.results)
            elif step.name == "sparse.decompose":
                types = f"{_types(step.operands)} -> {_results(step.results)}"
            head = f"{listed(step.results)} = {dialect.PREFIX}{step.name}"
            return f"    {head} {operands}{step.attributes} : {types}"

        lists = {
            "input_names": [value.hint for value in arguments],
            "input_roles": [role for _, role in self._arguments],
            "output_names": list(outputs),
            "output_roles": [
                "sparse_tensor" if value.type.kind == "sparse" else "tensor" for value in returned
            ],
        }
        lines = [
            "module attributes {",
            f"  lattice.ir_version = {dialect.IR_VERSION},",
            f'  lattice.schema_digest = "{dialect.SCHEMA_DIGEST}",',
            *(f"  lattice.{k} = [{', '.join(map(_quoted, v))}]," for k, v in lists.items()),
            f'  lattice.weight_file = "{folders.WEIGHTS}"',
            "} {",
            f"  func.func @{dialect.ENTRY}(",
            ",\n".join(f"    %{labels[value]}: {value.type}" for value in arguments),
            f"  ) -> {_results(returned)} {{",
            *map(line, statements),
            f"    return {listed(returned)} : {_types(returned)}",
            "  }",
            "}\n",
        ]
        tensors = {key: array for step in statements for key, array in step.tensors.items()}
        return LatticeArtifact("\n".join(lines), tensors)
