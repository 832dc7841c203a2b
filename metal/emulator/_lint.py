"""Metal's language rules that a compiler of C++ for OpenCL does not enforce."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from metal.emulator._translate import strip_comments

Violation = tuple[int, str]
"""A line number and the rule broken there."""

_FORBIDDEN_WORDS = {
    r"double": "Metal has no double",
    r"long\s+long|\d+[uU]?(?:ll|LL)[uU]?": "Metal has no long long; long has 64 bits",
    r"vertex|fragment|kernel(?!\]\])|ray_data|object_data|threadgroup_imageblock": (
        "this word is reserved in Metal"
    ),
    r"goto|new|virtual|try|throw": "Metal does not have this part of C++",
    r"__(?:global|local|private|constant|generic)": "this is OpenCL, not Metal",
}
_NODE = re.compile(r"(?P<indent>[| `-]*)(?P<kind>\w+) (?P<id>0x[0-9a-f]+)")
_LINE = re.compile(r"(?:line|shader\.clcpp):(\d+):\d+")
_FIRST_TYPE = re.compile(r"'[^']*'(?::'[^']*')?")
_CALLEE = re.compile(r"Function (0x[0-9a-f]+)")
_TYPED = {"VarDecl", "ParmVarDecl", "FieldDecl", "TypedefDecl", "TypeAliasDecl"} | {
    f"{cast}CastExpr" for cast in ("CStyle", "CXXStatic", "CXXReinterpret", "CXXConst")
}
_FILE_SCOPES = {"TranslationUnitDecl", "NamespaceDecl"}
_NOT_IN_METAL = {
    "LambdaExpr": "Metal 3.1 has no lambdas",
    "DecompositionDecl": "Metal 3.1 is based on C++14, which has no structured bindings",
    "CXXFoldExpr": "Metal 3.1 is based on C++14, which has no fold expressions",
}
_COMPARISON = re.compile(r"'(?:[<>]=?|[=!]=|&&|\|\||!)'(?: cannot overflow)?$")


@dataclass
class _Node:
    depth: int
    kind: str
    text: str
    generated: bool
    callee: str = ""


def check_words(source: str) -> Iterator[Violation]:
    """The words in `source` that Metal refuses."""
    source = re.sub(r'".*?"', '""', strip_comments(source))
    for pattern, rule in _FORBIDDEN_WORDS.items():
        for found in re.finditer(rf"\b(?:{pattern})\b", source):
            yield source.count("\n", 0, found.start()) + 1, f"'{found[0]}': {rule}"


def check_tree(dump: str) -> Iterator[Violation]:
    """The violations in clang's dump of a shader's syntax tree."""
    ancestors = [_Node(-1, "", "", False)]
    line = 0
    for text in dump.splitlines():
        # A location repeats its line number only when that has changed.
        lines = _LINE.findall(text) if ":" in text else []
        first_line = int(lines[0]) if lines and "<col:" not in text else line
        line = int(lines[-1]) if lines else line
        node = _NODE.match(text)
        if node is None:
            continue
        depth, kind = len(node["indent"]), node["kind"]
        while ancestors[-1].depth >= depth:
            ancestors.pop()
        generated = ancestors[-1].generated or (kind.endswith("Decl") and " implicit " in text)
        if not generated and (rule := _broken_rule(kind, text, ancestors)):
            yield first_line, rule
        if kind == "DeclRefExpr" and "<FunctionToPointerDecay>" in ancestors[-1].text:
            ancestors[-2].callee = text
        ancestors.append(_Node(depth, kind, text, generated))


def _type_of(text: str) -> str:
    found = _FIRST_TYPE.search(text)
    return found[0] if found else ""


def _broken_rule(kind: str, text: str, ancestors: list[_Node]) -> str | None:
    parent = ancestors[-1]
    if kind in _NOT_IN_METAL:
        return _NOT_IN_METAL[kind]
    if (
        kind == "ImplicitCastExpr"
        and text.endswith("<FloatingCast>")
        and "__bf16" in _type_of(text)
    ):
        return "Metal does not convert to bfloat implicitly; write T(value)"
    if kind in ("BinaryOperator", "UnaryOperator") and "ext_vector_type" in _type_of(text):
        return _misused_mask(text, ancestors)
    if kind == "DeclRefExpr" and (callee := _CALLEE.search(text)):
        is_recursive = any(f"Decl {callee[1]}" in ancestor.text for ancestor in ancestors)
        return "Metal does not allow recursion" if is_recursive else None
    if kind in _TYPED and "__generic" in _type_of(text):
        return "a pointer or reference needs an address space, such as device or thread"
    if kind == "VarDecl" and parent.kind in _FILE_SCOPES and "__constant" not in _type_of(text):
        return "a variable at file scope must be declared constant"
    return None


def _misused_mask(text: str, ancestors: list[_Node]) -> str | None:
    """Comparing vectors gives -1 for true here, and a boolN in Metal."""
    user = next(node for node in reversed(ancestors) if node.kind != "ParenExpr")
    if not _COMPARISON.search(text) or _COMPARISON.search(user.text):
        return None
    if user.kind.startswith("CXX") or (user.kind == "CallExpr" and "'build'" not in user.callee):
        return None
    return "use a comparison of vectors only in select, any, all or a boolN"
