"""Each fault is one edit away from a correct kernel, whose result is checked too."""

import shutil
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np
import pytest

from metal.emulator import errors
from tests.emulator.kernels import run

X = np.arange(64, dtype=np.float32)
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
REVERSE = f"threadgroup float t[64];\nt[i] = x[i];\n{BARRIER}\ny[i] = t[63 - i];"
COPY = "y[i] = x[i];"
SQUARE = """
    simdgroup_float8x8 a, d;
    simdgroup_load(a, x, 8);
    if (i == 32) return;
    simdgroup_multiply(d, a, a);
    simdgroup_store(d, y, 8);"""
SQUARED = (X.reshape(8, 8) @ X.reshape(8, 8)).ravel()
CLAIM = """
    device atomic<uint>* slot = (device atomic<uint>*)y;
    uint expected = 0;
    while (!atomic_compare_exchange_weak_explicit(
        slot, &expected, expected + 1, memory_order_relaxed, memory_order_relaxed)) {}"""
COUNTER = {"size": 1, "dtype": mx.uint32, "init_value": 0}


@dataclass
class Seeded:
    error: type
    message: str
    body: str
    edit: tuple[str, str]
    expected: object
    options: dict = field(default_factory=dict)


def build_fault(message, body, edit, expected=X, **options):
    return Seeded(errors.BuildFault, message, body, edit, expected, options)


