"""What the parser reads from graph text, before any rule of the dialect is applied."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Position(NamedTuple):
    """A place in the text, counted from 1."""

    line: int
    column: int


class GraphError(ValueError):
    """One fault of a graph, and where it is."""

    def __init__(self, position: Position, cause: str) -> None:
        super().__init__(position, cause)
        self.position = position
        self.cause = cause

    def __str__(self) -> str:
        return f"line {self.position.line}, column {self.position.column}: {self.cause}"


def brief(value: object, width: int = 100) -> str:
    """Text from a graph, cut to a length that fits in a message."""
    text = str(value)
    return text if len(text) <= width else f"{text[:width]}..."


@dataclass(frozen=True)
class TensorType:
    """A dense array; ``None`` is a dynamic size."""

    shape: tuple[int | None, ...]
    element: str

    @property
    def kind(self) -> str:
        return "tensor"

    def __str__(self) -> str:
        sizes = "".join(f"{'?' if size is None else size}x" for size in self.shape)
        return f"tensor<{sizes}{self.element}>"


@dataclass(frozen=True)
class SparseType:
    """A sparse tensor. It records neither channels nor stride."""

    element: str

    @property
    def kind(self) -> str:
        return "sparse"

    def __str__(self) -> str:
        return (
            "!lattice.sparse_tensor<rank = 3, coord = batch_x_y_z, feature = row_channel, "
            f"dtype = {self.element}>"
        )


@dataclass(frozen=True)
class WeightType:
    """A stored parameter, whose ``kind`` is its family."""

    kind: str
    element: str

    def __str__(self) -> str:
        return f"!lattice.weight<{self.kind}, {self.element}>"


Type = TensorType | SparseType | WeightType


class Name(NamedTuple):
    """An SSA value, symbol or operation, where it is written."""

    text: str
    position: Position


class Literal(NamedTuple):
    """An attribute. ``form`` says how it was written, such as ``f32`` or ``#lattice.join``."""

    form: str
    value: Any
    position: Position


class Operation(NamedTuple):
    """``functional`` is whether the types were written as ``(operands) -> results``."""

    name: Name
    results: list[Name]
    symbol: Name | None
    operands: list[Name]
    attributes: dict[str, Literal]
    operand_types: list[Type]
    result_types: list[Type]
    functional: bool


class Return(NamedTuple):
    values: list[Name]
    types: list[Type]
    position: Position


class Function(NamedTuple):
    name: Name
    arguments: list[tuple[Name, Type]]
    result_types: list[Type]
    operations: list[Operation]
    returns: Return | None


class Module(NamedTuple):
    attributes: dict[str, Literal]
    functions: list[Function]
    position: Position
