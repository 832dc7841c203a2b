"""Graph text to syntax records, with lark. Importing this module builds the parser."""

import re
import struct
from collections.abc import Callable
from typing import Any

import lark
import numpy as np
from lark import Token

from mlx_lattice.artifact.format import dialect, limits
from mlx_lattice.artifact.format.syntax import (
    Function,
    GraphError,
    Literal,
    Module,
    Name,
    Operation,
    Position,
    Return,
    SparseType,
    TensorType,
    Type,
    WeightType,
    brief,
)

# No rule is recursive, so nothing that the parser accepts is deep.
_GRAMMAR = r"""
module: MODULE ["attributes" dictionary] "{" function* "}"
function: "func.func" SYMBOL "(" arguments ")" ["->" results] body
body: ("{" operation* [terminator] "}")?
arguments: _list{argument}?
argument: VALUE ":" _type
terminator: RETURN [values ":" types]

operation: definitions "=" NAME [SYMBOL] operands [dictionary] ":" signature
definitions: _list{definition}
definition: VALUE [":" NUMBER]
operands: _list{VALUE}? | "(" _list{VALUE}? ")"
values: _list{VALUE}
signature: "(" [types] ")" "->" results -> functional
         | _type ["->" results]         -> short

results: _type | "(" _list{_type}? ")"
types: _list{_type}
_type: tensor | sparse | weight
tensor: TENSOR
sparse: SPARSE "<" "rank" "=" NUMBER "," "coord" "=" word "," "feature" "=" word "," \
        "dtype" "=" element ">"
weight: WEIGHT "<" word "," element ">"
element: NAME

dictionary: "{" _list{entry}? "}"
entry: (NAME | STRING) "=" attribute
attribute: STRING                                     -> string
         | "[" _list{STRING}? "]"                     -> strings
         | NUMBER [":" NAME]                          -> number
         | "array" "<" NAME (":" _list{NUMBER}?)? ">" -> array
         | ENUM "<" word [packed] ">"                 -> enum
packed: "," "group_size" "=" NUMBER "," "scale_dtype" "=" element "," "mode" "=" word
word: NAME | STRING

_list{item}: item ("," item)*

MODULE: "module"
RETURN: "return" | "func.return"
SPARSE: "!lattice.sparse_tensor"
WEIGHT: "!lattice.weight"
TENSOR.2: /tensor\s*<[^<>]*>/
ENUM: /#lattice\.[A-Za-z_]+/
VALUE: /%[\w.$]+(#[0-9]+)?/
SYMBOL: /@[\w.$]+/
NAME: /[A-Za-z_][\w.$]*/
STRING: /"([^"\\\n]++|\\.)*+"/
NUMBER: /0x[0-9A-Fa-f]+|-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?/
%ignore /(\s++|\/\/[^\r\n]*+)++/
"""

_DESCRIPTIONS = {
    "$END": "the end of the file",
    "ENUM": "a #lattice attribute",
    "NAME": "a name",
    "NUMBER": "a number",
    "RETURN": "'return'",
    "STRING": "a string",
    "SYMBOL": "an @symbol",
    "TENSOR": "a tensor type",
    "VALUE": "a %value",
}
_ELEMENT = re.compile(r"[su]?i[0-9]{1,4}|index|bf16|tf32|f(16|32|64|80|128)|f[468]E\w{3,12}")
_TENSOR = re.compile(r"tensor\s*<\s*((?:(?:\?|[0-9]{1,18})\s*x\s*){0,32})(\w+)\s*>")
_ESCAPE = re.compile(rb"\\([0-9A-Fa-f]{2}|.)")
_ESCAPED = {b'"': b'"', b"\\": b"\\", b"n": b"\n", b"t": b"\t"}
_MAX_RESULTS = 3


def _at(token: Token) -> Position:
    return Position(token.line or 1, token.column or 1)


def _name(token: Token) -> Name:
    # The first value of a group, %r#0, is also called %r.
    return Name(token.value.removesuffix("#0"), _at(token))


def _text(token: Token) -> str:
    """The value of a bare word or a quoted string."""
    if token.type != "STRING":
        return token.value
    try:
        return _ESCAPE.sub(
            lambda match: _ESCAPED.get(match[1]) or bytes.fromhex(match[1].decode()),
            token[1:-1].encode(),
        ).decode()
    except ValueError:
        raise GraphError(
            _at(token), f"{brief(token)!a} has a bad escape or is not UTF-8."
        ) from None