FAULTS = {
    "device pointer to seven elements": build_fault(
        "cannot initialize",
        "auto p = x; y[i] = p[i];",
        ("auto", "const device float*"),
        X[:7],
        x=mx.arange(7.0),
        threads=7,
    ),
    "unqualified pointer": build_fault(
        "needs an address space", "const device float* p = x; y[i] = p[i];", ("device ", "")
    ),
    "unqualified reference parameter": build_fault(
        "needs an address space",
        "float v; set(v, x[i]); y[i] = v;",
        ("thread float&", "float&"),
        header="void set(thread float& to, float from) { to = from; }",
    ),
    "implicit bfloat": build_fault(
        "bfloat implicitly", "y[i] = bfloat(x[i]);", ("bfloat(", "("), dtype=mx.bfloat16
    ),
    "implicit half from bfloat": build_fault(
        "cannot initialize", "half h = float(bfloat(x[i])); y[i] = h;", ("= float(", "= (")
    ),
    "vector comparison as numbers": build_fault(
        "comparison of vectors",
        "y[i] = x[i] * int2(bool2(int2(i) >= 0)).x;",
        ("bool2(", "("),
    ),
    "structured binding": build_fault(
        "C..14",
        "float v[1] = {x[i]}; float w = v[0]; y[i] = w;",
        ("float w = v[0]", "auto [w] = v"),
    ),
    "bfloat mathematics": build_fault(
        "compute in float", "y[i] = max(float(x[i]), float(0));", ("float(", "bfloat(")
    ),
    "mixed integer types": build_fault("ambiguous", "y[i] = min(i, 64u);", ("64u", "64")),
    "double": build_fault("no double", "float v = x[i]; y[i] = v;", ("float", "double")),
    "long long": build_fault("no long long", "y[i] = long(i);", ("long(i)", "(long long)i")),
    "acquire ordering": build_fault(
        "memory_order_acquire", CLAIM, ("relaxed,", "acquire,"), [64], **COUNTER
    ),
    "64-bit CAS": build_fault("int, uint and float", CLAIM, ("uint", "ulong"), [64], **COUNTER),
    "lambda": build_fault("no lambdas", COPY, ("x[i]", "[](float v) { return v; }(x[i])")),
    "reserved word": build_fault("reserved", "uint local = i; y[i] = local;", ("local", "vertex")),
    "kernel as a name": build_fault("reserved", "uint k = i; y[i] = k;", ("k", "kernel")),
    "temporary matrix operand": build_fault(
        "no matching function",
        SQUARE,
        ("(d, a, a)", "(d, a, simdgroup_float8x8(a))"),
        SQUARED,
        threads=32,
        size=64,
    ),
    "bare constant": build_fault(
        "declared constant",
        "y[i] = x[i] * ONE;",
        ("constant ", ""),
        header="constant constexpr float ONE = 1;",
    ),
    "name taken by MLX": build_fault(
        "ceildiv",
        "y[i] = round_up(i);",
        ("round_up", "ceildiv"),
        header="uint round_up(uint n) { return n; }",
    ),
    "recursion": build_fault(
        "recursion",
        "y[i] = count(i);",
        ("(n - 1)", "count(n - 1)"),
        header="uint count(uint n) { return n ? 1 + (n - 1) : 0; }",
    ),
    "read out of bounds": Seeded(
        errors.BoundsFault, r"'x'\[64\], which has 64", COPY, ("x[i]", "x[i + 1]"), X
    ),
    "write out of bounds": Seeded(
        errors.BoundsFault, r"writes .*'y'\[-1\]", COPY, ("y[i]", "y[int(i) - 1]"), X
    ),
    "three components out of bounds": Seeded(
        errors.BoundsFault,
        "'x'",
        "float3 v = ((const device float3*)x)[i % 16]; y[i] = i + (dot(v, v) < 0);",
        ("% 16", "% 17"),
        X,
    ),
    "wild pointer": Seeded(errors.BoundsFault, "far outside", COPY, ("x[i]", "x[1l << 50]"), X),
    "write to an input": Seeded(
        errors.BoundsFault, "input 'x'", COPY, ("y[i]", "((device float*)x)[i] = 1; y[i]"), X
    ),
    "thread-local overrun": Seeded(
        errors.BoundsFault,
        "declared length",
        "float v[4] = {}; v[i % 4] = x[i]; y[i] = v[i % 4];",
        ("% 4", "% 5"),
        X,
    ),
    "signed overflow": Seeded(
        errors.OverflowFault,
        "product overflows",
        "y[i] = long(i) * 0x4000000 / 0x4000000;",
        ("long", "int"),
        X,
    ),
    "misaligned vector": Seeded(
        errors.AlignmentFault,
        "4 bytes past",
        "y[i] = dot(float4(*(const device packed_float4*)(x + 1)), float4(1));",
        ("packed_", ""),
        np.full(64, 10),
    ),
    "vector load from a slice": Seeded(
        errors.AlignmentFault,
        "8 bytes past",
        "y[i] = dot(float4(*(const device packed_float4*)x), float4(1));",
        ("packed_", ""),
        np.full(64, 14),
        {"x": mx.arange(64.0)[2:]},
    ),
    "uninitialised threadgroup read": Seeded(
        errors.UninitialisedFault,
        r"reads 't'\[5\]",
        REVERSE,
        ("t[i] =", "if (i != 5) t[i] ="),
        X[::-1],
    ),
    "uninitialised output read": Seeded(
        errors.UninitialisedFault, "reads 'y'", COPY, ("=", "+="), X
    ),
    "unwritten output": Seeded(
        errors.UninitialisedFault,
        r"nothing writes 'y'\[63\]",
        COPY,
        ("y[i]", "if (i < 63) y[i]"),
        X,
    ),
    "over 32 KB": Seeded(
        errors.ResourceFault,
        "32784 bytes",
        "threadgroup half spare[16256];" + REVERSE,
        ("16256", "16257"),
        X[::-1],
    ),
    "missing barrier": Seeded(
        (errors.RaceFault, errors.UninitialisedFault), "'t'", REVERSE, (BARRIER, ""), X[::-1]
    ),
    "wrong flag": Seeded(
        errors.RaceFault,
        "no mem_threadgroup barrier",
        REVERSE,
        ("mem_threadgroup", "mem_device"),
        X[::-1],
    ),
    "SIMD barrier between SIMD groups": Seeded(
        errors.RaceFault,
        "'t'",
        f"""threadgroup float t[64]; t[i] = 0; {BARRIER}
        t[i] = x[i]; simdgroup_barrier(mem_flags::mem_threadgroup); y[i] = t[i ^ 31];""",
        ("^ 31", "^ 32"),
        np.arange(64) ^ 31,
    ),
    "write after read": Seeded(
        errors.RaceFault,
        "'t'",
        f"{REVERSE}\n{BARRIER} t[i] = 0;",
        (f"{BARRIER} t[i] = 0", "simdgroup_barrier(mem_flags::mem_none); t[i] = 0"),
        X[::-1],
    ),
    "race between threadgroups": Seeded(
        errors.RaceFault,
        "another threadgroup",
        "y[i] = x[i]; threadgroup_barrier(mem_flags::mem_device); if (i == 0) y[31] = 0;",
        ("y[31]", "y[32]"),
        np.where(X == 31, 0, X),
        {"group": 32},
    ),
    "plain write beside atomics": Seeded(
        errors.RaceFault, "'y'", CLAIM, ("{}", "{} if (i == 0) y[0] = 1;"), [64], COUNTER
    ),
    "return before a barrier": Seeded(
        errors.DivergenceFault,
        "returns while",
        REVERSE,
        (BARRIER, f"if (i == 9) return; {BARRIER}"),
        X[::-1],
    ),
    "MMA with under 32 lanes": Seeded(
        errors.DivergenceFault,
        "only 31 of 32",
        SQUARE,
        ("i == 32", "i == 31"),
        SQUARED,
        {"threads": 32, "size": 64},
    ),
    "matrix load per lane": Seeded(
        errors.DivergenceFault,
        "different pointers",
        SQUARE,
        ("a, x,", "a, x + i,"),
        SQUARED,
        {"threads": 32, "size": 64},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.parametrize("order", ["forward", "reversed", "shuffled"])
def test_the_correct_twin_passes(name, order):
    case = FAULTS[name]
    np.testing.assert_array_equal(run(case.body, order=order, **case.options), case.expected)


@pytest.mark.parametrize("name", FAULTS)
def test_the_seeded_fault_is_caught(name):
    case = FAULTS[name]
    options = {**case.options, "header": case.options.get("header", "").replace(*case.edit)}
    with pytest.raises(case.error, match=case.message) as caught:
        run(case.body.replace(*case.edit), **options)
    assert caught.value.kernel == "probe"


def test_a_spin_wait_is_caught_in_the_order_that_starves_it():
    body = """
        if (i == 0) atomic_store_explicit(y, 1, memory_order_relaxed);
        while (atomic_load_explicit(y, memory_order_relaxed) == 0) {}"""
    options = {**COUNTER, "atomic": True, "group": 32}
    assert run(body, order="forward", **options) == [1]
    with pytest.raises(errors.ProgressFault, match="spins"):
        run(body, order="reversed", **options)


def test_a_fault_names_its_statement():
    with pytest.raises(errors.DivergenceFault) as caught:
        run(REVERSE.replace(BARRIER, f"if (i == 9) return;\n{BARRIER}"))
    assert caught.value.place.endswith(BARRIER)


@pytest.mark.skipif(not shutil.which("addr2line"), reason="needs binutils")
def test_a_memory_fault_names_its_statement():
    with pytest.raises(errors.BoundsFault) as caught:
        run("float v = x[i];\nv += min(x[i + 1], 3.0f);\ny[i] = v;")
    assert caught.value.place.endswith("v += min(x[i + 1], 3.0f);")


def test_unchecked_runs_skip_races_but_not_bounds():
    run("y[0] = x[i];", checked=False)
    with pytest.raises(errors.BoundsFault):
        run("y[i] = x[i + 1];", checked=False)
