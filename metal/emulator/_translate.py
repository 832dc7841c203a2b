"""Turns the Metal text that MLX generates into C++ for OpenCL, keeping its line numbers."""

import re
from dataclasses import dataclass

_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?\]\])\) \{", re.DOTALL)
_PARAMETER = re.compile(r"\s*(.+?) (\w+) \[\[(\w+)(?:\(\d+\))?\]\],?")
_INSTANTIATION = re.compile(r"^template \[\[host_name.*? decltype\((.*?)\) .*$", re.MULTILINE)
_STANDARD_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<metal_\w+>", re.MULTILINE)
TENSOR_INCLUDE = "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>"
_TENSOR_NAMES = "namespace mpp = emu::mpp; namespace metal { using namespace emu::metal4; }"
_ALIGNMENT = r"(?:(?:alignas\([^;()]*\)|__attribute__\(\(aligned\([^;()]*\)\)\))\s*)?"
_DECLARATOR = r"(\w+)((?:\s*\[[^\];]*\])*)"
_THREADGROUP_VARIABLES = re.compile(
    rf"{_ALIGNMENT}\bthreadgroup\s+{_ALIGNMENT}(?P<type>[\w:]+(?:\s+int\b)?(?:<[^;()]*?>)?)\s+"
    rf"(?P<declarators>{_DECLARATOR}(?:\s*,\s*{_DECLARATOR})*)\s*{_ALIGNMENT};"
)
_VECTOR = (
    r"(?:metal::)?(?:packed_)?"
    r"(?:(?:u?(?:char|short|int|long)|half|b?float)[234]\b|vec<(?:[^<>;]|<[^<>;]*>)*>)"
)
_VECTOR_ALIAS = re.compile(
    rf"\busing\s+(\w+)\s*=\s*{_VECTOR}\s*;|\btypedef\s+{_VECTOR}\s*(\w+)\s*;"
)
_UNROLL = re.compile(
    r'^[ \t]*#[ \t]*pragma[ \t]+(?:unroll|clang loop).*|_Pragma\("(?:unroll|clang loop)[^"]*"\)',
    re.MULTILINE,
)

_ENTRY = """
extern "C" __attribute__((no_sanitize("thread", "undefined")))
void emu_entry(const __private ulong* buffers, const __private emu::Position* position) {{
  {function}({arguments});
}}
extern "C" __global char __ehdr_start[], _end[];
extern "C" __attribute__((no_sanitize("thread"))) void emu_image(__private ulong* range) {{
  range[0] = ulong(__ehdr_start);
  range[1] = ulong(_end);
}}
"""


@dataclass(frozen=True)
class Translation:
    """A kernel variant, ready to compile.

    Attributes:
        text: The C++ for OpenCL, with an entry point for the runtime.
        buffers: The names of the buffer parameters, in binding order.
        variables: The names of the threadgroup variables, in order of declaration.
    """

    text: str
    buffers: tuple[str, ...]
    variables: tuple[str, ...]


def strip_comments(source: str) -> str:
    """The source with blanks for its comments."""
    return _COMMENT.sub(lambda m: m[0] if m[0][0] == '"' else " " + _newlines(m[0]), source)


def translate(source: str, unrolled: bool = False) -> Translation:
    """Translate the whole text of a kernel variant."""
    source = _STANDARD_INCLUDE.sub("", strip_comments(source))
    source = source.replace(TENSOR_INCLUDE, _TENSOR_NAMES)
    # Unrolling changes no result, and multiplies the time to compile.
    source = source if unrolled else _UNROLL.sub("", source)
    signature = _SIGNATURE.search(source)
    if signature is None:
        raise SyntaxError("the signature is malformed; use at least one attribute in the body")
    instantiation = _INSTANTIATION.search(source)
    parameters = _PARAMETER.findall(signature[2])
    body, variables = _place_threadgroup_variables(
        _INSTANTIATION.sub("", source[signature.end() :])
    )
    plain_signature = re.sub(r"\[\[.*?\]\]", "", signature[0])
    entry = _ENTRY.format(
        function=instantiation[1] if instantiation else signature[1],
        arguments=", ".join(_argument(i, *parameter) for i, parameter in enumerate(parameters)),
    )
    # Being called once and uninstrumented, the entry point must not absorb the kernel.
    text = f"{source[: signature.start()]}__attribute__((noinline)){plain_signature}{body}{entry}"
    buffers = tuple(name for _, name, attribute in parameters if attribute == "buffer")
    return Translation(_call_vector_builders(text), buffers, variables)


def _newlines(text: str) -> str:
    return "\n" * text.count("\n")


def _argument(index: int, type_name: str, name: str, attribute: str) -> str:
    if attribute != "buffer":
        value = f"position->{name}"
        return f"uint3{{{value}[0], {value}[1], {value}[2]}}" if type_name == "uint3" else value
    if type_name.endswith("&"):
        return f"*({type_name[:-1]}*)buffers[{index}]"
    return f"({type_name})buffers[{index}]"


def _place_threadgroup_variables(body: str) -> tuple[str, tuple[str, ...]]:
    """Rewrite each threadgroup variable as a reference to the runtime's storage."""
    names: list[str] = []

    def rewrite(declaration: re.Match[str]) -> str:
        element, statements = declaration["type"], []
        for name, extents in re.findall(_DECLARATOR, declaration["declarators"]):
            alias = f"emu_variable_{len(names)}"
            storage = f"emu_threadgroup_variable({len(names)}, sizeof({alias}), sizeof({element}))"
            statements.append(
                f"typedef {element} {alias}{extents}; "
                f"threadgroup {alias}& {name} = *(threadgroup {alias}*){storage};"
            )
            names.append(name)
        return " ".join(statements).replace("\n", " ") + _newlines(declaration[0])

    return _THREADGROUP_VARIABLES.sub(rewrite, body), tuple(names)


def _call_vector_builders(text: str) -> str:
    """Rewrite `float4(a, b, c, d)` and `static_cast<float4>(v)`, which OpenCL lacks."""
    aliases = {using or typedef for using, typedef in _VECTOR_ALIAS.findall(text)}
    vector = "|".join([_VECTOR, *(rf"{alias}\b" for alias in sorted(aliases))])
    text = re.sub(rf"\bstatic_cast<\s*({vector})\s*>", r"emu::build<\1>", text)
    return re.sub(rf"(?<![\w:.])({vector})(?=\s*\()", r"emu::build<\1>", text)
