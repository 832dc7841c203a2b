"""Reading a pickle as plain data.

``pickle`` imports and calls what a file names. Even with that turned off, it lets a file exhaust
the stack by hashing nested tuples, or the memory by a memo index. So the instructions are followed
here, without recursion, and an object is only written down.
"""

import functools
import pickletools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

MOST_INSTRUCTIONS = 1 << 23

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# pickletools's names for what an instruction pushes, where that is the instruction's argument.
_VALUES = {"int", "int_or_bool", "float", "str", "bytes", "bytes_or_str", "bytearray"}


@dataclass(eq=False, repr=False)
class Record(Mapping[Any, Any]):
    """An object that was not built. As a mapping it gives its items and its attributes.

    Attributes:
        name: The dotted name of the class or function that would have made it.
        args: What that would have been called with, or None for the class or function itself.
        state: What its ``__setstate__`` would have been given.
        added: The items that would have been set in it.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    added: dict[Any, Any] = field(default_factory=dict)

    @functools.cached_property
    def _entries(self) -> dict[Any, Any]:
        entries = dict(self.state) if isinstance(self.state, dict) else {}
        match self.args:
            case [dict(given)]:
                entries.update(given)
            case [list(pairs)] if all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
                _set_items(entries, [part for pair in pairs for part in pair])
        return entries | self.added

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _set_items(target: Any, flat: list[Any]) -> None:
    """Keys other than names and small numbers are left out, since hashing them has no bound."""
    items = target.added if isinstance(target, Record) else target
    for key, value in zip(flat[::2], flat[1::2], strict=True):
        if isinstance(key, str) or (isinstance(key, int) and key.bit_length() < 32):
            items[key] = value


class _Machine:
    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.persistent = persistent

    def operands(self, opcode: pickletools.OpcodeInfo) -> list[Any]:
        before, since_mark = opcode.stack_before, []
        count = len(before)
        if pickletools.markobject in before:
            count = before.index(pickletools.markobject)
            since_mark, self.stack = self.stack, self.marked.pop()
        return [self.stack.pop() for _ in range(count)][::-1] + since_mark

    def follow(self, opcode: pickletools.OpcodeInfo, argument: Any) -> None:
        match opcode.name:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self.memo[argument & 0xFFFFFFFF] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                self.stack.append(self.memo[argument])
            case "MARK":
                self.marked.append(self.stack)
                self.stack = []
            case "DUP":
                self.stack.append(self.stack[-1])
            case _ if not opcode.stack_after:
                self.operands(opcode)
            case _ if opcode.stack_after[0].name in _VALUES:
                self.stack.append(argument)
            case name:
                result = self.result(name, argument, self.operands(opcode))
                self.stack.append(result)

    def result(self, name: str, argument: Any, operands: list[Any]) -> Any:
        match name, operands:
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3", _:
                return tuple(operands)
            case "LIST" | "EMPTY_LIST" | "EMPTY_SET" | "FROZENSET", _:
                return operands
            case "DICT" | "EMPTY_DICT", _:
                return self.result("SETITEMS", None, [{}, *operands])
            case "APPEND" | "APPENDS" | "ADDITEMS", [target, *items]:
                if isinstance(target, list):
                    target.extend(items)
                return target
            case "SETITEM" | "SETITEMS", [dict() | Record() as target, *items]:
                _set_items(target, items)
                return target
            case "BUILD", [Record() as target, state]:
                target.state = state
                return target
            case "GLOBAL" | "INST" | "EXT1" | "EXT2" | "EXT4", _:
                return Record(str(argument).replace(" ", "."))
            case "STACK_GLOBAL", [str(module), str(attribute)]:
                return Record(f"{module[:200]}.{attribute[:200]}")
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX" | "OBJ", [Record() as function, *args]:
                return Record(function.name, args[0] if args and type(args[0]) is tuple else ())
            case "BINPERSID" | "PERSID", _:
                return self.persistent(operands[0] if operands else argument)
        return _CONSTANTS[name]


def read_pickle(file: Any, persistent: Callable[[Any], Any] = lambda id: id) -> Any:
    """The next pickle of a file in memory or mapped.

    Sets become lists, objects become a `Record`, and ``persistent`` replaces each persistent id.

    Raises:
        ValueError: The pickle is damaged or too long.
    """
    machine = _Machine(persistent)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count == MOST_INSTRUCTIONS:
                raise ValueError(f"it holds more than {count:,} items besides its tensors' values")
            if opcode.name != "STOP":
                machine.follow(opcode, argument)
        return machine.stack.pop()
    except LookupError:
        raise ValueError("its pickle is damaged") from None
