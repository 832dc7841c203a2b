"""Counts a shader's instructions, by compiling it for a GPU whose compiler we have.

AMD's gfx1100 also has 32 lanes. Each matrix instruction is kept opaque (see ``amd.h``), and the
rest of each loop is counted once, whichever way its branches go. Waits and scheduling hints are
left out, and a dual instruction counts as two. This shows trends; Apple's compiler will differ.
"""

import functools
import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from metal import emulator

_FLAGS = ["-triple", "amdgcn-amd-amdhsa", "-target-cpu", "gfx1100", "-O3", "-S", "-o", "-"]
_FLAGS += ["-x", "clcpp", "-cl-std=clc++2021", "-cl-single-precision-constant", "-w"]
_FLAGS += ["-no-integrated-as", "-I", str(Path(emulator.__file__).parent)]
_FLAGS += ["-include", str(Path(__file__).with_name("amd.h")), "-"]
_HINTS = ("s_waitcnt", "s_delay_alu", "s_nop", "s_clause", "s_set_inst_prefetch_distance")


class Listing(NamedTuple):
    """A shader's instructions other than its multiplications, and its registers.

    Attributes:
        steps: Those of an inner step, by its number of multiplications; the most, if several tie.
        around_steps: Those of the loops around them, shared out evenly among their variants.
        registers: Of 32 bits, for one thread.
    """

    steps: dict[int, int]
    around_steps: float
    registers: int


def assembly_of(source: str) -> str:
    """The text that MLX would hand to Metal, compiled for gfx1100."""
    text = emulator.translate(source, unrolled=True).text.replace("noinline", "always_inline")
    text = text[: text.index('extern "C" __global char')]
    text = text.replace('no_sanitize("thread", "undefined")', "always_inline")
    command = [emulator.zig(), "clang", "-cc1", *_FLAGS]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)
    whole = done.stdout[done.stdout.index("\ncounted:") :]
    return whole[: whole.index("\n", whole.index("; NumVgprs"))]


@functools.cache
def listing_of(source: str) -> Listing:
    """What `assembly_of` holds. The compiler's comments say which loop each block is in."""
    assembly = assembly_of(source)
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    parents: dict[str, list[str]] = defaultdict(list)
    label = loop = ""
    for line in assembly[: assembly.index(".Lfunc_end")].splitlines():
        if block := re.match(r"\.L(BB\w+):|; %bb", line):
            label, loop = block[1], ""
        if found := re.search(r"Parent Loop (\w+)", line):
            parents[label].append(found[1])
        elif found := re.search(r"in Loop: Header=(\w+)|Loop Header", line):
            loop = found[1] or label
        elif (name := re.match(r"\t([a-z]\w*)", line)) and not name[1].startswith(_HINTS):
            counts[loop]["multiplies" if name[1] == "multiply" else "others"] += 1 + ("::" in line)
    variants: dict[tuple[str, ...], list[Counter[str]]] = defaultdict(list)
    for loop, count in counts.items():
        if loop and count["multiplies"]:
            variants[tuple(parents[loop])].append(count)
    # The other loops of a variant are for the last channels, or the last links.
    steps = [min(loops, key=lambda n: n["others"] / n["multiplies"]) for loops in variants.values()]
    return Listing(
        dict(sorted((step["multiplies"], step["others"]) for step in steps)),
        sum(counts[loop]["others"] for loop in set().union(*variants)) / len(variants),
        int(assembly.rpartition(" ")[2]),
    )