def _integer(token: Token) -> int:
    if re.fullmatch(r"-?[0-9]{1,18}|0x[0-9A-Fa-f]{1,16}", token):
        return int(token, 16 if "x" in token else 10)
    raise GraphError(_at(token), f"expected an integer of at most 18 digits, found {brief(token)}.")


def _float(token: Token, element: str) -> float:
    if token.startswith("0x"):  # The bit pattern: MLIR's only spelling of infinity and NaN.
        layout = struct.Struct(">f" if element == "f32" else ">d")
        if _integer(token) >> 8 * layout.size:
            raise GraphError(_at(token), f"{token} has more bits than {element}.")
        return layout.unpack(_integer(token).to_bytes(layout.size))[0]
    if "." not in token:
        raise GraphError(
            _at(token), f"the float {brief(token)} needs a decimal point, as in 1.0e-8."
        )
    with np.errstate(over="ignore"):
        return float(np.float32(token.value) if element == "f32" else token)


def _number(token: Token, element: str) -> int | float:
    return _float(token, element) if element.startswith("f") else _integer(token)


def _element(text: str, token: Token) -> str:
    if not _ELEMENT.fullmatch(text):
        raise GraphError(_at(token), f"'{brief(text)}' is not an element type, such as f32 or i32.")
    return text


def _collect(_: object, *items: Any) -> list[Any]:
    return list(items)


def _collect_names(_: object, *tokens: Token) -> list[Name]:
    return [_name(token) for token in tokens]


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Module]):
    """One method per rule of the grammar, called as the rule is recognised."""

    arguments: Callable[..., list[Any]] = _collect
    results = types = arguments
    operands: Callable[..., list[Name]] = _collect_names
    values = operands

    def module(self, keyword: Token, attributes: Any, *functions: Function) -> Module:
        return Module(attributes or {}, list(functions), _at(keyword))

    def function(self, symbol: Token, arguments: Any, results: Any, body: Any) -> Function:
        return Function(_name(symbol), arguments, results or [], *body)

    def body(self, *statements: Any) -> tuple[list[Operation], Return | None]:
        return list(statements[:-1]), statements[-1] if statements else None

    def argument(self, value: Token, type_: Type) -> tuple[Name, Type]:
        return _name(value), type_

    def terminator(self, keyword: Token, values: Any, types: Any) -> Return:
        return Return(values or [], types or [], _at(keyword))

    def operation(
        self, results: Any, name: Token, symbol: Any, operands: Any, attributes: Any, signature: Any
    ) -> Operation:
        label = _name(symbol) if symbol else None
        return Operation(_name(name), results, label, operands, attributes or {}, *signature)

    def definitions(self, *groups: list[Name]) -> list[Name]:
        return [name for group in groups for name in group]

    def definition(self, value: Token, size: Token | None) -> list[Name]:
        count = 1 if size is None else _integer(size)
        if "#" in value or not 1 <= count <= _MAX_RESULTS:
            raise GraphError(_at(value), f"{brief(value)} must define 1 to {_MAX_RESULTS} results.")
        return [_name(value), *(Name(f"{value}#{i}", _at(value)) for i in range(1, count))]

    def functional(self, operands: Any, results: Any) -> tuple[list[Type], list[Type], bool]:
        return operands or [], results, True

    def short(self, type_: Type, results: Any) -> tuple[list[Type], list[Type], bool]:
        return ([], [type_], False) if results is None else ([type_], results, False)

    def tensor(self, token: Token) -> TensorType:
        match = _TENSOR.fullmatch(token)
        if not match:
            raise GraphError(
                _at(token), f"{brief(token)!r} is not a tensor type, such as tensor<?x4xi32>."
            )
        sizes = [None if "?" in size else int(size) for size in match[1].split("x")[:-1]]
        return TensorType(tuple(sizes), _element(match[2], token))

    def sparse(self, start: Token, rank: Token, coord: str, feature: str, dtype: str) -> SparseType:
        if (_integer(rank), coord, feature) != (3, "batch_x_y_z", "row_channel"):
            raise GraphError(
                _at(start),
                "a sparse type must have rank = 3, coord = batch_x_y_z, feature = row_channel; "
                f"found rank = {rank}, coord = {brief(coord)}, feature = {brief(feature)}.",
            )
        return SparseType(dtype)

    def weight(self, start: Token, family: str, element: str) -> WeightType:
        if family not in dialect.LAYOUTS:
            families = ", ".join(dialect.LAYOUTS)
            raise GraphError(_at(start), f"weight family {brief(family)} is not one of {families}.")
        return WeightType(family, element)

    def element(self, token: Token) -> str:
        return _element(token.value, token)

    def word(self, token: Token) -> str:
        return _text(token)

    def dictionary(self, *entries: tuple[str, Literal]) -> dict[str, Literal]:
        attributes: dict[str, Literal] = {}
        for name, literal in entries:
            if attributes.setdefault(name, literal) is not literal:
                raise GraphError(literal.position, f"duplicate attribute {brief(name)}.")
        return attributes

    def entry(self, name: Token, attribute: tuple[str, Any]) -> tuple[str, Literal]:
        return _text(name), Literal(*attribute, _at(name))

    def string(self, token: Token) -> tuple[str, str]:
        return "string", _text(token)

    def strings(self, *tokens: Token) -> tuple[str, tuple[str, ...]]:
        return "string list", tuple(map(_text, tokens))

    def number(self, token: Token, suffix: Token | None) -> tuple[str, int | float]:
        element = self.element(suffix) if suffix else "f64" if "." in token else "i64"
        return element, _number(token, element)

    def array(self, element: Token, *tokens: Token) -> tuple[str, tuple[int | float, ...]]:
        return f"array<{self.element(element)}>", tuple(_number(each, element) for each in tokens)

    def enum(self, name: Token, case: str, packed: dict[str, Any] | None) -> tuple[str, Any]:
        if name == "#lattice.packing" or packed:
            return name.value, {"kind": case, **(packed or {})}
        return name.value, case

    def packed(self, group_size: Token, scale_dtype: str, mode: str) -> dict[str, Any]:
        return {"group_size": _integer(group_size), "scale_dtype": scale_dtype, "mode": mode}


