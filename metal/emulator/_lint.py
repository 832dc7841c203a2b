"""Metal's language rules that a compiler of C++ for OpenCL does not enforce."""

import re
from collections.abc import Iterator

from metal.emulator._translate import strip_comments

Violation = tuple[int, str]
"""A line number and the rule broken there."""

_FORBIDDEN_WORDS = {
    r"double": "Metal has no double",
    r"long\s+long|\d+[uU]?(?:ll|LL)[uU]?": "Metal has no long long; long has 64 bits",
    r"vertex|fragment": "this word is reserved in Metal",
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


def check_words(source: str) -> Iterator[Violation]:
    """The words in `source` that Metal refuses."""
    source = re.sub(r'".*?"', '""', strip_comments(source))
    for pattern, rule in _FORBIDDEN_WORDS.items():
        for found in re.finditer(rf"\b(?:{pattern})\b", source):
            yield source.count("\n", 0, found.start()) + 1, f"'{found[0]}': {rule}"


def check_tree(dump: str) -> Iterator[Violation]:
    """The violations in clang's dump of a shader's syntax tree."""
    ancestors: list[tuple[int, str, str, bool]] = []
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
        while ancestors and ancestors[-1][0] >= depth:
            ancestors.pop()
        parent = ancestors[-1][1] if ancestors else ""
        generated = (kind.endswith("Decl") and " implicit " in text) or (
            bool(ancestors) and ancestors[-1][3]
        )
        ancestors.append((depth, kind, node["id"], generated))
        if generated:
            continue
        if rule := _broken_rule(kind, parent, text):
            yield first_line, rule
        callee = _CALLEE.search(text) if kind == "DeclRefExpr" else None
        if callee and any(callee[1] == ancestor[2] for ancestor in ancestors):
            yield first_line, "Metal does not allow recursion"


def _broken_rule(kind: str, parent: str, text: str) -> str | None:
    if kind == "LambdaExpr":
        return "Metal 3.1 has no lambdas"
    if kind not in _TYPED and kind != "ImplicitCastExpr":
        return None
    found = _FIRST_TYPE.search(text)
    type_name = found[0] if found else ""
    if kind == "ImplicitCastExpr":
        if "__bf16" in type_name and text.endswith("<FloatingCast>"):
            return "Metal does not convert to bfloat implicitly; write T(value)"
        return None
    if "__generic" in type_name:
        return (
            "a pointer or reference needs an address space: device, constant, threadgroup or thread"
        )
    if kind == "VarDecl" and parent in _FILE_SCOPES and "__constant" not in type_name:
        return "a variable at file scope must be declared constant"
    return None
