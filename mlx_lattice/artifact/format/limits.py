"""Limits on graph text, checked in one quick pass before it is parsed."""

import re

import numpy as np

from mlx_lattice.artifact.format.syntax import GraphError, Position

MAX_GRAPH_BYTES = 16 * 2**20
MAX_OPERATIONS = 25_000
MAX_LIST_ENTRIES = 500_000
MAX_NESTING = 32

# The closing quote is optional so that an unterminated string is scanned once, not once a quote.
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|(?://[^\r\n]*+\s*+)++')
_OPERATION = re.compile(r"%[\w.$]++\s*+(?::\s*+\d++\s*+)?=")

_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"([{<")] = 1
_DEPTH_CHANGE[list(b")]}>")] = -1


def position_at(text: str, offset: int) -> Position:
    """The line and column of a character."""
    return Position(text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset))


def without_strings_and_comments(text: str) -> str:
    """``text`` with those blanked, and every other character where it was."""
    return _STRING_OR_COMMENT.sub(lambda match: " " * len(match[0]), text)


def size_fault(size: int) -> str | None:
    """Why a graph of ``size`` bytes is refused, if it is."""
    if size <= MAX_GRAPH_BYTES:
        return None
    return (
        f"the graph is too large: {size:,} bytes, over the size limit of "
        f"{MAX_GRAPH_BYTES // 2**20} MiB. Split the model into several artifacts."
    )


def check_limits(text: str) -> None:
    """Raise `GraphError` if ``text`` is past a limit."""
    start = Position(1, 1)
    if fault := size_fault(len(text)):
        raise GraphError(start, fault)
    code = without_strings_and_comments(text)
    for count, limit, things in (
        (_OPERATION.subn("", code)[1] + code.count("func.func") - 1, MAX_OPERATIONS, "operations"),
        (code.count(","), MAX_LIST_ENTRIES, "list entries"),
    ):
        if count > limit:
            raise GraphError(
                start,
                f"the graph is too large: {count:,} {things}, over the limit of {limit:,}. "
                "Split the model into several artifacts.",
            )
    characters = np.frombuffer(code.replace("->", "  ").encode("ascii", "replace"), np.uint8)
    too_deep = _DEPTH_CHANGE[characters].cumsum(dtype=np.int32) > MAX_NESTING
    if too_deep.any():
        raise GraphError(
            position_at(text, int(too_deep.argmax())),
            f"brackets are nested too deeply, past the nesting limit of {MAX_NESTING} levels.",
        )