_PARSER = lark.Lark(_GRAMMAR, start="module", parser="lalr", transformer=_Builder())


def parse(text: str) -> Module:
    """Parse a graph, or raise `GraphError`."""
    text = text.removeprefix("\ufeff")
    limits.check_limits(text)
    try:
        module: Any = _PARSER.parse(text)
    except (lark.UnexpectedToken, lark.UnexpectedCharacters) as error:
        raise _explain(error, text) from None
    return module


def _explain(error: lark.UnexpectedToken | lark.UnexpectedCharacters, text: str) -> GraphError:
    """Name the cause of a syntax error, which may be another format, version or dialect."""
    if isinstance(error, lark.UnexpectedCharacters):
        offset, found = error.pos_in_stream or 0, repr(error.char)
    elif error.token.type == "$END":
        offset, found = len(text), _DESCRIPTIONS["$END"]
    else:
        offset, found = error.token.start_pos or 0, repr(brief(error.token))
    position = limits.position_at(text, offset)

    if re.match(r'\s*+\{\s*+"', text):
        return GraphError(position, f"found a legacy JSON manifest. {dialect.HOW_TO_CONVERT}")
    code = limits.without_strings_and_comments(text[:offset])
    version = re.search(r"lattice\.ir_version\s*=\s*([0-9]{1,9})\b", code)
    if version and int(version[1]) != dialect.IR_VERSION:
        at = limits.position_at(text, version.start())
        return GraphError(at, dialect.version_fault(int(version[1])))
    for name in re.finditer(r"%[\w.$]++\s*+=\s*+(?!lattice\.)([A-Za-z_]\w*+\.[\w.]++)", code):
        at = limits.position_at(text, name.start(1))
        return GraphError(at, f"{brief(name[1])}: {dialect.FOREIGN_OPERATION}.")

    expected = sorted(
        _DESCRIPTIONS.get(name) or repr(_PARSER.get_terminal(name).pattern.value)
        for name in error.interactive_parser.choices()
        if name.isupper()
    )
    return GraphError(position, f"syntax error: found {found}, expected {' or '.join(expected)}.")
